"""Predicts the mean latencies of a replica whose users each send their next request as the last one ends.

Prompts are read in chunks that share steps with decoding, so each prompt delays every running request. This is plain
arithmetic, with no branch, so that `benchmarks/vllm_accuracy.py` can fit `time.json` on arrays of runs.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from shardwise.cost.vllm.memory import MOST_GRAPH_TOKENS
from shardwise.cost.vllm.work import Load, PassWork

FILE = Path(__file__).with_name("time.json")


class Latency(NamedTuple):
    running: float  # requests
    tpot: dict[str, float]  # seconds by cause
    ttft: dict[str, float]
    tokens_per_second: float


def latency(work: PassWork, load: Load, rates: Mapping[str, float]) -> Latency:
    """Work out the steady state. `rates` has the constants under their plain names."""
    held = 1 / (rates["occupancy"] / load.held_at_end + (1 - rates["occupancy"]) / load.held_at_start)
    admitted = _least(load.users, load.most_seqs)
    running = _least(admitted, _most(held, 1))
    # Several batches are in a pipeline at once, and each stage works on one of them.
    batches = _least(1 + (load.stages - 1) * rates["pipeline_overlap"], running)
    batch = running / batches
    step = _pass(work, batch, rates) | _sampled(work, batch, rates)
    decode, bare = sum(step.values()), sum(_pass(work, batch, rates).values())

    room = _most(load.step_tokens - batch, 1)
    chunks = -(-load.prompt // room)
    # Where prompts arrive faster than steps pass, several share a step.
    together = _most(_least(batch / load.output, room / load.prompt), 1)
    tokens = batch + together * load.prompt / chunks
    launches = work.layers * rates["launch_seconds"] * (tokens > MOST_GRAPH_TOKENS)
    mixed = _most(sum(_pass(work, tokens, rates).values()), launches)
    prompt = chunks * (mixed - bare) / together + work.prompt_attention * rates["attention"]
    alone = _pass(work, batch + room, rates)
    in_bulk = (sum(alone.values()) * load.prompt / room + work.prompt_attention * rates["attention"]) / batches

    overrun = _least(_most(admitted / load.held_at_end - 1, 0), 1)  # of the cache, were all requests to end together
    again = overrun * rates["recompute"] * in_bulk * (running < load.users) * load.output / (load.prompt + load.output)
    tpot = step | {
        "other prompts": (batch - 1) * prompt / load.output,
        "evictions": (running - 1) * again / load.output,
    }
    own = rates["request_seconds"] + load.prompt * rates["tokenize_seconds"] + chunks * decode + prompt
    sharing = _most(_least(batch, room / load.prompt) - 1, 0)
    behind = (rates["burst"] * (running - 1) / 2 + rates["bunching"] * sharing) * in_bulk
    behind = behind + rates["waiting_steps"] * sum(tpot.values()) * (1 - 1 / running)
    lifetime = chunks * decode + prompt + (load.output - 1) * sum(tpot.values())
    queue = (load.users / running - 1) * lifetime
    ttft = {"its prompt": own, "other prompts": behind, "the queue": rates["queue"] * queue}
    cycle = _most(lifetime + queue, own + behind + lifetime - chunks * decode - prompt)
    return Latency(running, tpot, ttft, load.users * load.output / cycle)


def _pass(work: PassWork, tokens: float, rates: Mapping[str, float]) -> dict[str, float]:
    """Time the blocks on some tokens, apart from attention."""
    touched = 1 - (1 - work.active_share) ** (tokens ** rates["routing_exponent"])
    busiest = 1 + rates["imbalance"] * (work.expert_ranks * (1 - touched) / (touched * work.experts)) ** 0.5
    dense = work.dense_read * rates["read"], tokens * work.dense_matmul * rates["matmul"]
    routed = (
        busiest * touched * work.expert_read * rates["read"] * rates["expert_read"],
        tokens * work.expert_matmul * rates["expert_matmul"],
    )
    power = rates["blend"]
    products = sum((read**power + matmul**power) ** (1 / power) for read, matmul in (dense, routed))
    fixed = work.layers * rates["layer_seconds"] + work.quantizing_layers * rates["quantize_seconds"]
    fixed = (
        fixed + work.expert_layers * rates["expert_layer_seconds"] + work.latent_layers * rates["latent_layer_seconds"]
    )
    latencies = work.reduce_hops * rates["reduce_seconds"] + work.network_seconds
    return {
        "weights": dense[0] + routed[0],
        "arithmetic": products - dense[0] - routed[0] + tokens * work.activations * rates["activations"],
        "latency": fixed + work.recurrent_layers * rates["recurrent_layer_seconds"],
        "communication": latencies + tokens * work.reduce_transfer * rates["reduce"],
    }


def _sampled(work: PassWork, sequences: float, rates: Mapping[str, float]) -> dict[str, float]:
    """Time what a step does once for each sequence."""
    attention = _most(work.cache_read * rates["cache"], work.decode_attention * rates["decode_attention"])
    head = _most(work.head_read * rates["read"], sequences * work.head_matmul * rates["matmul"])
    host = rates["step_seconds"] + sequences * rates["sequence_seconds"]
    return {"cache": sequences * attention, "sampling": head + sequences * work.sampling * rates["sampling"] + host}


def _least(first: float, second: float) -> float:
    return (first + second - abs(first - second)) / 2


def _most(first: float, second: float) -> float:
    return (first + second + abs(first - second)) / 2
