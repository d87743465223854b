"""Save, load, inspect, verify and convert checkpoints. Needs the `run` extra.

The names in `__all__` are public. The modules of this package are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that importing this package takes no torch.
_HOMES = {
    "Conversion": "spec.commands.checkpoint",
    "ConvertOptions": "spec.commands.checkpoint",
    "Inspection": "spec.commands.checkpoint",
    "Loaded": "spec.commands.checkpoint",
    "Verification": "spec.commands.checkpoint",
    "Writer": "checkpoint.store.user_loop",
    "convert": "checkpoint.conversion",
    "inspect": "checkpoint.inspection",
    "load": "checkpoint.store.user_loop",
    "save": "checkpoint.store.user_loop",
    "verify": "checkpoint.inspection",
}

__all__ = [
    "Conversion",
    "ConvertOptions",
    "Inspection",
    "Loaded",
    "Verification",
    "Writer",
    "convert",
    "inspect",
    "load",
    "save",
    "verify",
]

if TYPE_CHECKING:
    from shardwise.checkpoint.conversion import convert
    from shardwise.checkpoint.inspection import inspect, verify
    from shardwise.checkpoint.store.user_loop import Writer, load, save
    from shardwise.spec.commands.checkpoint import Conversion, ConvertOptions, Inspection, Loaded, Verification
else:

    def __getattr__(name: str) -> Any:
        from shardwise.spec.errors import require_extra

        if name not in _HOMES:
            raise AttributeError(f"module 'shardwise.checkpoint' has no attribute {name!r}")
        if _HOMES[name].startswith("checkpoint."):
            require_extra("run", f"`checkpoint {name}`")
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
