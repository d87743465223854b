"""Finds the largest batch, length or count that still fits."""

from collections.abc import Callable

_GROWTH = 16  # how far to jump while memory does not yet depend on the figure
_STRAIGHT_TRIES = 8


def largest(spare: Callable[[int], int], start: int, most: int) -> int:
    """Find the largest number from 1 to `most` that leaves `spare` at zero or more, or 0, by the secant method.

    Memory is close to a straight line in such figures, so the line through the last two tries lands on the answer in
    about five. Bisection takes over where it does not.
    """
    low, high = 0, most + 1  # `low` fits and `high` does not
    tried: list[tuple[int, int]] = []
    guess = start
    while high - low > 1:
        guess = min(max(guess, low + 1), high - 1)
        tried.append((guess, spare(guess)))
        low, high = (guess, high) if tried[-1][1] >= 0 else (low, guess)
        guess = _next_guess(tried, low, high, bounded=high <= most)
    return low


def _next_guess(tried: list[tuple[int, int]], low: int, high: int, *, bounded: bool) -> int:
    if len(tried) == 1:
        return low * 2
    (before, spare_before), (last, spare_last) = tried[-2:]
    slope = (spare_last - spare_before) / (last - before)
    if slope < 0 and len(tried) <= _STRAIGHT_TRIES:
        zero = last - spare_last / slope
        if low <= zero and (zero <= high or not bounded):
            return int(zero)
    return (low + high) // 2 if bounded else low * _GROWTH
