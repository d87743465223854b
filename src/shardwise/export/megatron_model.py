"""Spells a model's architecture as the arguments of Megatron-LM's `pretrain_gpt.py`."""

import functools
from collections.abc import Iterable, Iterator
from itertools import groupby

from shardwise.export.launch import Arguments
from shardwise.export.model_constants import ModelConstants
from shardwise.spec.errors import InputError
from shardwise.spec.model import Model
from shardwise.spec.shape import Attention, Experts, Mlp, Shape

# A shape leaves out details that cost nothing, such as how channels pair up in RoPE. So each family is listed.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "phi3", "starcoder2", "gpt2"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v2", "deepseek_v3", "gpt_oss"),
)
VOCAB_ALIGNMENT = 8  # of each rank's rows, for tensor cores
# How strongly the routers are balanced is a choice of training. These are Qwen's and DeepSeek V3's.
AUX_LOSS_COEFF, SEQ_AUX_LOSS_COEFF = 1e-3, 1e-4

_ACTIVATIONS: dict[tuple[str, bool], Arguments] = {
    ("silu", True): {"--swiglu": True},
    ("clamped-swiglu", True): {"--quick-geglu": True, "--glu-linear-offset": 1.0, "--activation-func-clamp-value": 7.0},
    ("relu2", False): {"--squared-relu": True},
    ("gelu", False): {},
    ("gelu_new", False): {},
}
# What `pretrain_gpt.py` fixes, whatever its flags say
_LLAMA3_SCALING = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_LATENT_YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}


@functools.lru_cache(maxsize=16)
def mlps_of(shape: Shape) -> tuple[Mlp | None, Experts | None]:
    """Return the model's dense MLP and its mixture of experts. No listed family has two of either."""
    mlps = [block.mlp for block in shape.blocks]
    dense = next((mlp for mlp in mlps if isinstance(mlp, Mlp)), None)
    return dense, next((mlp for mlp in mlps if isinstance(mlp, Experts)), None)


def _mlps(shape: Shape) -> list[Mlp]:
    dense, experts = mlps_of(shape)
    return [mlp for mlp in (dense, experts and experts.mlp, experts and experts.shared) if isinstance(mlp, Mlp)]


@functools.lru_cache(maxsize=16)
def obstacle(shape: Shape | None) -> str | None:
    """Return what Megatron-LM's GPT model lacks for a shape, if anything."""
    if shape is None or shape.model_type not in FAMILIES:
        return "architecture"
    attention, mlps = shape.attentions[0], _mlps(shape)
    if (mlps[0].activation, mlps[0].gated) not in _ACTIVATIONS:
        return f"{'gated ' * mlps[0].gated}{mlps[0].activation} activation"
    has_qkv_bias = any(linear.bias for linear in attention.projections)
    biases = {attention.output.bias, *(mlp.output.bias for mlp in mlps)}
    if len(biases) > 1 or (True in biases and not has_qkv_bias) or (attention.latent and has_qkv_bias):
        return "choice of biases"
    return None


