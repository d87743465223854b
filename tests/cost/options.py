"""Draws what each hybrid, multimodal or otherwise unusual family adds to a Llama's config."""


def _flip(rng):
    return rng.random() < 0.5


def _width(rng):
    return 16 * rng.randint(2, 8)


def _kinds(rng, config, *kinds):
    """A kind for each layer, with each of the first two at least once."""
    drawn = [*kinds[:2], *rng.choices(kinds, k=config["num_hidden_layers"] - 2)]
    return rng.sample(drawn, len(drawn))


def _experts(rng, key="num_local_experts"):
    return {key: rng.choice([4, 8]), "num_experts_per_tok": rng.randint(1, 3)}


def _qwen_experts(rng, config):
    widths = {"moe_intermediate_size": _width(rng), "shared_expert_intermediate_size": _width(rng)}
    return _experts(rng, "num_experts") | widths | {"mlp_only_layers": rng.choice([[], [], [0]])}


def _delta_net(rng, config):
    groups = rng.choice([1, 2, 4])
    return {
        "layer_types": _kinds(rng, config, "linear_attention", "full_attention", "linear_attention"),
        "linear_num_key_heads": groups,
        "linear_num_value_heads": groups * rng.choice([1, 2, 3]),
        "linear_key_head_dim": rng.choice([16, 32]),
        "linear_value_head_dim": rng.choice([16, 32, 64]),
        "linear_conv_kernel_dim": rng.choice([2, 4]),
        "attention_bias": _flip(rng),
    }


def _qwen3_next(rng, config):
    return _delta_net(rng, config) | _qwen_experts(rng, config)


def _llama4(rng, config):
    return _experts(rng) | {
        "intermediate_size": _width(rng),
        "intermediate_size_mlp": config["intermediate_size"],
        "interleave_moe_layer_step": rng.choice([1, 2]),
        "no_rope_layer_interval": 2,
        "attention_chunk_size": rng.choice([16, 48, 8192]),
        "use_qk_norm": _flip(rng),
    }


def _gemma4(rng, config):
    depth, shared = config["num_hidden_layers"], rng.choice([0, 0, 1, 3])
    kinds = [*_kinds(rng, config, "sliding_attention", "full_attention")]
    kinds += rng.choices(kinds, k=shared)
    if not shared and kinds[-1] != "full_attention":
        kinds.reverse()
    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": _width(rng)}
    return experts | {
        "num_hidden_layers": depth + shared,
        "layer_types": kinds,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": _flip(rng),
        "sliding_window": rng.choice([16, 48, 512]),
        "global_head_dim": rng.choice([32, 64]),
        "attention_k_eq_v": _flip(rng),
        "num_global_key_value_heads": rng.choice([None, 1]),
        "hidden_size_per_layer_input": rng.choice([0, 16]),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": rng.random() < 0.4,
        "final_logit_softcapping": rng.choice([None, 30.0]),
    }


def _nemotron(rng, config):
    return _experts(rng, "n_routed_experts") | {
        "hybrid_override_pattern": "".join(_kinds(rng, config, "M", "*", "M")) + rng.choice(["-", "E", "E-"]),
        "mamba_num_heads": rng.choice([4, 8]),
        "mamba_head_dim": rng.choice([16, 32]),
        "n_groups": rng.choice([1, 2, 4]),
        "ssm_state_size": rng.choice([8, 16, 32]),
        "chunk_size": rng.choice([8, 16, 64]),
        "moe_intermediate_size": _width(rng),
        "moe_shared_expert_intermediate_size": _width(rng),
        "moe_latent_size": rng.choice([None, 32]),
        **{key: _flip(rng) for key in ("use_bias", "mlp_bias", "use_conv_bias")},
    }


def _granite4(rng, config):
    return _experts(rng) | {
        "num_local_experts": rng.choice([0, 4, 8]),
        "intermediate_size": _width(rng),
        "shared_intermediate_size": config["intermediate_size"],
        "layer_types": _kinds(rng, config, "mamba", "attention", "mamba"),
        "position_embedding_type": rng.choice(["nope", "rope"]),
        "mamba_n_heads": rng.choice([4, 8]),
        "mamba_n_groups": rng.choice([1, 2]),
        "mamba_d_state": rng.choice([8, 16, 32]),
        "mamba_chunk_size": rng.choice([8, 16, 64]),
        "mamba_proj_bias": _flip(rng),
    }


def _mamba(rng, config):
    flags = {key: _flip(rng) for key in ("residual_in_fp32", "use_bias", "use_conv_bias")}
    return flags | {"state_size": rng.choice([8, 16]), "intermediate_size": 2 * config["hidden_size"]}


