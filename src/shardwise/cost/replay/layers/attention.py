"""Replays the attention half of a block: projections, rotary positions, the KV cache and the output."""

from shardwise.cost.replay.autograd.allocator import CACHE
from shardwise.cost.replay.autograd.tape import BY_HEAD, BY_TOKEN, FP32, Tensor
from shardwise.cost.replay.config import PassConfig, Replay, share
from shardwise.cost.replay.layers.context import attend_in_context
from shardwise.cost.replay.layers.indexer import pick_keys, selection_mask
from shardwise.cost.replay.layers.linear import copy_to_tp_region, joined, linear, reduce_from_tp_region
from shardwise.cost.replay.layers.norms import norm
from shardwise.cost.replay.layers.positions import Positions, rotate
from shardwise.cost.replay.layers.sdpa import Heads
from shardwise.spec.shape import Attention


def cached_bytes(spec: Attention, config: PassConfig) -> tuple[int, int]:
    """Return the bytes that one position of one sequence adds to this layer's two cached tensors, on one rank."""
    # Under autocast, fp32 rotary tables and norms promote what they touch.
    rotated = (
        config.itemsize
        if spec.rotary_dim and config.quirks.rotary not in ("halves-fp32", "complex")
        else config.compute_itemsize
    )
    if spec.latent:
        return spec.latent.kv_rank * config.itemsize, spec.rotary_dim * rotated
    heads = share(spec.kv_heads, config.tp)
    return heads * spec.head_dim * rotated, heads * spec.value_dim * config.compute_itemsize


def kv_cache_bytes(spec: Attention, config: PassConfig, positions: int) -> int:
    """Return what one sequence's keys and values take in this layer, on one rank."""
    if spec.kv == "borrowed":
        return 0
    index_bytes = spec.indexer.head_dim * config.itemsize if spec.indexer and spec.indexer.projections else 0
    return positions * (sum(cached_bytes(spec, config)) + index_bytes)


def attention(run: Replay, x: Tensor, spec: Attention, positions: Positions) -> tuple[Tensor, Tensor | None]:
    config = run.config
    heads = Heads(
        spec,
        share(spec.heads, config.tp),
        share(spec.kv_heads, config.tp),
        config.tokens,
        config.visible(spec.window),
        config.batch,
    )
    x = copy_to_tp_region(run, x)
    qkv, named = (_latent if spec.latent else _grouped)(run, x, heads, positions)
    mask = positions.mask
    if spec.indexer:
        assert positions.table
        named.append(pick_keys(run, x, named[0], spec, positions.table))
        if config.layers.own_attention:  # its kernel reads only the keys that were picked
            heads = heads._replace(spec=spec.replace(window=spec.indexer.top_k))
        else:
            mask = selection_mask(run, named[-1], qkv[0].itemsize)
    out, weights = attend_in_context(run, qkv, mask, heads)
    if spec.gated:
        out = run.mul(out, run.unary(named[0], saves_output=True))
    out = reduce_from_tp_region(run, linear(run, out, spec.output))
    if run.quirks.keeps_picks and run.lent is not None and named[-1].storage:
        run.picks = named[-1]
    del named
    return out, weights


def _grouped(run: Replay, x: Tensor, heads: Heads, positions: Positions) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """Return queries, keys and values, and what else the family's code keeps in variables until attention returns.

    Of those, the first is the output's gate, if there is one.
    """
    spec, named = heads.spec, list[Tensor]()
    widths = [heads.q_count * spec.head_dim, heads.kv_count * spec.head_dim, heads.kv_count * spec.value_dim]
    widths = widths[: 1 if spec.kv == "borrowed" else 2 if spec.values_are_keys else 3]
    widths[0] *= 2 if spec.gated else 1
    is_packed = len(spec.projections) < len(widths) or run.config.layers.packed_projections
    qkv = (_packed if is_packed else _separate)(run, x, heads, widths, named)
    if positions.table and spec.rotary_dim:
        if run.quirks.rotary == "pairs":
            named += qkv[:2]
        qkv[:2] = [rotate(run, tensor, positions.table, spec, spec.head_dim) for tensor in qkv[:2]]
    if run.quirks.late_head_norms:
        for index in range(len(spec.norms)):
            qkv[index] = _head_norm(run, qkv[index], spec, index)
    if spec.temperature:
        qkv[0] = run.cast(run.mul(qkv[0], Tensor(None, run.config.tokens, FP32)), qkv[0].itemsize)
    if spec.kv == "borrowed":
        count, order = (
            heads.batch * heads.keys * heads.kv_count * spec.head_dim,
            BY_HEAD if run.config.cached else BY_TOKEN,
        )
        qkv += [run.outside(count, size, order) for size in (qkv[0].itemsize, run.config.compute_itemsize)]
    elif run.config.cached:
        qkv[1:] = _through_cache(run, qkv[1:], spec)
    elif spec.kv == "lent" and run.lent is not None:
        run.lent += qkv[1:]
    elif spec.kv == "lent":  # a recomputation leaves its own there, and they keep alive all that was saved to make them
        run.shared.saved = [*run.shared.saved, *run.saved_for(qkv[1:])]
    return tuple(qkv), named


