"""Records the lifetime of every storage in a trace, and the peaks that follow from it."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise.meter.tensors import local_tensors
from shardwise.spec.prediction import Part
from shardwise.tracing.dispatch.torch_private import storage_id

FOREVER = 2**62


@dataclass(slots=True, eq=False)
class Allocation:
    """An allocation records one storage's size and lifetime. Times are counted in allocations."""

    size_bytes: int
    born: int
    phase: str
    width: int = 0  # the last dimension of the tensor that it was made for
    part: Part | None = None
    recomputed: bool = False
    died: int = FOREVER  # the first time at which it is gone


class HighWater(NamedTuple):
    live_bytes: int
    time: int


class AllocationLog:
    def __init__(self) -> None:
        self.live_bytes = 0
        self.phase = ""
        self.recomputing = False
        self.entries: list[Allocation] = []  # an entry's place here is its time of birth
        # The most that was alive, by phase and by what allocated. Equal calls in different layers share a site.
        self.highs: dict[tuple[str, Hashable], HighWater] = {}
        self._alive: dict[int, Allocation] = {}
        self._watches: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def entry_of(self, storage: torch.UntypedStorage) -> Allocation | None:
        return self._alive.get(storage_id(storage))

    def follow(self, storage: torch.UntypedStorage, size_bytes: int, width: int = 0) -> Allocation:
        """Count `storage` from now until it dies. For one that is followed already, this is a resize."""
        key = storage_id(storage)
        if key in self._alive:
            self.free(self._alive[key])
        else:
            self._watches[key] = weakref.ref(storage, lambda _: self._forget(key))
        entry = self._alive[key] = self.allocate(size_bytes)
        entry.width = width
        return entry

    def allocate(self, size_bytes: int) -> Allocation:
        entry = Allocation(size_bytes, len(self.entries), self.phase, recomputed=self.recomputing)
        self.entries.append(entry)
        self.live_bytes += size_bytes
        return entry

    def free(self, entry: Allocation) -> None:
        if entry.died == FOREVER:
            entry.died = len(self.entries)
            self.live_bytes -= entry.size_bytes

    def now(self) -> HighWater:
        return HighWater(self.live_bytes, len(self.entries) - 1)

    def reach(self, site: Hashable, high: HighWater) -> None:
        key = self.phase, site
        if key not in self.highs or high.live_bytes > self.highs[key].live_bytes:
            self.highs[key] = high

    def begin(self, phase: str) -> None:
        self.phase = phase
        self.free(self.allocate(0))  # a moment of its own, after the frees that came before
        self.reach("start", self.now())

    def label(self, tensors: Iterable[torch.Tensor], part: Part) -> int:
        """Name the part that `tensors` belong to, unless they have one. Returns the bytes that they hold in it."""
        storages = (local.untyped_storage() for tensor in tensors for local in local_tensors(tensor))
        entries = {entry for storage in storages if (entry := self.entry_of(storage))}
        for entry in entries:
            entry.part = entry.part or part
        return sum(entry.size_bytes for entry in entries if entry.part == part)

    def disown(self, tensors: Iterable[torch.Tensor]) -> None:
        """Stop counting `tensors`, which a real run keeps off the device."""
        for key in {storage_id(local.untyped_storage()) for tensor in tensors for local in local_tensors(tensor)}:
            if key in self._alive:
                self._forget(key)

    def alive_at(self, time: int) -> list[Allocation]:
        return [entry for entry in self.entries[: time + 1] if entry.died > time]

    def close(self) -> None:
        """Stop following: what is alive now counts as alive for ever."""
        self._watches.clear()
        self._alive.clear()

    def _forget(self, key: int) -> None:
        del self._watches[key]
        self.free(self._alive.pop(key))
