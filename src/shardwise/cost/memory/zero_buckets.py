"""Follows gradients through DeepSpeed's reduce bucket, and weights through its ZeRO-3 prefetching."""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardwise.cost.segments import Profile, Segment
from shardwise.spec.zero import ZeroConfig


class BucketTurn(NamedTuple):
    """This is what the bucket does while one segment's gradients arrive. Sizes count elements."""

    reduced: int = 0  # the largest bucket that is reduced
    copied: int = 0  # the largest that is first copied into one tensor
    waiting: int = 0  # the largest gradient that is too large for the bucket, and so waits outside for the next
    oversized: int = 0  # all of those that the last rank owns a part of
    own_piece: int = 0  # the largest part of one gradient that the last rank owns


def backward_order(profile: Profile) -> tuple[Segment, ...]:
    return (profile.head, *profile.blocks[::-1], profile.embedding)


def _trained(segment: Segment) -> list[int]:
    return [weight.count for weight in segment.weights[::-1] if weight.trainable and not weight.tied]


@lru_cache(1024)
def trained_sizes(profile: Profile) -> tuple[int, ...]:
    """Return the elements of each trained tensor, in the order of the backward pass."""
    return tuple(size for segment in backward_order(profile) for size in _trained(segment))


@lru_cache(1024)
def touched_elements(sizes: tuple[int, ...], ranks: int) -> int:
    """Count the most elements of the tensors that reach into one rank's partition. It holds their gradients whole."""
    ends = [0, *accumulate(sizes)]
    cuts = [ends[-1] * rank // ranks for rank in range(ranks + 1)]
    return max(ends[bisect_left(ends, stop)] - ends[bisect_right(ends, start) - 1] for start, stop in pairwise(cuts))


@lru_cache(1024)
def zero_bucket_turns(profile: Profile, limit: int, ranks: int, by_tensor: bool) -> tuple[BucketTurn, ...]:
    """Return a turn for each segment in the order of the backward pass, and one for the bucket that is left.

    A bucket is reduced when a gradient arrives that would overfill it. ZeRO-3 divides `by_tensor`, and so copies any
    bucket of several. The other stages cut one flat buffer, and copy a bucket that spans a cut.
    """
    partition = max(-(-sum(trained_sizes(profile)) // ranks), 1)
    turns, seen, filled, tensors = [], 0, 0, 0

    def reduced(turn: BucketTurn) -> BucketTurn:
        is_copied = tensors > 1 if by_tensor else (seen - filled) // partition != (seen - 1) // partition
        return turn._replace(reduced=max(turn.reduced, filled), copied=max(turn.copied, filled * is_copied))

    for segment in backward_order(profile):
        turn = BucketTurn()
        for size in _trained(segment):
            if filled + size > limit:
                turn, filled, tensors = reduced(turn), 0, 0
            own = min(size, max(partition - seen, 0))
            if size > limit:
                turn = turn._replace(waiting=max(turn.waiting, size), oversized=turn.oversized + size * (own > 0))
            turn = turn._replace(own_piece=max(turn.own_piece, own))
            seen, filled, tensors = seen + size, filled + size, tensors + 1
        turns.append(turn)
    return (*turns, reduced(BucketTurn(waiting=filled * (filled > limit))))


@lru_cache(1024)
def gathered_bytes(profile: Profile, config: ZeroConfig) -> tuple[int, ...]:
    """Return the bytes that ZeRO-3 has gathered in each segment's backward pass, beside the persistent parameters.

    Every module prefetches more, so the weights ahead are gathered up to the limit on live parameters. The forward
    pass also leaves those that are used again within the reuse distance, which it spans there and back.
    """
    threshold, segments = config.stage3_param_persistence_threshold, backward_order(profile)
    passing = [[weight for weight in each.weights[::-1] if weight.count > threshold] for each in segments]
    counts = [0, *accumulate(weight.count for weights in passing for weight in weights)]
    sizes = [0, *accumulate(weight.stored_bytes for weights in passing for weight in weights)]
    whole = sizes[-1] - sum(weight.stored_bytes for weight in passing[0] if weight.tied)
    ahead = config.stage3_max_live_parameters if config.stage3_prefetch_bucket_size else 0
    left = bisect_left(counts, config.stage3_max_reuse_distance // 2)
    found = []
    for start, weights in zip(accumulate(map(len, passing), initial=0), passing, strict=False):
        stop = min(max(bisect_left(counts, counts[start] + ahead), left, start), len(counts) - 1)
        in_use = max((weight.stored_bytes for weight in weights), default=0)
        found.append(max(min(sizes[stop] - sizes[start], whole), in_use))
    return tuple(found)
