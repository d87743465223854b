"""Replays linear layers: plain, quantized, with LoRA adapters, and sharded over tensor-parallel ranks."""

from collections.abc import Callable, Sequence

from shardwise.cost.replay.autograd.ops import Dims
from shardwise.cost.replay.autograd.tape import InputGradients, Tensor
from shardwise.cost.replay.config import Replay, is_quantized
from shardwise.cost.replay.layers.lean import add_product, linear_input
from shardwise.cost.segments import Kernel, KernelKind, Weight
from shardwise.spec.shape import Linear
from shardwise.spec.workload import Lora

_FP8_CAST_BYTES = 4  # for each element: a read in 16 bits, and a write for each orientation


def is_adapted(linear: Linear, lora: Lora | None) -> bool:
    """Say whether a layer has an adapter. Its shape must have been narrowed to the targets."""
    return lora is not None and linear.adaptable


def joined(layers: Sequence[Linear]) -> Linear:
    """Describe the one layer that a stack makes of several with the same input."""
    outputs = sum(layer.outputs for layer in layers)
    return layers[0].replace(outputs=outputs, adaptable=any(layer.adaptable for layer in layers))


def linear(run: Replay, x: Tensor, spec: Linear, outputs: int | None = None, *, up: Tensor | None = None) -> Tensor:
    """Replay a linear layer. `outputs`, if given, replaces the output features of this rank's even shard.

    With `up`, it is a lean MLP's last layer, and its input is the gate of `x` on that.
    """
    inputs, even = run.sides(spec)
    outputs = outputs or even
    base = _base_layer(run, spec, inputs, outputs)
    if not is_adapted(spec, run.config.lora):
        return base(linear_input(run, x, up)[0] if up else x)
    if run.config.is_lean:
        x, (down, back) = run.autocast_down(x), factors(run, inputs, outputs)
        x, low = linear_input(run, x, up, run.cast(down, x.itemsize), inputs)
        assert low
        result = base(x)
        return add_product(run, result, run.cast(low, result.itemsize), run.cast(back, result.itemsize), outputs)
    result = base(x)
    itemsize, x = result.itemsize, run.cast(x, run.config.adapter_itemsize)
    result = run.add(result, adapter_output(run, x, inputs, outputs))
    return run.cast(result, itemsize)


