"""Counts live bytes as stand-in tensors come and go."""

from collections import defaultdict
from operator import sub
from typing import NamedTuple

from shardwise.cost.segments import Kernel
from shardwise.cost.spans import INDEX, ZERO, Bytes, Span

GRADIENTS, ACTIVATIONS, LOGITS = INDEX["gradients"], INDEX["activations"], INDEX["logits"]
CACHE, TEMPORARIES = INDEX["cache"], INDEX["temporaries"]

Bookmark = tuple[int, int, Bytes, int, Bytes, int]


class Interval(NamedTuple):
    span: Span
    accumulating: Span  # the same stretch, had the gradients that it stores existed already
    kernels: tuple[Kernel, ...]


class SimulatedAllocator:
    def __init__(self, block_bytes: int = 1) -> None:
        self.block_bytes = block_bytes  # the allocator rounds up to this
        self.part = ACTIVATIONS  # the part that new tensors count under
        self.interval = 0
        self.releases: dict[int, list[int]] | None = None
        self.live = list(ZERO)
        self.total = 0
        self.largest_bytes = 0  # of one tensor: the real allocator's holes are as large
        self._begin()

    def _begin(self) -> None:
        self.kernels: list[Kernel] = []
        self.start = self.peak = self.other_peak = tuple(self.live)
        self.height = self.other_height = self.total
        self.stored = self.stored_at_peak = 0

    def take(self, part: int, size_bytes: int) -> None:
        self.live[part] += size_bytes
        self.total = total = self.total + size_bytes
        if total > self.height:
            self.height, self.peak = total, tuple(self.live)
        if total - self.stored > self.other_height:
            self.other_height, self.other_peak, self.stored_at_peak = total - self.stored, tuple(self.live), self.stored

    def store_gradient(self, size_bytes: int) -> None:
        self.stored += size_bytes
        self.take(GRADIENTS, size_bytes)

    def bookmark(self) -> Bookmark:
        return len(self.kernels), self.height, self.peak, self.other_height, self.other_peak, self.stored_at_peak

    def rewind(self, bookmark: Bookmark) -> None:
        """Forget the kernels and the peaks since `bookmark`: that work never ran."""
        kernels, self.height, self.peak, self.other_height, self.other_peak, self.stored_at_peak = bookmark
        del self.kernels[kernels:]

    def cut(self) -> Interval:
        """End a stretch and begin the next."""
        live = tuple(self.live)
        interval = Interval(
            Span(self._since(self.peak), self._since(live)),
            Span(self._since(self.other_peak, self.stored_at_peak), self._since(live, self.stored)),
            tuple(self.kernels),
        )
        self.interval += 1
        self._begin()
        return interval

    def _since(self, live: Bytes, stored: int = 0) -> Bytes:
        change = list(map(sub, live, self.start))
        change[GRADIENTS] -= stored
        return tuple(change)

    def begin_release(self) -> None:
        """From here on, charge each free to the stretch that made the tensor."""
        self.releases = defaultdict(lambda: list(ZERO))

    def end_release(self) -> dict[int, Span]:
        releases, self.releases = self.releases or {}, None
        self._begin()
        return {interval: Span(ZERO, tuple(net)) for interval, net in releases.items()}


class Storage:
    """A storage is one allocation, which views share."""

    __slots__ = ("allocator", "interval", "part", "saved", "size_bytes")

    def __init__(self, allocator: SimulatedAllocator, size_bytes: int, part: int) -> None:
        self.allocator, self.part, self.interval, self.saved = allocator, part, allocator.interval, False
        self.size_bytes = size_bytes = size_bytes + -size_bytes % allocator.block_bytes
        allocator.take(part, size_bytes)
        if size_bytes > allocator.largest_bytes:
            allocator.largest_bytes = size_bytes

    def __del__(self) -> None:
        allocator = self.allocator
        allocator.live[self.part] -= self.size_bytes
        allocator.total -= self.size_bytes
        if allocator.releases is not None:
            allocator.releases[self.interval][self.part] -= self.size_bytes

    def hand_over(self) -> int:
        """Stop counting this allocation, because something longer-lived now does, and return its size."""
        self.__del__()
        size_bytes, self.size_bytes = self.size_bytes, 0
        return size_bytes
