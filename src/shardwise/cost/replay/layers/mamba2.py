"""Replays Mamba 2, as transformers writes it out in torch or as mamba-ssm fuses it."""

from shardwise.cost.replay.autograd.tape import FP32, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers import recurrent
from shardwise.cost.replay.layers.linear import copy_to_tp_region, linear, reduce_from_tp_region
from shardwise.cost.replay.layers.norms import normalized
from shardwise.cost.replay.layers.positions import Positions
from shardwise.cost.replay.layers.recurrent import ScanCost, batched
from shardwise.spec.recurrent import Mamba2


def mamba2(run: Replay, x: Tensor, spec: Mamba2, _: Positions) -> tuple[Tensor, None]:
    spec, rows = recurrent.local(spec, run.config), run.config.rows
    projected = linear(
        run, copy_to_tp_region(run, x), spec.projections[0], spec.width + spec.conv_channels + spec.heads
    )
    gate, mixed, step = run.split(projected, [rows * size for size in (spec.width, spec.conv_channels, spec.heads)])
    mixed = recurrent.convolve(run, mixed, spec)
    vectors = rows * spec.groups * spec.state_dim
    # The input, the vectors that write and read the state, the time step; then its bias, the decay rate and the skip.
    operands = [*run.split(mixed, (rows * spec.width, vectors, vectors)), step]
    learned = [run.parameter(spec.heads) for _ in range(3)]
    learned[1] = run.scale(run.exp(run.cast(learned[1], FP32)))
    if run.config.layers.fused_recurrence:
        out = _fused(run, operands + learned, spec)
    elif recurrent.is_decoding(run):
        out = _one_token(run, operands, spec)
    else:
        out, state = _chunked(run, [run.slice(operand, operand.count) for operand in operands] + learned, spec)
        whole, out = out, run.copy(out)
        recurrent.store_state(run, spec)
        del whole, state
    out = _gated_norm(run, out, gate, spec)
    return reduce_from_tp_region(run, linear(run, run.cast(out, x.itemsize), spec.output)), None


