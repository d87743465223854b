"""Runs the replay that a workload and a split call for. Replays are cached, since a search repeats them."""

from functools import lru_cache

from shardwise.cost.held_weights import held_weights
from shardwise.cost.replay.config import PassConfig, share
from shardwise.cost.replay.model import BlockKind, replay
from shardwise.cost.segments import Profile, Segment
from shardwise.spec.architecture import Target
from shardwise.spec.kernel_choice import ExpertKernels, expert_kernels, sdpa_kernel
from shardwise.spec.layout import Layout
from shardwise.spec.lora_targets import narrowed
from shardwise.spec.shape import Shape
from shardwise.spec.sharding import sharding_of
from shardwise.spec.workload import DTYPE_BYTES, AttentionImpl, Workload

_CACHED_REPLAYS = 4096


def flash_obstacle(shape: Shape | None, workload: Workload, target: Target) -> str | None:
    """Return why transformers cannot run `--attention flash` on this GPU, if it cannot."""
    if target == "cpu":
        return None
    if shape and not shape.quirks.has_flash:
        return f"transformers has none for {shape.model_type}"
    if sdpa_kernel(target, workload.compute_dtype) == "flash":
        return None
    return f"flash-attn has no kernels for {'fp32' if workload.precision == 'fp32' else f'{target.title()} GPUs'}"


def attention_of(shape: Shape, workload: Workload, target: Target = "gpu") -> AttentionImpl:
    """Return the attention that runs: SDPA where flash-attn cannot, and eager where the family has no SDPA."""
    if workload.facts.layers.own_attention:
        return workload.attention
    attention = workload.attention
    if attention == "flash" and flash_obstacle(shape, workload, target):
        attention = "sdpa"
    return "eager" if attention == "sdpa" and not shape.quirks.has_sdpa else attention


def expert_kernels_of(shape: Shape, workload: Workload, target: Target, *, autocast: bool) -> ExpertKernels:
    """Return how the card multiplies this model's experts. A dense model's replay is shared by more cards without."""
    if not shape.has_experts:
        return ExpertKernels()
    in_fp32 = autocast and not workload.facts.layers.autocasts_experts
    return expert_kernels(target, "float32" if in_fp32 else workload.compute_dtype)


def base_pass(shape: Shape, workload: Workload, target: Target, batch: int, tokens: int) -> PassConfig:
    layers, held = workload.facts.layers, held_weights(shape, workload, target)
    return PassConfig(
        batch=batch,
        tokens=tokens,
        cuda=target != "cpu",
        padded=workload.padded and batch > 1,
        itemsize=DTYPE_BYTES[workload.weight_dtype],
        autocast=workload.autocast,
        layers=layers._replace(fused_recurrence=True) if workload.recurrence == "fused" and target != "cpu" else layers,
        attention=attention_of(shape, workload, target),
        sdpa_kernel=sdpa_kernel(target, workload.compute_dtype),
        expert_kernels=expert_kernels_of(shape, workload, target, autocast=workload.autocast),
        quirks=shape.quirks,
        lora=workload.lora,
        quantization=held.packed,
        scale_group=held.scale_group,
    )


def training_profile(shape: Shape, workload: Workload, layout: Layout, target: Target) -> Profile:
    config = training_pass(
        shape, workload, target, layout.batch, sharding_of(workload, layout).shards_weights
    )._replace(
        tokens=share(workload.seq, layout.cp),
        tp=layout.tp,
        cp=layout.cp,
        ep=layout.ep,
        selective=layout.recompute == "selective",
        sequence_parallel=layout.sequence_parallel and layout.tp > 1,
        recompute_attention=layout.recompute == "attention",
        chunked_loss=layout.loss != "plain",
        tiled_loss=layout.loss == "tiled",
        deferred_loss=layout.pp > 1 and layout.schedule == "gpipe",
        pipelined=layout.pp > 1,
        offloads_inputs="activations" in layout.offload and target != "cpu",
    )
    return profile_of(shape, config, layout.recomputed_blocks(len(shape.blocks)))


@lru_cache(_CACHED_REPLAYS)
def training_pass(shape: Shape, workload: Workload, target: Target, batch: int, fsdp: bool) -> PassConfig:
    config = base_pass(shape, workload, target, batch, workload.seq)._replace(training=True, fp8=workload.fp8)
    if workload.facts.layers.own_quirks:
        config = config._replace(quirks=workload.facts.layers.own_quirks)
    if workload.compile:
        config = config._replace(compiled=True, layers=config.layers._replace(fused_elementwise=True))
    narrow = DTYPE_BYTES[workload.compute_dtype]
    if fsdp or workload.facts.gradients.zero_engine:
        has_policy = workload.autocast or workload.master_weights
        config = config._replace(
            itemsize=narrow, autocast=False, adapter_itemsize=narrow if has_policy else config.adapter_itemsize
        )
    elif config.quantization and not (config.is_lean and workload.quantize):
        # peft's preparation for k-bit training puts all else in fp32. With it or without, it runs under autocast.
        config = config._replace(itemsize=4 if workload.upcast == "always" else config.itemsize, autocast=narrow < 4)
    else:
        config = config._replace(fp32_gradients=workload.master_weights)
    return config._replace(expert_kernels=expert_kernels_of(shape, workload, target, autocast=config.autocast))


def inference_profile(
    shape: Shape, workload: Workload, target: Target, *, batch: int, tokens: int, past: int, tp: int = 1
) -> Profile:
    """Replay one pass over `tokens` new positions, with `past` in the KV cache."""
    config = base_pass(shape, workload, target, batch, tokens)
    return profile_of(shape, config._replace(tp=tp, cached=workload.task == "generate", past=past))


@lru_cache(_CACHED_REPLAYS)
def profile_of(shape: Shape, config: PassConfig, recomputed: int = 0) -> Profile:
    kinds, places = _kinds(shape, recomputed, config.lora.targets if config.lora else ())
    embedding, context, *blocks, head = _segments(shape, kinds, config)
    each = tuple([blocks[place] for place in places])
    return Profile(
        embedding=embedding,
        context=context,
        blocks=each,
        head=head,
        buffer_bytes=shape.buffer_bytes,
        cuda=config.cuda,
        router_loss=shape.router_loss,
    )


@lru_cache(_CACHED_REPLAYS)
def _segments(shape: Shape, kinds: tuple[BlockKind, ...], config: PassConfig) -> list[Segment]:
    embedding, context, *rest = replay(shape, kinds, config)
    return [embedding.replace(forward_kernels=embedding.forward_kernels + context.forward_kernels), context, *rest]


@lru_cache(_CACHED_REPLAYS)
def _kinds(shape: Shape, recomputed: int, targets: tuple[str, ...]) -> tuple[tuple[BlockKind, ...], tuple[int, ...]]:
    """Return the distinct blocks to replay, and each block's index among them.

    The first block is a kind of its own, since its input is held elsewhere.
    """
    blocks = narrowed(shape, targets).blocks
    adapted = (index for index, block in enumerate(blocks) if any(layer.adaptable for layer in block.linears()))
    start = next(adapted, len(blocks))
    first, *later = (BlockKind(block, index < recomputed, index > start) for index, block in enumerate(blocks))
    places: dict[BlockKind, int] = {}
    return (first, *dict.fromkeys(later)), (0, *(places.setdefault(kind, len(places) + 1) for kind in later))
