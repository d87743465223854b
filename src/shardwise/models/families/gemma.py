"""Describes Gemma 1, 2 and 3."""

from typing import Any

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.parts import decoder, gated_mlp, pre_norm, rms, rotary_attention, sizes, windowed
from shardwise.models.registry import family
from shardwise.spec.shape import Attention, Block, Modules, Shape

_COMMON = {"head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096}
_GEMMA2 = sizes(256000, 2304, 9216, 26, 8, 4, 8192) | _COMMON
_GEMMA3 = sizes(262208, 2304, 9216, 26, 8, 4, 131072) | _COMMON
_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "patch_size": 16}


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


@family("gemma3", "Gemma 3 with vision", {})
def gemma3(config: Config) -> Shape:
    text = gemma3_text(config.nested("text_config", _GEMMA3))
    language = "model.language_model"
    return text.replace(
        tied=config.flag("tie_word_embeddings", True),
        logits="plain",
        other_parameters=_vision_parameters(config.nested("vision_config", _SIGLIP), text.hidden),
        modules=Modules(
            before=(
                f"{language}.embed_tokens",
                f"{language}.rotary_emb",
                "model.vision_tower",
                "model.multi_modal_projector",
            ),
            blocks=f"{language}.layers",
            after=(f"{language}.norm", "lm_head"),
            untrained=("vision_tower", "multi_modal_projector"),
        ),
    )


def _vision_parameters(config: Config, text_hidden: int) -> int:
    """Count the parameters of the SigLIP vision tower, and of its projection to the text model."""
    hidden, patch = config.size("hidden_size"), config.size("patch_size")
    attention = parts.heads(hidden, 1, 1, hidden, bias=True, output_bias=True)
    mlp = parts.plain_mlp(("fc1", "fc2"), hidden, config.size("intermediate_size"), "gelu")
    block = pre_norm(attention, mlp, parts.layer_norm(hidden)).parameters
    patches = ((config.optional("num_channels") or 3) * patch**2 + 1) * hidden
    positions = (config.size("image_size") // patch) ** 2 * hidden
    pooling = block - hidden if config.flag("vision_use_head", True) else 0  # a block with one norm, and a probe
    final_norm, projection = 2 * hidden, hidden * (text_hidden + 1)
    return patches + positions + config.depth("num_hidden_layers") * block + final_norm + pooling + projection
