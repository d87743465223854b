"""Replays the indexer of sparse attention, which scores every key for each query, and the mask made from its pick."""

from shardwise.cost.replay.autograd.allocator import CACHE
from shardwise.cost.replay.autograd.tape import FP32, INDEX_BYTES, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.cost.replay.layers.linear import linear
from shardwise.cost.replay.layers.norms import norm
from shardwise.cost.replay.layers.positions import rotate
from shardwise.spec.shape import Attention, Indexer, Norm

_PICK_BYTES = 4


def pick_keys(run: Replay, x: Tensor, query_latent: Tensor, spec: Attention, table: Tensor) -> Tensor:
    """Return the indices of each query's keys. There are always `top_k`, however few keys exist."""
    indexer, config, first = spec.indexer, run.config, len(run.weights)
    assert indexer
    if not indexer.projections:
        return Tensor(None, config.rows * indexer.top_k, _PICK_BYTES)
    with run.no_grad():
        picks = _pick(run, (x, query_latent, table), spec, indexer)
    run.weights[first:] = [weight._replace(trainable=False) for weight in run.weights[first:]]
    return picks


def _pick(run: Replay, inputs: tuple[Tensor, Tensor, Tensor], spec: Attention, indexer: Indexer) -> Tensor:
    (x, query_latent, table), (to_query, to_key, to_weights) = inputs, indexer.projections
    config, size = run.config, indexer.head_dim
    keys, rows = config.visible(None), config.rows
    plain = [
        linear(run, query_latent, to_query),
        norm(run, linear(run, x, to_key), Norm(kind="layer", width=size, bias=True)),
    ]
    turned = [rotate(run, v.view(count=v.count // size * spec.rotary_dim), table, spec, spec.rotary_dim) for v in plain]
    query, key = (run.cat((part, v.view(count=v.count - part.count))) for part, v in zip(turned, plain, strict=True))
    if config.cached:
        position_bytes = config.batch * size * config.itemsize
        run.allocator.take(CACHE, keys * position_bytes)
        run.launch(2 * keys * position_bytes)
        run.allocator.take(CACHE, -config.past * position_bytes)
        key = Tensor(None, config.batch * keys * size, key.itemsize)
    if config.layers.own_attention:  # one kernel sums over the heads
        run.multiply((config.batch, config.tokens * indexer.heads, keys, size), config.compute_itemsize)
        run.allocator.kernels[-1] = run.allocator.kernels[-1]._replace(
            moved_bytes=query.size_bytes + rows * keys * FP32
        )
        scores = run.new(rows * keys, FP32)
        linear(run, x, to_weights)
    else:
        scores = _head_scores(run, query, key, indexer)
        scores = run.map(run.map(scores))
        weights = run.autocast_down(run.scale(run.cast(linear(run, x, to_weights), FP32)))
        scores = run.product(weights, scores, (rows, 1, keys, indexer.heads))
    hidden = run.new(rows * keys, 1)
    masked = run.map(scores, hidden)
    run.scratch(rows * min(keys, indexer.top_k) * (masked.itemsize + 2 * INDEX_BYTES + 1))
    picks = run.indices(rows * indexer.top_k)
    return run.map(run.map(picks, itemsize=_PICK_BYTES))


def _head_scores(run: Replay, query: Tensor, key: Tensor, indexer: Indexer) -> Tensor:
    """Replay the product that broadcasts the keys over the queries. With several sequences, that copies them."""
    config, wide = run.config, (run.cast(query, FP32), run.cast(key, FP32))
    query, key = run.autocast_down(wide[0]), run.autocast_down(wide[1])
    if config.batch > 1 and config.tokens > 1:
        key = run.copy(run.expand(key, key.count * config.tokens))
    return run.product(query, key, (config.rows, indexer.heads, config.visible(None), indexer.head_dim))


def selection_mask(run: Replay, picks: Tensor, itemsize: int) -> Tensor:
    config = run.config
    plane = config.rows * config.visible(None)
    run.launch(picks.count * 6 * _PICK_BYTES + 2 * plane, 6)
    run.scratch(picks.count * (1 + _PICK_BYTES + INDEX_BYTES) + plane)
    boolean = run.map(run.new(plane, 1))
    return boolean if config.attention == "sdpa" else run.map(boolean, itemsize=itemsize)
