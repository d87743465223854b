"""Reads users' JSON files and writes ours, with errors that name the file."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise.spec.errors import InputError
from shardwise.spec.streams import READER_GONE
from shardwise.spec.units import format_bytes

PathLike = str | os.PathLike[str]
LFS_POINTER = b"version https://git-lfs"  # how the file begins that a clone without Git LFS leaves


def read_json(path: PathLike, what: str, *, limit_bytes: int) -> dict[str, Any]:
    """Read one JSON object, in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    if not isinstance(value := _read_value(path, what, limit_bytes, json.loads), dict):
        raise InputError(f"the {what} {path} holds a JSON {type(value).__name__}", "it must be one object: {...}")
    return value


def read_json_values(path: PathLike, what: str, *, limit_bytes: int) -> list[Any]:
    """Read the JSON values that follow one another in a file, as in JSON Lines. An array gives its items."""
    values: list[Any] = _read_value(path, what, limit_bytes, _values_in)
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _values_in(data: bytes) -> list[Any]:
    text, values, end = data.decode(json.detect_encoding(data)).rstrip(), list[Any](), 0
    while not values or end < len(text):
        while text[end : end + 1].isspace():
            end += 1
        value, end = json.JSONDecoder().raw_decode(text, end)
        values.append(value)
    return values


def read_limited(path: PathLike, what: str, *, limit_bytes: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limit_bytes + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else str(error)
        raise InputError(f"cannot read the {what} {path}: {reason}", f"give the path of a {what}") from error
    if len(data) > limit_bytes:
        raise InputError(
            f"{path} is larger than {format_bytes(limit_bytes)}, the limit for a {what}",
            f"check that this is the {what}, not weights or data",
        )
    refuse_lfs_pointer(path, data, what)
    return data


def _read_value(path: PathLike, what: str, limit_bytes: int, parse: Callable[[bytes], Any]) -> Any:
    data = read_limited(path, what, limit_bytes=limit_bytes)
    try:
        return parse(data)
    except json.JSONDecodeError as error:
        raise InputError(f"the {what} {path} {_fault(error)}", "mend it there, or fetch or save it again") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the {what} {path} is not JSON text ({error})", "save it as JSON in UTF-8") from error


def refuse_lfs_pointer(path: PathLike, start: bytes, what: str) -> None:
    if start.startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the {what} itself", "run `git lfs pull` in its repository")


def _fault(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return "is empty"
    place = f"line {error.lineno}, column {error.colno}"
    if text.startswith("{") and text.count("{") > text.count("}"):
        return f"is cut short: its JSON stops at {place}"
    return f"is not valid JSON: {error.msg.lower()} at {place}"


def descriptor_of(path: PathLike) -> int | None:
    """Return the descriptor that a name such as `/dev/stdout` stands for."""
    if numbered := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", os.fspath(path)):
        return int(numbered[1])
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(os.fspath(path))


def check_writable(path: PathLike) -> None:
    """Fail now, before long work, if `write_whole` would fail on this path later."""
    if descriptor_of(path) in (1, 2):
        return
    target = Path(path).expanduser().absolute()
    parent = next(folder for folder in target.parents if folder.exists())
    if target.is_dir() or not parent.is_dir() or not os.access(target if target.exists() else parent, os.W_OK):
        raise InputError(f"cannot write {path}", "give a file name in a folder that you can write to")


def write_whole(path: PathLike, data: bytes) -> None:
    """Write beside `path` and rename, so that a failure leaves the old file as it was."""
    target = Path(path).expanduser()
    try:
        if (descriptor := descriptor_of(path)) is not None:  # the shell may have opened a file there, to append to
            _write_descriptor(descriptor, data)
            return
        if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
            target.write_bytes(data)
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_drafts(target)
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "give another path") from error


def _write_descriptor(descriptor: int, data: bytes) -> None:
    try:
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
    except OSError as error:
        if descriptor not in (1, 2) or error.errno not in READER_GONE:
            raise


def _clear_drafts(target: Path) -> None:
    """Remove the drafts of `target` whose processes were killed."""
    for draft in target.parent.glob(".*.tmp"):
        if named := re.fullmatch(rf"\.{re.escape(target.name)}\.([0-9]{{1,9}})\.tmp", draft.name):
            import psutil

            if not psutil.pid_exists(int(named[1])):
                with suppress(OSError):  # it may be another user's
                    draft.unlink()
