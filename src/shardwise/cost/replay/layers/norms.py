"""Replays LayerNorm, and the ways in which RMSNorm is written out."""

from shardwise.cost.replay.autograd.tape import FP32, STRIDED, InputGradients, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.spec.shape import Norm


def norm(run: Replay, x: Tensor, spec: Norm) -> Tensor:
    weight = run.parameter(spec.width) if spec.learned else None
    bias = run.parameter(spec.width) if spec.learned and spec.bias else None
    rows, itemsize = max(x.count // spec.width, 1), x.itemsize
    if spec.kind == "layer" or run.config.layers.fused_elementwise:
        return _one_kernel(
            run, x if run.config.layers.fused_elementwise else run.autocast_fp32(x), (weight, bias), rows
        )
    normed = normalized(run, x, spec.width)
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
