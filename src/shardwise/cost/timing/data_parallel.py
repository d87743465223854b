"""Times what a segment's weights cost beside its kernels: gradient sums, data-parallel traffic and the update."""

import functools
from typing import Literal, NamedTuple

from shardwise.cost.buckets import bucket_load
from shardwise.cost.segments import Segment, dense_and_routed
from shardwise.cost.timing.network import CommGroup
from shardwise.cost.timing.overlap import Worker
from shardwise.spec.optimizers import OPTIMIZERS, implementation
from shardwise.spec.sharding import Sharding
from shardwise.spec.workload import DTYPE_BYTES, Workload

_FP32 = 4
_CLIP_PASSES = 3  # read for the norm, then scale in place
_UNSCALE_PASSES = 2  # fp16's loss scale
_ADD_PASSES = 3  # adding to a gradient that exists


class DataParallel(NamedTuple):
    """This record holds a sharding and the groups that carry its traffic."""

    sharding: Sharding
    whole: CommGroup  # all data-parallel ranks
    shard: CommGroup  # those that shard one copy of the state
    replicate: CommGroup  # those that hold the same shard, under HSDP
    forward_passes: int  # for each micro-batch
    pipelined: bool  # the head's stage then keeps its own copy of a tied matrix
    bucket_bytes: int
    micro_batches: int  # over which a deferred reduction is spread; otherwise 1


class WeightSeconds(NamedTuple):
    """These are the seconds that a segment's weights cost one rank."""

    accumulate: float = 0.0  # each micro-batch but the first
    copies: float = 0.0  # each micro-batch: into and out of FSDP's buffers, or into fp32 gradients
    host: float = 0.0  # each micro-batch
    sharding: float = 0.0  # each micro-batch: gathers and a reduce-scatter
    reduce: float = 0.0  # each step, beside the last backward pass
    gather: float = 0.0  # each step, after the update
    update: float = 0.0
    update_host: float = 0.0
    uploaded: float = 0.0  # bytes, for each pass over offloaded weights
    downloaded: float = 0.0  # bytes of gradients that an offloaded optimizer takes


class _Sizes(NamedTuple):
    """These are the sizes of a segment's weights on one tensor-parallel rank, before any sharding."""

    tensors: int
    trained_tensors: int
    gathered_bytes: int  # of all weights, in the type that products run in
    narrow_bytes: int  # of the trained ones, in that type
    made_bytes: int  # of their gradients, as backward makes them
    kept_bytes: int  # and as they are accumulated


@functools.lru_cache(maxsize=16384)
def weight_seconds(
    segment: Segment, worker: Worker, workload: Workload, data: DataParallel, experts: DataParallel | None = None
) -> WeightSeconds:
    """`experts` holds the groups of routed experts, where they have their own."""
    if experts and any(weight.routed for weight in segment.weights):
        dense, routed = dense_and_routed(segment)
        both = weight_seconds(dense, worker, workload, data), weight_seconds(routed, worker, workload, experts)
        return WeightSeconds(*map(sum, zip(*both, strict=True)))
    sizes = _sizes(segment, workload, data.pipelined)
    if data.sharding.gradients > 1 or data.sharding.shards_weights:
        traffic = _sharded_gradients(sizes, worker, workload, data)
    else:
        traffic = _whole_gradients(segment, sizes, worker, workload, data)
    update, update_host = _update_seconds(sizes, worker, workload, data.sharding)
    if workload.facts.gradients.zero_engine and (in_ram := data.sharding.in_ram):
        # Weights move in 16 bits, and gradients in fp32.
        ranks = data.sharding.optimizer
        traffic = traffic._replace(
            uploaded=(sizes.gathered_bytes if "weights" in in_ram else sizes.narrow_bytes) / ranks
        )
        if "optimizer" in in_ram:
            return traffic._replace(accumulate=0.0, downloaded=sizes.kept_bytes / ranks)
    elif data.sharding.in_ram:  # FSDP2 uploads its shards as they are, and casts them on the device
        ranks, own = data.sharding.optimizer, 2 * sizes.narrow_bytes if workload.autocast else sizes.kept_bytes
        uploaded = (
            own + sizes.gathered_bytes - sizes.narrow_bytes if data.sharding.shards_weights else sizes.narrow_bytes
        )
        return traffic._replace(accumulate=0.0, uploaded=uploaded / ranks, downloaded=own / ranks)
    return traffic._replace(update=update, update_host=update_host)


@functools.lru_cache(maxsize=4096)
def _sizes(segment: Segment, workload: Workload, pipelined: bool) -> _Sizes:
    weights = [weight for weight in segment.weights if pipelined or not weight.tied]
    trained = [weight for weight in weights if weight.trainable]
    elements, itemsize = sum(weight.count for weight in trained), DTYPE_BYTES[workload.compute_dtype]
    made_bytes = sum(weight.count * weight.itemsize for weight in trained)
    return _Sizes(
        tensors=len(weights),
        trained_tensors=len(trained),
        gathered_bytes=sum(min(weight.stored_bytes, weight.count * itemsize) for weight in weights),
        narrow_bytes=elements * itemsize,
        made_bytes=made_bytes,
        kept_bytes=_FP32 * elements if workload.master_weights else made_bytes,
    )


