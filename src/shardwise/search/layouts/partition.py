"""Cuts a row of blocks into pipeline stages, so that the slowest stage is as fast as it can be."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from shardwise.spec.errors import InputError

# Whether a stage can hold some blocks. Holding fewer of them must never be harder.
Fits = Callable[[int, range], bool]

_SAME = 1e-9  # relative difference below which two costs differ only by rounding


def balance(costs: Sequence[float], stages: int) -> list[range]:
    """Cut the items into stages, in order and none empty, so that the dearest costs the least (linear partition)."""
    cut = balance_within(costs, stages, lambda stage, items: True)
    if cut is None:
        raise InputError(f"{len(costs)} blocks cannot fill {stages} stages", f"use 1 to {len(costs)} stages")
    return cut


def balance_within(costs: Sequence[float], stages: int, fits: Fits) -> list[range] | None:
    """Balance as `balance` does, among the cuts in which every stage fits. Return None if there is no such cut."""
    if not 1 <= stages <= len(costs):
        return None
    sums = list(accumulate(costs, initial=0.0))
    best, limit = None, math.inf
    while limit >= 0 and (cut := _cut_under(limit, sums, stages, fits)):
        best = cut
        limit = max(sums[items.stop] - sums[items.start] for items in cut) - (_SAME * sums[-1] or 1)
    return best


def _cut_under(limit: float, sums: list[float], stages: int, fits: Fits) -> list[range] | None:
    """Find a cut in which no stage costs more than `limit`, as even as a greedy choice with backtracking makes it."""
    count = len(sums) - 1
    earliest = _earliest_starts(limit, sums, stages, fits)
    if earliest[0] > 0:
        return None

    def stops(stage: int, start: int) -> Iterator[int]:
        left = stages - stage
        last = min(bisect_right(sums, sums[start] + limit) - 1, count - left + 1)
        even = sums[start] + (sums[-1] - sums[start]) / left
        nearest = sorted(range(max(start + 1, earliest[stage + 1]), last + 1), key=lambda stop: abs(sums[stop] - even))
        return (stop for stop in nearest if (stage + 1, stop) not in dead and fits(stage, range(start, stop)))

    # The first choice nearly always works. It fails where a stage cannot hold even the one block that it starts at.
    dead: set[tuple[int, int]] = set()
    starts, choices = [0], [stops(0, 0)]
    while choices:
        stop = next(choices[-1], None)
        if stop is None:
            choices.pop()
            dead.add((len(choices), starts.pop()))
        elif len(starts) == stages:
            return [range(start, end) for start, end in pairwise([*starts, stop])]
        else:
            choices.append(stops(len(starts), stop))
            starts.append(stop)
    return None


def _earliest_starts(limit: float, sums: list[float], stages: int, fits: Fits) -> list[int]:
    """Return where each stage starts if it and those after it take all that they can. No cut starts one earlier."""

    def earliest(stage: int, stop: int) -> int:
        first = min(bisect_left(sums, sums[stop] - limit), stop)
        if first == stop or fits(stage, range(first, stop)):
            return first
        return bisect_left(range(stop), True, first + 1, key=lambda start: fits(stage, range(start, stop)))

    starts = [len(sums) - 1]
    for stage in reversed(range(stages)):
        starts.append(earliest(stage, starts[-1]))
    return starts[::-1]
