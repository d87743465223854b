"""What a memory figure rests on, where the request alone does not say."""

from shardwise.cost.memory.model_state import model_state, sharding_of
from shardwise.cost.memory.optimizer import implementation
from shardwise.cost.profile import attention_of, quantization_of, training_profile
from shardwise.cost.replay.layers.linear import is_adapted
from shardwise.spec.errors import unknown
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.shape import Experts, Shape
from shardwise.spec.units import format_bytes
from shardwise.spec.workload import Lora, Workload

_NOT_MODELLED = {
    "train": "Not modelled: FP8 training, context or expert parallelism, optimizer offload",
    "other": "Not modelled: serving engines with paged or quantized caches",
}


def check_targets(shape: Shape, lora: Lora | None) -> None:
    """A LoRA target that matches nothing would silently train less."""
    linears = [linear for block in set(shape.blocks) for linear in block.linears()]
    for target in lora.targets if lora else ():
        if not any(is_adapted(linear, Lora(rank=1, targets=(target,))) for linear in linears):
            raise unknown("LoRA target", target, sorted({linear.name for linear in linears if linear.adaptable}))


def memory_assumptions(shape: Shape, workload: Workload, kind: DeviceKind) -> list[str]:
    notes = []
    if attention_of(shape, workload) != workload.attention:
        notes.append(f"transformers has no SDPA for {shape.model_type}, so attention is eager")
    has_experts = any(isinstance(block.mlp, Experts) for block in set(shape.blocks))
    if stored := quantization_of(shape, workload):
        covered = {"linears": "the blocks' linear layers", "experts": "the experts", "both": "the blocks' matrices"}
        rest = "; fused experts are not quantized" if has_experts and stored.covers == "linears" else ""
        notes.append(f"{stored.method} covers {covered[stored.covers]}, not the embedding or head{rest}")
        if shape.quantization and workload.quantize:
            notes.append(f"The model is quantized already, so --quantize {workload.quantize} changes nothing")
        if workload.task == "train":
            notes.append("What is not quantized is prepared as peft does for k-bit training")
    elif shape.quantization:
        notes.append(f"Its {shape.quantization.method} weights cannot be trained, so they count as unpacked")
    if has_experts and workload.lora and not workload.lora.targets:
        notes.append("peft adapts fused experts by making a whole copy of their weights in each pass")
    if shape.other_parameters:
        notes.append("The input is text alone: the vision tower is held, but neither run nor trained")
    if workload.task == "train" and implementation(workload, kind) != workload.optimizer_impl:
        notes.append(f"torch has no fused {workload.optimizer} here, so it runs as foreach")
    if workload.kernels == "fused":
        notes.append("Fused kernels, as Megatron-LM or nanotron run them")
    if kind == "gpu":
        notes.append(_NOT_MODELLED["train" if workload.task == "train" else "other"])
    return notes


def sharding_assumptions(shape: Shape, workload: Workload, layout: Layout, kind: DeviceKind) -> list[str]:
    sharding = sharding_of(workload, layout)
    if sharding.weights == 1:
        return []
    blocks = set(training_profile(shape, workload, layout, kind).blocks)
    size = max(model_state(segment, workload, sharding).gathered for segment in blocks)
    return [f"Temporaries include the weights that FSDP2 gathers: {format_bytes(size)} a block"]
