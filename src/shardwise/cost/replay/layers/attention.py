"""Replays the attention half of a block: projections, rotary positions, the KV cache and the output."""

from shardwise.cost.replay.autograd.allocator import CACHE
from shardwise.cost.replay.autograd.tape import BY_HEAD, BY_TOKEN, Tensor
from shardwise.cost.replay.config import PassConfig, Replay, share
from shardwise.cost.replay.layers.linear import copy_to_tp_region, joined, linear, reduce_from_tp_region
from shardwise.cost.replay.layers.norms import norm
from shardwise.cost.replay.layers.positions import Positions, rotate
from shardwise.cost.replay.layers.sdpa import Heads, attend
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
    return positions * sum(cached_bytes(spec, config))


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
    if config.recompute_attention and config.attention != "flash":
        held = [positions.mask] if positions.mask else []
        mask = positions.mask and positions.mask.view()
        out, weights = run.checkpoint(lambda *again: attend(run, again, mask, heads)[0], qkv, held), None
    else:
        out, weights = attend(run, qkv, positions.mask, heads)
    out = reduce_from_tp_region(run, linear(run, out, spec.output))
    del named
    return out, weights


def _grouped(run: Replay, x: Tensor, heads: Heads, positions: Positions) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """Return queries, keys and values, and what else the family's code keeps in variables until attention returns."""
    spec, named = heads.spec, []
    widths = [heads.q_count * spec.head_dim, heads.kv_count * spec.head_dim, heads.kv_count * spec.value_dim]
    if len(spec.projections) == 1 or run.config.layers.packed_projections:
        packed = linear(run, x, joined(spec.projections), sum(widths))
        qkv = run.split(packed, [run.config.rows * itemsize for itemsize in widths])
        if run.quirks.packing == "by-group" and 1 < heads.kv_count < heads.q_count:
            qkv[0] = run.copy(qkv[0])
        if (
            run.quirks.rotary == "joined"
            or run.quirks.packing != "by-role"
            or run.quirks.mask != "when-needed"
            or run.quirks.scores == "filled"
        ):
            named.append(packed)
        del packed
        for index, head_norm in enumerate(spec.norms):
            qkv[index] = norm(run, qkv[index], head_norm)
    else:
        qkv = []
        for index, matrix in enumerate(spec.projections):
            # An unsharded query projection keeps its own width, which may include a gate.
            outputs = None if index == 0 and run.config.tp == 1 else widths[index]
            qkv.append(linear(run, x, matrix, outputs))
            qkv[index] = (
                qkv[index] if qkv[index].count == run.config.rows * widths[index] else _gated(run, qkv[index], named)
            )
            if index < len(spec.norms):
                qkv[index] = norm(run, qkv[index], spec.norms[index])
            if index == 0 and run.quirks.scaled_query:
                qkv[0] = run.scale(qkv[0])
    if positions.table:
        if run.quirks.rotary == "pairs":
            named += qkv[:2]
        qkv[:2] = [rotate(run, tensor, positions.table, spec, spec.head_dim) for tensor in qkv[:2]]
    if run.config.cached:
        qkv[1:] = _through_cache(run, qkv[1:], spec)
    return tuple(qkv), named


def _gated(run: Replay, both: Tensor, named: list[Tensor]) -> Tensor:
    """Split the output of a query projection that also yields a gate for attention's output, and return the query."""
    query, gate = run.split(both, (both.count // 2,) * 2)
    named.append(gate)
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
    query = linear(run, x, query_path[0])
    if spec.latent.query_rank:
        query = norm(run, query, spec.norms[0])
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
    return (whole_query, key, value), [query, compressed, latent, query_turned, key_turned]