def _mamba2(rng, config):
    heads = rng.choice([4, 8])
    sizes = {"num_heads": heads, "head_dim": 2 * config["hidden_size"] // heads, "n_groups": rng.choice([1, 2])}
    return _mamba(rng, config) | sizes | {"chunk_size": rng.choice([8, 16, 64])}


def _sparse_attention(rng, config):
    return _experts(rng, "n_routed_experts") | {
        "num_key_value_heads": config["num_attention_heads"],
        "moe_intermediate_size": _width(rng),
        "first_k_dense_replace": rng.randint(0, 1),
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": rng.choice([16, 32]),
        "index_topk": rng.choice([8, 32, 256]),
        "index_n_heads": rng.choice([2, 8]),
        "index_head_dim": rng.choice([16, 32]),
    }


def _rotary_sections(rng, config):
    """Qwen2-VL's heads divide its width, and its three axes of position divide each head."""
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    sections = [half // 2, half // 4, half // 4]
    return {"head_dim": 2 * half, "rope_parameters": {"rope_type": "default", "mrope_section": sections}}


def _cross_attention(rng, config):
    """Llama 3.2 Vision's heads divide its width."""
    return {"cross_attention_layers": [1], "head_dim": config["hidden_size"] // config["num_attention_heads"]}


def _nothing(rng, config):
    return {}


TEXT_OPTIONS = {
    "qwen3_next": _qwen3_next,
    "qwen3_5_text": _delta_net,
    "qwen3_5_moe_text": _qwen3_next,
    "qwen2_moe": lambda rng, config: (
        _qwen_experts(rng, config) | {"use_sliding_window": _flip(rng), "sliding_window": 16, "qkv_bias": _flip(rng)}
    ),
    "llama4_text": _llama4,
    "gemma4_text": _gemma4,
    "nemotron_h": _nemotron,
    "granitemoe": lambda rng, config: _experts(rng),
    "granitemoehybrid": _granite4,
    "mamba": _mamba,
    "mamba2": _mamba2,
    "minimax_m2": lambda rng, config: _experts(rng) | {"rotary_dim": rng.choice([8, 16])},
    "phimoe": lambda rng, config: {"num_local_experts": rng.choice([4, 8]), "lm_head_bias": _flip(rng)},
    "ministral3": _nothing,
    "deepseek_v32": _sparse_attention,
    "glm_moe_dsa": lambda rng, config: _sparse_attention(rng, config) | {"index_topk_freq": rng.choice([1, 2])},
}

_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_ENCODER |= {"image_size": 16, "patch_size": 4}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_LLAMA4 = _ENCODER | {"vision_output_dim": 24, "projector_input_dim": 24, "projector_output_dim": 24}
_MLLAMA = _ENCODER | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 64}
_GEMMA4 = _ENCODER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16}
_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 24, "subsampling_conv_channels": [8, 4]}


def _vision(*choices):
    return lambda rng: {"vision_config": dict(rng.choice(choices))}


def _encoders(*kinds):
    return _vision(*(_ENCODER | {"model_type": kind} for kind in kinds))


# For each: the types that its text model may have, what that adds, and its towers.
MULTIMODAL = {
    "gemma3": (["gemma3_text"], _nothing, lambda rng: {"vision_config": dict(_ENCODER), "mm_tokens_per_image": 4}),
    "gemma4": (
        ["gemma4_text"],
        _nothing,
        lambda rng: {"vision_config": dict(_GEMMA4), "audio_config": rng.choice([None, dict(_AUDIO)])},
    ),
    "llama4": (["llama4_text"], _nothing, _vision(_LLAMA4)),
    "llava": (
        ["llama", "mistral", "qwen2"],
        _nothing,
        _encoders("clip_vision_model", "siglip_vision_model", "pixtral"),
    ),
    "mistral3": (["mistral", "ministral3"], _nothing, _encoders("pixtral")),
    "mllama": (["mllama_text_model"], _cross_attention, _vision(_MLLAMA)),
    "qwen2_vl": (["qwen2_vl_text"], _rotary_sections, _vision(_QWEN | {"embed_dim": 16})),
    "qwen2_5_vl": (["qwen2_5_vl_text"], _rotary_sections, _vision(_QWEN)),
    "qwen3_vl": (["qwen3_vl_text"], _nothing, _vision(_QWEN3)),
    "qwen3_vl_moe": (["qwen3_vl_moe_text"], _qwen_experts, _vision(_QWEN3)),
    "qwen3_5": (["qwen3_5_text"], _nothing, _vision(_QWEN3)),
    "qwen3_5_moe": (["qwen3_5_moe_text"], _nothing, _vision(_QWEN3)),
}
