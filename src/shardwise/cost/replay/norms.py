"""LayerNorm, and the ways in which RMSNorm is written out."""

from shardwise.cost.replay.state import Replay
from shardwise.cost.replay.tape import FP32, STRIDED, Gradients, Tensor
from shardwise.spec.shape import Norm


def norm(run: Replay, x: Tensor, spec: Norm) -> Tensor:
    weight = run.parameter(spec.width) if spec.learned else None
    bias = run.parameter(spec.width) if spec.learned and spec.bias else None
    rows, width = max(x.count // spec.width, 1), x.width
    if spec.kind == "layer" or run.of.fused or weight is None:
        return _one_kernel(run, x if run.of.fused else run.raised(x), (weight, bias), rows)
    wide = run.cast(x, FP32)
    variance = run.reduce(run.power(wide), rows, mean=True)
    normed = run.mul(wide, run.unary(run.shift(variance), saves_output=True, temporaries=2))
    del wide
    if spec.kind == "rms":
        return run.mul(weight, run.cast(normed, width))
    if spec.kind == "rms-late":
        return run.cast(run.mul(weight, normed), width)
    normed = run.mul(normed, run.shift(run.cast(weight, FP32)))
    return run.cast(normed, width)


def _one_kernel(run: Replay, x: Tensor, vectors: tuple[Tensor | None, ...], rows: int) -> Tensor:
    sizes = [vector and vector.node and (vector.count, vector.width) for vector in vectors]
    needs_input = x.node is not None

    def backward(gradient: Tensor) -> Gradients:
        run.launch(2 * gradient.size_bytes)
        of_input = run.map(gradient, gradient) if needs_input else None
        return of_input, *(run.new(*size) if size else None for size in sizes)

    dense = run.map(x) if x.order == STRIDED else None
    statistics = run.new(2 * rows, FP32 if run.cuda else x.width)
    out = run.map(x)
    del dense
    return run.record(out, (x, *vectors), backward, (x, statistics))
