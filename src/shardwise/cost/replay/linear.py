"""Linear layers: plain, quantized, with LoRA adapters, and divided among tensor-parallel ranks."""

from shardwise.cost.replay.state import Replay, is_quantized
from shardwise.cost.replay.tape import Gradients, Tensor
from shardwise.cost.segments import Kernel
from shardwise.spec.shape import Linear
from shardwise.spec.workload import Lora

# peft takes the names that experts had before transformers fused them.
_UNFUSED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def is_adapted(linear: Linear, lora: Lora | None) -> bool:
    if lora is None or not linear.adaptable:
        return False
    names = (linear.name, *(() if linear.module else _UNFUSED_NAMES.get(linear.name, ())))
    return not lora.targets or any(target.rpartition(".")[2] in names for target in lora.targets)


def linear(run: Replay, x: Tensor, spec: Linear, outputs: int | None = None) -> Tensor:
    """`outputs` replaces this rank's even share of them."""
    inputs, even = run.sides(spec)
    outputs = outputs or even
    if run.of.quantization and is_quantized(spec, run.of.quantization):
        run.packed(1, outputs, inputs, run.of.quantization)
        result = _dequantizing(run, x, inputs, outputs, run.weights[-1].stored_bytes)
        if spec.bias:
            run.parameter(outputs)
    else:
        weight = run.parameter(outputs, inputs)
        bias = run.parameter(outputs) if spec.bias else None
        if spec.bare_product and not run.of.fused:
            result = run.product(run.lowered(x), run.lowered_weight(weight, cached=False), _dims(x, inputs, outputs))
            result = run.add(result, bias) if bias else result
        else:
            result = affine(run, x, weight, bias, inputs)
    if run.of.lora is None or not is_adapted(spec, run.of.lora):
        return result
    width, rank, adapter_width = result.width, run.of.lora.rank, run.of.adapter_width
    down, up = (run.parameter(*sides, width=adapter_width, adapter=True) for sides in ((rank, inputs), (outputs, rank)))
    x = run.cast(x, adapter_width)
    rate = run.rate(run.of.lora.dropout)
    result = run.add(
        result, run.scale(affine(run, affine(run, run.dropout(x, rate), down, None, inputs), up, None, rank))
    )
    return run.cast(result, width)


def affine(run: Replay, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
    bias = bias and run.lowered_weight(bias)
    weight = run.lowered_weight(weight)
    return run.product(run.lowered(x), weight, _dims(x, inputs, weight.count // inputs), bias)


def _dims(x: Tensor, inputs: int, outputs: int) -> tuple[int, int, int, int]:
    return 1, x.count // inputs, outputs, inputs


def _dequantizing(run: Replay, x: Tensor, inputs: int, outputs: int, stored_bytes: int) -> Tensor:
    """The matrix is unpacked for each product and dropped after it. One row is multiplied from the packed form."""
    rows, width, source = x.count // inputs, run.of.compute_width, x.width

    def times_matrix(n: int, k: int) -> Tensor:
        if rows == 1:
            run.ledger.kernels.append(Kernel("matmul", stored_bytes, 2 * n * k, (1, 1, n, k), width))
            return run.new(n, width)
        matrix = run.scratch(n * k * width)
        run.launch(stored_bytes + matrix.count)
        run.multiply((1, rows, n, k), width)
        return run.new(rows * n, width)

    def backward(_: Tensor) -> Gradients:
        return (times_matrix(inputs, outputs),)

    x = run.cast(x, width)
    return run.cast(run.record(times_matrix(outputs, inputs), (x,), backward), source)


def enter_ranks(run: Replay, x: Tensor) -> Tensor:
    """Before matrices that are divided by outputs: every rank needs the whole input, and sums its gradient."""
    of = run.of
    if of.tp == 1:
        return x
    local, whole = x.count, x.count // of.residual_rows * of.rows

    def backward(gradient: Tensor) -> Gradients:
        run.communicate("reduce_scatter" if of.sequence_parallel else "all_reduce", gradient.size_bytes)
        if of.sequence_parallel and of.fused:
            run.communicate("all_gather", gradient.size_bytes)
        return (gradient if of.fused and local == whole else run.new(local, gradient.width),)

    if not of.sequence_parallel:
        return run.record(x.view(count=whole), (x,), backward)
    run.communicate("all_gather", whole * x.width)
    if not of.fused:
        return run.record(run.new(whole, x.width), (x,), backward)
    run.scratch(whole * x.width)  # Megatron-LM saves its share alone, and gathers again in backward
    return run.record(x.view(count=whole), (x,), backward)


def leave_ranks(run: Replay, x: Tensor) -> Tensor:
    """After a matrix that is divided by inputs: the ranks' partial results are summed."""
    of = run.of
    if of.tp == 1:
        return x
    if not of.sequence_parallel:
        run.communicate("all_reduce", x.size_bytes)
        return x
    whole = x.count

    def backward(gradient: Tensor) -> Gradients:
        run.communicate("all_gather", whole * gradient.width)
        return (run.new(whole, gradient.width),)

    run.communicate("reduce_scatter", x.size_bytes)
    return run.record(run.new(whole // of.rows * of.residual_rows, x.width), (x,), backward)
