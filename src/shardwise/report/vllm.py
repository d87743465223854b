"""Words the answer for vLLM."""

from collections.abc import Callable

from shardwise.report.phrases import size_pair
from shardwise.report.server import ServerWords, cause_words
from shardwise.report.sheet import Cell, counted
from shardwise.search.vllm.planner import split_words
from shardwise.spec.prediction import Speed
from shardwise.spec.units import format_bytes, format_figure, format_seconds
from shardwise.spec.vllm import VllmPrediction

_PARTS = ("weights", "cache", "activations", "temporaries")


def words(prediction: VllmPrediction, width: int) -> ServerWords:
    setup, starts = prediction.setup, bool(prediction.running_requests)
    weights = f", {setup.quantize.upper()} weights" if setup.quantize else ""
    cache = ", FP8 cache" if setup.cache_dtype == "fp8" else ""
    steps = f"{setup.prefill_chunk:,} tokens a step, up to {setup.max_seqs:,} sequences"
    facts = {"Set-up": f"{split_words(setup)}, {steps}{cache}"}
    if starts:
        each = " on each replica" if setup.dp > 1 else ""
        requests = counted(prediction.cached_requests, "request")
        facts["Cache"] = f"{prediction.kv_cache_tokens:,} tokens{each}: {requests} of this length"
    if prediction.ttft and prediction.tpot and prediction.throughput:
        each_user = f", so {format_figure(1 / prediction.tpot.value)} tokens/s for each user"
        each_gpu = f", {format_figure(prediction.throughput.value / setup.gpus)} for each GPU" if setup.gpus > 1 else ""
        facts["TTFT"] = f"{_ranged(prediction.ttft, format_seconds)}\n{cause_words(prediction.ttft)}"
        facts["TPOT"] = f"{_ranged(prediction.tpot, format_seconds)}{each_user}\n{cause_words(prediction.tpot)}"
        facts["Output"] = _ranged(prediction.throughput, format_figure, " tokens/s") + each_gpu
    elif starts:
        facts["Time"] = "unknown for a card of unknown speed"
    if (cost := prediction.cost_per_million_tokens) is not None:
        facts["Cost"] = f"{format_figure(cost)} for a million output tokens, with their prompts"
    facts["Fewest"] = f"{prediction.fewest_gpus} would carry this load too" if prediction.fewest_gpus else ""
    rows: list[list[Cell]] = [["Each GPU", "layers", "weights", "cache", "a step", "other", "usable", ""]]
    for device in prediction.devices:
        sizes = (*(device.parts[part] for part in _PARTS), device.usable_bytes)
        rows.append([device.name, str(device.blocks), *map(format_bytes, sizes), ""])
    heading = "To be safe" if prediction.tight else "To meet the limits" if prediction.unmet else "To have room for all"
    return ServerWords(
        verdict=_verdict(prediction),
        task=f"{counted(setup.concurrency, 'user')}, {setup.seq:,} tokens in, {setup.new_tokens:,} out{weights}",
        facts=facts,
        fixes_heading=heading if starts else "What would fit",
        memory=rows,
    )


def _verdict(prediction: VllmPrediction) -> str:
    setup, cluster = prediction.setup, prediction.cluster
    where = f"{setup.gpus:,} × {cluster.smallest.name}" if setup.gpus > 1 else cluster.smallest.name
    if not prediction.running_requests:
        needed, usable = size_pair(prediction.tightest.peak_bytes, prediction.tightest.usable_bytes)
        each = "each of " * (setup.gpus > 1)
        return f"Does not fit: {needed} needed to start, {usable} usable on {each}{where}"
    if not prediction.fits:
        return f"Does not meet {' and '.join(prediction.unmet)}: this is the nearest on {where}"
    served = min(round(prediction.running_requests * setup.busy_replicas), setup.concurrency)
    users = (
        counted(setup.concurrency, "user")
        if served == setup.concurrency
        else f"{served:,} of {setup.concurrency:,} users"
    )
    room = f"KV cache for {prediction.cached_requests * setup.dp:,}" + " at full length" * prediction.evicts
    verb = "serves" if setup.gpus == 1 else "serve"
    return f"Fits{', but tight' * prediction.tight}: {where} {verb} {users} at once, with {room}"


def _ranged(speed: Speed, spell: Callable[[float], str], unit: str = "") -> str:
    return f"{spell(speed.value)}{unit} ({spell(speed.low)} to {spell(speed.high)})"
