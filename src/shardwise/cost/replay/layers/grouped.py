"""Replays the products of stacked expert matrices."""

from shardwise.cost.replay.autograd.allocator import TEMPORARIES
from shardwise.cost.replay.autograd.tape import InputGradients, Tensor
from shardwise.cost.replay.config import PassConfig, Replay, is_quantized, share
from shardwise.cost.replay.layers.linear import fp8_product, is_adapted
from shardwise.spec.kernel_choice import ExpertCall, copies_experts
from shardwise.spec.shape import Experts, Linear


def expert_call(config: PassConfig, spec: Experts) -> ExpertCall:
    itemsize = config.compute_itemsize if config.layers.autocasts_experts else config.itemsize
    expert_bytes = itemsize * share(sum(linear.inputs * linear.outputs for linear in spec.mlp.linears()), config.tp)
    return ExpertCall(config.rows, spec.active, spec.count, expert_bytes, config.cached and config.tokens == 1)


def dispatched(run: Replay, rows: Tensor, spec: Experts) -> tuple[Tensor, Tensor | None]:
    """Replay what a GPU spends on reaching the experts, beside their products.

    That is a copy of their weights for each token, which is returned, or else the host's loop over all of them.
    """
    config, matrices = run.config, (*spec.mlp.inputs, spec.mlp.output)
    if not run.cuda or is_quantized(spec.mlp.output, config.quantization):  # packed experts have kernels of their own
        return rows, None
    call = expert_call(config, spec)
    if not config.training and copies_experts(config.layers.expert_copies, config.expert_kernels, call):
        visited_bytes = min(call.tokens * call.active, spec.count) * call.expert_bytes  # the products count these
        run.launch(3 * call.copied_bytes - visited_bytes, len(matrices))
        return rows, run.scratch(call.copied_bytes)
    if not config.expert_kernels.loops or config.layers.own_grouped_matmul:
        return rows, None
    launches = len(matrices) * (spec.count // config.ep - 1)

    def backward(gradient: Tensor) -> InputGradients:
        run.launch(0, launches if config.lora else 2 * launches)
        return (gradient,)

    run.launch(0, launches)
    return run.record(rows.view(count=rows.count), (rows,), backward), None


def merged_with_adapter(run: Replay, weight: Tensor, spec: Linear) -> Tensor:
    """Apply LoRA to a bare parameter as peft does, by making a whole new one with the update added."""
    lora = run.config.lora
    if lora is None or not is_adapted(spec, lora):
        return weight
    inputs, outputs = run.sides(spec)
    rank = lora.rank * (2 if spec.name == "gate_up_proj" else 1)
    down, up = (
        run.cast(run.parameter(*sides, itemsize=run.config.adapter_itemsize, adapter=True), weight.itemsize)
        for sides in ((spec.copies * rank, inputs), (outputs, spec.copies * rank))
    )
    part, run.allocator.part = run.allocator.part, TEMPORARIES
    merged = run.product(up, down, (spec.copies, outputs, inputs, rank))
    run.allocator.part = part
    return merged


def expert_matrices(run: Replay, spec: Linear) -> tuple[Tensor, Tensor | None]:
    (inputs, outputs), first = run.sides(spec), len(run.weights)
    if run.config.quantization and is_quantized(spec, run.config.quantization):
        run.packed(spec.copies, outputs, inputs, spec.scheme or run.config.quantization)
        weight = Tensor(None, spec.copies * outputs * inputs, run.config.compute_itemsize)
    else:
        weight = run.parameter(spec.copies, outputs * inputs)
    weight = merged_with_adapter(run, weight, spec)
    if run.cuda and run.config.layers.autocasts_experts:
        weight = run.autocast_weight(weight, cached=False)
    bias = run.parameter(spec.copies, outputs) if spec.bias else None
    run.weights[first:] = [each._replace(routed=True) for each in run.weights[first:]]
    return weight, bias


def grouped_product(run: Replay, rows: Tensor, weight: Tensor, bias: Tensor | None, spec: Linear) -> Tensor:
    inputs, outputs = run.sides(spec)
    picks = rows.count // inputs
    visited = min(picks, spec.copies)
    dims = (visited, share(picks, visited), outputs, inputs)
    if run.config.fp8 and run.config.layers.own_grouped_matmul:
        return fp8_product(run, rows, weight, dims, bias, picks * outputs)
    out = run.product(run.cast(rows, weight.itemsize), weight, dims, bias, count=picks * outputs)
    kernel, stored = run.allocator.kernels[-1], run.config.quantization
    if stored and is_quantized(spec, stored):
        unread = visited * outputs * inputs * (8 * weight.itemsize - stored.bits) // 8
        run.allocator.kernels[-1] = kernel._replace(moved_bytes=kernel.moved_bytes - unread)
    return out
