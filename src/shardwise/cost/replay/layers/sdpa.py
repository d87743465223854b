"""Replays scaled dot-product attention: eagerly, or by whichever kernel torch would pick."""

from typing import NamedTuple

from shardwise.cost.replay.autograd.tape import BY_HEAD, BY_TOKEN, FP32, InputGradients, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.cost.segments import Kernel
from shardwise.spec.kernel_choice import MAX_FLASH_HEAD
from shardwise.spec.shape import Attention

_CPU_KEY_TILE = 512
_CPU_QUERY_TILES = ((768, 256), (192, 64), (0, 32))  # (from this many queries, the tile): FlashAttentionKernel.cpp


class Heads(NamedTuple):
    """This record holds the sizes of one attention call on this rank."""

    spec: Attention
    q_count: int
    kv_count: int
    queries: int
    keys: int
    batch: int
    ring: int = 1  # so many ranks each have that many queries and keys of a sequence, and pass the keys round

    @property
    def products(self) -> int:
        return self.batch * self.q_count


def attend(run: Replay, qkv: tuple[Tensor, ...], mask: Tensor | None, heads: Heads) -> tuple[Tensor, Tensor | None]:
    """Return attention's output, laid out by token, and the attention weights where the code returns them."""
    query, key, value = qkv
    if run.config.attention != "eager" or heads.ring > 1:
        return _by_token(run, _sdpa(run, query, key, value, mask, heads), heads), None
    key, value = _repeat(run, key, heads), _repeat(run, value, heads)
    named: list[Tensor] = []  # what the family's code keeps a name for until attention returns
    if run.quirks.scores == "biased":
        query, key, value = (_batched(run, tensor, heads).view(BY_HEAD) for tensor in (query, key, value))
    if run.config.layers.own_attention:  # scale, mask and softmax in one kernel
        weights = run.unary(_compare(run, query, key, heads), saves_output=True)
    else:
        weights = _weights(run, (query, key, value), mask, heads, named)
    weights = run.dropout(weights, run.rate(heads.spec.dropout), fused=run.config.layers.fused_elementwise)
    return _by_token(run, _mix(run, weights, value, heads), heads), weights


