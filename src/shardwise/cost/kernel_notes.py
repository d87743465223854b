"""Warns of the kernels that cost memory or time on this card, each with what avoids it."""

from collections.abc import Iterator

from shardwise.cost.memory.inference import resident_memory
from shardwise.cost.profile import attention_of, base_pass, flash_obstacle, training_pass
from shardwise.cost.replay.config import PassConfig, is_quantized
from shardwise.cost.replay.layers.grouped import expert_call
from shardwise.spec.architecture import Target
from shardwise.spec.hardware import Cluster
from shardwise.spec.kernel_choice import (
    MAX_COPIED_EXPERT_BYTES,
    MAX_FLASH_HEAD,
    copies_experts,
    prefers_cudnn,
    sdpa_kernel,
)
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.shape import Experts, Shape
from shardwise.spec.sharding import sharding_of
from shardwise.spec.units import format_bytes
from shardwise.spec.workload import Workload

_NOTED_PADDING = 0.01  # of the peak
_MANY_EXPERTS = 32  # from here, the loop launches about as many kernels as the rest of a block
_HOLDS_SCORES = "so attention holds all its scores in fp32"


def kernel_notes(
    shape: Shape | None, workload: Workload, split: Layout | Placement, cluster: Cluster
) -> Iterator[Note]:
    """Yield the notes on attention and experts. Without a shape, only those that hold for any model."""
    target = cluster.target
    attention = attention_of(shape, workload, target) if shape else workload.attention
    if shape and attention == "eager" != workload.attention:
        yield assumption("eager-attention", f"transformers has no SDPA for {shape.model_type}, so attention is eager")
    if target == "cpu":
        return
    if not workload.facts.layers.own_attention:
        if workload.attention == "flash" and (obstacle := flash_obstacle(shape, workload, target)):
            yield warning("no-flash", f"--attention flash cannot run, as {obstacle}: the figures are for `sdpa`")
        if attention == "sdpa" and (shape is None or shape.attentions):
            yield from _sdpa_notes(shape, workload, target)
    if shape and shape.has_experts and not shape.quirks.dense_experts:
        yield from _expert_notes(shape, workload, split, target)


def _sdpa_notes(shape: Shape | None, workload: Workload, target: Target) -> Iterator[Note]:
    facts, dtype = workload.facts.layers, workload.compute_dtype
    best = sdpa_kernel(target, dtype)
    if best == "math" and sdpa_kernel(target, "float16") != "math":
        text = f"{target.title()} GPUs have no bf16 kernels, {_HOLDS_SCORES}; --precision fp16 avoids that"
        yield warning("math-attention", text)
    elif best == "math":
        remedy = (
            "--recompute attention keeps one block's" if workload.task == "train" else "--prefill-chunk bounds them"
        )
        text = f"torch is taken to have no fused attention for this GPU, {_HOLDS_SCORES}; {remedy}"
        yield warning("math-attention", text)
    elif best == "efficient" and not facts.keeps_sdpa_fused and shape and _passes_grouped_queries(shape, workload):
        in_16_bits = sdpa_kernel(target, "bfloat16") == "flash"
        where, remedy = ("in fp32", ", and --precision bf16 avoids it") if in_16_bits else (f"on {target.title()}", "")
        text = f"No fused kernel takes grouped queries {where}, {_HOLDS_SCORES}"
        yield warning("math-attention", f"{text}; --stack shardwise repeats the keys instead{remedy}")
    if workload.task == "generate" and facts.cudnn_decoding and prefers_cudnn(target, dtype):
        text = (
            "On this GPU torch prefers cuDNN's attention, which plans anew for each new length and can slow decoding; "
            "--stack shardwise leaves it out, as does torch.backends.cuda.enable_cudnn_sdp(False)"
        )
        yield warning("cudnn-decoding", text)


def _passes_grouped_queries(shape: Shape, workload: Workload) -> bool:
    """Say whether transformers leaves any layer's grouped queries to SDPA, as it does where there is no mask."""
    return not (workload.padded or shape.quirks.mask != "when-needed") and any(
        layer.kv_heads < layer.heads
        and layer.head_dim == layer.value_dim <= MAX_FLASH_HEAD
        and not (layer.window and workload.seq >= layer.window)
        for layer in shape.attentions
    )


def _expert_notes(shape: Shape, workload: Workload, split: Layout | Placement, target: Target) -> Iterator[Note]:
    spec = next(block.mlp for block in shape.blocks if isinstance(block.mlp, Experts))
    config = _expert_pass(shape, workload, split, target)
    if is_quantized(spec.mlp.output, config.quantization):
        return
    if config.autocast and not config.layers.autocasts_experts:
        text = (
            "Autocast passes over the experts, so they run in fp32, several times slower; --stack shardwise casts them"
        )
        yield warning("fp32-experts", text)
    call = expert_call(config, spec)
    if not config.training and copies_experts(config.layers.expert_copies, config.expert_kernels, call):
        if call.copied_bytes > MAX_COPIED_EXPERT_BYTES:
            text = (
                f"transformers copies each token's experts in decoding, {format_bytes(call.copied_bytes)} a block; "
                "--stack shardwise does not"
            )
            yield (warning if config.layers.expert_copies == "in-decoding" else assumption)("expert-copies", text)
    elif config.expert_kernels.loops and not config.layers.own_grouped_matmul and spec.count >= _MANY_EXPERTS:
        text = f"torch loops over the {spec.count} experts here: its grouped matmul needs bf16 on Hopper or a B200"
        yield assumption("expert-loop", text)


def _expert_pass(shape: Shape, workload: Workload, split: Layout | Placement, target: Target) -> PassConfig:
    """Return the pass in which the experts' kernels matter most: in generation, that of one new token."""
    if isinstance(split, Layout):
        return training_pass(shape, workload, target, split.batch, sharding_of(workload, split).shards_weights)
    decodes = workload.task == "generate" and workload.new_tokens > 1
    return base_pass(shape, workload, target, split.batch, 1 if decodes else workload.seq)._replace(
        cached=decodes, tp=split.tp
    )


def padding_notes(shape: Shape, workload: Workload, placement: Placement, cluster: Cluster) -> Iterator[Note]:
    """Say what prompts of unequal length would add to a prediction that takes them to be equal."""
    if workload.task != "generate" or workload.padded or placement.batch == 1 or workload.attention != "sdpa":
        return
    even, padded = (
        resident_memory(shape, each, placement, cluster.smallest).peak_bytes
        for each in (workload, workload.replace(padded=True))
    )
    if padded - even > _NOTED_PADDING * even:
        text = f"Prompts of equal length. Unequal ones need masks, which add {format_bytes(padded - even)}: --padded"
        yield assumption("padding", text)
