"""Finds the model of torchtitan that has a shape. Its sizes are fixed in its source, and no flag changes them."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwise.export.model_constants import ModelConstants
from shardwise.models.read import model_from_config
from shardwise.spec.model import Model
from shardwise.spec.shape import Linear, Shape


class Flavor(NamedTuple):
    name: str  # torchtitan's `model.name`
    flavor: str
    config: dict[str, Any]  # the same model, as transformers writes it


def _sizes(vocab: int, hidden: int, width: int, blocks: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _llama(flavor: str, *sizes: int) -> Flavor:
    rope = {"rope_type": "llama3", "factor": 8, "rope_theta": 500_000}
    return Flavor(
        "llama3", flavor, {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_scaling": rope} | _sizes(*sizes)
    )


def _qwen(flavor: str, *sizes: int, **more: Any) -> Flavor:
    config = {"model_type": "qwen3", "head_dim": 128, "rope_theta": 1_000_000}
    return Flavor("qwen3", flavor, config | _sizes(151_936, *sizes) | more)


def _deepseek(flavor: str, *sizes: int, **more: Any) -> Flavor:
    config = {"model_type": "deepseek_v2", "rms_norm_eps": 1e-5, "rope_scaling": {"rope_type": "yarn", "factor": 40}}
    experts = {"num_experts_per_tok": 6, "n_shared_experts": 2, "first_k_dense_replace": 1}
    return Flavor("deepseek_v3", flavor, config | _sizes(*sizes) | experts | more)


def _gpt_oss(flavor: str, blocks: int, experts: int) -> Flavor:
    config = {"model_type": "gpt_oss", "num_local_experts": experts}
    return Flavor("gpt_oss", flavor, config | _sizes(201_088, 2880, 2880, blocks, 64, 8))


_QWEN_MOE = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_V2 = {"moe_intermediate_size": 1536, "n_routed_experts": 160, "routed_scaling_factor": 16}
_V3 = {"model_type": "deepseek_v3", "num_experts_per_tok": 8, "n_shared_experts": 1, "first_k_dense_replace": 3}
_V2_LITE = {"moe_intermediate_size": 1408, "n_routed_experts": 64, "q_lora_rank": None}

FLAVORS = (
    _llama("debugmodel", 2048, 256, 768, 6, 16, 16),
    _llama("8B", 128_256, 4096, 14_336, 32, 32, 8),
    _llama("70B", 128_256, 8192, 28_672, 80, 64, 8),
    _llama("405B", 128_256, 16_384, 53_248, 126, 128, 8),
    _qwen("0.6B", 1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    _qwen("1.7B", 2048, 6144, 28, 16, 8, tie_word_embeddings=True),
    _qwen("4B", 2560, 9728, 36, 32, 8, tie_word_embeddings=True),
    _qwen("8B", 4096, 12_288, 36, 32, 8),
    _qwen("14B", 5120, 17_408, 40, 40, 8),
    _qwen("32B", 5120, 25_600, 64, 64, 8),
    _qwen("30B-A3B", 2048, 6144, 48, 32, 4, **_QWEN_MOE, moe_intermediate_size=768),
    _qwen("235B-A22B", 4096, 12_288, 94, 64, 4, **_QWEN_MOE, moe_intermediate_size=1536, rope_theta=5_000_000),
    _deepseek("16B", 102_400, 2048, 10_944, 27, 16, 16, **_V2_LITE),
    _deepseek("236B", 102_400, 5120, 12_288, 60, 128, 128, **_V2),
    _deepseek("671B", 129_280, 7168, 18_432, 61, 128, 128, **_V3),
    _gpt_oss("20b", 24, 32),
    _gpt_oss("120b", 36, 128),
)


@functools.lru_cache(maxsize=16)
def flavor_of(shape: Shape) -> Flavor | None:
    for flavor in FLAVORS:
        if (flavor.config["model_type"], flavor.config["num_hidden_layers"]) == (shape.model_type, len(shape.blocks)):
            own = model_from_config(flavor.config).shape
            if own and _architecture(own) == _architecture(shape):
                return flavor
    return None


def _architecture(shape: Shape) -> tuple[object, ...]:
    """Return what makes two models of a family the same, whatever format their checkpoints have."""

    def sizes(linear: Linear) -> tuple[int, ...]:
        return linear.inputs, linear.outputs, linear.bias, linear.copies

    blocks = [(block.mixer.window, block.idle_parameters, *map(sizes, block.linears())) for block in shape.blocks]
    activations = [getattr(getattr(block.mlp, "mlp", block.mlp), "activation", None) for block in shape.blocks]
    heads = {(attention.heads, attention.kv_heads, attention.rotary_dim) for attention in shape.attentions}
    return shape.vocab, shape.tied, heads, blocks, activations


def other_constants(model: Model, flavor: Flavor) -> Iterator[str]:
    """Yield each constant that the flavor fixes at another value than the model's."""
    ours, theirs = (_constants(each) for each in (model, model_from_config(flavor.config)))
    yield from (f"{name} {theirs[name]}, not {value}" for name, value in ours.items() if value != theirs[name])


def _constants(model: Model) -> dict[str, str]:
    constants = ModelConstants(model)
    scaling = "none" if constants.rope_type == "default" else constants.rope_type
    factor = f" × {constants.rope_number('factor', 1):g}" * (scaling != "none")
    return {
        "RoPE base": f"{constants.rope_number('rope_theta'):,.0f}",
        "RoPE scaling": scaling + factor,
        "norm epsilon": f"{constants.norm_eps:g}",
        "normalized routing": "on" if constants.normalizes_routing else "off",
        "routing scale": f"{constants.number('routed_scaling_factor'):g}",
    }
