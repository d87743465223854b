"""Replays gated linear attention, as transformers writes it out in torch or as flash-linear-attention fuses it."""

from shardwise.cost.replay.autograd.loops import loop
from shardwise.cost.replay.autograd.tape import FP32, InputGradients, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers import recurrent
from shardwise.cost.replay.layers.linear import copy_to_tp_region, linear, reduce_from_tp_region
from shardwise.cost.replay.layers.norms import normalized
from shardwise.cost.replay.layers.positions import Positions
from shardwise.cost.replay.layers.recurrent import ScanCost, batched
from shardwise.spec.recurrent import GatedDeltaNet

_CHUNK = 64  # in both implementations


def delta_net(run: Replay, x: Tensor, spec: GatedDeltaNet, _: Positions) -> tuple[Tensor, None]:
    spec, rows = recurrent.local(spec, run.config), run.config.rows
    x = copy_to_tp_region(run, x)
    named = [linear(run, x, matrix) for matrix in spec.projections]
    mixed, gate, strength, step = _unpacked(run, named, spec) if len(named) == 2 else (named.pop(0), *named)
    mixed = recurrent.convolve(run, mixed, spec)
    keys = rows * spec.groups * spec.state_dim
    operands = run.split(mixed, (keys, keys, rows * spec.width))
    operands.append(run.unary(strength, saves_output=True))
    bias, rate = run.parameter(spec.heads), run.exp(run.cast(run.parameter(spec.heads), FP32))
    operands.append(run.mul(run.scale(rate), run.unary(run.add(run.cast(step, FP32), bias))))
    if run.config.layers.fused_recurrence:
        out, state = _fused(run, operands, spec), None
    elif recurrent.is_decoding(run):
        out, state = _one_token(run, operands, spec)
    else:
        out, state = _chunked(run, [run.slice(operand, operand.count) for operand in operands], spec)
        named.append(out)
        out = run.copy(out)
    recurrent.store_state(run, spec)
    out = _gated_norm(run, out, gate, spec)
    out = reduce_from_tp_region(run, linear(run, out, spec.output))
    del state
    return out, None


def _unpacked(run: Replay, packed: list[Tensor], spec: GatedDeltaNet) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort Qwen3-Next's two projections, which are laid out by key head, into the four that Qwen3.5 makes."""
    rows = run.config.rows
    keys, values = rows * spec.groups * spec.state_dim, rows * spec.width
    *qkv, gate = run.split(packed[0], (keys, keys, values, values))
    strength, step = run.split(packed[1], (rows * spec.heads,) * 2)
    if spec.groups > 1:
        qkv = [run.copy(part) for part in qkv]
        if spec.heads > spec.groups:
            gate, strength, step = run.copy(gate), run.copy(strength), run.copy(step)
    elif spec.heads > 1:
        gate = run.copy(gate)
    return run.cat(qkv), gate, strength, step


def _gated_norm(run: Replay, x: Tensor, gate: Tensor, spec: GatedDeltaNet) -> Tensor:
    weight, itemsize = run.parameter(spec.head_dim), x.itemsize
    if run.config.layers.fused_elementwise:
        return recurrent.fused(run, (x, gate, weight), x.count, itemsize, saved=(x, gate))
    out = normalized(run, x, spec.head_dim)
    out = run.mul(weight, run.cast(out, itemsize))
    out = run.mul(out, run.unary(run.cast(gate, FP32)))
    return run.cast(out, itemsize)


