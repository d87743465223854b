"""Streams weights from files to RAM, one unit after another, in memory of a fixed size.

No one way of reading wins. Mapping costs no copy, and is best while the page cache holds the streamed bytes. When it
cannot, direct reads that run ahead of the arithmetic are several times as fast.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Literal, NamedTuple, cast, get_args

import psutil
import torch

from shardwise.cost.memory.offload import Staging
from shardwise.inference.offload.files import SECTOR_BYTES, Extent, WeightFile, private_memory, round_up, tensor_in
from shardwise.inference.offload.prefetch import Arrival, Ring, Tensors, Unit
from shardwise.inference.offload.weight import CAST_BYTES, PHASE_BYTES, SourcedWeight
from shardwise.spec.errors import unknown
from shardwise.spec.units import MiB

ReadMode = Literal["mmap", "direct", "buffered"]

READERS = 4  # reads in flight; each has a buffer of CAST_BYTES, within `cost.memory.offload`'s read window
READ_BYTES = 4 * MiB
MAPPED_CAST_BYTES = 4 * MiB  # with a folio on either side, this fills the read window
REGROUP_BYTES_PER_S = 250 * MiB  # huge pages save 0.1 s a GiB in each pass: from here, 40 tokens repay the read
COLD_PASSES = 2  # in a row, mostly from the disk: then the page cache is not keeping the weights


def forced_reading() -> ReadMode | None:
    if (name := os.environ.get("SHARDWISE_READ")) and name not in get_args(ReadMode):
        raise unknown("SHARDWISE_READ value", name, get_args(ReadMode))
    return cast(ReadMode, name) if name else None


def buffer_bytes(sizes: dict[Unit, int], staging: Staging) -> int:
    block = max((size for unit, size in sizes.items() if not unit.is_head), default=0)
    head = max((size for unit, size in sizes.items() if unit.is_head), default=0)
    return staging.size_bytes(block, head)


class FileRange(NamedTuple):
    """A file range is the bytes of a file from `start` up to `stop`."""

    file: WeightFile
    start: int
    stop: int


def _extent(weight: SourcedWeight) -> Extent:
    assert isinstance(weight.source, Extent)
    return weight.source


def _is_cast(weight: SourcedWeight) -> bool:
    return _extent(weight).dtype != weight.dtype


def _runs(unit: Unit, *, casts_too: bool = False) -> list[FileRange]:
    """Return the runs of whole sectors that hold a unit's uncast weights. Neighbours in a file share a run."""
    runs: list[FileRange] = []
    extents = [_extent(weight) for weight in unit.weights if casts_too or not _is_cast(weight)]
    for extent in sorted(extents, key=lambda extent: (extent.file.path, extent.offset)):
        start, stop = extent.offset - extent.offset % SECTOR_BYTES, round_up(extent.stop, SECTOR_BYTES)
        if runs and runs[-1].file is extent.file and start <= runs[-1].stop:
            runs[-1] = runs[-1]._replace(stop=max(stop, runs[-1].stop))
        else:
            runs.append(FileRange(extent.file, start, stop))
    return runs


def _cast_bytes(unit: Unit) -> int:
    return sum(round_up(weight.size_bytes, PHASE_BYTES) for weight in unit.weights if _is_cast(weight))


def _parts(weight: SourcedWeight, out: torch.Tensor, size_bytes: int) -> Iterator[tuple[Extent, torch.Tensor]]:
    """Yield a weight as stored, in stretches of `size_bytes`, each with its place in `out`."""
    extent, flat = _extent(weight), out.view(-1)
    step = size_bytes // extent.dtype.itemsize
    for start in range(0, extent.count_elements, step):
        yield extent.elements(start, start + step), flat[start : start + step]


