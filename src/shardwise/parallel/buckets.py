"""Groups a rank's parameters into the buckets in which their gradients are reduced, by `spec.gradients`' rule."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from shardwise.parallel.param_shard import ParamShard
from shardwise.spec.gradients import bucket_bytes

Bundle = list[ParamShard]  # what one collective carries
Bucket = list[Bundle]  # what is sent as soon as all of it is ready
StageShards = Sequence[Sequence[ParamShard]]  # by segment: what comes before the blocks, each block, and the rest


def buckets_of(stages: Sequence[StageShards], gradient_bytes: Callable[[ParamShard], int]) -> list[Bucket]:
    """Return the buckets of the trained shards, in the order of the backward pass."""
    return [bucket for stage in reversed(stages) for bucket in _stage_buckets(stage, gradient_bytes)]


def _stage_buckets(stage: StageShards, gradient_bytes: Callable[[ParamShard], int]) -> Iterator[Bucket]:
    sizes = {shard: gradient_bytes(shard) for segment in stage for shard in segment if shard.held.requires_grad}
    limit = bucket_bytes(sum(sizes.values()))
    filling: list[ParamShard] = []
    for segment in reversed(stage):
        filling += [shard for shard in reversed(segment) if shard in sizes]
        if filling and (sum(sizes[shard] for shard in filling) >= limit or segment is stage[0]):
            packed: dict[object, Bundle] = defaultdict(list)
            for shard in filling:
                if sizes[shard] < limit:
                    # A scalar has no rows to divide, and experts have other replicas.
                    packed[shard.held.dtype, shard.held.ndim == 0, shard.is_expert].append(shard)
            yield [*([shard] for shard in filling if sizes[shard] >= limit), *packed.values()]
            filling = []
