"""Describes LLaVA and Mistral 3, which join any image encoder to any text model through a small MLP."""

from collections.abc import Mapping
from typing import Any

from shardwise.models import towers
from shardwise.models.config import Config, NotDescribedError
from shardwise.models.parts import sizes
from shardwise.models.registry import families, family
from shardwise.models.towers import Tower
from shardwise.spec.shape import Shape

_PROJECTOR = "model.multi_modal_projector"
# The text models whose modules have Llama's names, and which add nothing at the head.
_TEXT_MODELS = ("llama", "mistral", "ministral3", "qwen2", "qwen3", "gemma", "phi3")
# What the models take where they have no `vision_config` or `text_config` at all.
_LARGE_ENCODER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "patch_size": 14}
_MISTRAL_SMALL = sizes(131072, 5120, 32768, 40, 32, 8, 131072) | {"head_dim": 128, "sliding_window": None}


def _text_model(config: Config, default: str, absent: Mapping[str, Any], *, may_tie: bool) -> Shape:
    kind = config.nested("text_config", {}).text("model_type", default)
    if kind not in _TEXT_MODELS:
        raise NotDescribedError(f"text_config.model_type={kind}")
    described = families()[kind]
    defaults = {**described.defaults, **(absent if config.get("text_config") is None else {})}
    return described.describe(config.nested("text_config", defaults) if may_tie else config.text_model(defaults))


def _tower(config: Config, default: str, text_hidden: int, *, bias: bool) -> tuple[Tower, int]:
    kind = config.nested("vision_config", {}).text("model_type", default)
    tower, width = towers.image_encoder(config, kind, _LARGE_ENCODER | {"image_size": 336})
    taps = config.get("vision_feature_layer")
    inputs = width * (len(taps) if isinstance(taps, list) else 1)
    sides = {"linear_1": (inputs, text_hidden), "linear_2": (text_hidden, text_hidden)}
    tower.add(_PROJECTOR, sides, bias=config.flag("multimodal_projector_bias", bias))
    return tower, width


@family("llava", "LLaVA and Pixtral", {}, tensor_parallel=True)
def llava(config: Config) -> Shape:
    tied = config.flag("tie_word_embeddings")
    text = _text_model(config, "llama", {}, may_tie=True)
    tower, _ = _tower(config, "clip_vision_model", text.hidden, bias=True)
    return towers.beside(text, tower, tied=tied or text.tied)


@family("mistral3", "Mistral 3", {"spatial_merge_size": 2}, tensor_parallel=True)
def mistral3(config: Config) -> Shape:
    text = _text_model(config, "mistral", _MISTRAL_SMALL, may_tie=False)
    tower, width = _tower(config, "pixtral", text.hidden, bias=False)
    merging = {"patch_merger.merging_layer": (width * config.size("spatial_merge_size") ** 2, width)}
    tower.add(_PROJECTOR, merging, bias=False, vectors=width)
    return towers.beside(text, tower, tied=config.tied(True))
