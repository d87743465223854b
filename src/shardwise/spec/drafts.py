"""Tells the working folders of live processes from those that a kill left, by a lock that dies with its holder."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Mark a folder as a live process's. Raises `BlockingIOError` if it is marked already."""
    if sys.platform == "win32":  # there, files that are open cannot be removed
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # some network file systems have no such locks
            pass
        yield
    finally:
        os.close(descriptor)


def is_abandoned(folder: Path) -> bool:
    with suppress(OSError), in_use(folder):
        return True
    return False


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Yield a private temporary folder, after removing those of the same prefix that killed processes left."""
    home = parent or Path(tempfile.gettempdir())
    for leftover in filter(is_abandoned, home.glob(f"{prefix}????????.partial")):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(".partial", prefix, home, ignore_cleanup_errors=True) as name, in_use(Path(name)):
        yield Path(name)
