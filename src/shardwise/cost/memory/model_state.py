"""What a rank holds of one segment's parameters, given how data parallelism shards them."""

from functools import lru_cache
from typing import NamedTuple

from shardwise.cost.memory.optimizer import Trained, state_bytes
from shardwise.cost.profile import gathers_weights
from shardwise.cost.segments import Segment, Weight
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload

_FP32 = 4


class Sharding(NamedTuple):
    """Among how many ranks each kind of state is divided."""

    weights: int
    gradients: int
    optimizer: int
    pipelined: bool  # the last stage then has a tied matrix of its own


class ModelStateBytes(NamedTuple):
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0  # with any fp32 copy of the weights
    updated_bytes: int = 0  # the parameters that this rank's optimizer steps
    gathered: int = 0  # under FSDP2: all the weights, as the layers use them
    reduced: int = 0  # and all their gradients, as they are summed over ranks
    trained: tuple[Trained, ...] = ()


def sharding_of(workload: Workload, layout: Layout) -> Sharding:
    weights = layout.dp if gathers_weights(workload, layout) else 1
    gradients = layout.dp if layout.shard in ("gradients", "full") else 1
    return Sharding(weights, gradients, 1 if layout.shard == "none" else layout.dp, layout.pp > 1)


@lru_cache(16384)
def model_state(segment: Segment, workload: Workload, sharding: Sharding) -> ModelStateBytes:
    totals, trained = [0] * 6, []
    for weight in segment.weights:
        if weight.tied and not sharding.pipelined:
            continue
        figures, part = _of_weight(weight, workload, sharding)
        totals = [total + figure for total, figure in zip(totals, figures, strict=True)]
        trained += [part] if part else []
    return ModelStateBytes(*totals, trained=tuple(trained))  # type: ignore[arg-type, misc]


def _of_weight(weight: Weight, workload: Workload, sharding: Sharding) -> tuple[tuple[int, ...], Trained | None]:
    def elements(ranks: int) -> int:
        return -(-weight.rows // ranks) * (weight.count // weight.rows)  # by rows, padded to equal shares

    gathered = sharding.weights > 1
    used_bytes = weight.stored_bytes * elements(sharding.weights) // weight.count
    is_packed = weight.stored_bytes != weight.count * weight.itemsize
    # FSDP2 keeps fp32 shards, and casts them as it gathers.
    wide_shards = gathered and not is_packed and (workload.autocast or (workload.master_weights and weight.trainable))
    stored = _FP32 * elements(sharding.weights) if wide_shards else used_bytes
    if not weight.trainable:
        return (stored, 0, 0, 0, used_bytes * sharding.weights, 0), None
    has_copy = workload.master_weights and not gathered and weight.itemsize != _FP32
    itemsize = _FP32 if wide_shards or has_copy else weight.itemsize
    part = Trained(elements(sharding.optimizer), -(-weight.rows // sharding.optimizer), itemsize)
    optimizer = state_bytes(workload.optimizer, part) + has_copy * _FP32 * part.elements
    gradients = itemsize * elements(sharding.gradients)
    return (
        stored,
        gradients,
        optimizer,
        part.elements * itemsize,
        used_bytes * sharding.weights,
        gradients * sharding.gradients,
    ), part
