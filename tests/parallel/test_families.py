"""Each family that may be split has the gradients of the unsplit model, under every split that it is allowed."""

from itertools import chain

import pytest

from shardwise.models.read import model_from_config
from shardwise.models.registry import families
from shardwise.search.validity.axes import context_problems, expert_problems
from shardwise.search.validity.runnable import unsupported_layout
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload
from tests.parallel.reference import VOCAB, Case, assert_matches, expected, run_cases

_IDS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_PLAIN = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, **_IDS}
_GATED = {**_PLAIN, "intermediate_size": 48, "num_key_value_heads": 2}
_WINDOWS = {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}
_GEMMA = {**_GATED, "head_dim": 8, **_WINDOWS}
_GPT2 = {**_PLAIN, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_ROUTED = {**_GATED, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_SHARED = {**_GATED, "moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
_SHARED |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_LATENT = {**_SHARED, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 8}
_LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_MULTIPLIERS = {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}
_SPARSE = {**_LATENT, "index_topk": 6, "index_n_heads": 8, "index_head_dim": 8}
_QWEN_ROUTED = {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_DELTA = {"head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_GRANITE_MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 4}
_GRANITE_MAMBA |= {"mamba_chunk_size": 8, "shared_intermediate_size": 16}
_NEMOTRON = {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "head_dim": 8, "mamba_num_heads": 4}
_NEMOTRON |= {"mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4, "chunk_size": 8}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 16}
_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
_QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_LLAMA4 = {**_GATED, "head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 48, "moe_layers": [1]}
_LLAMA4 |= {"no_rope_layers": [1, 0], "attention_chunk_size": 4, "floor_scale": 4}
_LLAMA4_PROJECTOR = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 8)
_GEMMA4 = {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16}
_GEMMA4 |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 0.7}
# With the default, its many norms so magnify rounding that one ulp in the weights moves the gradients by 2e-5.
_GEMMA4 |= {"rms_norm_eps": 0.1}
_PER_LAYER = {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2}
_PER_LAYER |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCAB}
CONFIGS = {
    "llama": _GATED,
    "mistral": {**_GATED, "sliding_window": 4},
    "qwen2": {**_GATED, "use_sliding_window": True, **_WINDOWS},
    "qwen3": {**_GATED, "head_dim": 16, "tie_word_embeddings": True},
    "granite": {**_GATED, **_MULTIPLIERS},
    "gemma": {**_GATED, "head_dim": 8},
    "gemma2": {**_GEMMA, "final_logit_softcapping": 0.7},
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "phi3": _GATED,
    "olmo2": _GATED,
    "olmo3": {**_GATED, **_WINDOWS},
    "starcoder2": _GATED,
    "glm": {**_GATED, "head_dim": 8},
    "glm4": {**_GATED, "head_dim": 8},
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gptj": {**_GPT2, "rotary_dim": 4},
    "gpt_neox": {**_PLAIN, "intermediate_size": 48},
    "opt": {**_PLAIN, "ffn_dim": 48, "dropout": 0.0},
    "opt, projected": {
        **_PLAIN,
        "ffn_dim": 48,
        "dropout": 0.0,
        "word_embed_proj_dim": 16,
        "do_layer_norm_before": False,
    },
    "bloom": _PLAIN,
    "falcon": {**_PLAIN, "new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
    "falcon, multi-query": _PLAIN,
    "mpt": _PLAIN,
    "mixtral": {**_ROUTED, "num_local_experts": 4},
    "qwen3_moe": {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {**_ROUTED, "num_local_experts": 4, "head_dim": 8, **_WINDOWS},
    "glm4_moe": {**_SHARED, "head_dim": 8},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE,
    "glm_moe_dsa, shared indexer": {**_SPARSE, "index_topk_pattern": "FS"},
    "ministral3": {**_GATED, "head_dim": 8},
    "qwen2_moe": _QWEN_ROUTED,
    "minimax_m2": {**_ROUTED, "num_local_experts": 4, "head_dim": 8, "rotary_dim": 4},
    "phimoe": {**_ROUTED, "num_local_experts": 4, "lm_head_bias": True, "router_jitter_noise": 0.0},
    "granitemoe": {**_ROUTED, **_MULTIPLIERS, "num_local_experts": 4},
    "granitemoehybrid": {**_ROUTED, **_MULTIPLIERS, **_GRANITE_MAMBA, "num_local_experts": 4},
    "nemotron_h": {**_SHARED, **_NEMOTRON},
    "mamba": {**_PLAIN, "state_size": 4},
    "mamba2": {**_PLAIN, "state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 8},
    "qwen3_next": {**_QWEN_ROUTED, **_DELTA},
    "qwen3_5_text": {**_GATED, **_DELTA},
    "qwen3_5_moe_text": {**_QWEN_ROUTED, **_DELTA},
    "qwen3_5": {"text_config": {**_GATED, **_DELTA}, "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"text_config": {**_QWEN_ROUTED, **_DELTA}, "vision_config": _QWEN_VISION},
    "qwen2_vl": {"text_config": {**_GATED, **_AXES}, "vision_config": {**_QWEN_VISION, "embed_dim": 8}},
    "qwen2_5_vl": {**_GATED, **_AXES, "vision_config": _QWEN_VISION},
    "qwen3_vl": {"text_config": {**_GATED, "head_dim": 8}, "vision_config": _QWEN_VISION},
    "qwen3_vl_moe": {"text_config": _QWEN_ROUTED, "vision_config": _QWEN_VISION},
    "llava": {"text_config": _GATED, "vision_config": _VISION},
    "mistral3": {"text_config": _GATED, "vision_config": _VISION},
    "mllama": {
        "text_config": {**_GATED, "num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": {**_VISION, "attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 8},
    },
    "llama4_text": _LLAMA4,
    "llama4": {"text_config": _LLAMA4, "vision_config": {**_VISION, **_LLAMA4_PROJECTOR}},
    "gemma4_text": {
        **_GEMMA4,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "gemma4": {"text_config": _GEMMA4, "vision_config": {**_VISION, "head_dim": 4, "position_embedding_size": 4}},
    "gemma4, per-layer inputs": {"text_config": {**_GEMMA4, **_PER_LAYER}},
}
CONFIGS = {name: {"model_type": name.partition(",")[0], **config} for name, config in CONFIGS.items()}
# Described from their configs alone: their code is not in transformers.
REMOTE = {"chatglm", "qwen"}
LAYOUTS = {
    "pipeline": {"pp": 2, "batch": 4, "loss": "chunked", "recompute": "full"},
    "fsdp": {"dp": 2, "batch": 4, "shard": "full"},
    "attention": {"batch": 4, "recompute": "attention"},
    "tp": {"tp": 2, "batch": 8},
    "sp": {"tp": 2, "batch": 8, "sequence_parallel": True, "loss": "chunked"},
    "cp": {"cp": 2, "batch": 8},
    "ep": {"dp": 2, "ep": 2, "batch": 4, "shard": "full"},
}


def _is_allowed(case):
    model, layout = model_from_config(case.config), Layout(**case.layout)
    if layout.pp > 1 and not model.shape.blocks_are_chained:
        return False
    workload = Workload(task="train", seq=12, precision="fp32")
    problems = expert_problems(model, layout), context_problems(model, workload, layout)
    return not any(chain(*problems, unsupported_layout(model, workload, layout)))


CASES = {
    f"{family}: {split}": case
    for family, config in CONFIGS.items()
    for split, layout in LAYOUTS.items()
    if _is_allowed(case := Case(layout, config))
}
CASES["mixtral: short batch on ddp × pp"] = Case({"dp": 2, "pp": 2, "batch": 1}, CONFIGS["mixtral"], rows=3)
CASES["opt: a stage of only the head"] = Case({"pp": 2, "stages": (2, 0)}, CONFIGS["opt, projected"])
CASES["bloom: a stage of only the embedding"] = Case({"pp": 2, "stages": (0, 2)}, CONFIGS["bloom"])
UNDESCRIBED = {"model_type": "stablelm", **_GATED}
CASES["undescribed: fsdp"] = Case({"dp": 2, "shard": "full", "recompute": 1}, UNDESCRIBED)


@pytest.fixture(scope="module")
def traces():
    return run_cases(CASES)


def test_every_described_family_is_compared():
    assert {config["model_type"] for config in CONFIGS.values()} >= set(families()) - REMOTE
    unchained = {"mllama", "gemma4, per-layer inputs", "glm_moe_dsa, shared indexer"}
    assert {name for name in CONFIGS if f"{name}: pipeline" not in CASES} == unchained
    assert all(f"{name}: tp" in CASES for name, family in families().items() if family.tensor_parallel)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.pinned] * (name == "gptj: attention")) for name in CASES]
)
def test_matches_a_plain_loop(name, traces):
    assert_matches(traces[name], expected(CASES[name]))
