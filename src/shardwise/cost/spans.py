"""Describes memory over a stretch of time, in a form that can be chained and repeated without replaying it."""

from functools import lru_cache
from operator import add
from typing import NamedTuple

from shardwise.spec.prediction import PARTS, Part

Bytes = tuple[int, ...]  # one figure for each of `PARTS`

ZERO: Bytes = (0,) * len(PARTS)
INDEX = {part: index for index, part in enumerate(PARTS)}


def plus(first: Bytes, second: Bytes) -> Bytes:
    return tuple(map(add, first, second))


def times(amounts: Bytes, count: int) -> Bytes:
    return tuple([amount * count for amount in amounts])


def named(amounts: Bytes) -> dict[str, int]:
    return dict(zip(PARTS, amounts, strict=True))


class Span(NamedTuple):
    """A span says how much live memory has changed since a stretch of time began: at its peak, and at its end."""

    peak: Bytes = ZERO
    net: Bytes = ZERO

    def then(self, *later: "Span") -> "Span":
        peak, net = self
        height = sum(peak)
        for span in later:
            if (reached := sum(net) + sum(span.peak)) > height:
                peak, height = plus(net, span.peak), reached
            net = plus(net, span.net)
        return Span(peak, net)

    def repeated(self, count: int) -> "Span":
        if count <= 0:
            return Span()
        grows = sum(self.net) > 0
        return Span(plus(times(self.net, count - 1), self.peak) if grows else self.peak, times(self.net, count))


@lru_cache(maxsize=1024)
def change(part: Part, size_bytes: int) -> Span:
    """Take memory, or give it back if `size_bytes` is negative."""
    amounts = tuple([size_bytes if name == part else 0 for name in PARTS])
    return Span(amounts if size_bytes > 0 else ZERO, amounts)


def spike(part: Part, size_bytes: int) -> Span:
    """Take memory and give it straight back."""
    return Span(change(part, size_bytes).peak, ZERO)


Repeats = list[tuple[Span, int]]  # spans in order, each so many times over


def chain(repeats: Repeats) -> Span:
    return Span().then(*[span if count == 1 else span.repeated(count) for span, count in repeats])
