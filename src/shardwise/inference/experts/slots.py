"""Decides which experts a cache keeps: the most frequently used, with old uses fading."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from shardwise.inference.experts.stack import ExpertStack

Picks = Mapping[int, int]  # how many tokens chose each of a block's experts; those that none chose are left out

HALF_LIFE_PICKS = 16  # of the average expert: enough to tell a favourite from luck, few enough to follow a new topic
_EMPTY = -1


class SlotTable:
    """A slot table knows which expert lies in which slot. Experts are numbered through all blocks."""

    def __init__(self, stacks: Sequence[ExpertStack], slots: int) -> None:
        # Each expert's share of its block's picks. The last entry is that of an empty slot, which is taken first.
        self._shares = np.full(max(stack.first + stack.size for stack in stacks) + 1, -1.0)
        for stack in stacks:
            self._shares[stack.first : stack.first + stack.size] = 1 / stack.size
        self._holders = np.full(slots, _EMPTY)
        self._slots: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def record(self, stack: ExpertStack, picks: Picks) -> None:
        if not (total := sum(picks.values())):
            return
        shares = self._shares[stack.first : stack.first + stack.size]
        kept = 0.5 ** (total / (HALF_LIFE_PICKS * stack.size))
        shares *= kept
        for expert, tokens in picks.items():
            shares[expert] += (1 - kept) * tokens / total

    def find(self, stack: ExpertStack, experts: Collection[int]) -> tuple[dict[int, int], list[int]]:
        """Return the slots of those experts that have one, and the others."""
        found = {expert: slot for expert in experts if (slot := self._slots.get(stack.first + expert)) is not None}
        return found, [expert for expert in experts if expert not in found]

    def evict(self, busy: Collection[int]) -> int:
        """Empty the slot of the least used expert, of those that are not `busy`, and return it."""
        shares = self._shares[self._holders]
        shares[list(busy)] = np.inf
        self.empty(slot := int(shares.argmin()))
        return slot

    def empty(self, slot: int) -> None:
        self._slots.pop(int(self._holders[slot]), None)
        self._holders[slot] = _EMPTY

    def assign(self, stack: ExpertStack, expert: int, slot: int) -> None:
        self._holders[slot] = stack.first + expert
        self._slots[stack.first + expert] = slot
