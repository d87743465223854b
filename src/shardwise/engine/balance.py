"""Shares a step's sequences out over micro-batches and replicas. Every rank works out the same from their lengths."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

# Each packed token has rotary tables of its own, where rows share theirs. Packs leave this share free for them.
PACK_HEADROOM = 1 / 16

Group = list[int]  # the sequences of one micro-batch, by their numbers


@dataclass(frozen=True, kw_only=True)
class Balancer:
    """A balancer makes equally many groups for each replica, and never more than `rows` at a time would take."""

    replicas: int
    rows: int  # of a planned micro-batch
    seq: int  # their length, which no sequence passes
    attention_tokens: float  # the length at which attention is half of a sequence's work
    merges: bool = True  # into fewer micro-batches than planned; in a pipeline that would only widen the bubble

    @property
    def room(self) -> int:
        """Return the tokens that a pack may hold."""
        return int(self.rows * self.seq * (1 - PACK_HEADROOM))

    def packs(self, lengths: Sequence[int]) -> list[list[Group]]:
        """Return each replica's groups: as few as can be, of about equal work, each within `room` or `rows`."""
        most = self._planned_count(lengths)
        least = min(-(-sum(lengths) // (self.replicas * self.rows * self.seq)), most) if self.merges else most
        filled = cache(lambda count: self._filled(lengths, count * self.replicas))
        counts = range(least, most)
        groups = filled(least + bisect_left(counts, True, key=lambda count: filled(count) is not None))
        assert groups is not None, "at the planned count some group always has a row free"
        return self._dealt(groups, [sum(self.work(lengths[index]) for index in group) for group in groups])

    def by_length(self, lengths: Sequence[int]) -> list[list[Group]]:
        """Return each replica's groups of at most `rows` sequences, which are to be padded to their longest."""
        order, count = _longest_first(lengths), self._planned_count(lengths) * self.replicas
        size, extra = divmod(len(order), count)
        ends = [index * size + max(index - (count - extra), 0) for index in range(count + 1)]  # long ones in fewer rows
        groups = [order[ends[index] : ends[index + 1]] for index in range(count)]
        return self._dealt(groups, [len(group) * self.work(lengths[group[0]]) if group else 0 for group in groups])

    def work(self, length: int) -> float:
        return length * (1 + length / self.attention_tokens)

    def _planned_count(self, lengths: Sequence[int]) -> int:
        return max(-(-len(lengths) // (self.replicas * self.rows)), 1)

    def _filled(self, lengths: Sequence[int], count: int) -> list[Group] | None:
        """Put each sequence, the longest first, into the group with the least work that can take it (Graham's LPT)."""
        groups: list[Group] = [[] for _ in range(count)]
        heap = [(0.0, number, 0) for number in range(count)]  # work, group, tokens
        for index in _longest_first(lengths):
            length, full = lengths[index], []
            while heap and heap[0][2] + length > self.room and len(groups[heap[0][1]]) >= self.rows:
                full.append(heapq.heappop(heap))
            if not heap:
                return None
            work, number, tokens = heap[0]
            groups[number].append(index)
            heapq.heapreplace(heap, (work + self.work(length), number, tokens + length))
            for entry in full:
                heapq.heappush(heap, entry)
        return groups

    def _dealt(self, groups: list[Group], works: list[float]) -> list[list[Group]]:
        """Deal groups out in rounds of like work, as FSDP2 waits in each; the heaviest to whoever has had least."""
        shares: list[list[Group]] = [[] for _ in range(self.replicas)]
        totals = [0.0] * self.replicas
        order = _longest_first(works)
        for start in range(0, len(order), self.replicas):
            takers = sorted(range(self.replicas), key=totals.__getitem__)
            for replica, number in zip(takers, order[start : start + self.replicas], strict=True):
                shares[replica].append(sorted(groups[number]))
                totals[replica] += works[number]
        return shares


def _longest_first(sizes: Sequence[float]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda index: -sizes[index])