def _base_layer(run: Replay, spec: Linear, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
    """Record a layer's own weights, and return what replays it without its adapter."""
    if run.config.quantization and is_quantized(spec, run.config.quantization):
        run.packed(1, outputs, inputs, spec.scheme or run.config.quantization)
        stored_bytes = run.weights[-1].stored_bytes
        if spec.bias:
            run.parameter(outputs)
        return lambda x: _dequantizing(run, x, inputs, outputs, stored_bytes)
    weight = run.parameter(outputs, inputs)
    if run.config.scale_group and spec.packed:
        scales = weight.count // run.config.scale_group
        run.weights.append(Weight(scales, scales, scales * weight.itemsize, False, weight.itemsize))
    bias = run.parameter(outputs) if spec.bias else None
    if run.config.fp8 and spec.split != "none":
        return lambda x: fp8_product(run, x, weight, _dims(x, inputs, outputs), bias)
    if run.config.layers.fused_elementwise or not run.quirks.bare_products:
        return lambda x: affine(run, x, weight, bias, inputs)

    def bare(x: Tensor) -> Tensor:
        out = run.product(run.autocast_down(x), run.autocast_weight(weight, cached=False), _dims(x, inputs, outputs))
        return run.add(out, bias) if bias else out

    return bare


def factors(run: Replay, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Record an adapter's two matrices: the one down to its rank, and the one up from it."""
    assert run.config.lora
    rank, itemsize = run.config.lora.rank, run.config.adapter_itemsize
    down = run.parameter(rank, inputs, itemsize=itemsize, adapter=True)
    return down, run.parameter(outputs, rank, itemsize=itemsize, adapter=True)


def adapter_output(run: Replay, x: Tensor, inputs: int, outputs: int) -> Tensor:
    """Replay what an adapter adds to its linear layer's output, from an input in the adapter's own type."""
    assert run.config.lora
    rank, rate = run.config.lora.rank, run.rate(run.config.lora.dropout)
    down, up = factors(run, inputs, outputs)
    return run.scale(affine(run, affine(run, run.dropout(x, rate), down, None, inputs), up, None, rank))


def affine(run: Replay, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
    bias = bias and run.autocast_weight(bias)
    weight = run.autocast_weight(weight)
    return run.product(run.autocast_down(x), weight, _dims(x, inputs, weight.count // inputs), bias)


def fp8_product(
    run: Replay, x: Tensor, weight: Tensor, dims: Dims, bias: Tensor | None, count: int | None = None
) -> Tensor:
    """Replay a product in FP8. Each operand, here and in backward, is scanned for its range, cast and transposed."""
    x, weight = run.autocast_down(x), run.autocast_weight(weight)
    # Transformer Engine scales by the ranges of earlier steps, and casts a weight once a step.
    keeps = run.config.layers.keeps_fp8_inputs
    moved = _FP8_CAST_BYTES + (0 if keeps else x.itemsize)
    held = min(x.count, x.storage.size_bytes // x.itemsize) if x.storage else x.count  # a gather follows the cast
    narrow = run.new(held, 1)
    run.launch(moved * (held + (0 if keeps else weight.count)), 1 if keeps else 4)
    if keeps:  # its gradient stays in 16 bits
        x = run.record(Tensor(narrow.storage, x.count, x.itemsize), (x,), lambda gradient: (gradient,))
    out = run.product(x, weight, dims, bias, count, fp8=True)

    def backward(gradient: Tensor) -> InputGradients:
        run.launch(moved * gradient.count, 1 if keeps else 2)
        return (gradient,)

    return run.record(out.view(count=out.count), (out,), backward)


def _dims(x: Tensor, inputs: int, outputs: int) -> tuple[int, int, int, int]:
    return 1, x.count // inputs, outputs, inputs


def _dequantizing(run: Replay, x: Tensor, inputs: int, outputs: int, stored_bytes: int) -> Tensor:
    """Replay a matmul with a quantized matrix, which is unpacked for each product and dropped after it.

    A single row is multiplied from the packed form.
    """
    rows, itemsize, source = x.count // inputs, run.config.compute_itemsize, x.itemsize

    def times_matrix(n: int, k: int) -> Tensor:
        if rows == 1:
            run.allocator.kernels.append(Kernel("matmul", stored_bytes, 2 * n * k, (1, 1, n, k), itemsize))
            return run.new(n, itemsize)
        matrix = run.scratch(n * k * itemsize)
        run.launch(stored_bytes + matrix.count)
        run.multiply((1, rows, n, k), itemsize)
        return run.new(rows * n, itemsize)

    def backward(_: Tensor) -> InputGradients:
        return (times_matrix(inputs, outputs),)

    x = run.cast(x, itemsize)
    return run.cast(run.record(times_matrix(outputs, inputs), (x,), backward), source)


def copy_to_tp_region(run: Replay, x: Tensor) -> Tensor:
    """Replay the way into column-parallel layers: every rank needs the whole input, and its gradient is summed."""
    config = run.config
    if config.tp == 1:
        return x
    local, whole = x.count, x.count // config.residual_rows * config.rows

    def backward(gradient: Tensor) -> InputGradients:
        _resplit(run, "reduce_scatter" if config.sequence_parallel else "all_reduce", gradient.size_bytes)
        if config.sequence_parallel and config.layers.fused_tensor_parallel:
            run.communicate("all_gather", gradient.size_bytes)
        return (
            gradient if config.layers.fused_tensor_parallel and local == whole else run.new(local, gradient.itemsize),
        )

    if not config.sequence_parallel:
        return run.record(x.view(count=whole), (x,), backward)
    _resplit(run, "all_gather", whole * x.itemsize)
    if not config.layers.fused_tensor_parallel:
        return run.record(run.new(whole, x.itemsize), (x,), backward)
    run.scratch(whole * x.itemsize)  # Megatron-LM saves only its shard, and gathers again in backward
    return run.record(x.view(count=whole), (x,), backward)


def reduce_from_tp_region(run: Replay, x: Tensor) -> Tensor:
    """Replay the way out of a row-parallel layer, where the ranks' partial results are summed."""
    config = run.config
    if config.tp == 1:
        return x
    if not config.sequence_parallel:
        run.communicate("all_reduce", x.size_bytes)
        return x
    whole, itemsize = x.count, x.itemsize

    def backward(gradient: Tensor) -> InputGradients:
        _resplit(run, "all_gather", whole * gradient.itemsize)
        return (run.new(whole, gradient.itemsize),)

    def scattered() -> Tensor:
        _resplit(run, "reduce_scatter", whole * itemsize)
        return run.new(whole // config.rows * config.residual_rows, itemsize)

    return run.record(run.once(scattered), (x,), backward)


def _resplit(run: Replay, kind: KernelKind, size_bytes: int) -> None:
    """Record a collective. Parts of several sequences need a copy to lie side by side, unless positions come first."""
    run.communicate(kind, size_bytes)
    if kind != "all_reduce" and run.config.batch > 1 and not run.config.layers.fused_tensor_parallel:
        run.launch(2 * size_bytes)
