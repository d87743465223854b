"""Keeps the most used experts in slots of a fixed size, in RAM or on a GPU, and brings in the others when picked.

A cache serves one of the experts' two matrices, as a pass multiplies by all of the first before any of the second.
"""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch

from shardwise.cost.memory.expert_cache import MOST_IN_FLIGHT
from shardwise.inference.experts.reader import ExpertReader
from shardwise.inference.experts.slots import Picks, SlotTable
from shardwise.inference.experts.stack import ExpertStack
from shardwise.inference.offload.files import private_memory, round_up, tensor_in
from shardwise.inference.offload.upload import ALIGN_BYTES, Link
from shardwise.inference.offload.weight import PHASE_BYTES

Visitor = Callable[[int, torch.Tensor], None]  # gets an expert and its matrix, which is valid until it returns


def _matrix_in(buffer: torch.Tensor, offset: int, stack: ExpertStack) -> torch.Tensor:
    return buffer[offset : offset + stack.matrix_bytes].view(stack.weight.dtype).view(stack.weight.shape[1:])


class RamExpertCache:
    """This cache reads its misses from disk, several at once, while the experts that have arrived are computed."""

    def __init__(self, stacks: Sequence[ExpertStack], slots: int, reader: ExpertReader) -> None:
        self.table = SlotTable(stacks, slots)
        self._slot_bytes = round_up(max(stack.matrix_bytes for stack in stacks), PHASE_BYTES) + PHASE_BYTES
        self.memory = private_memory(slots * self._slot_bytes)
        self._buffer = tensor_in(self.memory, 0, (len(self.memory),), torch.uint8)
        self._reader = reader
        self._reads: list[list[Future[None]]] = [[] for _ in range(slots)]

    def prefetch(self, stack: ExpertStack, experts: Collection[int]) -> None:
        """Begin to read the misses, if they can all be on their way at once."""
        found, missing = self.table.find(stack, experts)
        if len(missing) <= MOST_IN_FLIGHT and len(experts) <= len(self.table):
            for expert in missing:
                found[expert] = self._fetch(stack, expert, found.values())

    def visit(self, stack: ExpertStack, picks: Picks, visitor: Visitor) -> None:
        """Hand each picked expert to `visitor`, reading none more than once."""
        self.table.record(stack, picks)
        waiting, missing = self.table.find(stack, picks)
        hits = len(waiting)
        while waiting or missing:
            while missing and len(waiting) < min(len(self.table), hits + MOST_IN_FLIGHT):
                expert = missing.pop(0)
                waiting[expert] = self._fetch(stack, expert, waiting.values())
            # One that has arrived goes first, if there is any.
            expert = next((each for each, slot in waiting.items() if not self._reads[slot]), next(iter(waiting)))
            self._arrive(stack, expert, waiting[expert])
            visitor(expert, _matrix_in(self._buffer, self._offset(stack, expert, waiting.pop(expert)), stack))
            hits = max(hits - 1, 0)

    def _offset(self, stack: ExpertStack, expert: int, slot: int) -> int:
        return slot * self._slot_bytes + stack.phase(expert)

    def _fetch(self, stack: ExpertStack, expert: int, busy: Collection[int]) -> int:
        self._read_into(slot := self.table.evict(busy), stack, expert)
        return slot

    def _read_into(self, slot: int, stack: ExpertStack, expert: int) -> None:
        if reads := self._reads[slot]:  # those of a pass that was interrupted may still be writing
            wait(reads)
            reads.clear()
        target = memoryview(self.memory)[self._offset(stack, expert, slot) :]
        reads.extend(self._reader.start(stack.extents[expert], target, stack.weight.dtype))
        self.table.assign(stack, expert, slot)

    def _arrive(self, stack: ExpertStack, expert: int, slot: int) -> None:
        if any(read.exception() for read in self._reads[slot]):  # perhaps in an earlier pass, so it gets another try
            self.table.empty(slot)
            self._read_into(slot, stack, expert)
        for read in self._reads[slot]:
            read.result()
        self._reads[slot].clear()


class GpuExpertCache:
    """This cache copies its misses on a side stream, from pinned RAM, or from a disk by way of the cache `below`."""

    def __init__(self, stacks: Sequence[ExpertStack], slots: int, link: Link, below: RamExpertCache | None) -> None:
        self.table = SlotTable(stacks, slots)
        self._slot_bytes = round_up(max(stack.matrix_bytes for stack in stacks), ALIGN_BYTES)
        self._buffer = link.allocate(slots * self._slot_bytes)
        self._link, self._below = link, below
        self._computed: list[Any] = [link.computed()] * slots  # the event after each slot's last use

    def prefetch(self, stack: ExpertStack, experts: Collection[int]) -> None:
        if self._below and stack.extents:
            self._below.prefetch(stack, self.table.find(stack, experts)[1])

    def visit(self, stack: ExpertStack, picks: Picks, visitor: Visitor) -> None:
        """Queue `visitor`'s work on each picked expert, copying none more than once."""
        self.table.record(stack, picks)
        found, missing = self.table.find(stack, picks)
        latest: list[int] = []

        def use(expert: int, slot: int) -> None:
            try:
                visitor(expert, _matrix_in(self._buffer, slot * self._slot_bytes, stack))
            finally:
                self._computed[slot] = self._link.computed()

        def upload(expert: int, in_ram: torch.Tensor) -> None:
            slot = self.table.evict(latest)
            latest[:] = [slot] * (len(self.table) > 1)  # the next copy goes elsewhere, to overlap this one's use
            target = _matrix_in(self._buffer, slot * self._slot_bytes, stack)
            copied = self._link.copy([in_ram], [target], after=self._computed[slot])
            self._link.compute_after(copied)
            if stack.extents:
                copied.synchronize()  # only then may a read overwrite the source
            self.table.assign(stack, expert, slot)
            use(expert, slot)

        for expert, slot in found.items():
            use(expert, slot)
        if stack.extents:
            assert self._below is not None
            self._below.visit(stack, {expert: picks[expert] for expert in missing}, upload)
            return
        held = stack.weight.source
        assert isinstance(held, torch.Tensor)
        for expert in missing:
            upload(expert, held[expert])
