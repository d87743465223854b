"""Watches this process's resident memory (RSS), and keeps it near what is alive."""

import ctypes
import functools
import sys
import threading
from typing import Any, Self

import psutil

from shardwise.spec.units import KiB

_M_MMAP_THRESHOLD = -3  # from malloc.h
RETURNED_BYTES = 128 * KiB  # glibc's own threshold, which it otherwise raises to 32 MiB as large blocks are freed
SAMPLE_SECONDS = 0.01


@functools.cache
def _glibc() -> Any:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "gnu_get_libc_version") else None


def return_freed_memory() -> None:
    """From now on, have malloc hand large blocks back at once. Left alone, it keeps several times what is alive."""
    if library := _glibc():
        library.mallopt(_M_MMAP_THRESHOLD, RETURNED_BYTES)
        library.malloc_trim(0)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


class RssWatch:
    """An RSS watch samples resident memory while its `with` block runs. A spike between samples can be missed."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardwise-watch", daemon=True)
        self.peak_bytes, self._first_private = self._read()
        self.growth_bytes = 0  # of private memory: libraries' code and mapped weights are left out

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()

    def _read(self) -> tuple[int, int]:
        memory = self._process.memory_info()
        return memory.rss, memory.rss - getattr(memory, "shared", 0)

    def _run(self) -> None:
        last = False
        while not last:
            last = self._done.wait(SAMPLE_SECONDS)
            resident, private = self._read()
            self.peak_bytes = max(self.peak_bytes, resident)
            self.growth_bytes = max(self.growth_bytes, private - self._first_private)