def model_arguments(model: Model, seq: int, tp: int) -> Arguments:
    shape, constants = model.shape, ModelConstants(model)
    assert shape
    assert shape.final_norm
    attention, mlp, experts = shape.attentions[0], _mlps(shape)[0], mlps_of(shape)[1]
    rows = VOCAB_ALIGNMENT * tp
    return {
        "--num-layers": len(shape.blocks),
        "--hidden-size": shape.hidden,
        "--ffn-hidden-size": mlp.output.inputs,
        **_ACTIVATIONS[mlp.activation, mlp.gated],
        "--vocab-size": shape.vocab,
        "--padded-vocab-size": -(-shape.vocab // rows) * rows,  # or else it follows the tokenizer
        "--untie-embeddings-and-output-weights": not shape.tied,
        "--normalization": "LayerNorm" if shape.final_norm.kind == "layer" else "RMSNorm",
        "--norm-epsilon": constants.norm_eps,
        "--disable-bias-linear": not attention.output.bias,
        "--hidden-dropout": shape.blocks[0].residual_dropout,
        **_attention(shape, attention),
        "--max-position-embeddings": shape.position_rows or max(seq, shape.max_seq or 0),
        **(_rope(attention, constants) if attention.rotary_dim else {"--position-embedding-type": "learned_absolute"}),
        **(_experts(shape, experts, constants) if experts else {}),
    }


def _attention(shape: Shape, attention: Attention) -> Arguments:
    windows = [block.mixer.window for block in shape.blocks]
    window = next(filter(None, windows), None)
    common: Arguments = {
        "--num-attention-heads": attention.heads,
        "--kv-channels": attention.value_dim,
        "--qk-layernorm": bool(attention.norms),  # under latent attention, the norms of the bottlenecks
        "--attention-dropout": attention.dropout,
    }
    if latent := attention.latent:
        return {
            **common,
            "--multi-latent-attention": True,
            "--q-lora-rank": latent.query_rank,
            "--kv-lora-rank": latent.kv_rank,
            "--qk-head-dim": attention.head_dim - attention.rotary_dim,
            "--qk-pos-emb-head-dim": attention.rotary_dim,
            "--v-head-dim": attention.value_dim,
        }
    is_grouped = attention.kv_heads < attention.heads
    return {
        **common,
        "--group-query-attention": is_grouped,
        "--num-query-groups": attention.kv_heads if is_grouped else None,
        "--add-qkv-bias": attention.projections[0].bias,
        "--softmax-type": "learnable" if attention.sinks else None,
        "--window-size": f"{window - 1},0" if window else None,  # transformers counts the token itself
        "--window-attn-skip-freq": _pattern(map(bool, windows)) if window and None in windows else None,
    }


def _rope(attention: Attention, constants: ModelConstants) -> Arguments:
    is_yarn, number = constants.rope_type == "yarn", constants.rope_number
    arguments: Arguments = {
        "--position-embedding-type": "yarn" if is_yarn and not attention.latent else "rope",
        "--rotary-base": round(number("rope_theta")),
        "--rotary-scaling-factor": number("factor") if is_yarn else None,
        "--mscale": number("mscale", 1.0) if is_yarn else None,
        "--mscale-all-dim": number("mscale_all_dim", 0.0) if is_yarn else None,
    }
    if attention.latent:
        return {**arguments, "--rope-type": "yarn" if is_yarn else "rope", "--no-rope-fusion": not is_yarn}
    if attention.rotary_dim < attention.head_dim:
        arguments = {**arguments, "--rotary-percent": attention.rotary_dim / attention.head_dim}
    if not is_yarn:
        return {**arguments, "--use-rope-scaling": constants.rope_type == "llama3"}
    original = number("original_max_position_embeddings", constants.number("max_position_embeddings", 4096))
    return {
        **arguments,
        "--yarn-original-max-position-embeddings": round(original),
        "--yarn-beta-fast": number("beta_fast", 32),
        "--yarn-beta-slow": number("beta_slow", 1),
        "--no-yarn-correction-range-round-to-int": constants.rope.get("truncate") is False,
    }


def model_differences(model: Model) -> Iterator[str]:
    """Yield what the model that Megatron-LM builds from these arguments has, unlike the original."""
    constants = ModelConstants(model)
    kind = constants.rope_type
    latent = model.shape.attentions[0].latent if model.shape else None
    is_latent = latent is not None
    if constants.values.get("num_nextn_predict_layers"):
        yield "no layers for multi-token prediction"
    if latent and not latent.query_rank:  # one switch gives both the queries and the keys their norm
        yield "one more norm before each query projection"
    if kind not in ("default", "yarn") and (kind != "llama3" or is_latent):
        yield f"no {kind} scaling of RoPE"
        return
    fixed = _LLAMA3_SCALING if kind == "llama3" else _LATENT_YARN if kind == "yarn" and is_latent else {}
    for key, value in fixed.items():
        if (own := constants.rope_number(key, value)) != value:
            yield f"RoPE {key} {value}, not {own:g}"


def _experts(shape: Shape, experts: Experts, constants: ModelConstants) -> Arguments:
    is_sparse = [isinstance(block.mlp, Experts) for block in shape.blocks]
    is_sigmoid, normalizes = experts.routing.startswith("sigmoid"), constants.normalizes_routing
    # It normalizes sigmoid scores whenever there are several, and a single score never.
    if (normalizes and experts.active == 1) or (is_sigmoid and not normalizes and experts.active > 1):
        raise InputError(
            f"Megatron-LM has no {'un' * (not normalizes)}normalized top-{experts.active} routing of this kind",
            "use --stack transformers",
        )
    has_groups = is_sigmoid or constants.values.get("topk_method") == "group_limited_greedy"
    groups = round(constants.number("n_group")) if has_groups else 1
    scale = constants.number("routed_scaling_factor")
    return {
        "--num-experts": experts.count,
        "--moe-ffn-hidden-size": experts.mlp.output.inputs,
        "--moe-layer-freq": None if all(is_sparse) else _pattern(is_sparse),
        "--moe-shared-expert-intermediate-size": experts.shared.output.inputs if experts.shared else None,
        "--moe-shared-expert-gate": experts.shared_gate is not None,
        "--moe-router-topk": experts.active,
        "--moe-router-score-function": "sigmoid" if is_sigmoid else "softmax",
        "--moe-router-pre-softmax": not is_sigmoid and not normalizes,
        "--moe-router-enable-expert-bias": is_sigmoid,
        "--moe-router-num-groups": groups if groups > 1 else None,
        "--moe-router-group-topk": round(constants.number("topk_group")) if groups > 1 else None,
        "--moe-router-topk-scaling-factor": scale if scale != 1 else None,
        "--moe-router-dtype": "fp32",
        "--moe-router-load-balancing-type": "seq_aux_loss" if is_sigmoid else "aux_loss",
        "--moe-aux-loss-coeff": SEQ_AUX_LOSS_COEFF if is_sigmoid else AUX_LOSS_COEFF,
    }


def _pattern(flags: Iterable[bool]) -> str:
    """Spell a flag for each block as Megatron-LM reads it, such as `[0]*3+[1]*58`."""
    runs = [(int(flag), len(list(run))) for flag, run in groupby(flags)]
    if all(count == 1 for _, count in runs):
        return f"[{','.join(str(flag) for flag, _ in runs)}]"
    return "+".join(f"[{flag}]*{count}" for flag, count in runs)
