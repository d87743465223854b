"""Decides whether a stack holds a quantized checkpoint as it is stored, on this card and for this task."""

from typing import Literal, NamedTuple

from shardwise.models.quantization import INT8, NF4_NESTED
from shardwise.spec.architecture import Target
from shardwise.spec.kernel_choice import has_capability
from shardwise.spec.quantization import PackedFormat, Quantization
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload

# Why stored weights are not held packed.
Obstacle = Literal["no-loader", "experts", "card", "always", "asked", "package", "full-training", "no-gradients"]


class HeldWeights(NamedTuple):
    """This record says what of a model's weights stays packed in memory."""

    packed: Quantization | None
    obstacle: Obstacle | None = None
    loads: bool = True  # if not, the figures are for what transformers would build, which the files cannot fill
    format: PackedFormat | None = None
    scale_group: int = 0  # compressed-tensors keeps its scales beside the weights that it unpacks


def held_weights(shape: Shape, workload: Workload, target: Target) -> HeldWeights:
    trains_all = workload.task == "train" and workload.lora is None
    if (stored := shape.quantization) is None:
        return HeldWeights(None if trains_all else {"nf4": NF4_NESTED, "int8": INT8, None: None}[workload.quantize])
    known = next((each for each in workload.facts.packed_formats if each.loader == stored.loader), None)
    if known is None:
        return HeldWeights(None, "no-loader", loads=False)
    if trains_all:
        return HeldWeights(None, "full-training", format=known)
    if obstacle := _obstacle(known, stored, workload, target):
        return HeldWeights(None, obstacle, known.unpacks, known, stored.group if obstacle == "always" else 0)
    if known.experts == "packed" or not _has_packed_experts(shape, stored):
        return HeldWeights(stored, format=known)
    return HeldWeights(stored.replace(covers="linears"), "experts", known.experts == "unpacked", known)


def _obstacle(known: PackedFormat, stored: Quantization, workload: Workload, target: Target) -> Obstacle | None:
    if (least := known.least_capability) is None:
        return "always"
    if workload.task == "train" and not known.trainable:
        return "no-gradients"
    if least and (target in ("cpu", "apple") or not has_capability(target, least)):
        return "card"
    if stored.dequantize and known.unpacks:
        return "asked"
    return "package" if known.lacks else None


def _has_packed_experts(shape: Shape, stored: Quantization) -> bool:
    linears = (linear for block in set(shape.blocks) for linear in block.linears())
    return stored.covers != "linears" and any(linear.copies > 1 and linear.packed for linear in linears)
