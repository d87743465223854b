"""Writes folders atomically, so that each is whole or absent: written aside, flushed to disk, then renamed."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from shardwise.spec.drafts import in_use, is_abandoned
from shardwise.spec.errors import InputError, RunError
from shardwise.spec.units import format_bytes

_LEFTOVER = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.partial")


def draft_path(destination: Path) -> Path:
    """Return a hidden name beside `destination`, which no reader looks at."""
    return destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.partial")


def leftovers(folder: Path, name: str | None = None) -> list[Path]:
    """List what killed saves and removals left in `folder`: all of it, or what was meant for `name`.

    A step's draft has many writers, so only the lock on its run says whether it is live.
    """
    matches = ((path, _LEFTOVER.fullmatch(path.name)) for path in sorted(folder.iterdir()))
    return [path for path, match in matches if match and name in (None, match["name"]) and is_abandoned(path)]


def clear_leftovers(folder: Path, name: str | None = None) -> None:
    for path in leftovers(folder, name) if os.access(folder, os.R_OK | os.W_OK) else ():
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a draft folder, which becomes `destination` on success. That must be absent or an empty folder."""
    clear_leftovers(destination.parent, destination.name)
    with _drafted(destination, destination) as draft:
        yield draft
        publish(draft, destination)


@contextmanager
def _drafted(destination: Path, shown_as: Path) -> Iterator[Path]:
    """Yield a draft folder beside `destination`, and remove what is left of it afterwards."""
    draft = draft_path(destination)
    try:
        draft.mkdir(parents=True)
        with in_use(draft):
            yield draft
    except OSError as error:
        raise write_error(shown_as, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, destination: Path) -> None:
    for path in [*draft.rglob("*"), draft]:
        flush(path)
    draft.rename(destination)
    flush(destination.parent)


def discard(folder: Path) -> None:
    """Remove a folder, so that a kill leaves it whole or as a leftover. Of a link, only the link goes."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder.rename(draft_path(folder)), ignore_errors=True)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such call
            raise
    finally:
        os.close(descriptor)


def write_behind(stream: IO[bytes], count: int) -> None:
    """Have the disk start on the last `count` bytes now, so that little is left for `flush` to wait for."""
    if hasattr(os, "posix_fadvise") and count:
        with suppress(OSError):  # only advice
            os.posix_fadvise(stream.fileno(), stream.tell() - count, count, os.POSIX_FADV_DONTNEED)


def write_error(destination: Path, error: OSError) -> RunError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(
            f"cannot write {destination}: the disk is full ({error.strerror})",
            "what was there before is unharmed; free some space, or write to another disk",
        )
    return RunError(f"cannot write {destination}: {error.strerror or error}", "what was there before is unharmed")


@contextmanager
def filling(folder: Path, needed_bytes: int) -> Iterator[Path]:
    """Yield a draft folder for `move_in`, on the same disk as `folder`, which may exist."""
    destination = folder / "output" if folder.is_dir() else folder
    nearest = next(parent for parent in destination.absolute().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {folder}", "give a place that you can write to")
    for attempt in {folder, destination}:  # one that was killed may have begun before the folder was made
        clear_leftovers(attempt.parent, attempt.name)
    if (free := shutil.disk_usage(nearest).free) < needed_bytes:
        raise RunError(
            f"cannot write {folder}: the disk is too full, "
            f"with {format_bytes(free)} free and {format_bytes(needed_bytes)} needed",
            "free some space, or write to another disk",
        )
    with _drafted(destination, folder) as draft:
        yield draft


def move_in(draft: Path, folder: Path, *, last: Sequence[str] = (), durable: bool = True) -> None:
    """Publish a draft from `filling`. Into a folder that exists, files go one by one; readers look for `last`."""
    if draft.parent != folder:
        (publish if durable else os.rename)(draft, folder)
        return
    if durable:
        for path in draft.rglob("*"):
            flush(path)
    order = {name: place for place, name in enumerate(last, 1)}
    for path in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: order.get(path.name, 0)):
        target = folder / path.relative_to(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    if durable:
        flush(folder)
