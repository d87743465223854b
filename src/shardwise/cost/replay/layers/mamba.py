"""Replays the first Mamba, as transformers writes it out in torch or as mamba-ssm fuses it."""

from shardwise.cost.replay.autograd.loops import loop
from shardwise.cost.replay.autograd.tape import FP32, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers import recurrent
from shardwise.cost.replay.layers.linear import affine, copy_to_tp_region, linear, reduce_from_tp_region
from shardwise.cost.replay.layers.positions import Positions
from shardwise.cost.replay.layers.recurrent import ScanCost, batched
from shardwise.spec.recurrent import Mamba

_FUSED_CHUNK = 2048  # the fused scan keeps two fp32 numbers for each state element, once in so many tokens


def mamba(run: Replay, x: Tensor, spec: Mamba, _: Positions) -> tuple[Tensor, None]:
    spec, config = recurrent.local(spec, run.config), run.config
    (into, selecting, to_step), rows = spec.projections, config.rows
    mixed, gate = run.split(linear(run, copy_to_tp_region(run, x), into), (rows * spec.width,) * 2)
    log_rate, skip = run.parameter(spec.width, spec.state_dim), run.parameter(spec.width)
    with run.no_grad():  # the layer makes the rates once for the fused function, and once for the scan
        unused = run.scale(run.exp(run.cast(log_rate, FP32)))
    mixed = recurrent.convolve(run, mixed, spec)
    is_strided = config.batch > 1 and config.tokens > 1 and not config.layers.fused_recurrence
    selected = linear(run, run.copy(mixed) if is_strided else mixed, selecting)
    if config.tp > 1:
        run.communicate("all_reduce", selected.size_bytes)
    step, writer, reader = run.split(selected, [rows * size for size in (to_step.inputs, *(spec.state_dim,) * 2)])
    step = affine(run, step, run.parameter(spec.width, to_step.inputs), None, to_step.inputs)
    operands = [mixed, step, writer, reader, gate]
    learned = [
        run.scale(run.exp(run.cast(log_rate, FP32))),
        run.cast(run.parameter(spec.width), FP32),
        run.cast(skip, FP32),
    ]
    if config.layers.fused_recurrence:
        out = _fused(run, operands + learned, spec)
    elif recurrent.is_decoding(run):
        out = _one_token(run, operands, spec)
    else:
        out, state = _scan(run, [run.slice(operand, operand.count) for operand in operands] + learned, spec)
        whole, out = out, run.copy(out)
        recurrent.store_state(run, spec)
        del whole, state
    narrow = run.cast(out, x.itemsize)
    out = linear(run, run.copy(narrow) if is_strided else narrow, spec.output)
    del unused
    return reduce_from_tp_region(run, out), None


def _one_token(run: Replay, operands: list[Tensor], spec: Mamba) -> Tensor:
    x, _, _, reader, gate = operands
    wide = Tensor(None, recurrent.state_count(run, spec), FP32)
    run.launch(0, 6)  # the time step, and casts
    state, decay, written = run.map(wide), run.exp(run.map(wide)), run.map(wide)
    added = run.map(written)
    updated = run.add(run.mul(state, decay), added)
    recurrent.store_state(run, spec)
    out = batched(run, run.cast(updated, x.itemsize), reader, (run.config.batch, spec.width, 1, spec.state_dim))
    recurrent.store_state(run, spec)
    return run.mul(run.add(out, run.map(x)), run.unary(gate))


def _scan(run: Replay, operands: list[Tensor], spec: Mamba) -> tuple[Tensor, Tensor | None]:
    """Replay `mamba_selective_scan`, which holds each token's decay and input to the whole state, and then loops."""
    x, step, writer, reader, gate, rate, step_bias, skip = operands
    tokens, count = run.config.tokens, x.count * spec.state_dim
    step = run.unary(run.add(step, run.cast(step_bias, step.itemsize)))
    decay = run.exp(run.mul(run.expand(rate, count), step))
    written = run.mul(run.expand(run.cast(writer, FP32), count), step)
    added = run.mul(written, run.cast(x, FP32))
    pieces, found = run.new(x.count, x.itemsize), []

    def part(whole: Tensor) -> Tensor:
        return run.slice(whole, whole.count // tokens)

    def turn(state: Tensor, _: bool) -> Tensor:
        state = run.add(run.mul(part(decay), state), part(added))
        read = batched(
            run, run.cast(state, x.itemsize), part(reader), (run.config.batch, spec.width, 1, spec.state_dim)
        )
        found.append(Tensor(None, read.count, read.itemsize))  # `pieces` holds the memory of them all
        found[-1].node = read.node
        return state

    state = loop(run, tokens, run.new(count // tokens, x.itemsize), turn)
    one, turns = x.count // tokens, len(found)
    out = run.record(run.map(pieces), found, lambda gradient: [gradient.view(count=one) for _ in range(turns)])
    out = run.add(out, run.mul(x, skip))
    return run.mul(out, run.unary(gate)), state if run.config.cached else None


def _fused(run: Replay, operands: list[Tensor], spec: Mamba) -> Tensor:
    """Replay mamba-ssm's scan, which keeps its output before the gate, and a few states."""
    if recurrent.is_decoding(run):
        out = recurrent.fused_step(run, operands, spec)
    else:
        x, chunks = operands[0], share(run.config.tokens, _FUSED_CHUNK)
        kept = run.new(x.count, x.itemsize), run.new(2 * chunks * recurrent.state_count(run, spec), FP32)
        costs = ScanCost(), ScanCost(x.size_bytes)
        out = recurrent.fused(run, operands, x.count, x.itemsize, saved=(*operands, *kept), costs=costs)
    recurrent.store_state(run, spec)
    return out
