"""Says what a predicted figure rests on, where the request alone does not."""

from collections.abc import Iterator
from typing import get_args

from shardwise.cost.family_notes import family_notes
from shardwise.cost.kernel_notes import kernel_notes, padding_notes
from shardwise.cost.memory.model_state import model_state
from shardwise.cost.memory.zero_stage import ZeroStageMemory
from shardwise.cost.segments import Profile
from shardwise.cost.timing.roofline import kernel_style
from shardwise.cost.timing.training import forward_passes
from shardwise.cost.weight_notes import weight_notes
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout, Placement, Shard
from shardwise.spec.lora_targets import narrowed
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.optimizers import implementation
from shardwise.spec.shape import Shape
from shardwise.spec.sharding import sharding_of
from shardwise.spec.units import format_bytes
from shardwise.spec.workload import Workload


def workload_notes(shape: Shape, workload: Workload, split: Layout | Placement, cluster: Cluster) -> Iterator[Note]:
    stack, training, kind = workload.facts, isinstance(split, Layout), cluster.compute_kind
    yield from kernel_notes(shape, workload, split, cluster)
    yield from weight_notes(shape, workload, cluster.target)
    if isinstance(split, Placement):
        yield from padding_notes(shape, workload, split, cluster)
        if split.dense_map:
            text = "Only picked experts are read, and spare room keeps the most used; routing is taken to be even"
            yield assumption("streamed-experts", text)
    blocks = set(narrowed(shape, workload.lora.targets).blocks) if workload.lora else ()
    if any(layer.adaptable and layer.copies > 1 for block in blocks for layer in block.linears()):
        text = "peft adapts fused experts by making a whole copy of their weights in each pass"
        yield assumption("lora-on-experts", text)
    yield from family_notes(shape, workload, kind)
    if training and implementation(workload.optimizer, workload.optimizer_impl, kind) != workload.optimizer_impl:
        yield assumption("unfused-optimizer", f"torch has no fused {workload.optimizer} here, so it runs as foreach")
    if workload.task not in stack.tasks:
        text = f"the {stack.name} stack has no --task {workload.task}: these are its kernels in transformers' loop"
        yield warning("task-outside-stack", text)


def _zero_notes(profile: Profile, workload: Workload, layout: Layout) -> Iterator[Note]:
    memory = ZeroStageMemory(profile, workload, layout, 0, range(len(profile.blocks)))
    if memory.stage != layout.shard:
        stage = get_args(Shard).index(memory.stage)
        yield assumption("zero-stage", f"DeepSpeed runs ZeRO-{stage}, which this offload needs")
    if memory.stage == "none":
        return
    text = f"Temporaries include {format_bytes(memory.bucket_bytes)} for DeepSpeed's reduce_bucket_size"
    if memory.stage == "full" and any(memory.gathered):
        text += f", and up to {format_bytes(max(memory.gathered))} of gathered weights"
    yield assumption("zero-buffers", text)


def layout_notes(profile: Profile, workload: Workload, layout: Layout) -> Iterator[Note]:
    sharding = sharding_of(workload, layout)
    if workload.facts.gradients.zero_engine:
        yield from _zero_notes(profile, workload, layout)
    elif sharding.shards_weights:
        size = format_bytes(max(model_state(segment, workload, sharding).gathered for segment in set(profile.blocks)))
        yield assumption("fsdp-gathers", f"Temporaries include the weights that FSDP2 gathers: {size} a block")
        if sharding.in_ram and "weights" not in layout.offload:
            text = "The shards of the weights and gradients wait in RAM with the optimizer, as FSDP2 offloads them"
            yield assumption("offload-by-fsdp", text)
    if layout.ep > 1:
        text = (
            "Routing is taken as even. A rank whose experts draw more tokens needs more memory, and the others "
            "wait for it; that is worst early in pre-training"
        )
        yield assumption("even-routing", text)
    if workload.fp8 and workload.facts.layers.keeps_fp8_inputs:
        yield assumption("fp8-weights", "FP8 copies take the place of the 16-bit weights, as under --fp8-param-gather")
    if kernel_style(workload) == "te" and profile.cuda:  # docs/time.md has the runs
        text = (
            "Dense models that NVIDIA tuned, with bf16 gradients, CUDA graphs and overlapped traffic, ran up to a "
            "third faster than predicted; plain set-ups ran up to a fifth slower"
        )
        yield assumption("untuned", text)
    if forward_passes(profile, workload, layout) > 1:
        yield assumption("router-loss", "The router loss is over the whole batch, which takes one more forward pass")
    elif profile.router_loss and not workload.facts.whole_batch_router_loss:
        text = "The router loss is each micro-batch's own; --stack shardwise counts the pass that `train` adds for it"
        yield assumption("router-loss", text)
