"""Describes Gemma 1, 2 and 3."""

from typing import Any

from shardwise.models import parts, towers
from shardwise.models.config import Config
from shardwise.models.parts import decoder, gated_mlp, pre_norm, rms, rotary_attention, sizes, windowed
from shardwise.models.registry import family
from shardwise.spec.shape import Attention, Block, Shape

_COMMON = {"head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096}
_GEMMA2 = sizes(256000, 2304, 9216, 26, 8, 4, 8192) | _COMMON
_GEMMA3 = sizes(262208, 2304, 9216, 26, 8, 4, 131072) | _COMMON


def _block(config: Config, activation_key: str, **attention: Any) -> Block:
    config.refuse("use_bidirectional_attention")
    mlp = gated_mlp(config, act=parts.activation(config, activation_key, "gelu"))
    mixer = rotary_attention(config, bias=config.flag("attention_bias"), **attention)
    return pre_norm(mixer, mlp, rms(config, "rms-offset"))


def _sandwiched(config: Config, block: Block, period: int) -> Shape:
    block = block.replace(wiring="sandwich", norms=block.norms * 2)
    shape = windowed(config, block, config.optional("sliding_window"), lambda index: (index + 1) % period != 0)
    logits = "plain" if config.get("final_logit_softcapping") is None else "capped"
    return shape.replace(embedding_scaled=True, logits=logits)


@family("gemma", "Gemma", sizes(256000, 3072, 24576, 28, 16, 16, 8192) | _COMMON, tensor_parallel=True)
def gemma(config: Config) -> Shape:
    block = _block(config, "hidden_act")
    return decoder(config, parts.repeated(config, block), block.norms[0], embedding_scaled=True)


@family(
    "gemma2",
    "Gemma 2",
    _GEMMA2 | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    tensor_parallel=True,
)
def gemma2(config: Config) -> Shape:
    block = _block(config, "hidden_activation", softcap=config.get("attn_logit_softcapping") is not None)
    return parts.with_quirks(_sandwiched(config, block, 2), has_sdpa=False)


@family("gemma3_text", "Gemma 3", _GEMMA3, tensor_parallel=True)
def gemma3_text(config: Config) -> Shape:
    block = _block(config, "hidden_activation")
    assert isinstance(block.mixer, Attention)
    block = block.replace(mixer=parts.with_head_norms(block.mixer, "rms-offset"))
    return _sandwiched(config, block, config.optional("sliding_window_pattern") or 6).replace(rotary_per_window=True)


@family("gemma3", "Gemma 3 with vision", {}, tensor_parallel=True)
def gemma3(config: Config) -> Shape:
    text = gemma3_text(config.nested("text_config", _GEMMA3))
    tower, width = towers.image_encoder(config, "siglip_vision_model")
    tower.vectors += width * (text.hidden + 1)  # the projection to the text model, and its norm
    return towers.beside(text, tower, tied=config.flag("tie_word_embeddings", True)).replace(logits="plain")