class MappedFeed:
    """A mapped feed lends views of mapped files, and maps them out after use.

    Weights of another dtype are cast into one buffer. Pages are left to fault in, which all compute threads do at
    once: that is faster than populating them beforehand.
    """

    def __init__(self, units: Sequence[Unit], staging: Staging) -> None:
        # Nothing is fetched ahead here, so the room for that keeps a block for good.
        sizes = {unit: unit.size_bytes for unit in units}
        spare = buffer_bytes(sizes, staging) - max(sizes.values())
        self._kept = next((unit for unit in units if unit.size_bytes <= spare), None)
        self._kept_tensors = [weight.load(torch.device("cpu")) for weight in self._kept.weights] if self._kept else []
        self._memory = private_memory(max(map(_cast_bytes, units)))
        self.size_bytes = max(sizes.values()) + (sizes[self._kept] if self._kept else 0)
        self._runs = {unit: _runs(unit) for unit in units}
        self._casts: dict[Unit, list[tuple[Extent, torch.Tensor, torch.Tensor]]] = {unit: [] for unit in units}
        self._tensors = {unit: list(self._views(unit)) for unit in units}
        for run in (run for unit in units for run in _runs(unit, casts_too=True)):
            if (rate := run.file.regroup(run.start, run.stop)) is not None and rate < REGROUP_BYTES_PER_S:
                break

    def _views(self, unit: Unit) -> Iterator[torch.Tensor]:
        offset = 0
        for weight in unit.weights:
            if not _is_cast(weight):
                yield _mapped(_extent(weight))
                continue
            yield (out := tensor_in(self._memory, offset, weight.shape, weight.dtype))
            offset += round_up(weight.size_bytes, PHASE_BYTES)
            self._casts[unit] += [(part, _mapped(part), to) for part, to in _parts(weight, out, MAPPED_CAST_BYTES)]

    def take(self, unit: Unit) -> Tensors:
        if unit is self._kept:
            return self._kept_tensors
        for part, stored, out in self._casts[unit]:
            out.copy_(stored)
            part.file.map_out(part.offset, part.stop)
        return self._tensors[unit]

    def give_back(self, unit: Unit) -> None:
        for run in self._runs[unit]:
            run.file.map_out(run.start, run.stop)


def _mapped(extent: Extent) -> torch.Tensor:
    assert extent.file.mapping is not None
    return tensor_in(extent.file.mapping, extent.offset, extent.shape, extent.dtype)


class ReadFeed:
    """A read feed prefetches units into a ring, on threads of its own."""

    def __init__(self, units: Sequence[Unit], staging: Staging, *, direct: bool) -> None:
        sizes = {
            unit: sum(run.stop - run.start for run in _runs(unit)) + round_up(_cast_bytes(unit), SECTOR_BYTES)
            for unit in units
        }
        self.size_bytes = buffer_bytes(sizes, staging)
        self.memory = private_memory(self.size_bytes)
        self.direct = direct
        self._readers = ThreadPoolExecutor(READERS, thread_name_prefix="shardwise-read")
        self._local = threading.local()
        self._laid_out: dict[tuple[Unit, int], tuple[Tensors, list[Callable[[], None]]]] = {}
        ring = Ring(sizes, len(self.memory), self._start)
        self.take, self.give_back = ring.take, ring.give_back

    def _start(self, unit: Unit, offset: int) -> Arrival:
        if (unit, offset) not in self._laid_out:
            self._laid_out[unit, offset] = self._lay_out(unit, offset)
        tensors, jobs = self._laid_out[unit, offset]
        reads = [self._readers.submit(job) for job in jobs]

        def arrive() -> Tensors:
            wait(reads)
            for read in reads:
                read.result()
            return tensors

        return arrive

    def _lay_out(self, unit: Unit, offset: int) -> tuple[Tensors, list[Callable[[], None]]]:
        """Return a unit's tensors when it lies at `offset`, and the reads that fill them."""
        jobs: list[Callable[[], None]] = []
        shifts: dict[FileRange, int] = {}
        for run in _runs(unit):
            shifts[run] = shift = offset - run.start
            for start in range(run.start, run.stop, READ_BYTES):
                target = memoryview(self.memory)[start + shift : min(start + READ_BYTES, run.stop) + shift]
                jobs.append(partial(self._read, run.file, target, start))
            offset += run.stop - run.start
        tensors = []
        for weight in unit.weights:
            extent = _extent(weight)
            if _is_cast(weight):
                tensors.append(tensor_in(self.memory, offset, weight.shape, weight.dtype))
                offset += round_up(weight.size_bytes, PHASE_BYTES)
                jobs += [partial(self._read_and_cast, *part) for part in _parts(weight, tensors[-1], CAST_BYTES)]
            else:
                run = next(run for run in shifts if run.file is extent.file and run.start <= extent.offset < run.stop)
                tensors.append(tensor_in(self.memory, extent.offset + shifts[run], weight.shape, weight.dtype))
        return tensors, jobs

    def _read(self, file: WeightFile, target: memoryview, offset: int) -> None:
        file.read_sectors(target, offset, direct=self.direct)

    def _read_and_cast(self, part: Extent, out: torch.Tensor) -> None:
        if not hasattr(self._local, "buffer"):
            self._local.buffer = private_memory(CAST_BYTES + 2 * SECTOR_BYTES)
        lead = part.offset % SECTOR_BYTES
        start = part.offset - lead
        self._read(part.file, memoryview(self._local.buffer)[: round_up(part.stop, SECTOR_BYTES) - start], start)
        with torch.inference_mode():  # this thread does not share the caller's mode
            out.copy_(tensor_in(self._local.buffer, lead, part.shape, part.dtype))


