"""Reads single experts from their files, on threads of its own."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from shardwise.checkpoint.tensors import raw_bytes
from shardwise.cost.memory.expert_cache import EXPERT_READERS
from shardwise.inference.offload.disk import ReadMode, forced_reading
from shardwise.inference.offload.files import SECTOR_BYTES, Extent, private_memory, round_up, tensor_in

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

    def start(self, extents: Sequence[Extent], out: torch.Tensor) -> Iterator[Future[None]]:
        """Begin to fill `out` with the extents, end to end, and yield each read."""
        flat, done = out.view(-1), 0
        for extent in extents:
            self._watch(extent)
            step = (self._buffer_bytes - 2 * SECTOR_BYTES) // extent.dtype.itemsize
            for start in range(0, extent.count_elements, step):
                part = extent.elements(start, start + step)
                yield self._threads.submit(self._read, part, flat[done : done + part.count_elements])
                done += part.count_elements

    def _watch(self, extent: Extent) -> None:
        is_cold = self.reading == "direct" or not extent.file.is_cached((extent.offset + extent.stop) // 2)
        self.disk_bytes += is_cold * (extent.stop - extent.offset)
        if self._watching and extent in self._seen:
            self._cold_reads = self._cold_reads + 1 if is_cold else 0
            if self._cold_reads == COLD_READS:
                self.reading, self._watching = "direct", False
        self._seen.add(extent)

    def _read(self, part: Extent, out: torch.Tensor) -> None:
        direct = self.reading == "direct"
        if part.dtype == out.dtype and not direct:
            part.file.read(raw_bytes(out), part.offset)
            return
        # A direct read covers whole sectors, and the halves of a fused matrix do not meet at the edge of one.
        if not hasattr(self._local, "buffer"):
            self._local.buffer = private_memory(self._buffer_bytes)
        lead, size_bytes = part.offset % SECTOR_BYTES, part.stop - part.offset
        buffer = memoryview(self._local.buffer)
        part.file.read_sectors(buffer[: round_up(lead + size_bytes, SECTOR_BYTES)], part.offset - lead, direct=direct)
        if part.dtype == out.dtype:  # torch's copy would start a team of threads for each reader
            np.copyto(np.asarray(raw_bytes(out)), np.asarray(buffer[lead : lead + size_bytes]))
            return
        with torch.inference_mode():  # this thread does not share the caller's mode
            out.copy_(tensor_in(self._local.buffer, lead, part.shape, part.dtype))
