"""Replays the products of stacked expert matrices."""

from shardwise.cost.replay.autograd.allocator import TEMPORARIES
from shardwise.cost.replay.autograd.tape import Tensor
from shardwise.cost.replay.config import Replay, is_quantized, share
from shardwise.cost.replay.layers.linear import is_adapted
from shardwise.spec.shape import Linear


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
    inputs, outputs = run.sides(spec)
    if run.config.quantization and is_quantized(spec, run.config.quantization):
        run.packed(spec.copies, outputs, inputs, run.config.quantization)
        weight = Tensor(None, spec.copies * outputs * inputs, run.config.compute_itemsize)
    else:
        weight = run.parameter(spec.copies, outputs * inputs)
    return merged_with_adapter(run, weight, spec), run.parameter(spec.copies, outputs) if spec.bias else None


def grouped_product(run: Replay, rows: Tensor, weight: Tensor, bias: Tensor | None, spec: Linear) -> Tensor:
    inputs, outputs = run.sides(spec)
    picks = rows.count // inputs
    visited = min(picks, spec.copies)
    dims = (visited, share(picks, visited), outputs, inputs)
    out = run.product(run.cast(rows, weight.itemsize), weight, dims, bias, count=picks * outputs)
    kernel, stored = run.allocator.kernels[-1], run.config.quantization
    if stored and is_quantized(spec, stored):
        unread = visited * outputs * inputs * (8 * weight.itemsize - stored.bits) // 8
        run.allocator.kernels[-1] = kernel._replace(moved_bytes=kernel.moved_bytes - unread)
    return out
