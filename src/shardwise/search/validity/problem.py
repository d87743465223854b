"""Defines a problem, which says why a set-up cannot be used, and the arithmetic behind its hint."""

from collections.abc import Iterable
from math import isqrt

from shardwise.spec.errors import InputError
from shardwise.spec.record import Record


class Problem(Record, frozen=True, kw_only=True):
    message: str
    hint: str

    def error(self) -> InputError:
        return InputError(self.message, self.hint)


def raise_first(problems: Iterable[Problem]) -> None:
    for problem in problems:
        raise problem.error()


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def uneven(what: str, size: int, tp: int) -> str:
    """Say that `tp` does not divide a size. `what` is a plural in -s."""
    return f"{size:,} {what[:-1] if size == 1 else what} cannot be shared evenly by {tp} tensor-parallel ranks"


def either(flag: str, values: Iterable[int], near: int) -> str:
    """Spell the values closest to the one that failed, as in `--tp 2 or --tp 4`."""
    closest = sorted(values, key=lambda value: max(value, near) / min(value, near))[:3]
    return one_of([f"{flag} {value}" for value in sorted(closest)])


def one_of(choices: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
