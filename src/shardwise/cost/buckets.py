"""Follows the engine's gradient buckets through a stage's segments, for their memory and their collectives."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shardwise.cost.segments import Segment

_FP32 = 4


class BucketLoad(NamedTuple):
    """A bucket load is what a segment adds to a bucket, or what a bucket holds."""

    total_bytes: int = 0
    small_bytes: int = 0  # of the tensors that are packed together
    small_tensors: int = 0
    large_tensors: int = 0  # each is reduced where it lies
    small_routed_bytes: int = 0  # of the small ones, those that are packed apart, for the experts' own replicas
    largest_bytes: int = 0  # of the large ones

    def plus(self, other: "BucketLoad", times: int) -> "BucketLoad":
        sums = (own + times * added for own, added in zip(self[:-1], other[:-1], strict=True))
        return BucketLoad._make((*sums, max(self.largest_bytes, other.largest_bytes if times else 0)))

    @property
    def packed_bytes(self) -> int:
        """Return the size of the larger buffer of small tensors."""
        return max(self.small_routed_bytes, self.small_bytes - self.small_routed_bytes)

    @property
    def copied_bytes(self) -> int:
        return self.packed_bytes if self.small_tensors > 1 else 0


@lru_cache(16384)
def bucket_load(segment: Segment, limit_bytes: int, *, widened: bool, pipelined: bool, ep: bool = False) -> BucketLoad:
    """Sort a segment's gradients by size. They are `widened` to fp32 under master weights."""
    trained = [weight for weight in segment.weights if weight.trainable and (pipelined or not weight.tied)]
    sizes = [weight.count * (_FP32 if widened else weight.itemsize) for weight in trained]
    large = [size for size in sizes if size >= limit_bytes]
    routed = sum(
        size for size, weight in zip(sizes, trained, strict=True) if ep and weight.routed and size < limit_bytes
    )
    small = sum(sizes) - sum(large), len(sizes) - len(large)
    return BucketLoad(sum(sizes), *small, len(large), routed, max(large, default=0))


Turns = list[tuple[int, BucketLoad | None]]  # so many of a run's segments, and the bucket that then starts, if any


def bucket_turns(runs: Sequence[tuple[BucketLoad, int]], limit_bytes: int) -> list[Turns]:
    """Say where buckets start in each run of equal segments. The runs are in the order of the backward pass.

    Memory moves evenly through a run, so of its equal buckets only the first and the last are listed.
    """
    filling, found = BucketLoad(), []
    for load, count in runs:
        turns: Turns = []
        if load.total_bytes and (first := max(1, -(-(limit_bytes - filling.total_bytes) // load.total_bytes))) <= count:
            turns.append((first, filling.plus(load, first)))
            each = max(1, -(-limit_bytes // load.total_bytes))
            (more, count), filling = divmod(count - first, each), BucketLoad()
            turns += [(each * buckets, filling.plus(load, each)) for buckets in (min(more, 1), more - 1) if buckets > 0]
        filling = filling.plus(load, count)
        found.append([*turns, (count, None)])
    if filling.total_bytes:
        found[-1].append((0, filling))
    return found
