"""Puts fixes in the order in which they are worth trying."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from shardwise.search.advice.changes import Change
from shardwise.search.request import Edited
from shardwise.spec.prediction import BasePrediction, Fix

SAME_SPEED = 0.05  # fixes that are closer than this cost about the same


class Sacrifice(IntEnum):
    """A sacrifice is the most that a fix asks the user to give up."""

    SPEED = 0
    NUMERICS = 1
    MONEY = 2
    METHOD = 3


class Offer(NamedTuple):
    fix: Fix
    sacrifice: Sacrifice
    spare_share: float  # of the tightest device
    parts: frozenset[str]  # that are alive at some device's peak


def offer_of(changes: Sequence[Change], flags: str, prediction: BasePrediction, edited: Edited | None = None) -> Offer:
    fix = Fix(
        summary=", ".join(change.summary for change in changes),
        flags=flags,
        fits=True,
        peak_bytes=prediction.peak_bytes,
        tokens_per_second=prediction.tokens_per_second,
        changes_result=any(change.changes_result for change in changes),
        changes_method=any(change.changes_method for change in changes),
        tight=prediction.tight,
    )
    fix = edited.onto(fix) if edited else fix
    asked = {
        Sacrifice.METHOD: fix.changes_method,
        Sacrifice.MONEY: any(change.adds_cards for change in changes),
        Sacrifice.NUMERICS: fix.changes_result,
    }
    spare = min(device.safe_spare_bytes / device.capacity_bytes for device in prediction.computing)
    parts = frozenset(part for device in prediction.computing for part, size in device.parts.items() if size)
    return Offer(fix, next((what for what, is_asked in asked.items() if is_asked), Sacrifice.SPEED), spare, parts)


def ranked(offers: list[Offer]) -> tuple[Fix, ...]:
    """Order fixes by their sacrifice, and harmless ones by speed. Of those that cost the same, the safest leads."""
    waiting = sorted(offers, key=lambda each: (*_kind(each), 0 if each.sacrifice else -_speed(each)))
    fixes = []
    while waiting:
        first = waiting[0]
        alike = (each for each in waiting if _kind(each) == _kind(first))
        peers = [each for each in alike if abs(_speed(each) - _speed(first)) <= SAME_SPEED * _speed(first)]
        safest = max(peers, key=lambda each: each.spare_share) if _speed(first) else first
        waiting.remove(safest)
        fixes.append(safest.fix)
    return tuple(fixes)


def _kind(offer: Offer) -> tuple[Sacrifice, bool, bool]:
    return offer.sacrifice, offer.fix.tight, offer.sacrifice == Sacrifice.MONEY and offer.fix.changes_result


def _speed(offer: Offer) -> float:
    return offer.fix.tokens_per_second or 0.0
