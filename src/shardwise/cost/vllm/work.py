"""Sums up what one replica must do for a load, as times at the datasheet's peaks, and names the constants for it."""

import functools
import math
from collections import defaultdict
from typing import NamedTuple

from shardwise.cost.timing.constants import fitted
from shardwise.cost.timing.network import group_of
from shardwise.cost.vllm.cache import kind_of
from shardwise.cost.vllm.memory import StageBudget, cache_item_bytes, held_requests
from shardwise.cost.vllm.weights import ITEM_BYTES, Arithmetic, Served, counted, shard_of
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.recurrent import Recurrent
from shardwise.spec.shape import Attention, Experts, Mixer
from shardwise.spec.stack import STACKS
from shardwise.spec.vllm import VllmSetup

# A card of unknown speed is planned for as one of these rates, and no times are given for it.
USUAL_FLOPS, USUAL_BYTES_PER_S = 300e12, 2e12


class PassWork(NamedTuple):
    """This is the work of one pass through all the stages, on one rank of each. Times are in seconds."""

    layers: float = 0
    expert_layers: float = 0
    latent_layers: float = 0
    recurrent_layers: float = 0
    quantizing_layers: float = 0
    dense_read: float = 0
    dense_matmul: float = 0  # for each token, as are the next three
    expert_matmul: float = 0
    activations: float = 0
    reduce_transfer: float = 0
    expert_read: float = 0  # of all experts
    experts: float = 1
    active_share: float = 0.5
    expert_ranks: float = 0  # 2 ln(ep) × ep, which sets the chance excess on the busiest rank
    reduce_hops: float = 0
    network_seconds: float = 0
    head_read: float = 0
    head_matmul: float = 0  # for each sequence, as are the rest
    sampling: float = 0
    cache_read: float = 0
    decode_attention: float = 0
    prompt_attention: float = 0


class Load(NamedTuple):
    """This is the load on one replica, and the limits that it meets there."""

    users: float
    prompt: int
    output: int
    most_seqs: int
    step_tokens: int
    stages: int
    held_at_start: float  # requests that the cache holds, with only their prompts
    held_at_end: float


def load_of(setup: VllmSetup, budgets: list[StageBudget]) -> Load:
    start, end = (max(held_requests(budgets, tokens), 1) for tokens in (setup.seq, setup.seq + setup.new_tokens))
    users = setup.concurrency / setup.busy_replicas
    return Load(
        users,
        setup.seq,
        setup.new_tokens,
        min(setup.max_seqs, setup.prefill_chunk),
        setup.prefill_chunk,
        setup.pp,
        start,
        end,
    )


def knows_speed(cluster: Cluster) -> bool:
    return all(gpu.memory_bytes_per_s and gpu.fp16_flops for gpu in cluster.computing)


def pass_work(model: Served, setup: VllmSetup, cluster: Cluster) -> tuple[PassWork, dict[str, str]]:
    """Return the work, and the variant of each constant that has several."""
    lengths = setup.seq, setup.new_tokens
    work, *kinds = _pass_work(model, cluster, (setup.tp, setup.pp, setup.ep), lengths, cache_item_bytes(model, setup))
    generation = target if (target := _slowest(cluster).target) in ("hopper", "blackwell") else "other"
    host = "ahead" if STACKS[setup.stack].serving.schedules_ahead else "waiting"
    # Marlin's kernels were written for Ampere, and leave the wider tensor cores of Hopper and Blackwell partly idle.
    dense, experts = (f"{kind}-wide" if kind == "weight-only" and generation != "other" else kind for kind in kinds)
    variants = dict.fromkeys(("read", "cache", "layer_seconds"), generation) | {"matmul": dense}
    variants |= dict.fromkeys(("expert_read", "expert_matmul"), experts)
    return work, variants | dict.fromkeys(("step_seconds", "sequence_seconds"), host)


def kernels_on(device: Device, arithmetic: Arithmetic) -> tuple[str, float]:
    """Return the kind of kernel that a card runs for some weights, and its peak."""
    half = device.fp16_flops or USUAL_FLOPS
    if arithmetic == "fp4" and device.fp4_flops:
        return "fp4", device.fp4_flops
    if arithmetic == "mxfp4" and device.target == "blackwell" and device.fp8_flops:  # with MXFP8 activations
        return "fp4", device.fp8_flops
    if arithmetic == "int8" or (arithmetic == "fp8" and device.fp8_flops):
        return "8-bit", device.fp8_flops or 2 * half
    return "16-bit" if arithmetic == "16-bit" else "weight-only", half


