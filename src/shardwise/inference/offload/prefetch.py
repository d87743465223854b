"""Prefetches streamed weights by double buffering, in one reused buffer."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from shardwise.inference.offload.weight import SourcedWeight

Tensors = list[torch.Tensor]
Arrival = Callable[[], Tensors]  # waits for a unit that is on its way


class Unit:
    """A unit holds the weights that are streamed together: a block's, or the head's."""

    def __init__(self, name: str, weights: Sequence[SourcedWeight], *, is_head: bool = False) -> None:
        self.name = name
        self.weights = weights
        self.is_head = is_head
        self.size_bytes = sum(weight.size_bytes for weight in weights)


class Feed(Protocol):
    """A feed lends a unit's tensors, which are valid until they are given back."""

    def take(self, unit: Unit) -> Tensors: ...

    def give_back(self, unit: Unit) -> None: ...


class Ring:
    """A ring double-buffers, with a unit at either end: while one runs, the next arrives. A large unit is alone in it.

    What comes next is what came next the last time, so an encoder that runs once is not fetched for every token.
    """

    def __init__(self, sizes: dict[Unit, int], size_bytes: int, start: Callable[[Unit, int], Arrival]) -> None:
        """`start(unit, offset)` begins to bring a unit into the buffer."""
        self._sizes = sizes
        self._size_bytes = size_bytes
        self._start = start
        units = list(sizes)
        self._next = dict(zip(units, units[1:] + units[:1], strict=True))
        self._last = units[-1]
        self._held: dict[Unit, tuple[int, Arrival]] = {}  # in the order of their use

    def take(self, unit: Unit) -> Tensors:
        self._next[self._last], self._last = unit, unit
        while self._held and next(iter(self._held)) is not unit:
            self._held.pop(next(iter(self._held)))[1]()  # a wrong guess may still be writing
        if not self._held:
            self._fetch(unit)
        self._fetch(self._next[unit])
        return self._held[unit][1]()

    def give_back(self, unit: Unit) -> None:
        self._held.pop(unit, None)
        self._fetch(self._next[unit])
        if self._next[unit] in self._held:
            self._fetch(self._next[self._next[unit]])

    def _fetch(self, unit: Unit) -> None:
        """Start on a unit, if there is room for it now."""
        size = self._sizes[unit]
        if unit in self._held or len(self._held) == 2:
            return
        offset = 0
        for other, (taken, _) in self._held.items():
            if size + self._sizes[other] > self._size_bytes:
                return
            offset = 0 if taken else self._size_bytes - size
        self._held[unit] = (offset, self._start(unit, offset))
