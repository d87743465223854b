"""Sizes what each of vLLM's tensor-parallel ranks holds of a block, and says which kernels multiply it."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardwise.cost.replay.config import is_quantized
from shardwise.models.quantization import float_bytes, quantization_config, read_quantized_layers
from shardwise.spec.model import Model
from shardwise.spec.quantization import Quantization
from shardwise.spec.shape import Attention, Block, Experts, Linear, Shape

ITEM_BYTES = 2  # vLLM serves in 16 bits, whatever the checkpoint has
# How a matrix is multiplied. A weight-only kernel unpacks to 16 bits; the others quantize the activations too.
Arithmetic = Literal["16-bit", "weight-only", "int8", "fp8", "fp4", "mxfp4"]

# What `--quantize` stands for, as a checkpoint's config would state it.
CONFIGS = {
    "fp8": {"quant_method": "fp8"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
_MXFP4_PADDING = 256, 128  # of an expert's hidden side, and of a rank's part of its inner side
_GEMMA_4_VIDEO_TOKENS = 32 * 78  # its frames, and the tokens of each (`models/gemma4_mm.py`)


class Served(NamedTuple):
    """This is a model as vLLM loads it."""

    shape: Shape
    arithmetic: Arithmetic  # of its quantized matrices, on a card that has the units for it
    stored_bytes: int
    has_fp8_cache: bool  # the checkpoint asks for one
    least_step_tokens: int  # a video whose tokens attend both ways must go into one step


class Shard(NamedTuple):
    """This is one rank's part of a block. Dense weights are all but the routed experts."""

    dense_bytes: float = 0
    expert_bytes: float = 0
    float_weights: float = 0  # of the dense ones
    packed_weights: float = 0
    expert_weights: float = 0
    experts_packed: bool = False


def served(model: Model, quantize: str | None) -> Served:
    assert model.shape
    shape, settings = model.shape, quantization_config(model.config) or {}
    if quantize and not shape.quantization:
        settings = CONFIGS[quantize]
        layers = read_quantized_layers({"quantization_config": settings}, "--quantize")
        assert layers
        shape = shape.replace(quantization=layers.main)
    stored = shape.quantization
    size = stored.checkpoint_bytes if stored else shape.parameters * float_bytes(model.config)
    if not size:
        size = round(stage_bytes(shape, range(len(shape.blocks)), 1, 1, with_tables=False))
    inner = nested if isinstance(nested := settings.get("quantization"), dict) else settings
    scheme = inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")
    text = model.config.get("text_config")
    sees_whole = isinstance(text, dict) and text.get("use_bidirectional_attention") == "vision"
    return Served(
        shape,
        _arithmetic(stored, settings),
        model.file_bytes if not quantize and model.file_bytes else size,
        bool(scheme),
        _GEMMA_4_VIDEO_TOKENS if sees_whole else 0,
    )


def _arithmetic(stored: Quantization | None, settings: dict[str, object]) -> Arithmetic:
    if stored is None:
        return "16-bit"
    method, groups = stored.method.lower(), settings.get("config_groups")
    if stored.loader.startswith("compressed-tensors") and isinstance(groups, dict):
        if not any(isinstance(group, dict) and group.get("input_activations") for group in groups.values()):
            return "weight-only"
        if method.endswith("int8"):
            return "int8"
        if stored.bits == 8:
            return "fp8"
        return "fp4" if "fp" in method else "weight-only"
    if method.endswith("fp8"):
        return "fp8"
    four_bit: dict[str, Arithmetic] = {"nvfp4": "fp4", "mxfp4": "mxfp4"}
    return four_bit.get(method, "weight-only")


