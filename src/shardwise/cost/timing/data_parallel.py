"""What a segment's weights cost beside its kernels: gradient sums, data-parallel traffic and the update."""

import functools
from typing import NamedTuple

from shardwise.cost.segments import Segment
from shardwise.cost.timing.network import CommGroup
from shardwise.cost.timing.overlap import Worker
from shardwise.spec.layout import Shard
from shardwise.spec.workload import DTYPE_BYTES, Optimizer, Workload


class _Update(NamedTuple):
    """Tensors of a parameter's size that an update reads or writes, counted from torch.optim's operations."""

    fused: float | None  # None: there is no fused kernel
    unfused: float
    operations: int  # unfused


_UPDATES: dict[Optimizer, _Update] = {
    "adamw": _Update(7, 20, 8),
    "adam": _Update(7, 18, 7),
    "sgd": _Update(3, 3, 1),
    "sgd-momentum": _Update(5, 8, 3),
    "rmsprop": _Update(None, 13, 5),
    "adagrad": _Update(None, 11, 4),
    "adafactor": _Update(None, 16, 14),
    "adamw-8bit": _Update(4, 4, 1),
}
_CLIP_PASSES = 3  # read for the norm, then scale in place
_UNSCALE_PASSES = 2  # fp16's loss scale
_ADD_PASSES = 3  # adding to a gradient that exists


class WeightSeconds(NamedTuple):
    """Seconds on one rank."""

    accumulate: float = 0.0  # each micro-batch but the first
    copies: float = 0.0  # each micro-batch: into and out of sharding's buffers, or into fp32 gradients
    host: float = 0.0  # each micro-batch
    sharding: float = 0.0  # each micro-batch: gathers and a reduce-scatter
    reduce: float = 0.0  # each step, beside the last backward pass
    gather: float = 0.0  # each step, after the update
    update: float = 0.0
    update_host: float = 0.0


@functools.lru_cache(maxsize=16384)
def weight_seconds(
    segment: Segment, worker: Worker, workload: Workload, replicas: CommGroup, shard: Shard, holds_tie: bool
) -> WeightSeconds:
    """`holds_tie`: the head's stage keeps its own copy of a tied matrix."""
    weights = [weight for weight in segment.weights if holds_tie or not weight.tied]
    trained = [weight for weight in weights if weight.trainable]
    count = sum(weight.count for weight in trained)
    made_bytes = sum(weight.count * weight.itemsize for weight in trained)
    kept_bytes = 4 * count if workload.master_weights else made_bytes
    stream, stock = worker.speeds.stream_bytes_per_s, workload.kernels == "stock"
    if replicas.ranks == 1:
        shard = "none"
    share = 1 if shard == "none" else 1 / replicas.ranks

    if shard in ("gradients", "full"):
        size = DTYPE_BYTES[workload.compute_dtype]
        whole = sum(min(weight.stored_bytes, weight.count * size) for weight in weights)
        reduced = kept_bytes if stock else count * size  # fused trainers reduce in 16 bits
        gathers = (2 if shard == "full" else 1) * bool(weights)
        state = WeightSeconds(
            accumulate=_ADD_PASSES * kept_bytes * share / stream,
            copies=worker.speeds.elementwise(2 * gathers * whole + count * size + reduced),
            host=(gathers + 1) * (worker.collective_host_seconds + stock * len(weights) * worker.speeds.host_seconds),
            sharding=replicas.seconds("all_gather", gathers * whole, gathers)
            + replicas.seconds("reduce_scatter", reduced, bool(trained)),
        )
    else:
        # Our engine reduces each gradient where it lies; fused trainers reduce buckets, and only as far as they must.
        kind = "reduce_scatter" if shard == "optimizer" and not stock else "all_reduce"
        reduced = made_bytes if workload.compute_dtype == "float16" and not stock else kept_bytes  # as Megatron-LM
        added = (made_bytes + 2 * kept_bytes) / stream
        state = WeightSeconds(
            accumulate=added * (not workload.master_weights),
            copies=added * workload.master_weights * stock,  # fused trainers add inside the gradient's matmul
            reduce=replicas.seconds(kind, reduced, len(trained) if stock else bool(trained)),
            gather=replicas.seconds("all_gather", made_bytes, len(trained) * (shard == "optimizer")),
        )

    update = _UPDATES[workload.optimizer]
    fused = update.fused if workload.optimizer_impl == "fused" else None
    gradient_passes = _CLIP_PASSES + _UNSCALE_PASSES * (workload.compute_dtype == "float16")
    moved = (fused or update.unfused) * kept_bytes * share
    moved += gradient_passes * kept_bytes * (1 if shard == "optimizer" and stock else share)
    if workload.master_weights:  # copy the weights back, and clear the fp32 gradients
        moved += (2 * kept_bytes + made_bytes) * share
    operations = update.operations if workload.optimizer_impl == "loop" else 1
    return state._replace(update=moved / stream, update_host=operations * len(trained) * worker.speeds.host_seconds)
