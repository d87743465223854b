"""Keeps released import paths working after their modules have moved.

A path is listed if its module had an `__all__`, or defined a public class, whose pickles name the module.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "shardwise.checkpoint.loops": "shardwise.checkpoint.store.user_loop",
    "shardwise.parallel.engine": "shardwise.engine.engine",
    "shardwise.parallel.grid_linear": "shardwise.parallel.multidim.layers",
    "shardwise.parallel.launch": "shardwise.launcher.launch",
    "shardwise.parallel.sequential": "shardwise.engine.sequential",
    "shardwise.probe": "shardwise.tracing",
    "shardwise.probe.internals": "shardwise.tracing.dispatch.torch_private",
    **{
        f"shardwise.spec.{name}": f"shardwise.spec.commands.{name}"
        for name in ("bench", "catalogue", "checkpoint", "detection", "gate", "generation", "training")
    },
}
_RENAMED = {"shardwise.parallel.launch": {"Ranks": "LaunchConfig"}}


class _MovedModules:
    """An import hook that gives an old path a module with the names of the new one."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(old.startswith(f"{name}.") for old in _MOVED))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(import_module(_MOVED[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
        vars(module).update({old: names[new] for old, new in _RENAMED.get(module.__name__, {}).items()})


def install() -> None:
    sys.meta_path.append(_MovedModules())
