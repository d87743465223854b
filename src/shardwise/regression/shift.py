"""Estimates how much one set of runs differs from another, with an interval that a spike cannot drag.

The estimate is Hodges and Lehmann's (1963): the median, over all pairs of runs, of their ratio. Its interval inverts
the Mann-Whitney test, so it assumes no distribution, and widens with the spread of either side.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from math import comb, floor, sqrt
from statistics import NormalDist, median
from typing import NamedTuple

# Each verdict rests on one end of the interval, and so is a one-sided test at 5%.
TAIL_ONE_IN = 20
CONFIDENCE = 1 - 2 / TAIL_ONE_IN
# The fewest runs a side for which such an interval exists: 3 against 3 fall in 20 orders.
MIN_RUNS = 3
# Past this many pairs the normal approximation is within one rank of the exact count.
_EXACT_PAIRS = 2500


class Shift(NamedTuple):
    """A shift is given in fractions of the golden figure. `interval` is None when either side has too few runs."""

    change: float
    interval: tuple[float, float] | None


def relative_shift(golden: Sequence[float], run: Sequence[float]) -> Shift:
    ratios = sorted(new / old for old in golden for new in run)
    if min(len(golden), len(run)) < MIN_RUNS:
        return Shift(median(ratios) - 1, None)
    cut = pairs_in_tail(len(golden), len(run))
    return Shift(median(ratios) - 1, (ratios[cut] - 1, ratios[-1 - cut] - 1))


@cache
def pairs_in_tail(first: int, second: int) -> int:
    """Return the largest U with P(Mann-Whitney statistic <= U) within the tail, for samples of these sizes."""
    pairs = first * second
    if pairs > _EXACT_PAIRS:
        spread = sqrt(pairs * (first + second + 1) / 12)
        return floor(NormalDist(pairs / 2, spread).inv_cdf(1 / TAIL_ONE_IN) - 0.5)
    orders = comb(first + second, first)
    return sum(count * TAIL_ONE_IN <= orders for count in accumulate(_orders_by_statistic(first, second))) - 1


def _orders_by_statistic(first: int, second: int) -> list[int]:
    """Count the orders of two samples that give each U. These are the coefficients of a Gaussian binomial."""
    few, many = sorted((first, second))
    counts = [1] + [0] * (few * many)
    for size in range(1, few + 1):  # times (1 - x^(many + size)) / (1 - x^size)
        for u in range(few * many, many + size - 1, -1):
            counts[u] -= counts[u - many - size]
        for u in range(size, few * many + 1):
            counts[u] += counts[u - size]
    return counts