def _packed(run: Replay, x: Tensor, heads: Heads, widths: list[int], named: list[Tensor]) -> list[Tensor]:
    spec, quirks = heads.spec, run.quirks
    packed = linear(run, x, joined(spec.projections), sum(widths))
    qkv = run.split(packed, [run.config.rows * width for width in widths])
    if spec.gated:
        qkv[0] = _gated(run, qkv[0], heads, named)
    if quirks.packing == "by-group" and 1 < heads.kv_count < heads.q_count:
        qkv[0] = run.copy(qkv[0])
    if (
        quirks.rotary == "joined"
        or quirks.packing != "by-role"
        or quirks.mask != "when-needed"
        or quirks.scores == "filled"
    ):
        named.append(packed)
    del packed
    if spec.values_are_keys and len(qkv) == 2:
        qkv.append(qkv[1])
    for index in range(0 if quirks.late_head_norms else len(spec.norms)):
        qkv[index] = _head_norm(run, qkv[index], spec, index)
    return qkv


def _separate(run: Replay, x: Tensor, heads: Heads, widths: list[int], named: list[Tensor]) -> list[Tensor]:
    spec, qkv = heads.spec, []
    for index, (matrix, width) in enumerate(zip(spec.projections, widths, strict=True)):
        qkv.append(linear(run, x, matrix, width))
        if index == 0 and spec.gated:
            qkv[0] = _gated(run, qkv[0], heads, named)
        if index == 1 and spec.values_are_keys:
            qkv.append(_head_norm(run, qkv[1], spec, 2))
        if index < len(spec.norms) and not run.quirks.late_head_norms:
            qkv[index] = _head_norm(run, qkv[index], spec, index)
        if index == 0 and run.quirks.scaled_query:
            qkv[0] = run.scale(qkv[0])
    return qkv


def _head_norm(run: Replay, x: Tensor, spec: Attention, index: int) -> Tensor:
    """Replay the norm of queries, keys or values. One over all heads is cut with them, and sums over the ranks."""
    head_norm, config = spec.norms[index], run.config
    if config.tp > 1 and head_norm.width > spec.head_dim:
        run.communicate("all_reduce", config.rows * FP32)
        return norm(run, x, head_norm.replace(width=x.count // config.rows), is_whole=False)
    return norm(run, x, head_norm)


def _gated(run: Replay, both: Tensor, heads: Heads, named: list[Tensor]) -> Tensor:
    """Split the output of a query projection that also yields a gate for attention's output, and return the query."""
    query, gate = run.split(both, (both.count // 2,) * 2)
    named.append(run.copy(gate) if heads.q_count > 1 else gate)
    return query


def _through_cache(run: Replay, fresh: list[Tensor], spec: Attention) -> list[Tensor]:
    """Append to the KV cache, which outlives the pass. It grows by concatenation, so for a moment it exists twice."""
    config, grown = run.config, []
    visible, held = config.batch * config.visible(spec.window), config.batch * config.held(spec.window)
    for tensor, size_bytes in zip(fresh, cached_bytes(spec, config), strict=True):
        run.allocator.take(CACHE, visible * size_bytes)
        run.launch(2 * visible * size_bytes)
        grown.append(Tensor(None, tensor.count // config.rows * visible, tensor.itemsize, BY_HEAD))
        if not spec.window:
            run.allocator.take(CACHE, -held * size_bytes)
    if spec.window:
        run.allocator.take(CACHE, -held * sum(cached_bytes(spec, config)))
    return grown


def _latent(run: Replay, x: Tensor, heads: Heads, positions: Positions) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    spec, rows = heads.spec, run.config.rows
    assert spec.latent
    assert positions.table
    *query_path, down, up = spec.projections
    query, named = linear(run, x, query_path[0]), []
    if spec.latent.query_rank:
        query = norm(run, query, spec.norms[0])
        named = [query] if spec.indexer else []  # which reads the queries' latent
        query = linear(run, query, query_path[1])
    plain = spec.head_dim - spec.rotary_dim
    query_plain, query_turned = run.split(query, [rows * heads.q_count * size for size in (plain, spec.rotary_dim)])
    compressed = linear(run, x, down)
    latent, key_turned = run.split(compressed, (rows * spec.latent.kv_rank, rows * spec.rotary_dim))
    latent = norm(run, latent, spec.norms[-1])
    query_turned = rotate(run, query_turned, positions.table, spec, spec.rotary_dim)
    key_turned = rotate(run, key_turned, positions.table, spec, spec.rotary_dim)
    if run.config.cached:
        latent, key_turned = _through_cache(run, [latent, key_turned], spec)
    whole_query = run.cat((query_plain, query_turned))
    positions_in_all = heads.products * heads.keys
    expanded = linear(run, latent.view(BY_TOKEN), up)
    key_plain, value = run.split(expanded, (positions_in_all * plain, positions_in_all * spec.value_dim))
    key = run.record(
        run.map(Tensor(None, positions_in_all * spec.head_dim, expanded.itemsize, BY_HEAD)),
        (key_plain, key_turned),
        lambda gradient: (run.map(gradient).view(count=positions_in_all * plain), gradient),
    )
    return (whole_query, key, value), [*named, query, compressed, latent, query_turned, key_turned]
