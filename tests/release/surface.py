"""What programs can be written against: public names, their arguments, flags and JSON keys."""

import contextlib
import importlib
import inspect
import io
import json
import os
import pkgutil

import click
import msgspec

import shardwise
from shardwise.cli.main import cli, main

# Each runs in a copy of the fixtures, and prints one JSON document.
COMMANDS = [
    "estimate model --on cpu:1GiB",
    "estimate llama-3.1-8b --task train --on 4090 --lora 16 --tokens 1B --price 2",
    "estimate llama-3.1-8b --task generate --on any",
    "estimate model --task train --on cpu:1GiB --seq 16 --trace",
    "plan llama-3.1-8b --task train --on 8xh100",
    "plan llama-3.1-8b --task generate --on rtx-3060,cpu:32GiB",
    "measure model --seq 16 --on cpu:1GiB --steps 1",
    "train model --data text.txt --seq 16 --on cpu:1GiB --steps 2 --eval-data text.txt --out new-run",
    "generate model --prompt One --new-tokens 3 --on cpu:1GiB",
    "checkpoint inspect text-run",
    "checkpoint verify text-run",
    "checkpoint convert text-run converted",
    "gate measure.json measure.json",
    "hardware list",
    "hardware detect",
    "models",
]
_DATA_KEYS = ("device_map", "versions", "sources", "calibrated")  # their keys are data, not names


def run(line):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        status = main([*line.split(), "--json"])
    return status, json.loads(out.getvalue() or "null")


def json_keys(value, path=""):
    """The dotted path of every key in a document."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, path)}
    if not isinstance(value, dict) or path.rpartition(".")[2] in _DATA_KEYS or ".gpus" in path:
        return set()
    return {key for name, item in value.items() for key in (f"{path}.{name}", *json_keys(item, f"{path}.{name}"))}


def flags(command=cli, path="shardwise"):
    """Each command's flags and arguments, and whether each takes a value."""
    found = {
        path: {name: not getattr(p, "is_flag", False) for p in command.params for name in p.opts + p.secondary_opts}
    }
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= flags(command.get_command(context, name), f"{path} {name}")
    return found


def exported_names():
    """The names in every module's `__all__`."""
    names = [info.name for info in pkgutil.walk_packages(shardwise.__path__, "shardwise.")]
    safe = [name for name in names if not name.endswith(("__main__", "preload"))]
    modules = map(importlib.import_module, ["shardwise", *safe])
    return {module.__name__: sorted(module.__all__) for module in modules if hasattr(module, "__all__")}


def public_objects():
    """What the two public namespaces offer, and the engine that `parallelize` returns."""
    found = {
        f"{space.__name__}.{name}": getattr(space, name)
        for space in (shardwise, shardwise.checkpoint)
        for name in space.__all__
    }
    engine = shardwise.parallelize("tiny-llama", shardwise.Settings(seq=8), from_scratch=True)
    return {name: value for name, value in found.items() if not inspect.ismodule(value)} | {"engine": engine}


def describe(value):
    """The arguments of a function or class, and those of its own public members."""
    kind = value if inspect.isclass(value) else type(value)
    described = {"arguments": _arguments(value)} if callable(value) else {}
    if inspect.isfunction(value):
        return described
    ours = [vars(base) for base in kind.__mro__ if base.__module__.startswith("shardwise")]
    names = {name for members in (*ours, {} if value is kind else vars(value)) for name in members}
    members = {name: getattr(value, name, None) for name in sorted(names) if not name.startswith("_")}
    described["members"] = {name: _arguments(each) if inspect.isroutine(each) else [] for name, each in members.items()}
    return described | ({"module": kind.__module__} if value is kind else {})


def _arguments(function):
    """As `name`, `name=default` or `*name=default`, where the star marks one that takes only a keyword."""
    spelt = []
    for each in inspect.signature(function).parameters.values():
        star = {each.KEYWORD_ONLY: "*", each.VAR_POSITIONAL: "...", each.VAR_KEYWORD: "*..."}.get(each.kind, "")
        is_plain = not isinstance(each.default, msgspec.Struct) and "<" not in repr(each.default)
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        spelt.append(star + each.name + default)
    return spelt


@contextlib.contextmanager
def inside(folder):
    """Work in `folder`, with no calibration or devices of this machine's user."""
    home = os.environ.get("SHARDWISE_HOME", "")
    os.environ["SHARDWISE_HOME"] = str(folder / "home")
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        os.environ["SHARDWISE_HOME"] = home
