"""Says which existing files an output may replace: empty ones, and earlier outputs of the same kind."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike, check_writable, descriptor_of, write_whole
from shardwise.spec.limits import MAX_DOCUMENT_BYTES


class OutputKind(NamedTuple):
    name: str
    matches: Callable[[bytes], bool]


def _document(name: str, *kinds: str) -> OutputKind:
    def matches(data: bytes) -> bool:
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            return False
        return isinstance(value, dict) and value.get("kind") in kinds

    return OutputKind(name, matches)


SERVER_PLAN_KINDS = ("llama.cpp-plan", "vllm-plan")
SERVER_KINDS = (*SERVER_PLAN_KINDS, "server-plan-result", "llama.cpp-prediction", "vllm-prediction")
PLAN = _document("a plan", "training-plan", "generation-plan", "plan-result", *SERVER_PLAN_KINDS, "server-plan-result")
MEASUREMENT = _document("a measurement", "measurement", "tp-measurement")
PAGE = OutputKind("a page that shardwise made", lambda data: b"<footer>Made by shardwise " in data)
GATE_SUMMARY = OutputKind("a summary of the gate", lambda data: data.startswith(b"### Performance gate: "))


def check_output(path: PathLike, kind: OutputKind) -> None:
    """Fail now, before long work, if `path` cannot be written or holds something that must not be replaced."""
    check_writable(path)
    target = Path(path).expanduser()
    if descriptor_of(path) is not None or not target.is_file():
        return
    try:
        with target.open("rb") as file:
            data = file.read(MAX_DOCUMENT_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path} before replacing it: {error.strerror}", "give a new name") from error
    if data.strip() and not kind.matches(data):
        raise InputError(f"{path} would be replaced, and it is not {kind.name}", "give a new name, or delete it first")
    folder = target.resolve().parent
    if target.name == "plan.json" and re.fullmatch(r"step-\d+", folder.name) and (folder / "manifest.json").exists():
        raise InputError(f"{path} is part of a checkpoint, and replacing it would damage that", "give a new name")


def write_output(path: PathLike, kind: OutputKind, text: str) -> None:
    check_output(path, kind)
    write_whole(path, text.encode(errors="replace"))