def _repeat(run: Replay, x: Tensor, heads: Heads, *, copy: bool = False) -> Tensor:
    if heads.kv_count == heads.q_count:
        return x
    wide = run.expand(x, x.count // heads.kv_count * heads.q_count)
    return run.copy(wide, BY_HEAD) if copy or heads.kv_count > 1 else wide


def _by_token(run: Replay, x: Tensor, heads: Heads) -> Tensor:
    return run.copy(x) if x.order == BY_HEAD and heads.queries > 1 and heads.q_count > 1 else x.view(BY_TOKEN)


def _batched(run: Replay, x: Tensor, heads: Heads) -> Tensor:
    """Copy `x` where a batched matmul must, since only some strides let sequences and heads fold into one axis."""
    folds = x.order == BY_HEAD or heads.batch == 1 or heads.q_count == 1 or run.config.layers.own_attention
    return x if folds else run.copy(x, BY_HEAD)


def _compare(run: Replay, query: Tensor, key: Tensor, heads: Heads) -> Tensor:
    key, query = run.autocast_down(key), run.autocast_down(query)
    dims = (heads.products, heads.queries, heads.keys, heads.spec.head_dim)
    return run.product(_batched(run, query, heads), _batched(run, key, heads), dims).view(BY_HEAD)


def _mix(run: Replay, weights: Tensor, value: Tensor, heads: Heads) -> Tensor:
    value, weights = run.autocast_down(value), run.autocast_down(weights)
    dims = (heads.products, heads.queries, heads.spec.value_dim, heads.keys)
    out = run.product(weights, _batched(run, value, heads), dims).view(BY_HEAD)
    return run.record(out.view(count=out.count), (out,), lambda gradient: (_dense(run, gradient, heads),))


def _dense(run: Replay, gradient: Tensor, heads: Heads) -> Tensor:
    return run.map(gradient) if heads.batch > 1 and heads.q_count > 1 else gradient


def _weights(run: Replay, qkv: tuple[Tensor, ...], mask: Tensor | None, heads: Heads, named: list[Tensor]) -> Tensor:
    spec = heads.spec
    if run.quirks.scores == "fp32-product":
        scores = _compare(run, run.cast(qkv[0], FP32), run.cast(qkv[1], FP32), heads)
    else:
        scores = _compare(run, qkv[0], qkv[1], heads)
    if run.quirks.scores == "biased":
        named.append(scores)
    else:
        scores = run.scale(scores)
    if spec.softcap:
        scores = run.scale(scores)
        scores = run.unary(scores, saves_output=True)
        scores = run.scale(scores)
    if run.quirks.scores == "filled":
        scores = run.add(scores, Tensor(None, heads.q_count * heads.keys, FP32))
        scores = run.record(run.map(scores), (scores,), lambda gradient: (run.map(gradient),), (mask,))
    elif mask:
        scores = run.add(scores, mask)
    if run.quirks.scores in ("biased", "filled"):
        named.append(scores)
    if run.quirks.scores == "native":
        scores = run.softmax(scores)
        return run.cast(scores, qkv[2].itemsize)
    if not spec.sinks:
        in_fp32 = run.quirks.scores != "fp32-product"
        return run.cast(run.softmax(scores, fp32=in_fp32), qkv[0 if run.quirks.scores == "fp32" else 2].itemsize)
    rows = heads.products * heads.queries
    joined = run.cat((scores, run.expand(run.parameter(heads.q_count), rows)))
    joined = run.add(joined, run.gather(joined, rows, run.indices(rows)))
    named += [joined, run.softmax(joined)]
    return run.cast(run.slice(named[-1], scores.count), qkv[2].itemsize)


def _sdpa(run: Replay, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, heads: Heads) -> Tensor:
    spec, rate = heads.spec, run.rate(heads.spec.dropout)
    if spec.sinks:
        run.parameter(heads.q_count)
    same_size = spec.head_dim == spec.value_dim
    facts, best = run.config.layers, run.config.sdpa_kernel
    flash = run.config.attention == "flash" or facts.own_attention
    suits_flash = not mask and same_size and spec.head_dim <= MAX_FLASH_HEAD
    if not flash and (not suits_flash or (run.cuda and best != "flash" and facts.keeps_sdpa_fused)):
        if heads.queries > 1 or not facts.folds_decoding_queries:
            key, value = _repeat(run, key, heads), _repeat(run, value, heads)
        elif run.cuda and best == "math":  # a group's heads become one head's queries
            heads = heads._replace(q_count=heads.kv_count, queries=heads.q_count // heads.kv_count)
        heads = heads._replace(kv_count=heads.q_count)
    query, key, value = run.autocast_down(query), run.autocast_down(key), run.autocast_down(value)
    if mask:
        mask = run.map(mask, itemsize=query.itemsize) if mask.itemsize == 1 else run.autocast_down(mask)
    if run.cuda:
        flash = flash or (suits_flash and best == "flash" and query.itemsize == 2)
        if flash or (best != "math" and heads.kv_count == heads.q_count):
            return _tiled(run, (query, key, value), mask, heads, query.order if flash else BY_TOKEN)
    elif flash or (same_size and rate == 0):
        return _tiled(run, (query, key, value), mask, heads, query.order)
    return _math(run, (query, key, value), mask, heads)


def cpu_attention_tile(queries: int, keys: int) -> tuple[int, int]:
    """Return how many queries and keys the CPU's fused attention takes at a time."""
    return min(queries, next(tile for start, tile in _CPU_QUERY_TILES if queries >= start)), min(keys, _CPU_KEY_TILE)


def _tiled(run: Replay, qkv: tuple[Tensor, ...], mask: Tensor | None, heads: Heads, order: int) -> Tensor:
    """Replay flash or memory-efficient attention, which never holds all scores."""
    spec, itemsize, counts = heads.spec, qkv[0].itemsize, [tensor.count for tensor in qkv]
    rows = heads.products * heads.queries
    # A causal kernel skips the scores above the diagonal, and flash those outside the window too.
    ring, queries, keys = heads.ring, heads.ring * heads.queries, heads.ring * heads.keys
    band = min(keys, spec.window or keys)
    triangle = min(band, queries) ** 2 // 2 if keys == queries else queries**2 // 2
    scores = heads.products * (queries * keys if mask else queries * band - triangle) // ring
    flops = 2 * scores * (spec.head_dim + spec.value_dim)
    dims = (heads.products, heads.queries, heads.keys, spec.head_dim)
    moved = ring * (sum(counts) + rows * spec.value_dim) * itemsize
    tile_rows, tile_keys = cpu_attention_tile(heads.queries, heads.keys)
    tile = tile_rows * tile_keys
    narrow = tile * itemsize if itemsize < FP32 else 0

    def backward(gradient: Tensor) -> InputGradients:
        found = [run.new(count, itemsize, order if order == BY_HEAD else BY_TOKEN) for count in counts]
        if run.cuda:  # an fp32 sum of the queries' gradient, and keys and values for every query head
            grouped = heads.kv_count < heads.q_count
            repeated_bytes = 2 * heads.products * heads.keys * spec.head_dim * itemsize if grouped else 0
            run.scratch((counts[0] + rows) * FP32 + repeated_bytes)
        else:
            run.scratch(2 * (tile * FP32 + narrow))
        go_round(2)  # with their gradients
        with_scores = flops * 5 // 2  # which it makes again
        run.allocator.kernels.append(Kernel("attention", 2 * moved, with_scores, dims, itemsize, ring))
        return found

    def go_round(copies: int) -> None:
        """Pass keys and values on, and merge each rank's result into the sum."""
        if ring > 1:
            size_bytes = copies * sum(counts[1:]) * itemsize
            run.scratch(ring * size_bytes // copies + size_bytes)
            run.communicate("send", (ring - 1) * size_bytes, "cp", ring - 1)
            run.launch(3 * (ring - 1) * counts[0] * itemsize, 2 * (ring - 1), in_place=True)

    def attended() -> Tensor:
        out = run.new(rows * spec.value_dim, itemsize, BY_HEAD if order == BY_HEAD else BY_TOKEN)
        go_round(1)
        run.allocator.kernels.append(Kernel("attention", moved, flops, dims, itemsize, ring))
        return out

    out, row_sums = run.once(attended), run.once(lambda: run.new(rows, FP32))
    if not run.cuda:
        run.scratch((tile + tile_rows * (2 + spec.head_dim)) * FP32 + narrow)
    return run.record(out, qkv, backward, (*qkv, out, row_sums, mask))


def _math(run: Replay, qkv: tuple[Tensor, ...], mask: Tensor | None, heads: Heads) -> Tensor:
    """Replay torch's fallback, the math backend, which materializes the scores in fp32."""
    autocast, run.autocast = run.autocast, False
    itemsize = qkv[0].itemsize
    wide_query, wide_key, wide_value = (run.cast(tensor, FP32) for tensor in qkv)
    query = run.scale(wide_query)
    if mask is None and heads.queries > 1:
        mask = run.new(heads.queries * heads.keys, FP32)
    key, value = _repeat(run, wide_key, heads, copy=True), _repeat(run, wide_value, heads, copy=True)
    scores = _compare(run, query, run.scale(key), heads)
    if mask:
        run.launch(2 * scores.size_bytes)
    weights = run.unary(scores, saves_output=True)
    run.scratch(scores.count + scores.count // heads.keys)  # the search for rows that are masked whole
    del scores
    weights = run.dropout(weights, run.rate(heads.spec.dropout))
    returned = run.map(weights, itemsize=itemsize) if itemsize < FP32 else None
    out = run.cast(_mix(run, weights, value, heads), itemsize)
    del returned
    run.autocast = autocast
    return out
