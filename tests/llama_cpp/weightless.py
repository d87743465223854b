"""Writes the GGUF file that llama.cpp's converter would for a config, with a hole in place of the weights.

Names and shapes come from the real transformers model and the `gguf` package, and types from the real `llama-quantize`.
llama.cpp checks them all as it loads the file, so nothing here rests on shardwise.
"""

import math
import os

import gguf
import numpy as np
import torch
import transformers

from tests.llama_cpp import real

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"deepseek_v2": "deepseek2", "deepseek_v3": "deepseek2", "olmo3": "olmo2", "gemma4_text": "gemma4"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "llama4_text": "llama4"}
ARCHITECTURES |= {"granitemoehybrid": "granitehybrid"}
# Each key, with the config's names for it.
KEYS = {
    "vocab_size": "vocab_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size_mlp intermediate_size moe_intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "logit_scale": "logits_scaling",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
}


def write(path, values, quant="f16", *, tokens=0):
    """Write the model at a quant, with a vocabulary of `tokens` strings. Return each tensor's type and bytes."""
    config = transformers.AutoConfig.for_model(**values).get_text_config()
    name = ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes, keys = _shapes(model, name), _keys(config, model, name)
    types = {tensor: "F32" if _stays_wide(tensor, shape) else "F16" for tensor, shape in shapes.items()}
    sizes = _write(path, name, keys, shapes, types, "f16", tokens)
    if quant != "f16":
        types |= real.quantized_types(path, quant)
        sizes = _write(path, name, keys, shapes, types, quant, tokens)
    return {tensor: (types[tensor], size) for tensor, size in sizes.items()}


def _stays_wide(name, shape):
    return len(shape) == 1 or not name.endswith(".weight") or any(p in name for p in ("_inp", "conv1d", "norm"))


def _shapes(model, architecture):
    config = model.config
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    shapes = {}
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(("correction_bias", "_scalar"))]
    for name, tensor in (*model.named_parameters(), *biases):
        for part, shape in _converted(name, tuple(tensor.shape), config):
            found = part if part.startswith("blk.") else names.get_name(part, try_suffixes=(".weight", ".bias"))
            assert found, name
            shapes[found] = shape
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        shapes["rope_freqs.weight"] = (config.head_dim // 2,)
    if architecture == "gemma4":
        shapes["rope_freqs.weight"] = (_widest_head(model) // 2,)
    return shapes


def _converted(name, shape, config):
    """Yield what the converter makes of a tensor that it parts, renames or reshapes."""
    layer = f"blk.{name.split('.')[2]}." if name.startswith("model.layers.") else ""
    last, hidden = name.removesuffix(".weight").rpartition(".")[2], config.hidden_size
    if ".experts." in name:
        kinds = ("down",) if last.startswith("down") else ("gate", "up")
        width = math.prod(shape[1:]) // len(kinds)
        matrix = (hidden, width // hidden) if kinds == ("down",) else (width // hidden, hidden)
        suffix, sizes = ("bias", (width,)) if last.endswith("bias") else ("weight", matrix)
        yield from ((f"{layer}ffn_{kind}_exps.{suffix}", (shape[0], *sizes)) for kind in kinds)
    elif last == "kv_b_proj":
        yield f"{layer}attn_k_b.weight", (config.num_attention_heads, shape[1], config.qk_nope_head_dim)
        yield f"{layer}attn_v_b.weight", (config.num_attention_heads, config.v_head_dim, shape[1])
    elif "shared_mlp" in name:
        parts = {"gate": (shape[0] // 2, hidden), "up": (shape[0] // 2, hidden)} if "input" in last else {"down": shape}
        yield from ((f"{layer}ffn_{kind}_shexp.weight", sizes) for kind, sizes in parts.items())
    elif name.endswith(("mlp.gate.weight", "router.weight")):
        yield f"{layer}ffn_gate_inp.weight", shape
    elif last in ("A_log", "D"):
        yield f"{layer}ssm_{last[0].lower()}", (*shape, 1) if ".mamba." in name else shape
    else:
        renamed = {
            "dt_bias": "ssm_dt.bias",
            "e_score_correction_bias": "exp_probs_b.bias",
            "sinks": "attn_sinks.weight",
        }
        renamed["layer_scalar"] = "layer_output_scale.weight"
        yield layer + renamed[last] if last in renamed else name, tuple(size for size in shape if size > 1) or (1,)


def _widest_head(model):
    return max(layer.self_attn.head_dim for layer in model.model.layers)


def _keys(config, model, architecture):
    stated = config.to_dict()
    found = {key: next(filter(None, map(stated.get, names.split())), 0) for key, names in KEYS.items()}
    if not found["expert_count"]:
        found = {key: value for key, value in found.items() if not key.startswith("expert")}
    keys = {key: value for key, value in found.items() if value}
    if "logit_scale" in keys:
        keys["logit_scale"] = 1.0
    if architecture == "deepseek2":
        rank, rope = config.kv_lora_rank, config.qk_rope_head_dim
        keys |= {"attention.head_count_kv": 1, "attention.key_length": rank + rope, "attention.value_length": rank}
        keys |= {"attention.key_length_mla": config.qk_nope_head_dim + rope, "rope.dimension_count": rope}
        keys |= {"attention.value_length_mla": config.v_head_dim, "attention.q_lora_rank": config.q_lora_rank or 0}
    if architecture.startswith("qwen35"):
        keys |= {"ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim}
        keys |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    if architecture == "granitehybrid":
        attends = [kind in ("attention", "full_attention") for kind in config.layer_types]
        keys |= {"ssm.inner_size": config.mamba_expand * config.hidden_size}
        keys["attention.head_count_kv"] = [config.num_key_value_heads * each for each in attends]
    if architecture == "gemma4":
        sliding, layers = [kind == "sliding_attention" for kind in config.layer_types], model.model.layers
        narrow, wide = layers[0].self_attn.head_dim, _widest_head(model)
        keys |= {f"attention.{side}_length": wide for side in ("key", "value")}
        keys |= {f"attention.{side}_length_swa": narrow for side in ("key", "value")}
        keys |= {"attention.sliding_window_pattern": sliding}
        keys.setdefault("embedding_length_per_layer_input", 0)
        keys["feed_forward_length"] = [layer.mlp.intermediate_size for layer in layers]
        groups = (layer.self_attn.num_key_value_groups for layer in layers)
        keys["attention.head_count_kv"] = [config.num_attention_heads // each for each in groups]
    return keys


def _write(path, architecture, keys, shapes, types, quant, tokens):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(getattr(gguf.LlamaFileType, f"MOSTLY_{quant.upper()}", gguf.LlamaFileType.ALL_F32))
    writer.add_tokenizer_model("gpt2" if tokens else "none")
    if tokens:
        writer.add_token_list([f"token{number}" for number in range(tokens)])
        writer.add_token_merges([f"token {number}" for number in range(tokens)])
        writer.add_token_types([1] * tokens)
    for key, value in keys.items():
        adder = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        adder(f"{architecture}.{key}", value)
    sizes = {}
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[types[name]]
        sizes[name] = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype("float32"), sizes[name], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, sum(writer.ggml_pad(size, 32) for size in (path.stat().st_size, *sizes.values())))
    return sizes
