"""Describes Qwen's vision-language models."""

from collections.abc import Mapping
from typing import Any

from shardwise.models import parts, towers
from shardwise.models.config import Config
from shardwise.models.families.llama import qwen2
from shardwise.models.families.qwen_moe import qwen3_with_experts
from shardwise.models.parts import decoder, gated_mlp, pre_norm, repeated, rms, rotary_attention, sizes
from shardwise.models.registry import family
from shardwise.models.towers import Tower
from shardwise.spec.shape import Shape

_PATH = "model.visual"
_DEPTH = {"num_hidden_layers": "depth"}
_PATCHES = {"patch_size": 14, "temporal_patch_size": 2, "spatial_merge_size": 2}
_VISION_2 = _PATCHES | {"depth": 32, "embed_dim": 1280, "hidden_size": 3584, "mlp_ratio": 4}
_VISION_2_5 = _PATCHES | {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "out_hidden_size": 3584}
_VISION_3 = _PATCHES | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 3584}
_VISION_3 |= {"patch_size": 16, "num_position_embeddings": 2304}
_TEXT_2 = sizes(152064, 8192, 29568, 80, 64, 8, 32768) | {"sliding_window": 4096, "max_window_layers": 80}
_TEXT_3 = sizes(151936, 4096, 22016, 32, 32, 32, 128000) | {"head_dim": 128}
_TEXT_3_MOE = sizes(151936, 2048, 5632, 24, 16, 16, 128000)
_TEXT_3_MOE |= {"moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4}


def _encoder(vision: Config, hidden: int, mlp: towers.Sides, norm: int) -> Tower:
    """Describe the patch embedding and the blocks. `norm` is the number of parameters in one of their norms."""
    tower = Tower(_PATH)
    sides = {"attn.qkv": (hidden, 3 * hidden), "attn.proj": (hidden, hidden), **mlp}
    tower.add_layers(f"{_PATH}.blocks", vision.depth("depth"), sides, bias=True, vectors=2 * norm)
    frames, patch = vision.size("temporal_patch_size"), vision.size("patch_size")
    tower.vectors += (vision.optional("in_channels") or 3) * frames * patch**2 * hidden
    return tower


def _merged(vision: Config, hidden: int) -> int:
    return hidden * vision.size("spatial_merge_size") ** 2


def _with_tower(text: Shape, tower: Tower, *, tied: bool) -> Shape:
    return parts.with_quirks(towers.beside(text, tower, tied=tied), position_axes=3)


def _second_generation(config: Config, vision: Config, tower: Tower, hidden: int, outputs: int, norm: int) -> Shape:
    """Add the merger, and the text model, whose keys lie at the top level in the published configs."""
    merged = _merged(vision, hidden)
    tower.add(f"{_PATH}.merger", {"mlp.0": (merged, merged), "mlp.2": (merged, outputs)}, bias=True, vectors=norm)
    text = config if config.get("text_config") is None else config.nested("text_config", _TEXT_2)
    text.values["head_dim"] = text.head_size("hidden_size", "num_attention_heads")  # whatever the config says
    shape = qwen2(text)
    return _with_tower(shape, tower, tied=config.flag("tie_word_embeddings") or shape.tied)


@family("qwen2_vl", "Qwen2-VL", _TEXT_2, tensor_parallel=True)
def qwen2_vl(config: Config) -> Shape:
    vision = config.tower("vision_config", _VISION_2, _DEPTH)
    hidden = vision.size("embed_dim")
    tower = _encoder(vision, hidden, towers.mlp_sides(hidden, hidden * vision.size("mlp_ratio")), 2 * hidden)
    return _second_generation(config, vision, tower, hidden, vision.size("hidden_size"), 2 * hidden)


@family("qwen2_5_vl", "Qwen2.5-VL", _TEXT_2, tensor_parallel=True)
def qwen2_5_vl(config: Config) -> Shape:
    vision = config.tower("vision_config", _VISION_2_5, _DEPTH)
    hidden = vision.size("hidden_size")
    tower = _encoder(vision, hidden, towers.gated_sides("mlp", hidden, vision.size("intermediate_size")), hidden)
    return _second_generation(config, vision, tower, hidden, vision.size("out_hidden_size"), hidden)


def with_qwen3_tower(config: Config, text: Shape, *, deepstack: bool) -> Shape:
    """Set the tower of Qwen3-VL beside `text`. With `deepstack`, some of its blocks have mergers of their own."""
    defaults: Mapping[str, Any] = _VISION_3 | {"deepstack_visual_indexes": [8, 16, 24]}
    vision = config.tower("vision_config", defaults, _DEPTH)
    hidden = vision.size("hidden_size")
    mlp = towers.mlp_sides(hidden, vision.size("intermediate_size"), "mlp.linear_fc1", "mlp.linear_fc2")
    tower, merged = _encoder(vision, hidden, mlp, 2 * hidden), _merged(vision, hidden)
    tower.vectors += hidden * (1 + vision.size("num_position_embeddings"))  # the patches' bias, and their positions
    sides = {"linear_fc1": (merged, merged), "linear_fc2": (merged, vision.size("out_hidden_size"))}
    tower.add(f"{_PATH}.merger", sides, bias=True, vectors=2 * hidden)
    taps = len(vision.numbers("deepstack_visual_indexes") or ()) if deepstack else 0
    tower.add_layers(f"{_PATH}.deepstack_merger_list", taps, sides, bias=True, vectors=2 * merged)
    return _with_tower(text, tower, tied=config.tied())


@family("qwen3_vl", "Qwen3-VL", {}, tensor_parallel=True)
def qwen3_vl(config: Config) -> Shape:
    text = config.text_model(_TEXT_3)
    attention = parts.with_head_norms(rotary_attention(text, bias=text.flag("attention_bias")))
    shape = decoder(text, repeated(text, pre_norm(attention, gated_mlp(text), rms(text))), rms(text))
    return with_qwen3_tower(config, shape, deepstack=True)


@family("qwen3_vl_moe", "Qwen3-VL-MoE", {}, tensor_parallel=True)
def qwen3_vl_moe(config: Config) -> Shape:
    text = config.text_model(_TEXT_3_MOE, {"num_local_experts": "num_experts"})
    shape = qwen3_with_experts(text, rotary_attention(text, bias=text.flag("attention_bias")), adaptable=False)
    return with_qwen3_tower(config, shape, deepstack=True)