def _reduction(workload: Workload, sharding: Sharding) -> Literal["all_reduce", "reduce_scatter"]:
    """DeepSpeed's ZeRO-1 and ZeRO-2 all-reduce each bucket, and keep their own part."""
    return "all_reduce" if workload.facts.gradients.zero_engine and not sharding.shards_weights else "reduce_scatter"


def _sharded_gradients(sizes: _Sizes, worker: Worker, workload: Workload, data: DataParallel) -> WeightSeconds:
    """Time ZeRO-2 and ZeRO-3, which reduce-scatter each micro-batch, unless they defer that to the last.

    HSDP all-reduces the shards once a step.
    """
    facts, sharding, speeds = workload.facts.gradients, data.sharding, worker.speeds
    reduced = sizes.narrow_bytes if facts.reduces_in_16_bits else sizes.kept_bytes
    reductions = min(sizes.trained_tensors, 1)
    seconds = WeightSeconds(
        accumulate=_ADD_PASSES * sizes.kept_bytes / sharding.gradients / speeds.stream_bytes_per_s,
        host=worker.collective_host_seconds,
        sharding=data.shard.seconds(_reduction(workload, sharding), reduced, reductions),
        reduce=data.replicate.seconds("all_reduce", reduced / sharding.gradients, reductions),
    )
    if sharding.defers_reduce:
        seconds = seconds._replace(
            accumulate=(sizes.made_bytes + 2 * sizes.kept_bytes) / speeds.stream_bytes_per_s,
            sharding=0.0,
            reduce=seconds.reduce + seconds.sharding,
        )
    if not sharding.shards_weights:  # the weights stay whole, so they are gathered once, after the update
        return seconds._replace(gather=data.shard.seconds("all_gather", sizes.made_bytes, sizes.trained_tensors))
    gathers = min(sizes.tensors, 1.0) * (data.forward_passes + 1 if sharding.reshards_after_forward else 1)
    gathers /= data.micro_batches if sharding.gathers_once else 1
    tensor_host = 0.0 if facts.flat_buffers else sizes.tensors * speeds.host_seconds
    share = 1 / data.micro_batches  # of the passes, those that reduce
    return seconds._replace(
        copies=speeds.elementwise(2 * gathers * sizes.gathered_bytes + (sizes.narrow_bytes + reduced) * share),
        host=(gathers + share) * (worker.collective_host_seconds + tensor_host),
        sharding=seconds.sharding + data.shard.seconds("all_gather", gathers * sizes.gathered_bytes, gathers),
    )


def _whole_gradients(
    segment: Segment, sizes: _Sizes, worker: Worker, workload: Workload, data: DataParallel
) -> WeightSeconds:
    """Time plain data parallelism and ZeRO-1, which reduce once a step."""
    facts, shards = workload.facts.gradients, data.sharding.optimizer
    is_narrow = facts.zero_engine or (facts.reduces_in_16_bits and workload.compute_dtype == "float16")
    reduced = sizes.made_bytes if is_narrow else sizes.kept_bytes
    launches, gathers, packing = float(min(sizes.trained_tensors, 1)), float(sizes.trained_tensors), 0.0
    if not facts.flat_buffers and data.whole.ranks > 1 and sizes.trained_tensors:
        load = bucket_load(segment, data.bucket_bytes, widened=workload.master_weights, pipelined=data.pipelined)
        buckets = min(load.total_bytes / max(data.bucket_bytes, 1), 1)  # small blocks share one
        gathers = launches = load.large_tensors + (buckets if load.small_tensors else 0)
        packing = 2 * load.small_bytes / worker.speeds.stream_bytes_per_s
    if shards > 1:
        reduce = data.shard.seconds(_reduction(workload, data.sharding), reduced, launches)
        reduce += data.replicate.seconds("all_reduce", reduced / shards, launches)
    else:
        reduce = data.whole.seconds("all_reduce", reduced, launches)
    added = (sizes.made_bytes + 2 * sizes.kept_bytes) / worker.speeds.stream_bytes_per_s
    return WeightSeconds(
        accumulate=0.0 if workload.master_weights else added,
        copies=added if workload.master_weights and not facts.fused_accumulation else 0.0,
        reduce=reduce + packing,
        gather=data.shard.seconds("all_gather", sizes.made_bytes, gathers) + 2 * packing if shards > 1 else 0.0,
    )


def _update_seconds(sizes: _Sizes, worker: Worker, workload: Workload, sharding: Sharding) -> tuple[float, float]:
    """Time the clipping and the optimizer's step, on the device and on the host."""
    optimizer = OPTIMIZERS[workload.optimizer]
    chosen = implementation(workload.optimizer, workload.optimizer_impl, worker.kind)
    own_bytes = sizes.kept_bytes / sharding.optimizer
    moved = (optimizer.fused_passes if chosen == "fused" else optimizer.passes) * own_bytes
    gradient_passes = _CLIP_PASSES + (_UNSCALE_PASSES if workload.compute_dtype == "float16" else 0)
    moved += gradient_passes * own_bytes
    if workload.master_weights:  # copy the weights back, and clear the fp32 gradients
        moved += (2 * sizes.kept_bytes + sizes.made_bytes) / sharding.optimizer
    operations = optimizer.operations if chosen == "loop" else 1
    return moved / worker.speeds.stream_bytes_per_s, operations * sizes.trained_tensors * worker.speeds.host_seconds
