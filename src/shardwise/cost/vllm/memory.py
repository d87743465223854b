"""Works out what vLLM leaves for the KV cache on each GPU, by the rule of its release (`v1/worker/gpu_worker.py`)."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from shardwise.cost.timing.constants import Constants
from shardwise.cost.vllm.cache import Paging, paging_of
from shardwise.cost.vllm.weights import ITEM_BYTES, Served, counted, stage_blocks, stage_bytes
from shardwise.spec.architecture import VENDOR
from shardwise.spec.hardware import Device
from shardwise.spec.prediction import DeviceMemory
from shardwise.spec.shape import Experts, Shape
from shardwise.spec.stack import STACKS
from shardwise.spec.units import GiB
from shardwise.spec.vllm import VllmSetup

FILE = Path(__file__).with_name("memory.json")
MOST_GRAPH_TOKENS = 512
# What a release that measures its memory keeps free (`v1/worker/extensible_kv_cache.py`).
HEADROOM_BYTES = {"nvidia": GiB, "amd": 3 * GiB}
HEADROOM_SHARE = 0.75  # of the transient peak, if that is more


class StageBudget(NamedTuple):
    """This is how each GPU of one pipeline stage is spent."""

    blocks: int
    weight_bytes: float
    transient_bytes: float  # the peak of the profiled step
    other_bytes: float  # outside PyTorch's allocator, and CUDA graphs if they count
    cache_bytes: float  # what is left, which is below zero if nothing is
    late_bytes: float  # CUDA graphs, if they come after the cache
    paging: Paging

    @property
    def limit_bytes(self) -> float:
        """Return all that vLLM allows itself when it sizes the cache."""
        return self.weight_bytes + self.transient_bytes + self.other_bytes + self.cache_bytes


def cache_item_bytes(model: Served, setup: VllmSetup) -> int:
    return 1 if setup.cache_dtype == "fp8" or model.has_fp8_cache else ITEM_BYTES


def free_bytes(device: Device) -> int:
    """Return what is free once the context exists. vLLM refuses to start with a budget above that."""
    return device.capacity_bytes - (device.allowance.context_bytes if device.allowance else device.reserve_bytes)


def budget_bytes(setup: VllmSetup, device: Device) -> float:
    return (setup.memory_utilization or STACKS[setup.stack].serving.utilization) * device.capacity_bytes


def is_over_budget(setup: VllmSetup, device: Device) -> bool:
    return not STACKS[setup.stack].serving.measures_memory and budget_bytes(setup, device) > free_bytes(device)


def stage_budgets(model: Served, setup: VllmSetup, device: Device, constants: Constants) -> list[StageBudget]:
    shape, facts = model.shape, STACKS[setup.stack].serving
    age = "old" if facts.sorts_logits else "new"
    states = ITEM_BYTES * setup.prefill_chunk * shape.hidden  # of one step's tokens
    sampler = constants[f"sampler_bytes.{age}"] * min(setup.max_seqs, setup.prefill_chunk) * shape.vocab
    sampler += constants["kept_states"] * states
    outside = constants[f"outside_bytes.{age}"]
    if setup.tp > 1:
        outside += constants[f"nvlink_bytes.{age}" if device.link == "nvlink" else "nvlink_bytes.old"]
    workspace = constants["expert_states"] * states * _active_experts(shape)
    budgets = []
    for blocks, weights, widest in _stages(shape, setup.tp, setup.pp, setup.ep):
        chunk = constants["chunk_copies"] * ITEM_BYTES * setup.prefill_chunk * widest
        transient = max(chunk, sampler if blocks.stop == len(shape.blocks) else 0) + workspace
        captured = min(1, 2 * setup.max_seqs / MOST_GRAPH_TOKENS)
        graphs = (constants["graph_bytes"] + len(blocks) * constants["graph_layer_bytes"]) * (1 + captured) / 2
        other = outside + graphs * facts.budgets_graphs
        limit = budget_bytes(setup, device)
        if facts.measures_memory:
            headroom = max(HEADROOM_BYTES[VENDOR.get(device.target, "nvidia")], HEADROOM_SHARE * transient)
            limit = min(limit, free_bytes(device) - headroom)
        paging = paging_of(shape, blocks, setup.tp, cache_item_bytes(model, setup))
        left, late = limit - weights - transient - other, graphs * (not facts.budgets_graphs)
        budgets.append(StageBudget(len(blocks), weights, transient, other, left, late, paging))
    return budgets


def held_requests(budgets: list[StageBudget], tokens: float, in_flight: int = 0) -> float:
    """Return how many requests of a length the cache holds. All stages have as many blocks as the fullest."""
    sizes = ((budget.cache_bytes, budget.paging.request_bytes(tokens, in_flight)) for budget in budgets)
    return max(0, min(room / size if size else room for room, size in sizes))


def tokens_in_flight(setup: VllmSetup) -> int:
    return (setup.pp + STACKS[setup.stack].serving.schedules_ahead) * setup.prefill_chunk


def longest_requests(budgets: list[StageBudget], setup: VllmSetup) -> float:
    """Return how many requests of `max_model_len` fit. Below 1, vLLM refuses to start."""
    return held_requests(budgets, setup.max_model_len, tokens_in_flight(setup))


def seqs_with_state(budgets: list[StageBudget], most: int) -> int:
    """Return for how many of `most` sequences the pool has a block. A recurrent model needs one for each to start."""
    sizes = ((budget.cache_bytes, budget.paging.state_block_bytes) for budget in budgets)
    return max(0, min(min(int(room // size), most) if size else most for room, size in sizes))


def memory_records(budgets: list[StageBudget], setup: VllmSetup, device: Device) -> tuple[DeviceMemory, ...]:
    """Make each stage's record. Its cache is the pool, or what a start needs where the pool is smaller than that."""
    requests, records = max(longest_requests(budgets, setup), 1), []
    for index, budget in enumerate(budgets):
        cache = requests * budget.paging.request_bytes(setup.max_model_len, tokens_in_flight(setup))
        cache = max(cache, setup.max_seqs * budget.paging.state_block_bytes)
        sizes = budget.weight_bytes, cache, budget.transient_bytes, budget.other_bytes
        parts = dict(zip(("weights", "cache", "activations", "temporaries"), map(int, sizes), strict=True))
        usable = free_bytes(device) if is_over_budget(setup, device) else math.ceil(budget.limit_bytes)
        records.append(
            DeviceMemory(
                name=f"stage {index}" if len(budgets) > 1 else device.name,
                blocks=budget.blocks,
                peak_bytes=sum(parts.values()),
                parts=parts,
                state={"weights": parts["weights"], "gradients": 0, "optimizer": 0},
                reserve_bytes=device.capacity_bytes - usable,
                capacity_bytes=device.capacity_bytes,
                ranks=setup.gpus // setup.pp,
            )
        )
    return tuple(records)


@functools.lru_cache(maxsize=256)
def _stages(shape: Shape, tp: int, pp: int, ep: int) -> tuple[tuple[range, float, float], ...]:
    """Return each stage's blocks, its weights on a rank, and the most activations that a token has alive in it."""
    widths = [
        mlp.output.inputs
        for block, _ in counted(shape, range(len(shape.blocks)))
        if (mlp := block.mlp.shared if isinstance(block.mlp, Experts) else block.mlp)
    ]
    widest = 3 * max(widths, default=0) / tp + 4 * shape.hidden
    return tuple((blocks, stage_bytes(shape, blocks, tp, ep), widest) for blocks in stage_blocks(len(shape.blocks), pp))


@functools.lru_cache(maxsize=64)
def _active_experts(shape: Shape) -> int:
    return max((block.mlp.active for block in shape.blocks if isinstance(block.mlp, Experts)), default=0)