def _gated_norm(run: Replay, x: Tensor, gate: Tensor, spec: Mamba2) -> Tensor:
    weight, itemsize = run.parameter(spec.width), x.itemsize
    if run.config.layers.fused_recurrence and run.config.training:  # in training, the scan's function includes it
        return recurrent.fused(run, (x, gate, weight), x.count, itemsize, saved=(x, gate))
    out = run.mul(run.cast(x, FP32), run.unary(run.cast(gate, FP32)))
    out = normalized(run, out, spec.width // spec.groups)
    return run.mul(weight, run.cast(out, itemsize))


def _one_token(run: Replay, operands: list[Tensor], spec: Mamba2) -> Tensor:
    x, _, reader, _ = operands
    count, itemsize = recurrent.state_count(run, spec), x.itemsize
    wide, narrow = Tensor(None, count, FP32), Tensor(None, count, itemsize)
    run.launch(0, 6)  # the time step, and the two vectors for each head
    state, decay = run.map(wide), run.exp(run.map(wide))
    written = run.map(narrow)
    added = run.map(written)
    updated = run.add(run.mul(state, decay), added)
    recurrent.store_state(run, spec)
    updated = run.cast(updated, itemsize)
    out = batched(run, updated, reader, (run.config.batch * spec.heads, spec.head_dim, 1, spec.state_dim))
    recurrent.store_state(run, spec)
    return run.add(out, run.map(x))


def _triangle(run: Replay, x: Tensor, length: int) -> Tensor:
    """Replay `masked_fill` above the diagonal, which saves its mask."""
    mask = run.new(length * length, 1)
    return run.record(run.map(x), (x,), lambda gradient: (run.map(gradient),), (mask,))


def _decays(run: Replay, x: Tensor, length: int) -> Tensor:
    """Replay `exp(segment_sum(x))`: the decay between each pair among `length` positions."""
    masked = _triangle(run, run.expand(x, x.count * length), length)
    summed = run.record(run.map(masked), (masked,), lambda gradient: (run.map(run.map(run.map(gradient))),))
    summed = _triangle(run, summed, length)
    del masked
    return run.exp(summed)


def _chunked(run: Replay, operands: list[Tensor], spec: Mamba2) -> tuple[Tensor, Tensor | None]:
    """Replay `mamba2_chunk_scan`, which holds the decay between each pair of positions in a chunk, for each head."""
    x, writer, reader, step, step_bias, rate, skip = operands
    config, outputs, chunk = run.config, x.count, spec.chunk
    chunks, heads = share(config.tokens, chunk), config.batch * spec.heads
    positions, size, depth = heads * chunks * chunk, spec.head_dim, spec.state_dim
    step = run.unary(run.unary(run.add(step, run.cast(step_bias, step.itemsize))))
    x = run.cast(x, FP32)
    writer, reader = (
        run.copy(run.expand(run.cast(v, FP32), config.rows * spec.heads * depth)) for v in (writer, reader)
    )
    skipped = run.mul(skip, run.pad(x, positions * size))
    x = run.mul(x, run.cast(step, FP32))
    rate = run.mul(rate, run.cast(step, FP32))
    x, rate, writer, reader = [
        run.pad(v, positions * n) for v, n in ((x, size), (rate, 1), (writer, depth), (reader, depth))
    ]
    summed, decays = run.scale(rate), _decays(run, rate, chunk)
    # einsum moves the heads before the positions, which is a view only in a lone chunk.
    products, moves = heads * chunks, config.batch * chunks > 1 and spec.heads > 1
    x_moves = moves and chunks > 1  # the convolution left it with the positions innermost
    scores = batched(run, reader, writer, (products, chunk, chunk, depth), "ab" * moves)
    weights = run.mul(scores, decays)
    within = batched(run, weights, x, (products, chunk, size, chunk), "b" * x_moves)
    left = run.exp(run.subtract(summed, run.slice(summed, products)))
    decayed = run.mul(writer, left)
    states = batched(run, decayed, x, (products, depth, size, chunk), "a" * moves + "b" * x_moves)
    start = recurrent.cached_state(run, spec) or run.map(Tensor(None, heads * size * depth, states.itemsize))
    states = run.cat((run.cast(start, states.itemsize), states))
    between = _decays(run, run.pad(run.slice(summed, products), heads * (chunks + 1)), chunks + 1)
    carried = batched(run, between, states, (heads, chunks + 1, size * depth, chunks + 1), "b" * (config.batch > 1))
    states = run.slice(carried, products * size * depth)
    read = batched(run, reader, states, (products, chunk, size, depth), "a" * moves + "b" * (chunks > 1))
    earlier = run.mul(read, run.exp(summed))
    out = run.copy(run.add(within, earlier))
    out = run.add(out, skipped)
    return out if out.count == outputs else run.slice(out, outputs), carried if config.cached else None


def _fused(run: Replay, operands: list[Tensor], spec: Mamba2) -> Tensor:
    """Replay mamba-ssm's scan, whose backward pass makes the state of each chunk again."""
    if recurrent.is_decoding(run):
        out = recurrent.fused_step(run, operands, spec)
    else:
        config, x, chunks = run.config, operands[0], share(run.config.tokens, spec.chunk)
        states = chunks * recurrent.state_count(run, spec)
        scores = config.batch * chunks * spec.groups * spec.chunk**2 * FP32
        steps = 2 * config.rows * spec.heads * FP32
        by_head = spec.chunk * spec.head_dim + 2 * spec.head_dim * spec.state_dim
        flops = 2 * config.rows * (spec.groups * spec.chunk * spec.state_dim + spec.heads * by_head)
        # The chunks' states are made in fp32, and passed on in the input's type. So are their gradients.
        held = states * (FP32 + x.itemsize) + scores + steps
        costs = ScanCost(held, flops, launches=5), ScanCost(2 * held, 3 * flops, launches=12)
        dims = (config.batch * chunks * spec.heads, spec.chunk, spec.head_dim, spec.state_dim)
        out = recurrent.fused(
            run, operands, x.count, x.itemsize, saved=operands, costs=costs, dims=dims, saves_output=True
        )
    recurrent.store_state(run, spec)
    return out