def stage_blocks(blocks: int, stages: int) -> list[range]:
    """Cut the blocks as vLLM does. Extra ones go to the stages before the last, which has the head."""
    extra = range(stages - 1 - blocks % stages, stages - 1)
    sizes = [blocks // stages + (stage in extra) for stage in range(stages)]
    return [range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(stages)]


def stage_bytes(shape: Shape, blocks: range, tp: int, ep: int, *, with_tables: bool = True) -> float:
    """Return the weights on each rank of the stage that has these blocks, with the rotary tables beside them."""
    size = sum(
        count * (shard.dense_bytes + shard.expert_bytes)
        for block, count in counted(shape, blocks)
        for shard in [shard_of(block, shape.quantization, tp, ep)]
    )
    is_first, is_last = blocks.start == 0, blocks.stop == len(shape.blocks)
    table = shape.vocab * shape.hidden
    outer = shape.replace(blocks=(), tied=True).parameters  # the embeddings, and any tower
    size += ITEM_BYTES * (outer * is_first + table * (is_last and not (is_first and shape.tied))) / tp
    rotary = {(each.rotary_dim, each.window if shape.rotary_per_window else None) for each in shape.attentions}
    return size + with_tables * ITEM_BYTES * (shape.max_seq or 0) * sum(width for width, _ in rotary)


@functools.lru_cache(maxsize=512)
def counted(shape: Shape, blocks: range) -> tuple[tuple[Block, int], ...]:
    chosen = shape.blocks[blocks.start : blocks.stop]
    return tuple((block, chosen.count(block)) for block in dict.fromkeys(chosen))


@functools.lru_cache(maxsize=512)
def shard_of(block: Block, stored: Quantization | None, tp: int, ep: int) -> Shard:
    router = (block.mlp.router, block.mlp.shared_gate) if isinstance(block.mlp, Experts) else ()
    vectors = block.parameters - sum(linear.copies * linear.inputs * linear.outputs for linear in block.linears())
    sizes, weights, experts_packed = [ITEM_BYTES * float(vectors), 0.0], [0.0, 0.0, 0.0], False
    for linear, share in _shares(block, tp):
        is_routed, count = linear.copies > 1, linear.copies * linear.inputs * linear.outputs
        packed = (linear.scheme or stored) if is_quantized(linear, stored) and linear not in router else None
        size: float = (
            packed.matrix_bytes(linear.outputs, linear.inputs, linear.copies) if packed else ITEM_BYTES * count
        )
        if packed and packed.method == "mxfp4" and isinstance(block.mlp, Experts):
            size *= _padding(block.mlp.mlp.output, tp // ep)
        sizes[is_routed] += share * size
        weights[2 if is_routed else bool(packed)] += share * count
        experts_packed |= is_routed and bool(packed)
    return Shard(sizes[0], sizes[1], weights[0], weights[1], weights[2], experts_packed)


def _shares(block: Block, tp: int) -> Iterator[tuple[Linear, float]]:
    """Yield each matrix with the share of it that a rank holds."""
    mixer, whole = block.mixer, list[Linear | None]()
    if isinstance(block.mlp, Experts):
        whole += [block.mlp.router, block.mlp.shared_gate, *block.mlp.latent]
    shares = {}
    if isinstance(mixer, Attention):
        whole += mixer.indexer.projections if mixer.indexer else ()
        if mixer.latent:
            whole += [mixer.projections[-2], mixer.projections[0] if mixer.latent.query_rank else None]
        elif tp > mixer.kv_heads:  # each rank keeps a whole key/value head
            queries = mixer.heads * mixer.head_dim * (1 + mixer.gated)
            for index, linear in enumerate(mixer.projections):
                of_queries = 0 if index else queries / linear.outputs
                shares[linear] = of_queries / tp + (1 - of_queries) / mixer.kv_heads
    for linear in block.linears():
        yield linear, 1 if linear in whole else shares.get(linear, 1 / tp)


def _padding(down: Linear, parts: int) -> float:
    sides = down.outputs, -(-down.inputs // parts)
    hidden, inner = (-(-side // unit) * unit / side for side, unit in zip(sides, _MXFP4_PADDING, strict=True))
    return hidden * inner
