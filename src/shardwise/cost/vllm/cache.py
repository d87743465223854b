"""Sizes a request in vLLM's paged KV cache, after its `v1/core/kv_cache_planning.py`.

Layers of different kinds are cut into groups of one size that share a pool, and a short group is padded.
"""

import functools
from collections import Counter
from typing import NamedTuple

from shardwise.cost.vllm.weights import ITEM_BYTES, counted
from shardwise.spec.recurrent import Recurrent
from shardwise.spec.shape import Attention, Mixer, Shape

BLOCK_TOKENS = 16
NEARLY_AS_MANY = 1.5  # kinds whose counts are within this factor form one group each
_INDEXER_SCALE_BYTES = 4  # beside an FP8 key
STATE_BYTES = 4  # of a scan's state
STATE_PAGES = 2  # of a request under prefix caching: its own, and one for the cache


class CacheKind(NamedTuple):
    """This is what one kind of layer keeps on one rank."""

    token_bytes: int = 0
    window: int | None = None
    state_bytes: int = 0


def kind_of(mixer: Mixer, tp: int, item_bytes: int) -> CacheKind | None:
    if isinstance(mixer, Recurrent):
        mixer = mixer.replace(groups=max(mixer.groups, tp))  # a lone group is copied to each rank
        state = STATE_BYTES * mixer.width * mixer.state_dim + ITEM_BYTES * (mixer.conv_kernel - 1) * mixer.conv_channels
        return CacheKind(state_bytes=state // tp)
    if not isinstance(mixer, Attention) or mixer.kv == "borrowed":
        return None
    if mixer.latent:  # every rank keeps the whole bottleneck
        indexed = mixer.indexer.head_dim + _INDEXER_SCALE_BYTES if mixer.indexer and mixer.indexer.projections else 0
        return CacheKind(mixer.projections[-2].outputs * item_bytes + indexed)
    return CacheKind(max(1, mixer.kv_heads // tp) * (mixer.head_dim + mixer.value_dim) * item_bytes, mixer.window)


class Paging(NamedTuple):
    """This is how one pipeline stage pages its cache."""

    layers: tuple[tuple[CacheKind, int], ...]  # of each kind, with the padding
    block_tokens: int
    state_block_bytes: int  # of a block of the pool, if some layers are recurrent

    def request_bytes(self, tokens: float, in_flight: int = 0) -> float:
        """Return what a request of so many tokens takes. A window also keeps the tokens of the steps `in_flight`."""
        total = 0.0
        for kind, layers in self.layers:
            kept = tokens if kind.window is None else min(tokens, kind.window - 1 + in_flight + self.block_tokens)
            blocks = -(-kept // self.block_tokens)
            total += layers * (blocks * self.block_tokens * kind.token_bytes + STATE_PAGES * kind.state_bytes)
        return total


@functools.lru_cache(maxsize=512)
def paging_of(shape: Shape, blocks: range, tp: int, item_bytes: int) -> Paging:
    counts: Counter[CacheKind] = Counter()
    for block, count in counted(shape, blocks):
        if kind := kind_of(block.mixer, tp, item_bytes):
            counts[kind] += count
    if len({(kind.window, bool(kind.state_bytes)) for kind in counts}) < 2:
        return Paging(tuple(counts.items()), BLOCK_TOKENS, sum(kind.state_bytes * n for kind, n in counts.items()))
    fewest, most = min(counts.values()), max(counts.values())
    group = most if most < NEARLY_AS_MANY * fewest else fewest
    # A block grows until its page holds a recurrent state, and the state is padded to that page.
    token_bytes, state_bytes = max(kind.token_bytes for kind in counts), max(kind.state_bytes for kind in counts)
    block_tokens = BLOCK_TOKENS * max(1, -(-state_bytes // (BLOCK_TOKENS * token_bytes)))
    page = CacheKind(state_bytes=block_tokens * token_bytes)
    return Paging(
        tuple((page if kind.state_bytes else kind, -(-count // group) * group) for kind, count in counts.items()),
        block_tokens,
        group * page.state_bytes if state_bytes else 0,
    )
