"""Small configs, one for each way in which llama.cpp holds a cache or stores a layer."""

_SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8, "vocab_size": 2048}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 32768}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 256}
_LATENT = {"num_key_value_heads": 8, "q_lora_rank": 256, "n_routed_experts": 16, "first_k_dense_replace": 1}

DENSE = {"model_type": "llama", **_SIZES}
EXPERTS = {"model_type": "qwen3_moe", **_SIZES, **_EXPERTS, "num_experts": 16}
CONFIGS = {
    "dense": DENSE,
    "odd rows, tied": {
        "model_type": "qwen2",
        **_SIZES,
        "hidden_size": 448,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "ignored window": {"model_type": "mistral", **_SIZES, "sliding_window": 512, "num_key_value_heads": 8},
    "80 layers": DENSE | {"num_hidden_layers": 80},
    "experts": EXPERTS,
    "8 experts": {"model_type": "mixtral", **_SIZES, "num_local_experts": 8},
    "windows": {"model_type": "gemma3_text", **_SIZES, "sliding_window": 512},
    "sinks": {"model_type": "gpt_oss", **_SIZES, "num_local_experts": 4, "num_experts_per_tok": 2},
    "latent": {"model_type": "deepseek_v3", **_SIZES, **_EXPERTS, **_LATENT, "n_group": 1, "topk_group": 1},
    "linear attention": {"model_type": "qwen3_5_text", **_SIZES, **_LINEAR},
}
