"""Puts the prediction of one vLLM set-up together."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardwise.cost.timing.constants import Constants, fitted
from shardwise.cost.timing.ranges import speed_with_range
from shardwise.cost.vllm import memory, time
from shardwise.cost.vllm.memory import StageBudget, free_bytes, held_requests, is_over_budget, longest_requests
from shardwise.cost.vllm.weights import Served, counted
from shardwise.cost.vllm.work import kernels_on, knows_speed, load_of, pass_work
from shardwise.spec.hardware import Cluster
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.shape import Attention, Shape
from shardwise.spec.units import format_bytes
from shardwise.spec.vllm import VllmPrediction, VllmSetup


class ServingOutcome(NamedTuple):
    """An outcome is the few figures of a set-up that a search needs."""

    setup: VllmSetup
    starts: bool
    is_safe: bool
    safe_seqs: int  # of its `max_seqs`, those that are sure of a block for their recurrent state
    budgets: list[StageBudget]
    latency: time.Latency

    @property
    def ttft(self) -> float:
        return sum(self.latency.ttft.values())

    @property
    def tpot(self) -> float:
        return sum(self.latency.tpot.values())

    @property
    def tokens_per_second(self) -> float:
        return self.setup.busy_replicas * self.latency.tokens_per_second

    @property
    def cached_requests(self) -> int:
        return int(held_requests(self.budgets, self.setup.seq + self.setup.new_tokens))


def outcome_of(model: Served, setup: VllmSetup, cluster: Cluster, constants: Constants | None = None) -> ServingOutcome:
    device, sizes = cluster.smallest, fitted(memory.FILE)
    budgets = memory.stage_budgets(model, setup, device, sizes)
    starts = longest_requests(budgets, setup) >= 1 and not is_over_budget(setup, device)
    starts = starts and memory.seqs_with_state(budgets, setup.max_seqs) == setup.max_seqs
    margin = min(sizes["spare_bytes"], device.capacity_bytes / 50)
    less = [budget._replace(cache_bytes=budget.cache_bytes - margin) for budget in budgets]
    is_safe = starts and longest_requests(less, setup) >= 1 and not _graphs_overflow(budgets, cluster)
    safe_seqs = memory.seqs_with_state(less, setup.max_seqs)
    is_safe = is_safe and safe_seqs == setup.max_seqs
    work, variants = pass_work(model, setup, cluster)
    rates = _rates(constants or fitted(time.FILE), tuple(variants.items()))
    return ServingOutcome(
        setup, starts, is_safe, safe_seqs, budgets, time.latency(work, load_of(setup, budgets), rates)
    )


def outcome_within_states(model: Served, setup: VllmSetup, cluster: Cluster) -> ServingOutcome:
    """Predict a set-up, with fewer sequences if the cache has no room for their recurrent states."""
    found = outcome_of(model, setup, cluster)
    if 0 < found.safe_seqs < setup.max_seqs:
        return outcome_of(model, setup.replace(max_seqs=found.safe_seqs), cluster)
    return found


def spread(figure: str, shape: Shape) -> float:
    """Return the factor within which four published runs in five lie."""
    return fitted(time.FILE)[f"{figure}_spread.{'experts' if shape.has_experts else 'dense'}"]


def predict(read: Model, model: Served, setup: VllmSetup, cluster: Cluster) -> VllmPrediction:
    found, shape = outcome_of(model, setup, cluster), model.shape
    devices, requests = (
        memory.memory_records(found.budgets, setup, cluster.smallest),
        longest_requests(found.budgets, setup),
    )
    users, in_flight = setup.concurrency / setup.busy_replicas, memory.tokens_in_flight(setup)
    longest = sum(budget.paging.request_bytes(setup.max_model_len, in_flight) for budget in found.budgets)
    prediction = VllmPrediction(
        fits=found.starts,
        tight=found.starts and not found.is_safe,
        peak_bytes=max(device.peak_bytes for device in devices),
        stack=setup.stack,
        parameters=shape.parameters,
        active_parameters=shape.active_parameters,
        flops_per_token=_token_flops(shape, setup.seq + setup.new_tokens // 2),
        weight_bytes=model.stored_bytes,
        device_weight_bytes=max(device.parts["weights"] for device in devices),
        kv_cache_bytes=round(requests * setup.tp * longest),
        kv_cache_tokens=int(requests * setup.max_model_len),
        cached_requests=found.cached_requests,
        devices=devices,
        model=read.id,
        cluster=cluster,
        setup=setup,
        source=_source(read),
        has_experts=shape.has_experts,
        running_requests=found.latency.running if found.starts else 0,
        evicts=found.starts and min(users, setup.max_seqs) > max(found.cached_requests, 1),
    )
    if knows_speed(cluster) and found.starts:
        ttft, tpot = (
            speed_with_range(getattr(found, name), getattr(found.latency, name), spread(name, shape))
            for name in ("ttft", "tpot")
        )
        prediction = prediction.replace(
            ttft=ttft,
            tpot=tpot,
            throughput=speed_with_range(found.tokens_per_second, found.latency.tpot, spread("throughput", shape)),
            ttft_seconds=ttft.value,
            tpot_seconds=tpot.value,
            tokens_per_second=found.tokens_per_second,
            step_seconds=ttft.value + (setup.new_tokens - 1) * tpot.value,
            bottleneck=next(iter(tpot.causes)),
        )
    return prediction.noted(
        *(note for note in read.notes if note.code != "own-code"), *_notes(prediction, model, found)
    )


@functools.lru_cache(maxsize=64)
def _rates(constants: Constants, variants: tuple[tuple[str, str], ...]) -> Mapping[str, float]:
    return constants.values | {name: constants[f"{name}.{variant}"] for name, variant in variants}


def _graphs_overflow(budgets: list[StageBudget], cluster: Cluster) -> bool:
    return any(budget.limit_bytes + budget.late_bytes > free_bytes(cluster.smallest) for budget in budgets)


def _source(model: Model) -> tuple[str, ...]:
    revision = ("--revision", model.revision) if model.revision else ()
    changes = ("--hf-overrides", json.dumps(model.overrides)) if model.overrides else ()
    return model.location or model.id.name, *revision, *changes, *["--trust-remote-code"] * model.trust_remote_code


def _token_flops(shape: Shape, depth: int) -> int:
    total = 2 * shape.vocab * shape.hidden
    for block, count in counted(shape, range(len(shape.blocks))):
        total += 2 * count * (sum(linear.parameters for linear in block.linears()) - block.idle_parameters)
        if isinstance(mixer := block.mixer, Attention):
            total += 2 * count * min(depth, mixer.window or depth) * mixer.heads * (mixer.head_dim + mixer.value_dim)
    return total


def _notes(prediction: VllmPrediction, model: Served, found: ServingOutcome) -> Iterator[Note]:
    setup, cluster = prediction.setup, prediction.cluster
    if is_over_budget(setup, cluster.smallest):
        free = format_bytes(free_bytes(cluster.smallest))
        yield warning("over-budget", f"vLLM will not start: its share of the GPU is more than the {free} that is free")
    elif found.starts and _graphs_overflow(found.budgets, cluster):
        yield warning("graphs-overflow", "this release captures its CUDA graphs beyond its share, where little is left")
    if 0 < (blocks := memory.seqs_with_state(found.budgets, setup.max_seqs)) < setup.max_seqs:
        text = f"each of --max-seqs {setup.max_seqs} needs a block for its recurrent state, and there are {blocks:,}"
        yield warning("state-blocks", f"vLLM will not start: {text}")
    if setup.prefill_chunk < model.least_step_tokens:
        text = f"vLLM wants a step of {model.least_step_tokens:,} tokens for this model's videos, and will not start"
        yield warning("short-step", f"{text}: raise --prefill-chunk, or give it --language-model-only")
    if prediction.evicts:
        text = f"the cache holds {found.cached_requests:,} whole requests, so some are evicted and read again"
        yield warning("evictions", text)
    if found.starts and (waiting := setup.concurrency - round(setup.busy_replicas * found.latency.running)) > 0:
        cause = "--max-seqs" if found.latency.running >= setup.max_seqs - 1e-6 else "the cache"
        yield warning(
            "queue", f"{waiting:,} of {setup.concurrency:,} requests wait in the queue, for lack of room in {cause}"
        )
    if model.has_fp8_cache and setup.cache_dtype != "fp8":
        yield assumption("fp8-cache", "The checkpoint selects an FP8 cache")
    if model.arithmetic in ("fp8", "fp4") and kernels_on(cluster.main, model.arithmetic)[0] == "weight-only":
        yield assumption(
            "weight-only",
            f"The {cluster.main.name} has no {model.arithmetic.upper()} units, so it multiplies in 16 bits",
        )
    if model.shape.other_parameters:
        yield assumption("text-only", "The tower's weights are loaded, and the input is text")
    if len({device.id for device in cluster.computing}) > 1:
        yield assumption("unequal-gpus", "Every GPU counts as the smallest and the slowest of them")
    if prediction.tpot:
        text = "Means under a steady load with no cached prefixes, from datasheets and published runs"
        yield assumption(
            "datasheet", f"{text}. Time per token leaves out the first, and throughput counts output alone"
        )
