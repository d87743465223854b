"""Replays what the recurrent mixers share: the causal convolution, the state in the cache, and a fused scan."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from shardwise.cost.replay.autograd.allocator import CACHE
from shardwise.cost.replay.autograd.tape import FP32, InputGradients, Tensor
from shardwise.cost.replay.config import PassConfig, Replay, share
from shardwise.cost.segments import Kernel
from shardwise.spec.recurrent import Recurrent

R = TypeVar("R", bound=Recurrent)


def local(spec: R, config: PassConfig) -> R:
    """Return the sizes of one tensor-parallel rank's heads."""
    if config.tp == 1:
        return spec
    return spec.replace(heads=share(spec.heads, config.tp), groups=share(spec.groups, config.tp))


def state_bytes(spec: Recurrent, config: PassConfig, positions: int) -> int:
    """Return what one sequence keeps in this layer, on one rank: its last few inputs, and the fp32 state."""
    spec = local(spec, config)
    return _window_bytes(spec, config) + spec.width * spec.state_dim * FP32


def _window_bytes(spec: Recurrent, config: PassConfig) -> int:
    return spec.conv_channels * spec.conv_kernel * config.compute_itemsize


def state_count(run: Replay, spec: Recurrent) -> int:
    return run.config.batch * spec.width * spec.state_dim


def cached_state(run: Replay, spec: Recurrent) -> Tensor | None:
    return Tensor(None, state_count(run, spec), FP32) if run.config.past else None


def store_state(run: Replay, spec: Recurrent) -> None:
    """Copy the state into the cache, which makes room for it in the first pass."""
    if not run.config.cached:
        return
    size_bytes = state_count(run, spec) * FP32
    if not run.config.past:
        run.allocator.take(CACHE, size_bytes)
    run.launch(2 * size_bytes, in_place=True)


def is_decoding(run: Replay) -> bool:
    return run.config.tokens == 1 and run.config.past > 0


def convolve(run: Replay, x: Tensor, spec: Recurrent) -> Tensor:
    """Replay the depthwise causal convolution, and the activation after it."""
    config, count, itemsize = run.config, x.count, x.itemsize
    weight = run.parameter(spec.conv_channels, spec.conv_kernel)
    bias = run.parameter(spec.conv_channels) if spec.conv_bias else None
    column = config.batch * spec.conv_channels
    if config.cached and not config.past:
        run.allocator.take(CACHE, config.batch * _window_bytes(spec, config))
    if config.layers.fused_recurrence:
        return fused(run, (x, weight, bias), count, itemsize, saved=(x,))
    if config.past:
        x = run.cat((Tensor(None, column * spec.conv_kernel, itemsize), x))
    outputs = 2 * column if is_decoding(run) else x.count + column * (spec.conv_kernel - 1)
    out = _depthwise(run, run.cast(x, weight.itemsize), (weight, bias), outputs)
    out = run.unary(run.slice(out, count if is_decoding(run) else x.count))
    return out if out.count == count else run.slice(out, count)


def _depthwise(run: Replay, x: Tensor, vectors: tuple[Tensor, Tensor | None], outputs: int) -> Tensor:
    """Replay conv1d on a transposed input. The CPU runs each channel alone, and joins the results."""
    operands = [run.autocast_down(x), *(vector and run.autocast_weight(vector, cached=False) for vector in vectors)]
    sizes = [operand.count if operand and operand.node else 0 for operand in operands]
    inputs, itemsize = x.count, run.config.compute_itemsize

    def written(count: int) -> Tensor:
        pieces = None if run.cuda else run.scratch(count * itemsize)
        out = run.map(Tensor(None, count, itemsize))
        del pieces
        return out

    def backward(_: Tensor) -> InputGradients:
        dense = run.map(Tensor(None, inputs, itemsize))
        found = [written(size) if size else None for size in sizes]
        del dense
        return found

    dense = run.map(Tensor(None, inputs, itemsize))
    out = written(outputs)
    del dense
    return run.record(out, operands, backward, operands[:2])


def batched(run: Replay, a: Tensor, b: Tensor, dims: tuple[int, int, int, int], copied: str = "") -> Tensor:
    """Replay a batched matmul. `copied` names the operands whose batch axes do not fold into one without a copy."""
    a, b = run.autocast_down(a), run.autocast_down(b)
    a = run.copy(a) if "a" in copied else a
    b = run.copy(b) if "b" in copied else b
    return run.product(a, b, dims)


class ScanCost(NamedTuple):
    """This is what the kernels of a fused scan do in one direction, beside reading inputs and writing outputs."""

    scratch_bytes: int = 0
    flops: int = 0
    launches: int = 1


def fused(
    run: Replay,
    inputs: Sequence[Tensor | None],
    count: int,
    itemsize: int,
    *,
    saved: Sequence[Tensor] = (),
    costs: tuple[ScanCost, ScanCost] = (ScanCost(), ScanCost()),
    dims: tuple[int, int, int, int] = (1, 1, 1, 1),
    saves_output: bool = False,
) -> Tensor:
    """Replay one autograd function of fused kernels, with its `costs` forward and backward."""
    sizes = [(tensor.count, tensor.itemsize) if tensor and tensor.node else None for tensor in inputs]
    moved_bytes = sum(tensor.size_bytes for tensor in inputs if tensor) + count * itemsize

    def work(cost: ScanCost, passes: int) -> None:
        run.scratch(cost.scratch_bytes)
        moved = passes * moved_bytes + 2 * cost.scratch_bytes
        if cost.flops:
            run.allocator.kernels.append(Kernel("matmul", moved, cost.flops, dims, itemsize, cost.launches))
        else:
            run.launch(moved, cost.launches)

    def backward(_: Tensor) -> InputGradients:
        found = [run.new(*size) if size else None for size in sizes]
        work(costs[1], 2)
        return found

    out = run.new(count, itemsize)
    work(costs[0], 1)
    return run.record(out, inputs, backward, (*saved, out if saves_output else None))


def fused_step(run: Replay, inputs: Sequence[Tensor], spec: Recurrent) -> Tensor:
    """Replay a fused kernel that advances a copy of the state by one token."""
    cost = ScanCost(state_count(run, spec) * FP32)
    return fused(run, inputs, run.config.rows * spec.width, run.config.compute_itemsize, costs=(cost, cost))
