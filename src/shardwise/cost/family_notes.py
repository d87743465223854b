"""Says what a figure assumes of a model's towers, recurrent layers, indexers and experts."""

from collections.abc import Iterator

from shardwise.spec.hardware import DeviceKind
from shardwise.spec.notes import Note, assumption
from shardwise.spec.recurrent import GatedDeltaNet, Recurrent
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload


def family_notes(shape: Shape, workload: Workload, kind: DeviceKind) -> Iterator[Note]:
    layers = workload.facts.layers
    if shape.other_parameters:
        yield assumption("text-only", "The input is text alone: the vision tower is held, but neither run nor trained")
    if recurrent := next((block.mixer for block in shape.blocks if isinstance(block.mixer, Recurrent)), None):
        yield _recurrence_note(recurrent, workload, kind)
    if shape.quirks.dense_experts and shape.has_experts and not layers.own_experts:
        text = "transformers runs every expert of this model on every token, and memory, FLOPs and time count that"
        yield assumption("dense-experts", text)
    if any(attention.indexer for attention in shape.attentions) and not layers.own_attention:
        text = "transformers runs sparse attention as a mask over all scores, so it saves neither memory nor time"
        yield assumption("masked-sparse-attention", text)


def _recurrence_note(mixer: Recurrent, workload: Workload, kind: DeviceKind) -> Note:
    is_delta_net = isinstance(mixer, GatedDeltaNet)
    name, package = ("Linear attention", "flash-linear-attention") if is_delta_net else ("Mamba", "mamba-ssm")
    if workload.facts.layers.fused_recurrence or (workload.recurrence == "fused" and kind == "gpu"):
        return assumption("fused-recurrence", f"{name} runs in the fused kernels of {package} and causal-conv1d")
    text = f"{name} runs in transformers' plain-torch fallback"
    if kind == "gpu":
        text += f". With {package} and causal-conv1d installed it takes far less memory and time: --recurrence fused"
    return assumption("torch-recurrence", text)
