"""Answers a question about vLLM, with the changes that would make it start, or meet its limits."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardwise.cost.vllm.memory import is_over_budget, longest_requests
from shardwise.cost.vllm.predict import ServingOutcome, outcome_of, predict
from shardwise.hardware.notes import memory_notes
from shardwise.search.advice.changes import Change
from shardwise.search.advice.largest import largest
from shardwise.search.servers import defaults_note, first_fixes
from shardwise.search.vllm.planner import LEAST_SEQS, VllmPlanner, split_words
from shardwise.search.vllm.request import VllmRequest, described_setup, server_defaults
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.options import as_flags
from shardwise.spec.prediction import Fix
from shardwise.spec.stack import STACKS
from shardwise.spec.units import format_seconds
from shardwise.spec.vllm import VllmPrediction, VllmSetup

CHARTED_LAYOUTS = 8
MOST_DOUBLINGS = 8
SHORTEST_REQUEST = 512
HIGHER_UTILIZATION = 0.95
SECONDS_AN_HOUR = 3600


class Solved(NamedTuple):
    prediction: VllmPrediction
    ranked: list[ServingOutcome]  # each split that a plan weighed, the best first


def solve(request: VllmRequest) -> Solved:
    """Predict what the flags describe, or what a plan chooses. A plan that misses its limits does not fit."""
    planner = VllmPlanner(request)
    ranked = planner.ranked() if request.searches else []
    setup = ranked[0].setup if ranked else planner.base
    if request.searches and not ranked:
        setup = max(planner.splits(), key=lambda each: (each.replica_gpus, each.tp))
    prediction = predict(request.model, planner.model, setup, request.cluster)
    unmet, settings = tuple(f"--{name}" for name in _past_limits(request, prediction)), request.settings
    if request.searches and settings.tpot and not settings.ttft and prediction.fits and _queues(prediction):
        unmet += ("--concurrency",)  # those who wait get no tokens at all
    return Solved(prediction.replace(unmet=unmet, fits=prediction.fits and not (unmet and request.searches)), ranked)


def _past_limits(request: VllmRequest, prediction: VllmPrediction) -> dict[str, float]:
    """Return the top of each range that goes past its limit."""
    return {
        name: speed.high
        for name in ("ttft", "tpot")
        if (limit := getattr(request.settings, name)) and (speed := getattr(prediction, name)) and speed.high > limit
    }


def _queues(prediction: VllmPrediction) -> bool:
    return round(prediction.running_requests * prediction.setup.busy_replicas) < prediction.setup.concurrency


def is_good(prediction: VllmPrediction) -> bool:
    """Say whether it starts safely, meets its limits, and has room for every request."""
    return prediction.fits and not (prediction.tight or prediction.unmet or prediction.evicts or _queues(prediction))


def answer(request: VllmRequest) -> tuple[VllmPrediction, tuple[Fix, ...]]:
    """Return the whole prediction, and the runners-up."""
    (prediction, ranked), planner, settings = solve(request), VllmPlanner(request), request.settings
    setup = prediction.setup
    if prediction.tpot:
        shown = ranked[:CHARTED_LAYOUTS] or [outcome_of(planner.model, setup, request.cluster)]
        prediction = prediction.replace(by_load=tuple(point for found in shown for point in planner.by_load(found)))
    if (price := request.price) is not None and prediction.tokens_per_second:
        hourly = prediction.tokens_per_second * SECONDS_AN_HOUR
        prediction = prediction.replace(cost_per_million_tokens=1e6 * price * setup.gpus / hourly)
    if not is_good(prediction):
        prediction = prediction.replace(
            fixes=first_fixes(request, _ladders(request, prediction), lambda changed: _helped(changed, prediction))
        )
    elif (
        request.searches
        and settings.concurrency
        and (fewest := planner.fewest_gpus())
        and fewest.setup.gpus < setup.gpus
    ):
        prediction = prediction.replace(
            fewest_gpus=as_flags({"on": request.on_gpus(fewest.setup.gpus)} | split_values(fewest.setup))
        )
    others = (found for found in ranked[1:] if planner.carries(found) and prediction.tpot)
    return prediction.noted(*_notes(request, prediction), first=True), tuple(map(_alternative, others))


def split_values(setup: VllmSetup) -> dict[str, Any]:
    return {"tp": setup.tp} | {name: degree for name in ("pp", "dp", "ep") if (degree := getattr(setup, name)) > 1}


def _helped(changed: VllmRequest, current: VllmPrediction) -> VllmPrediction | None:
    """Return the changed request's prediction if it is good. One that does not start yet need only start safely."""
    prediction = solve(changed).prediction
    only_starts = (not current.running_requests or current.tight) and prediction.fits and not prediction.tight
    return prediction if only_starts or is_good(prediction) else None


