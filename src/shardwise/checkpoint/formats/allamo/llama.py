"""Converts between allamo's model and transformers' Llama.

Both apply RoPE to the halves of a head, so only names and config change.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.tensors import Computed, StoredTensor
from shardwise.models.allamo import MODEL_TYPE, model_args, to_transformers
from shardwise.spec.errors import InputError, shown

_OUTER = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"}
_IN_BLOCK = {
    **{f"attention.{x}_proj": f"self_attn.{x}_proj" for x in "qkv"},
    "attention.c_proj": "self_attn.o_proj",
    **{f"feed_forward.{x}_proj": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_TABLES = re.compile(r".*(rotary_emb\.\w+|\.attention\.bias)")  # older versions saved these, and masks
_ACTIVATIONS = {
    "gelu_tanh": "gelu_pytorch_tanh",
    **{name: name for name in ("silu", "gelu", "relu", "sigmoid", "tanh")},
}
_AS_LLAMA = {"qk_norm": False, "attn_output_gate": False, "exclusive_self_attention": False, "gated_mlp": True}
_ROPE_KEYS = {  # the kinds that allamo has, and what it reads of each
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}
_NORM_EPS = 1e-5  # allamo's default; Llama's is 1e-6
_FAMILIES = ("llama", "mistral", "qwen2")


def _refused(target: str, option: str, value: object) -> InputError:
    return InputError(f"{target} cannot express `{option}` = {shown(value)}", "the model has to stay in its own format")


def as_transformers(weights: Weights) -> Weights:
    """Return an allamo checkpoint under transformers' names and config."""
    assert weights.config is not None
    config = _llama_config(weights.config, str(weights.path))
    tensors = {}
    for name, tensor in weights.tensors.items():
        if not _TABLES.fullmatch(name):
            tensors[_renamed(name, "layers", "model.layers", _OUTER, _IN_BLOCK, "transformers' Llama")] = tensor
    return replace(weights, tensors=tensors, config=config)


def _llama_config(saved: dict[str, Any], origin: str) -> dict[str, Any]:
    args = saved["model_args"]
    refused = partial(_refused, "transformers' Llama")
    for option, plain in _AS_LLAMA.items():
        if args.get(option) is not None and bool(args[option]) != plain:
            raise refused(option, args[option])
    if (args.get("model_type") or MODEL_TYPE) != MODEL_TYPE:
        raise refused("model_type", args["model_type"])
    if args.get("act_fn_params"):
        raise refused("act_fn" if args.get("act_fn") not in _ACTIVATIONS else "act_fn_params", args.get("act_fn"))
    config = to_transformers(saved, model_args(saved, f"the config of {origin}"))
    activation = args.get("act_fn") or "silu"
    if activation not in _ACTIVATIONS:
        raise refused("act_fn", activation)
    config |= {"architectures": ["LlamaForCausalLM"], "hidden_act": _ACTIVATIONS[activation]}
    config.setdefault("rms_norm_eps", _NORM_EPS)
    if rope := _llama_rope(config.pop("rope_scaling", None), config["max_position_embeddings"]):
        config["rope_scaling"] = rope
    if window := args.get("sliding_window"):
        if config.pop("attention_bias") | config.pop("mlp_bias"):
            raise _refused("with `bias`, transformers' Mistral", "sliding_window", window)
        config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
    return config


def _llama_rope(scaling: Any, positions: int) -> dict[str, Any] | None:
    if not scaling:
        return None
    kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, dict) else None
    if kind in ("original", "default"):
        return None
    if kind not in _ROPE_KEYS or not isinstance(scaling.get("factor"), int | float) or scaling["factor"] <= 0:
        raise _refused("transformers' Llama", "rope_scaling", scaling)
    rope = {key: value for key, value in scaling.items() if key in _ROPE_KEYS[kind] and value is not None}
    if kind == "yarn":
        rope.setdefault("original_max_position_embeddings", int(positions / rope["factor"]))
    return {"rope_type": kind, **rope, "factor": float(rope["factor"])}


def as_allamo(tensors: dict[str, StoredTensor], config: Any) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """Return allamo's state dict and `model_args`, given a transformers model's config and its tensors by name."""
    args = allamo_args(config)
    outer, in_block = ({new: old for old, new in table.items()} for table in (_OUTER, _IN_BLOCK))
    renamed = {
        _renamed(name, "model.layers", "layers", outer, in_block, "allamo"): one for name, one in tensors.items()
    }
    args["bias"] = any(name.endswith(".bias") for name in renamed)
    for name, weight in list(renamed.items()):
        if args["bias"] and name.endswith("_proj.weight"):  # allamo has all seven biases or none
            zeros = partial(torch.zeros, weight.shape[0], dtype=weight.dtype)
            bias = Computed(shape=weight.shape[:1], dtype=weight.dtype, file=weight.file, compute=zeros)
            renamed.setdefault(name.removesuffix("weight") + "bias", bias)
    return renamed, args


def allamo_args(config: Any) -> dict[str, Any]:
    refused = partial(_refused, "allamo")
    if config.model_type not in _FAMILIES:
        raise InputError(
            f"allamo cannot express `model_type` = {shown(config.model_type)}", f"it takes {', '.join(_FAMILIES)}"
        )
    activations = {new: old for old, new in _ACTIVATIONS.items()} | {"swish": "silu", "gelu_new": "gelu_tanh"}
    if config.hidden_act not in activations:
        raise refused("hidden_act", config.hidden_act)
    if getattr(config, "quantization_config", None):
        raise refused("quantization_config", config.quantization_config)
    kinds = set(getattr(config, "layer_types", None) or ())
    if len(kinds) > 1:
        raise refused("layer_types", sorted(kinds))
    rope = {key: value for key, value in config.rope_parameters.items() if value is not None and key != "type"}
    base, kind = rope.pop("rope_theta"), rope.pop("rope_type", "default")
    if kind != "default" and kind not in _ROPE_KEYS:
        raise refused("rope_scaling", {"rope_type": kind})
    for key in rope.keys() - _ROPE_KEYS.get(kind, set()):
        if (key, rope.pop(key)) != ("partial_rotary_factor", 1):
            raise refused(key, config.rope_parameters[key])
    windowed = config.model_type != "llama" and kinds != {"full_attention"}
    return {
        "model_type": MODEL_TYPE,
        "block_size": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "n_layer": config.num_hidden_layers,
        "n_head": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "n_embd": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "dropout": config.attention_dropout,
        "norm_eps": config.rms_norm_eps,
        "rope_freq_base": int(base) if base == int(base) else base,
        "rope_scaling": {} if kind == "default" else {"rope_type": kind, **rope},
        "sliding_window": config.sliding_window if windowed else None,
        "act_fn": activations[config.hidden_act],
    }


def _renamed(
    name: str, blocks: str, new_blocks: str, outer: dict[str, str], in_block: dict[str, str], target: str
) -> str:
    module, _, own = name.rpartition(".")
    number, _, inner = module.removeprefix(f"{blocks}.").partition(".")
    if module in outer:
        return f"{outer[module]}.{own}"
    if module.startswith(f"{blocks}.") and inner in in_block:
        return f"{new_blocks}.{number}.{in_block[inner]}.{own}"
    raise InputError(f"{target} has no place for the tensor {name}", "the model has to stay in its own format")
