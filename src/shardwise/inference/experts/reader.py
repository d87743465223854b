"""Reads single experts from their files, on threads of its own."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from shardwise.cost.memory.expert_cache import EXPERT_READERS
from shardwise.inference.offload.disk import READ_BYTES, ReadMode, forced_reading
from shardwise.inference.offload.files import SECTOR_BYTES, Extent, private_memory, round_up

COLD_READS = 8  # in a row, of what was read before and has left the page cache: then that is not keeping the experts


class ExpertReader:
    """An expert reader goes through the page cache while that keeps what was read, and otherwise past it.

    Nothing is mapped: a page fault reads and maps megabytes around itself, which would be other experts.
    """

    def __init__(self, reading: ReadMode, window_bytes: int) -> None:
        self.reading: ReadMode = "direct" if reading == "direct" else "buffered"
        self.disk_bytes = 0  # of its reads, those that the page cache did not serve
        self._buffer_bytes = window_bytes // EXPERT_READERS
        self._threads = ThreadPoolExecutor(EXPERT_READERS, thread_name_prefix="shardwise-experts")
        self._local = threading.local()
        self._watching = not forced_reading()
        self._seen: set[Extent] = set()
        self._cold_reads = 0

    def start(self, extents: Sequence[Extent], out: memoryview, dtype: torch.dtype) -> Iterator[Future[None]]:
        """Begin to fill `out` with the extents, end to end and in `dtype`, and yield each thread's part of that."""
        for file in {extent.file for extent in extents}:
            file.check()
        for extent in extents:
            self._watch(extent)
            step = READ_BYTES // extent.dtype.itemsize
            for start in range(0, extent.count_elements, step):
                part = extent.elements(start, start + step)
                size_bytes = part.count_elements * dtype.itemsize
                yield self._threads.submit(self._read, part, out[:size_bytes], dtype)
                out = out[size_bytes:]

    def _watch(self, extent: Extent) -> None:
        is_cold = self.reading == "direct" or not extent.file.is_cached((extent.offset + extent.stop) // 2)
        self.disk_bytes += is_cold * (extent.stop - extent.offset)
        if self._watching and extent in self._seen:
            self._cold_reads = self._cold_reads + 1 if is_cold else 0
            if self._cold_reads == COLD_READS:
                self.reading, self._watching = "direct", False
        self._seen.add(extent)

    def _read(self, part: Extent, out: memoryview, dtype: torch.dtype) -> None:
        direct = self.reading == "direct"
        if part.dtype == dtype and not direct:
            part.file.read(out, part.offset)
            return
        # A direct read covers whole sectors, and the halves of a fused matrix do not meet at the edge of one.
        if not hasattr(self._local, "buffer"):
            self._local.buffer = memoryview(private_memory(self._buffer_bytes))
        buffer, stored_size = self._local.buffer, part.dtype.itemsize
        step = (len(buffer) - 2 * SECTOR_BYTES) // stored_size
        for start in range(0, part.count_elements, step):
            count, offset = min(step, part.count_elements - start), part.offset + start * stored_size
            lead = offset % SECTOR_BYTES
            stop = lead + count * stored_size
            part.file.read_sectors(buffer[: round_up(stop, SECTOR_BYTES)], offset - lead, direct=direct)
            stored, target = buffer[lead:stop], out[start * dtype.itemsize : (start + count) * dtype.itemsize]
            if part.dtype == dtype:  # torch's copy would start a team of threads for each reader
                np.copyto(np.asarray(target), np.asarray(stored))
            else:
                torch.frombuffer(target, dtype=dtype).copy_(torch.frombuffer(stored, dtype=part.dtype))