def _slowest(cluster: Cluster) -> Device:
    return min(cluster.computing, key=lambda device: device.memory_bytes_per_s or 0)


@functools.lru_cache(maxsize=512)
def _pass_work(
    model: Served, cluster: Cluster, degrees: tuple[int, int, int], lengths: tuple[int, int], cache_bytes: int
) -> tuple[PassWork, str, str]:
    (tp, pp, ep), shape, device = degrees, model.shape, _slowest(cluster)
    bandwidth, half = device.memory_bytes_per_s or USUAL_BYTES_PER_S, device.fp16_flops or USUAL_FLOPS
    kind, peak = kernels_on(device, model.arithmetic)
    sums: dict[str, float] = defaultdict(float)
    experts_kind, group = "16-bit", group_of(cluster, tp, 1, fitted())
    state = ITEM_BYTES * shape.hidden
    for block, count in counted(shape, range(len(shape.blocks))):
        shard, mixer = shard_of(block, shape.quantization, tp, ep), block.mixer
        halves = bool(mixer.linears()) + bool(block.mlp)
        one: dict[str, float] = {
            "layers": halves / 2,
            "latent_layers": isinstance(mixer, Attention) and bool(mixer.latent),
            "recurrent_layers": isinstance(mixer, Recurrent),
            "quantizing_layers": kind in ("8-bit", "fp4") and bool(shard.packed_weights or shard.experts_packed),
            "dense_read": shard.dense_bytes / bandwidth,
            "dense_matmul": 2 * (shard.float_weights / half + shard.packed_weights / peak),
            "activations": halves / 2 * state / bandwidth,
            "reduce_transfer": halves * 2 * state * (1 - 1 / tp) / (group.bus_bytes_per_s * group.reduce_gain),
            "reduce_hops": halves * math.log2(tp),
            "network_seconds": halves * group.reduce_latency * group.spans_nodes,
            "packed": shard.packed_weights - shard.float_weights,
        }
        if isinstance(routed := block.mlp, Experts):
            experts_kind, share = kind if shard.experts_packed else "16-bit", routed.active / routed.count
            sums["experts"], sums["active"] = routed.count, routed.active
            one |= {"expert_layers": 1, "expert_read": shard.expert_bytes / bandwidth}
            one["expert_matmul"] = 2 * shard.expert_weights * share / (peak if shard.experts_packed else half)
        for name, amount in (one | _mixing(mixer, tp, cache_bytes, lengths, (bandwidth, half))).items():
            sums[name] += count * amount
    table = shape.vocab * shape.hidden / tp
    sends = group_of(cluster, pp, tp, fitted())
    sums["reduce_transfer"] += (pp - 1) * 2 * state / sends.send_bytes_per_s
    work = PassWork(**{name: amount for name, amount in sums.items() if name in PassWork._fields})._replace(
        active_share=sums["active"] / sums["experts"] if sums["experts"] else 0.5,
        experts=sums["experts"] or 1,
        expert_ranks=2 * math.log(ep) * ep,
        head_read=ITEM_BYTES * table / bandwidth,
        head_matmul=2 * table / half,
        sampling=shape.vocab / bandwidth,
    )
    return work, kind if sums["packed"] > 0 else "16-bit", experts_kind


def _mixing(
    mixer: Mixer, tp: int, cache_bytes: int, lengths: tuple[int, int], rates: tuple[float, float]
) -> dict[str, float]:
    (prompt, output), (bandwidth, half) = lengths, rates
    if isinstance(mixer, Recurrent) and (kind := kind_of(mixer, tp, cache_bytes)):
        return {"cache_read": 2 * kind.state_bytes / bandwidth}
    if not isinstance(mixer, Attention) or (kind := kind_of(mixer.replace(kv="own"), tp, cache_bytes)) is None:
        return {}
    reach = mixer.indexer.top_k if mixer.indexer else mixer.window or math.inf
    seen, pair = min(prompt + output / 2, reach), 2 * mixer.heads / tp * (mixer.head_dim + mixer.value_dim)
    # In decoding, latent attention works on the bottleneck itself.
    decoded = 2 * mixer.heads / tp * (mixer.projections[-2].outputs + mixer.latent.kv_rank) if mixer.latent else pair
    ramp = min(prompt, reach)
    return {
        "cache_read": seen * kind.token_bytes / bandwidth,
        "decode_attention": seen * decoded / half,
        "prompt_attention": ramp * (prompt - ramp / 2) * pair / half,
    }