class DiskFeed:
    """A disk feed starts in the given read mode, and turns to direct reads if the page cache keeps missing."""

    def __init__(
        self, units: Sequence[Unit], staging: Staging, reading: ReadMode, others: Callable[[], int] = lambda: 0
    ) -> None:
        """`others` counts the bytes that other readers took from the disk, which say nothing of this feed's."""
        self._units, self._staging, self._others = units, staging, others
        self._files = {unit: {_extent(weight).file for weight in unit.weights} for unit in units}
        if reading == "mmap" and not all(file.mapping for files in self._files.values() for file in files):
            reading = "buffered"
        self.reading = reading
        self.feed: MappedFeed | ReadFeed = (
            MappedFeed(units, staging) if reading == "mmap" else ReadFeed(units, staging, direct=reading == "direct")
        )
        self._watching = reading != "direct" and not forced_reading()
        self._stored = {unit: sum(_extent(w).stop - _extent(w).offset for w in unit.weights) for unit in units}
        self._asked_bytes, self._cold_passes, self._disk_bytes = 0, 0, _bytes_from_disk() - others()

    def take(self, unit: Unit) -> Tensors:
        for file in self._files[unit]:
            file.check()
        if self.reading == "direct" and isinstance(self.feed, MappedFeed):
            del self.feed  # first, so that the two are never in memory together
            self.feed = ReadFeed(self._units, self._staging, direct=True)
        return self.feed.take(unit)

    def give_back(self, unit: Unit) -> None:
        self.feed.give_back(unit)
        self._asked_bytes += self._stored[unit]
        if self._watching and unit is self._units[-1]:
            self._judge_pass()

    def _judge_pass(self) -> None:
        before, self._disk_bytes = self._disk_bytes, _bytes_from_disk() - self._others()
        cold = self._disk_bytes - before > self._asked_bytes / 2
        self._asked_bytes, self._cold_passes = 0, self._cold_passes + 1 if cold else 0
        if self._cold_passes < COLD_PASSES:
            return
        self.reading, self._watching = "direct", False
        if isinstance(self.feed, ReadFeed):
            self.feed.direct = True


def _bytes_from_disk() -> int:
    """Return the bytes of this process's reads that missed the page cache, or 0 if the system does not say."""
    try:
        return int(psutil.Process().io_counters().read_bytes)
    except (AttributeError, OSError, psutil.Error, ValueError):
        return 0