def _widened(run: Replay, operands: list[Tensor], spec: GatedDeltaNet) -> list[Tensor]:
    """Give each value head its queries and keys, put all in fp32, and normalize and scale the first two."""
    times, wide = spec.heads // spec.groups, list(operands)
    if times > 1:
        wide[:2] = [run.copy(run.expand(x, x.count * times)) for x in wide[:2]]
    wide = [run.cast(x, FP32) for x in wide]
    for index in (0, 1):
        norms = run.reduce(run.mul(wide[index], wide[index]), wide[index].count // spec.state_dim)
        wide[index] = run.mul(wide[index], run.unary(run.shift(norms), saves_output=True, temporaries=2))
    wide[0] = run.scale(wide[0])
    return wide


def _one_token(run: Replay, operands: list[Tensor], spec: GatedDeltaNet) -> tuple[Tensor, Tensor]:
    query, key, value, strength, decay = _widened(run, operands, spec)
    out, count = run.map(value), recurrent.state_count(run, spec)
    state = run.mul(Tensor(None, count, FP32), run.exp(decay))
    change = run.mul(run.subtract(value, run.reduce(run.mul(state, key), value.count)), strength)
    state = run.add(state, run.mul(run.expand(key, count), change))
    run.reduce(run.mul(state, query), value.count)
    return run.cast(out, operands[0].itemsize), state


def _chunked(run: Replay, operands: list[Tensor], spec: GatedDeltaNet) -> tuple[Tensor, Tensor | None]:
    """Replay `torch_chunk_gated_delta_rule`, which solves all chunks at once and then walks the state through them."""
    config, itemsize, outputs = run.config, operands[0].itemsize, operands[2].count
    chunks, heads = share(config.tokens, _CHUNK), config.batch * spec.heads
    positions, keys, values = heads * chunks * _CHUNK, spec.state_dim, spec.head_dim
    query, key, value, strength, decay = _widened(run, operands, spec)
    query, key, value = (
        run.pad(query, positions * keys),
        run.pad(key, positions * keys),
        run.pad(value, positions * values),
    )
    strength, decay = run.pad(strength, positions), run.pad(decay, positions)
    strong_value, strong_key = run.mul(value, strength), run.mul(key, strength)
    summed = run.scale(decay)
    pairwise = run.subtract(run.expand(summed, positions * _CHUNK), summed)
    pairwise = run.scale(pairwise)
    pairwise = run.exp(pairwise)
    # With no cast and no padding, nothing has yet laid the operands out by head.
    is_strided = itemsize == FP32 and config.tokens % _CHUNK == 0 and spec.heads > 1
    copied = "ab" if is_strided and (chunks > 1 or (config.batch > 1 and spec.heads > spec.groups)) else ""
    within = (heads * chunks, _CHUNK, _CHUNK, keys)
    system = run.mul(batched(run, strong_key, key, within, copied), pairwise)
    scores = run.mul(batched(run, query, key, within, copied), pairwise)
    decayed_key = run.mul(strong_key, run.exp(summed))
    solved_value, solved_key = _solve(run, system, strong_value), _solve(run, system, decayed_key)
    start = [recurrent.cached_state(run, spec) or run.map(Tensor(None, heads * keys * values, FP32))]
    out = run.map(solved_value)
    query = run.mul(query, run.exp(summed))
    with run.no_grad(chunks == 1):  # these serve only the next chunk
        key = run.mul(key, run.exp(run.subtract(summed, run.slice(summed, heads * chunks))))
        chunk_decay = run.exp(run.slice(summed, heads * chunks))

    fresh = earlier = Tensor(None, 0, FP32)  # each outlives its turn

    def part(x: Tensor) -> Tensor:
        return run.slice(x, x.count // chunks)

    def turn(state: Tensor, is_last: bool) -> Tensor:
        nonlocal out, fresh, earlier
        reading = (heads, _CHUNK, values, keys)
        fresh = run.subtract(part(solved_value), batched(run, part(solved_key), state, reading))
        earlier = batched(run, part(query), state, reading)
        out = _written(run, out, run.add(earlier, batched(run, part(scores), fresh, (heads, _CHUNK, values, _CHUNK))))
        with run.no_grad(is_last):  # the loss does not depend on the last state
            return run.add(
                run.mul(state, part(chunk_decay)), batched(run, part(key), fresh, (heads, keys, values, _CHUNK))
            )

    state: Tensor | None = loop(run, chunks, start.pop(), turn)
    state = state if config.cached else None
    if chunks > 1:  # the solver lays its results out by column, so joining the chunks copies them
        out = run.copy(out)
    return run.cast(run.slice(out, outputs), itemsize), state


def _solve(run: Replay, system: Tensor, sides: Tensor) -> Tensor:
    """Replay `solve_triangular` on each chunk."""
    count, tracked = system.count, system.node is not None
    dims = (count // _CHUNK**2, _CHUNK, _CHUNK, sides.count * _CHUNK // count)

    def backward(gradient: Tensor) -> InputGradients:
        of_sides = run.map(gradient, Tensor(None, count, FP32))
        if not tracked:
            return None, of_sides
        run.multiply(dims, FP32)
        return run.map(run.map(run.new(count, FP32))), of_sides

    out = run.map(sides, system)
    return run.record(out, (system, sides), backward, (system, out))


def _written(run: Replay, whole: Tensor, piece: Tensor) -> Tensor:
    """Replay `whole[index] = piece`, whose backward copies the whole gradient."""
    count = piece.count
    run.launch(2 * piece.size_bytes, in_place=True)
    return run.record(
        whole.view(count=whole.count),
        (whole, piece),
        lambda gradient: (run.map(gradient), run.new(count, gradient.itemsize)),
    )


def _fused(run: Replay, operands: list[Tensor], spec: GatedDeltaNet) -> Tensor:
    """Replay flash-linear-attention, whose backward pass makes the state of each chunk again."""
    if recurrent.is_decoding(run):
        return recurrent.fused_step(run, operands, spec)
    config, itemsize = run.config, operands[0].itemsize
    query, key, value = (run.copy(x) for x in operands[:3])  # it takes only contiguous tensors
    query, key = run.unary(query, saves_output=True), run.unary(key, saves_output=True)
    positions, chunks = config.rows * spec.heads, share(config.tokens, _CHUNK)
    inverse = run.new(positions * _CHUNK, itemsize)
    keys, values = positions * spec.state_dim * itemsize, value.size_bytes
    states = chunks * recurrent.state_count(run, spec) * itemsize
    flops = 2 * positions * (_CHUNK * (3 * spec.state_dim + 2 * spec.head_dim) + 3 * spec.state_dim * spec.head_dim)
    last_state = recurrent.state_count(run, spec) * FP32 if config.cached else 0
    # Forward: the two solutions, the corrected values and the states. Backward: those, and the gradients of each.
    costs = (
        ScanCost(keys + 2 * values + states + last_state, flops, launches=6),
        ScanCost(5 * keys + 3 * values + 2 * states, 3 * flops, launches=10),
    )
    inputs, dims = (query, key, value, *operands[3:]), (positions // _CHUNK or 1, _CHUNK, spec.head_dim, spec.state_dim)
    return recurrent.fused(run, inputs, value.count, itemsize, saved=(*inputs, inverse), costs=costs, dims=dims)