def _alternative(found: ServingOutcome) -> Fix:
    setup = found.setup
    flags = as_flags(split_values(setup) | {"concurrency": setup.concurrency})
    peak = round(
        max(each.weight_bytes + each.transient_bytes + each.other_bytes + each.cache_bytes for each in found.budgets)
    )
    return Fix(
        summary=split_words(setup), flags=flags, fits=True, peak_bytes=peak, tokens_per_second=found.tokens_per_second
    )


def _ladders(request: VllmRequest, current: VllmPrediction) -> Iterator[Iterable[Change]]:
    setup, settings, model = current.setup, request.settings, request.served
    users, own = -(-setup.concurrency // setup.dp), STACKS[setup.stack].serving.utilization
    if is_over_budget(setup, request.cluster.smallest) or current.tight:
        yield [Change("lower vLLM's share of the GPU", {"memory_utilization": share}) for share in (0.95, 0.9, 0.85)]
    if (setup.memory_utilization or own) < HIGHER_UTILIZATION:
        yield [Change("raise vLLM's share of the GPU", {"memory_utilization": HIGHER_UTILIZATION})]
    if not request.searches or settings.max_seqs or settings.prefill_chunk:
        seqs = Change("admit as many requests as come", {"max_seqs": max(users, LEAST_SEQS)})
        yield [seqs, seqs._replace(values=seqs.values | {"prefill_chunk": max(2048, users, model.least_step_tokens)})]
    if settings.max_seqs and not current.running_requests and 0 < current.cached_requests < min(users, setup.max_seqs):
        yield [Change("admit as many requests as the cache holds", {"max_seqs": current.cached_requests})]
    if settings.max_model_len and setup.max_model_len > setup.seq + setup.new_tokens:
        yield list(_shorter(request, setup))
    if not (model.has_fp8_cache or setup.cache_dtype == "fp8"):
        yield [Change("keep the cache in FP8", {"cache_dtype": "fp8"}, changes_result=True)]
    if not model.shape.quantization:
        yield [
            Change(f"quantize the weights to {name.upper()}", {"quantize": name}, changes_result=True)
            for name in ("fp8", "awq")
        ]
    yield _resplit(request, request.gpus)
    yield (step for gpus in _more_gpus(request) for step in _resplit(request, gpus))
    if current.running_requests and setup.concurrency > 1:
        yield _fewer_users(request)
    if past := _past_limits(request, current):
        eased = {name: -(-seconds * 1000 // 1) / 1000 for name, seconds in past.items()}
        yield [Change("accept the nearest limits that can be met", eased, changes_method=True)]


def _shorter(request: VllmRequest, setup: VllmSetup) -> Iterator[Change]:
    def spare(length: int) -> int:
        return 0 if outcome_of(request.served, setup.replace(max_model_len=length), request.cluster).is_safe else -1

    longest = largest(spare, setup.max_model_len // 2, setup.max_model_len - 1) // SHORTEST_REQUEST * SHORTEST_REQUEST
    if longest and longest_requests(outcome_of(request.served, setup, request.cluster).budgets, setup) < 2:
        yield Change(f"take requests of up to {longest:,} tokens", {"max_model_len": longest}, changes_method=True)


def _more_gpus(request: VllmRequest) -> Iterator[int]:
    """Double the GPUs. Where fewer than that carry a plan's load, try those first."""
    for doubling in range(1, MOST_DOUBLINGS + 1):
        gpus = request.gpus << doubling
        if request.searches and request.settings.concurrency:
            fewest = VllmPlanner(request.changed(on=request.on_gpus(gpus))).fewest_gpus()
            if fewest and request.gpus < fewest.setup.gpus < gpus:
                yield fewest.setup.gpus
        yield gpus


def _resplit(request: VllmRequest, gpus: int) -> Iterator[Change]:
    """Yield the split that a plan would choose on so many GPUs."""
    on = {"on": request.on_gpus(gpus)} if gpus > request.gpus else {}
    held = [name for name in ("tp", "pp", "dp", "ep") if getattr(request.settings, name)]
    setup = described_setup(request)
    kept = (
        {}
        if request.searches
        else {name: getattr(setup, name) for name in ("concurrency", "max_seqs", "prefill_chunk")}
    )
    for best in VllmPlanner(request.changed(**on, **dict.fromkeys(held), **kept)).ranked()[:1]:
        values = {} if request.searches and not held else split_values(best.setup)
        values |= {name: getattr(best.setup, name) for name in held}
        if on or values:
            yield Change(f"use {gpus:,} GPUs" if on else "split it anew", on | values, adds_cards=bool(on))


def _fewer_users(request: VllmRequest) -> Iterator[Change]:
    setup = described_setup(request)
    names = ("tp", "pp", "dp", "ep", "max_seqs", "prefill_chunk")
    kept = {} if request.searches else {name: getattr(setup, name) for name in names}
    for best in VllmPlanner(request.changed(concurrency=None, **kept)).ranked()[:1]:
        users = best.setup.concurrency
        yield Change(f"carry {users:,} users", {"concurrency": users}, changes_method=True)


def _notes(request: VllmRequest, prediction: VllmPrediction) -> Iterator[Note]:
    yield from memory_notes(request.cluster)
    settings, setup = request.settings, prediction.setup
    names = (
        "seq",
        "new_tokens",
        "max_model_len",
        *(() if request.searches else ("concurrency", "max_seqs", "prefill_chunk")),
    )
    values = {name: getattr(setup, name) for name in names}
    yield from defaults_note(settings, values | {"memory_utilization": STACKS[setup.stack].serving.utilization})
    usual = min(server_defaults(request.cluster.smallest)[1], setup.prefill_chunk)
    if not (request.searches or settings.max_seqs) and prediction.fits and setup.max_seqs < usual:
        text = (
            f"vLLM will not start with its default of {usual:,} sequences, for lack of room for their recurrent states"
        )
        yield warning("fewer-seqs", f"{text}: give it --max-num-seqs {setup.max_seqs}")
    if (idle := request.gpus - setup.gpus) > 0:
        yield assumption("idle-gpus", f"{idle:,} of the {request.gpus:,} GPUs are not used")
    if setup.quantize not in (None, "fp8"):
        text = f"vLLM cannot make {setup.quantize.upper()} weights as it loads: serve a checkpoint that has them"
        text += f", since the line would load {prediction.source[0]} as it is stored" * request.searches
        yield (warning if request.searches else assumption)("needs-checkpoint", text)
    if (settings.ttft or settings.tpot) and prediction.running_requests and not prediction.tpot:
        yield warning("no-speed", "the limits on latency are not checked, since the speed of these GPUs is unknown")
    for name, seconds in _past_limits(request, prediction).items():
        limit = format_seconds(getattr(settings, name))
        text = f"the range of this set-up goes past --{name} {limit}, to {format_seconds(seconds)}"
        yield warning("limit-unmet", f"{text}; a limit is met only if the whole range is within it")
