"""Answers `--on any` for vLLM: the fewest of each card that carry a load, and which of those costs the least."""

from collections.abc import Iterator

from shardwise.search.servers import fewest_of_each
from shardwise.search.vllm.answer import is_good, solve, split_values
from shardwise.search.vllm.planner import VllmPlanner
from shardwise.search.vllm.request import VllmRequest, described_setup
from shardwise.spec.commands.catalogue import Card
from shardwise.spec.errors import InputError
from shardwise.spec.notes import Note, assumption
from shardwise.spec.options import as_flags
from shardwise.spec.prediction import HardwareOption
from shardwise.spec.vllm import VllmPrediction

MOST_CARDS = 128
_DOUBLINGS = [2**power for power in range(MOST_CARDS.bit_length())]
_FASTEST_CARD = "b200"


def on_best_cards(request: VllmRequest) -> tuple[VllmRequest, tuple[HardwareOption, ...]]:
    """Return the request on the fewest cards or, where each has its price, the cheapest; and all the options."""
    request, prices = request.changed(concurrency=request.settings.concurrency or 1), request.card_prices
    asked = described_setup(request.changed(on=f"{MOST_CARDS}x{_FASTEST_CARD}"))  # raises what is wrong on any card

    def counts(card: Card) -> Iterator[int]:
        if card.scales and (not prices or card.id in prices):
            yield from _enough(request, card)

    found = fewest_of_each(request, counts, _carried)
    if prices:
        found = [(sized, each.replace(cost_per_hour=each.count * (sized.price or 0))) for sized, each in found]
        found.sort(key=lambda pair: pair[1].cost_per_hour or 0)
    if found:
        return found[0][0], tuple(option for _, option in found)
    gpus = max(8, asked.replica_gpus * (request.settings.dp or 1))
    card = max(prices, key=prices.__getitem__, default=_FASTEST_CARD)
    return request.changed(on=f"{gpus}x{card}"), ()  # its answer shows how near the limits come


def choice_notes(request: VllmRequest, options: tuple[HardwareOption, ...]) -> Iterator[Note]:
    """Say what the choice of cards has left out."""
    if not (request.settings.quantize or request.served.shape.quantization):
        text = "The weights are not quantized: --quantize fp8 alters the result a little, and often needs fewer cards"
        yield assumption("unquantized", text)
    listed = {option.on.removeprefix(f"{option.count}x") for option in options}
    if failed := [card for card in request.card_prices if card not in listed]:
        yield assumption("priced-in-vain", f"No set-up of up to {MOST_CARDS} carries this load on {', '.join(failed)}")


def _enough(request: VllmRequest, card: Card) -> Iterator[int]:
    """Double the cards until they carry the load. Yield the fewest of those that do too, and then all of them."""
    for count in _DOUBLINGS:
        sized = request.changed(on=f"{count}x{card.id}")
        try:
            if _carried(sized):
                if fewest := VllmPlanner(sized).fewest_gpus():
                    yield fewest.setup.gpus
                yield count
                return
        except InputError:  # the flags do not go with these cards
            continue


def _carried(request: VllmRequest) -> tuple[VllmPrediction, str] | None:
    least_bytes = request.served.stored_bytes / 2  # a checkpoint may be in fp32
    if request.gpus * request.cluster.main.capacity_bytes < least_bytes:
        return None
    found = solve(request).prediction
    return (found, as_flags(split_values(found.setup))) if is_good(found) else None
