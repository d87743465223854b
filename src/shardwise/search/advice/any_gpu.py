"""Answers `--on any` with the smallest set-ups from the catalogue that do a job."""

from collections.abc import Iterator

from shardwise.search.advice.changes import MOST_CARDS
from shardwise.search.defaults import least_devices
from shardwise.search.request import Request, Solver
from shardwise.spec.commands.catalogue import Card
from shardwise.spec.errors import InputError
from shardwise.spec.options import as_flags
from shardwise.spec.plan_options import layout_values
from shardwise.spec.prediction import HardwareOption, Prediction

MOST_SPREAD = 16  # a set-up of more than this many times the fewest cards is not listed


def fewest_cards(request: Request, card: Card, solver: Solver, counts: range | None = None) -> Request | None:
    """Return the request on as few of `card` as do the job, or None if no number does."""
    for count in _counts(request):
        if counts is None or count in counts:
            sized = request.changed(on=f"{count}x{card.id}" if count > 1 else card.id)
            try:
                if solver.fits(sized):
                    return sized
            except InputError:  # the flags do not go with this many
                continue
    return None


def option_of(request: Request, prediction: Prediction) -> HardwareOption:
    layout, placement = prediction.layout, prediction.placement
    chunk = {"prefill_chunk": placement.prefill_chunk} if placement and placement.prefill_chunk else {}
    return HardwareOption(
        on=request.hardware.on or "",
        count=request.devices,
        capacity_bytes=request.cluster.main.capacity_bytes,
        peak_bytes=prediction.peak_bytes,
        tokens_per_second=prediction.tokens_per_second,
        flags=as_flags(layout_values(layout) if layout else chunk),
    )


def _counts(request: Request) -> Iterator[int]:
    """Yield the numbers of cards to try.

    Any number within a node can hold a device map. Training, and whole nodes, come in powers of two.
    """
    count = least = least_devices(request.settings, request.task)
    while count <= max(MOST_CARDS, least):
        yield count
        single_steps = request.task != "train" and count < request.cluster.gpus_per_node
        count = count + 1 if single_steps else count * 2
