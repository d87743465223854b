"""Small configs of many architectures, described or not."""

from tests.tiny import TINY_LLAMA

_TOKENS = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**TINY_LLAMA, **_TOKENS, "num_hidden_layers": 2, "intermediate_size": 96}
_GPT = {**_TOKENS, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}

ZOO = {
    "llama": _DECODER,
    "qwen3": {**_DECODER, "model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "gemma3": {**_DECODER, "model_type": "gemma3_text", "head_dim": 16, "sliding_window": 16},
    "mixtral": {**_DECODER, "model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {**_DECODER, "model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "gpt2": {**_GPT, "model_type": "gpt2"},
    "bloom": {**_GPT, "model_type": "bloom"},
    "falcon": {**_GPT, "model_type": "falcon"},
    "bert": {**_GPT, "model_type": "bert", "intermediate_size": 96},
    "t5": {
        **_TOKENS,
        "model_type": "t5",
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "mamba": {**_TOKENS, "model_type": "mamba", "hidden_size": 48, "num_hidden_layers": 2, "state_size": 8},
    "granitemoe": {**_DECODER, "model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2},
    "phimoe": {**_DECODER, "model_type": "phimoe", "num_local_experts": 4},
    "qwen3_next": {
        **_DECODER,
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "nemotron_h": {
        **_TOKENS,
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*-",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
}
