"""Uploads weights from RAM or disk to a GPU, by pinned memory and copies on a side stream that overlap compute."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from shardwise.console import warn
from shardwise.cost.memory.offload import Staging
from shardwise.inference.offload.disk import DiskFeed, ReadFeed, buffer_bytes
from shardwise.inference.offload.files import private_memory, round_up, tensor_in
from shardwise.inference.offload.prefetch import Arrival, Ring, Tensors, Unit

ALIGN_BYTES = 512  # as CUDA's caching allocator aligns: cuBLAS picks its kernel by alignment


class Link:
    """A link holds one GPU's copy stream, and orders it against the compute stream by CUDA events."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._pinnable = True

    def allocate(self, size_bytes: int) -> torch.Tensor:
        buffer = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        buffer.record_stream(self._stream)  # so that it is not reused under a copy that is still running
        return buffer

    def pin(self, memory: mmap.mmap) -> None:
        """Lock pages in place. `pin_memory()` would copy them, into a block rounded up to a power of two."""
        if not self._pinnable:
            return
        address = tensor_in(memory, 0, (1,), torch.uint8).data_ptr()
        with torch.cuda.device(self.device):
            self._pinnable = int(torch.cuda.cudart().cudaHostRegister(address, len(memory), 0)) == 0
        if self._pinnable:
            weakref.finalize(self, _unpin, self._stream, memory, address).atexit = False
            return
        warn("the system refused to pin more memory, so copies to the GPU will be slower")
        with contextlib.suppress(RuntimeError):  # CUDA reports the refusal once more, at the next kernel
            torch.ones(1, device=self.device)

    def computed(self) -> Any:
        """Record an event that passes once the compute queued so far is done."""
        return torch.cuda.current_stream(self.device).record_event()

    def copy(self, sources: Tensors, targets: Tensors, *, after: Any) -> Any:
        """Queue copies behind an event. Returns the event that follows them."""
        with torch.cuda.stream(self._stream), torch.inference_mode():
            self._stream.wait_event(after)
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
            return self._stream.record_event()

    def compute_after(self, event: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)


def _unpin(stream: torch.cuda.Stream, memory: mmap.mmap, address: int) -> None:
    """Unpin pages once their copies are done. It takes `memory` so that they stay mapped until now."""
    stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)


def _offsets(unit: Unit) -> list[int]:
    """Return where each weight starts, and then where the unit ends."""
    offsets = [0]
    for weight in unit.weights:
        offsets.append(offsets[-1] + round_up(weight.size_bytes, ALIGN_BYTES))
    return offsets


class UploadFeed:
    """An upload feed prefetches units into a ring on the GPU: from RAM after `hold`, and otherwise through `disk`."""

    def __init__(self, units: Sequence[Unit], staging: Staging, link: Link, disk: DiskFeed | None) -> None:
        sizes = {unit: _offsets(unit)[-1] for unit in units}
        self._link = link
        self._buffer = link.allocate(buffer_bytes(sizes, staging))
        self._disk = disk
        if disk and isinstance(disk.feed, ReadFeed):
            link.pin(disk.feed.memory)
        self._carrier = ThreadPoolExecutor(1, thread_name_prefix="shardwise-upload")
        self._in_ram: dict[Unit, Tensors] = {}
        self._views: dict[tuple[Unit, int], Tensors] = {}
        ring = Ring(sizes, len(self._buffer), self._start)
        self.take, self.give_back = ring.take, ring.give_back

    def hold(self, unit: Unit) -> Tensors:
        """Read a unit into pinned RAM."""
        offsets = _offsets(unit)
        memory = private_memory(offsets[-1])
        held = [tensor_in(memory, at, w.shape, w.dtype) for w, at in zip(unit.weights, offsets, strict=False)]
        for weight, tensor in zip(unit.weights, held, strict=True):
            weight.read_into(tensor)
        self._link.pin(memory)
        self._in_ram[unit] = held
        return held

    def _start(self, unit: Unit, offset: int) -> Arrival:
        if (unit, offset) not in self._views:
            self._views[unit, offset] = [
                self._buffer[offset + at : offset + at + weight.size_bytes].view(weight.dtype).view(weight.shape)
                for weight, at in zip(unit.weights, _offsets(unit), strict=False)
            ]
        targets = self._views[unit, offset]
        free = self._link.computed()  # the unit that lay here has been queued, but may not have run
        copied = self._link.copy(self._in_ram[unit], targets, after=free) if unit in self._in_ram else None
        carried = None if copied is not None else self._carrier.submit(self._carry, unit, targets, free)

        def arrive() -> Tensors:
            self._link.compute_after(carried.result() if carried else copied)
            return targets

        return arrive

    def _carry(self, unit: Unit, targets: Tensors, free: Any) -> Any:
        assert self._disk is not None
        try:
            copied = self._link.copy(self._disk.take(unit), targets, after=free)
            copied.synchronize()  # only then may the next read overwrite the source
        finally:
            self._disk.give_back(unit)
        return copied
