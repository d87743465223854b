"""Replays LayerNorm, and the ways in which RMSNorm is written out."""

from shardwise.cost.replay.autograd.tape import FP32, STRIDED, InputGradients, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.cost.replay.layers.lean import lean_norm
from shardwise.spec.shape import Norm


def norm(run: Replay, x: Tensor, spec: Norm, *, is_whole: bool = True) -> Tensor:
    """Replay a norm. Unless it `is_whole`, tensor-parallel ranks each have a part of its width."""
    weight = run.parameter(spec.width) if spec.learned else None
    bias = run.parameter(spec.width) if spec.learned and spec.bias else None
    rows = max(x.count // spec.width, 1)
    is_fused = run.config.layers.fused_elementwise or run.config.layers.fused_norms
    if spec.kind == "layer" or is_fused:
        return _one_kernel(run, x if is_fused else run.autocast_fp32(x), (weight, bias), rows)
    if run.config.is_lean and is_whole:
        return lean_norm(run, x, weight, lambda: _long_hand(run, x, weight, spec))
    return _long_hand(run, x, weight, spec)


def _long_hand(run: Replay, x: Tensor, weight: Tensor | None, spec: Norm) -> Tensor:
    normed, itemsize = normalized(run, x, spec.width), x.itemsize
    if weight is None:
        return run.cast(normed, itemsize)
    if spec.kind == "rms":
        return run.mul(weight, run.cast(normed, itemsize))
    if spec.kind == "rms-late":
        return run.cast(run.mul(weight, normed), itemsize)
    weight = run.cast(weight, FP32)
    normed = run.mul(normed, run.shift(weight) if spec.kind == "rms-offset" else weight)
    return run.cast(normed, itemsize)


def normalized(run: Replay, x: Tensor, width: int) -> Tensor:
    """Replay the division of each run of `width` elements by its root mean square, in fp32."""
    wide = run.cast(x, FP32)
    variance = run.reduce(run.power(wide), max(x.count // width, 1), mean=True)
    return run.mul(wide, run.unary(run.shift(variance), saves_output=True, temporaries=2))


def _one_kernel(run: Replay, x: Tensor, vectors: tuple[Tensor | None, ...], rows: int) -> Tensor:
    sizes = [vector and vector.node and (vector.count, vector.itemsize) for vector in vectors]
    needs_input = x.node is not None

    def backward(gradient: Tensor) -> InputGradients:
        run.launch(2 * gradient.size_bytes)
        of_input = run.map(gradient, gradient) if needs_input else None
        return of_input, *(run.new(*size) if size else None for size in sizes)

    dense = run.map(x) if x.order == STRIDED else None
    statistics = run.new(2 * rows, FP32 if run.cuda else x.itemsize)
    out = run.map(x)
    del dense
    return run.record(out, (x, *vectors), backward, (x, statistics))
