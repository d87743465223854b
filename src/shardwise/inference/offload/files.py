"""Reads weights where they lie: through a mapping, through the page cache, or past it."""

import contextlib
import errno
import functools
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from shardwise.spec.errors import RunError
from shardwise.spec.units import MiB

SECTOR_BYTES = 4096  # direct reads start, end and land on multiples of this
FOLIO_BYTES = 2 * MiB  # Linux may map this much of a file around a page that is touched
_MADV_POPULATE_WRITE = 23  # Linux 5.14; Python has no name for it


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def private_memory(size_bytes: int) -> mmap.mmap:
    """Allocate page-aligned memory outside malloc, resident from the start. It returns to the system when dropped."""
    if sys.platform != "linux":
        return mmap.mmap(-1, max(size_bytes, 1))
    memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # huge pages make direct reads cheaper, where the kernel has them
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(_MADV_POPULATE_WRITE)
    return memory


def tensor_in(memory: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)


class WeightFile:
    """A weight file is held open, so that deleting or replacing it does not disturb a loaded model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptors = [os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))]
        self._stamp = self._stamp_now()
        self._lock = threading.Lock()

    def __del__(self) -> None:
        for descriptor in getattr(self, "_descriptors", ()):
            os.close(descriptor)

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptors[0])
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        """Raise if the file changed: rewritten, it would give other weights, and cut, end the process with SIGBUS."""
        if self._stamp_now() != self._stamp:
            raise self._changed()

    def _changed(self) -> RunError:
        return RunError(f"{self.path} changed while the model was streaming from it", "load the model again")

    @functools.cached_property
    def mapping(self) -> mmap.mmap | None:
        """Map the whole file, or return None where mapped pages could not be given back one piece at a time."""
        if sys.platform != "linux":
            return None
        try:
            mapping = mmap.mmap(self._descriptors[0], 0, access=mmap.ACCESS_COPY)
        except OSError:
            return None
        with contextlib.suppress(OSError):  # what is first read through it then maps 512 pages at a time
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping

    def map_out(self, start: int, stop: int) -> None:
        """Give mapped pages back. They stay in the page cache."""
        assert self.mapping is not None
        start -= start % FOLIO_BYTES
        self.mapping.madvise(mmap.MADV_DONTNEED, start, round_up(stop, FOLIO_BYTES) - start)

    def regroup(self, start: int, stop: int) -> float | None:
        """Have the page cache hold a stretch in huge pages, by reading it again. Gives the rate, or None if it did not.

        A file that was written in small pieces is cached in small pages. Mapping those in and out took longer than
        the arithmetic on them, on every pass.
        """
        assert self.mapping is not None
        folios = range(round_up(start, FOLIO_BYTES), stop - FOLIO_BYTES + 1, FOLIO_BYTES)
        if not folios or self._is_huge(sample := folios[len(folios) // 2]):
            return None
        try:
            os.fdatasync(self._descriptors[0])  # pages that are not on disk yet cannot be dropped
            os.posix_fadvise(self._descriptors[0], sample, FOLIO_BYTES, os.POSIX_FADV_DONTNEED)
            if not self._is_huge(sample):  # the file system has no such pages
                return None
            began = time.perf_counter()
            os.posix_fadvise(self._descriptors[0], folios[0], len(folios) * FOLIO_BYTES, os.POSIX_FADV_DONTNEED)
        except OSError:
            return None
        for folio in folios:
            self._is_huge(folio)
        return len(folios) * FOLIO_BYTES / (time.perf_counter() - began)

    def _is_huge(self, folio: int) -> bool:
        """Say whether one page fault maps the whole folio. This reads it if it is not cached."""
        import resource

        assert self.mapping is not None
        self.mapping[folio]
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        self.mapping[folio + FOLIO_BYTES // 2]
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
        self.map_out(folio, folio + FOLIO_BYTES)
        return not faults

    def expect_random_reads(self) -> None:
        """Keep the system from reading ahead, into what nobody has asked for."""
        with contextlib.suppress(AttributeError, OSError):
            os.posix_fadvise(self._descriptors[0], 0, 0, os.POSIX_FADV_RANDOM)

    def is_cached(self, offset: int) -> bool:
        """Say whether the page cache holds a byte. It is taken to, where the system does not tell."""
        try:
            os.preadv(self._descriptors[0], [bytearray(1)], offset, os.RWF_NOWAIT)
        except (AttributeError, OSError) as error:
            return not isinstance(error, BlockingIOError)
        return True

    def read(self, target: memoryview, offset: int) -> None:
        """Fill `target`, through the page cache."""
        done = 0
        while done < len(target):
            if hasattr(os, "preadv"):
                count = os.preadv(self._descriptors[0], [target[done:]], offset + done)
            else:
                with self._lock, open(self._descriptors[0], "rb", buffering=0, closefd=False) as file:
                    file.seek(offset + done)
                    count = file.readinto(target[done:])
            if not count:
                raise self._changed()
            done += count

    def read_sectors(self, target: memoryview, offset: int, *, direct: bool) -> None:
        """Fill `target`, as far as the file goes. Both start on a sector; `direct` asks to pass the page cache by."""
        wanted = min(len(target), self._stamp[0] - offset)
        done = 0
        if direct and (descriptor := self._direct) is not None:
            try:
                done = os.preadv(descriptor, [target], offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise RunError(f"cannot read {self.path}: {error.strerror}") from error
                self._direct = None  # the file system took the flag, but not the read
        self.read(target[done:wanted], offset + done)

    @functools.cached_property
    def _direct(self) -> int | None:
        """Open the same file once more for direct reads, or return None where the system or file system has none."""
        try:
            descriptor = os.open(f"/proc/self/fd/{self._descriptors[0]}", os.O_RDONLY | os.O_DIRECT)
        except (AttributeError, OSError):
            return None
        self._descriptors.append(descriptor)
        return descriptor


OpenFile = Callable[[Path], WeightFile]


class Extent(NamedTuple):
    """An extent is a tensor that lies in a file as plain, contiguous bytes."""

    file: WeightFile
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def count_elements(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> int:
        return self.offset + self.count_elements * self.dtype.itemsize

    def elements(self, start: int, stop: int) -> "Extent":
        """Return a stretch of the flattened tensor."""
        count = min(stop, self.count_elements) - start
        return self._replace(offset=self.offset + start * self.dtype.itemsize, shape=(count,))

    def rows(self, start: int, stop: int) -> "Extent":
        width = math.prod(self.shape[1:])
        stop = min(stop, self.shape[0])
        return self.elements(start * width, stop * width)._replace(shape=(stop - start, *self.shape[1:]))
