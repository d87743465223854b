"""Answers `--on any` with the smallest set-ups from the catalogue that do a job."""

from collections.abc import Callable, Iterator, Sequence

from shardwise.search.advice.more_devices import MOST_CARDS
from shardwise.search.defaults import least_devices
from shardwise.search.request import Request, Solver
from shardwise.spec.architecture import CAPABILITY
from shardwise.spec.commands.catalogue import Card
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import GPUS_PER_NODE
from shardwise.spec.options import as_flags
from shardwise.spec.plan_options import layout_values
from shardwise.spec.prediction import HardwareOption, Prediction

MOST_SPREAD = 16  # a set-up of more than this many times the fewest cards is not listed


def smallest_setups(
    request: Request, cards: Sequence[Card], solver: Solver, on_tried: Callable[[Card], object]
) -> Iterator[tuple[Request, HardwareOption]]:
    """Yield the fewest of each card that do the job. The cards come largest first, so each needs at least as many."""
    least, fewest = 1, 0
    for card in cards:
        most = MOST_SPREAD * fewest or MOST_CARDS
        sized = fewest_cards(request, card, solver, range(least, most + 1))
        on_tried(card)
        if sized:
            yield sized, option_of(sized, solver.predict(sized))
        # An older card may need more for lack of a kernel, which says nothing of the cards after it.
        if CAPABILITY.get(card.architecture, 0) >= CAPABILITY["ampere"]:
            if sized is None:
                return
            least, fewest = sized.devices, fewest or sized.devices


def fewest_cards(request: Request, card: Card, solver: Solver, counts: range) -> Request | None:
    """Return the request on as few of `card` as do the job, or None if no number does."""
    for count in _counts(request):
        if count in counts:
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
        single_steps = request.task != "train" and count < GPUS_PER_NODE
        count = count + 1 if single_steps else count * 2
