"""Counts the weights, gradients and optimizer state that a rank holds of one segment, under a sharding."""

from functools import lru_cache
from typing import Any, NamedTuple

from shardwise.cost.memory.optimizer import Trained, state_bytes
from shardwise.cost.segments import Segment, Weight
from shardwise.spec.sharding import Sharding
from shardwise.spec.workload import Workload

_FP32 = 4


class ModelStateBytes(NamedTuple):
    """These are the bytes of model state on one rank."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0  # with any fp32 copy of the weights
    updated_bytes: int = 0  # the parameters that this rank's optimizer steps
    gathered: int = 0  # under FSDP2: all the weights, as the layers use them
    reduced: int = 0  # and all their gradients, as they are summed over ranks
    trained: tuple[Trained, ...] = ()
    host: int = 0  # what is offloaded, and so counts in none of the first three


def pinned_bytes(size_bytes: int) -> int:
    """Return what a tensor takes of torch's pinned allocator, which rounds up to a power of two."""
    return size_bytes and 1 << (size_bytes - 1).bit_length()


@lru_cache(16384)
def model_state(segment: Segment, workload: Workload, sharding: Sharding, pipelined: bool = False) -> ModelStateBytes:
    """Sum the state of a segment's weights. In a pipeline, the last stage has its own copy of a tied matrix."""
    states = [
        _of_weight(weight, workload, sharding.of_experts if weight.routed else sharding)
        for weight in segment.weights
        if pipelined or not weight.tied
    ]
    whole = ModelStateBytes(
        weights=sum(state.weights for state in states),
        gradients=sum(state.gradients for state in states),
        optimizer=sum(state.optimizer for state in states),
        updated_bytes=sum(state.updated_bytes for state in states),
        gathered=sum(state.gathered for state in states),
        reduced=sum(state.reduced for state in states),
        trained=tuple(part for state in states for part in state.trained),
    )
    if not sharding.in_ram:
        return whole
    emptied: dict[str, Any] = dict.fromkeys(sharding.in_ram, 0)
    return whole._replace(host=_host_bytes(whole, states, workload, sharding), **emptied)


def _host_bytes(whole: ModelStateBytes, states: list[ModelStateBytes], workload: Workload, sharding: Sharding) -> int:
    if workload.facts.gradients.zero_engine:
        host: int = sum(getattr(whole, part) for part in sharding.in_ram)
        host += whole.updated_bytes * ("optimizer" in sharding.in_ram)
        if sharding.stage == "optimizer":  # new weights pass through a buffer as large as ZeRO-2's gradients
            host += whole.gradients // sharding.optimizer
        return host
    if sharding.shards_weights:  # FSDP2 pins each shard of a weight or a gradient
        return whole.optimizer + sum(pinned_bytes(state.weights) + pinned_bytes(state.gradients) for state in states)
    return whole.optimizer + whole.updated_bytes  # with the gradients on the device, it steps on a copy of its own


class _Holding(NamedTuple):
    """A holding says in which types a trainer keeps the state of one weight."""

    wide_shards: bool  # the weight is stored in fp32, and cast as it is gathered
    has_copy: bool  # the optimizer steps an fp32 copy of it
    wide_gradients: bool
    is_flat: bool  # the optimizer sees one vector, with no rows to factor


def _holding(weight: Weight, workload: Workload, sharding: Sharding) -> _Holding:
    if workload.facts.gradients.zero_engine:  # ZeRO-1 and ZeRO-2 copy their partition even if it is in fp32
        has_copy = workload.master_weights or sharding.stage in ("optimizer", "gradients") or bool(sharding.in_ram)
        return _Holding(wide_shards=False, has_copy=has_copy, wide_gradients=False, is_flat=sharding.stage != "none")
    is_packed = weight.stored_bytes != weight.count * weight.itemsize
    is_mixed = workload.autocast or (workload.master_weights and weight.trainable)
    wide_shards = sharding.shards_weights and is_mixed and not is_packed
    has_copy = workload.master_weights and not sharding.shards_weights and weight.itemsize != _FP32
    return _Holding(wide_shards, has_copy, wide_gradients=wide_shards or has_copy, is_flat=False)


@lru_cache(16384)
def _of_weight(weight: Weight, workload: Workload, sharding: Sharding) -> ModelStateBytes:
    facts = workload.facts
    is_even = facts.gradients.flat_buffers or (weight.routed and facts.layers.own_experts)

    def elements(ranks: int) -> int:
        if is_even:
            return -(-weight.count // ranks)
        return -(-weight.rows // ranks) * (weight.count // weight.rows)  # by rows, padded to equal shards

    used_bytes = (weight.stored_bytes - weight.unsharded_bytes) * elements(sharding.weights) // weight.count
    wide_shards, has_copy, wide_gradients, is_flat = _holding(weight, workload, sharding)
    stored = _FP32 * elements(sharding.weights) if wide_shards else used_bytes
    if not weight.trainable:
        return ModelStateBytes(weights=stored + weight.unsharded_bytes, gathered=used_bytes * sharding.weights)
    itemsize = _FP32 if wide_shards or has_copy else weight.itemsize
    rows = elements(sharding.optimizer) if is_flat else -(-weight.rows // sharding.optimizer)
    part = Trained(elements(sharding.optimizer), rows, itemsize)
    gradients = (_FP32 if wide_gradients else weight.itemsize) * elements(sharding.gradients)
    return ModelStateBytes(
        weights=stored,
        gradients=gradients,
        optimizer=state_bytes(workload.optimizer, part) + (_FP32 * part.elements if has_copy else 0),
        updated_bytes=part.elements * itemsize,
        gathered=used_bytes * sharding.weights,
        reduced=gradients * sharding.gradients,
        trained=(part,),
    )
