"""Describes Qwen3-Next and Qwen3.5, in which most blocks have gated linear attention."""

from collections.abc import Sequence

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.families.qwen_moe import WITH_SHARED_EXPERT, qwen_experts, qwen_mlps
from shardwise.models.families.qwen_vl import with_qwen3_tower
from shardwise.models.parts import column, decoder, gated_mlp, pre_norm, rms, rotary_attention, row, sizes
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.recurrent import GatedDeltaNet
from shardwise.spec.shape import Attention, Experts, Mlp, Shape

_MIXERS = {"head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
_MIXERS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
_MIXERS |= {"linear_num_value_heads": 32}
_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_DENSE = sizes(248320, 4096, 12288, 32, 16, 4, 32768) | _MIXERS
_SPARSE = sizes(248320, 2048, 0, 40, 16, 2, 32768) | _MIXERS | _EXPERTS | {"num_experts": 256, "num_experts_per_tok": 8}


def _delta_net(config: Config, *, packed: bool) -> GatedDeltaNet:
    hidden, heads, groups = (
        config.size(key) for key in ("hidden_size", "linear_num_value_heads", "linear_num_key_heads")
    )
    config.require_multiple("linear_num_value_heads", heads, "linear_num_key_heads", groups)
    head_dim, key_dim = config.size("linear_value_head_dim"), config.size("linear_key_head_dim")
    width = heads * head_dim
    widths = {"in_proj_qkv": width + 2 * groups * key_dim, "in_proj_z": width, "in_proj_b": heads, "in_proj_a": heads}
    apart = tuple(column(name, hidden, outputs) for name, outputs in widths.items())
    return GatedDeltaNet(
        projections=parts.fuse(apart[:2], "in_proj_qkvz") + parts.fuse(apart[2:], "in_proj_ba") if packed else apart,
        output=row("out_proj", width, hidden),
        heads=heads,
        head_dim=head_dim,
        state_dim=key_dim,
        groups=groups,
        conv_kernel=config.size("linear_conv_kernel_dim"),
    )


def _gated_attention(config: Config) -> Attention:
    attention = parts.with_head_norms(rotary_attention(config, bias=config.flag("attention_bias")), "rms-offset")
    return parts.with_output_gate(parts.partly_rotated(config, attention, 0.25))


def _hybrid(config: Config, mlps: Sequence[Mlp | Experts], *, packed: bool = False) -> Shape:
    mixers = {"linear_attention": _delta_net(config, packed=packed), "full_attention": _gated_attention(config)}
    kinds = config.layer_kinds("layer_types", len(mlps), mixers)
    if kinds is None:
        period = config.size("full_attention_interval")
        kinds = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(len(mlps))]
    norm = rms(config, "rms-offset")
    return decoder(
        config,
        tuple(pre_norm(mixers[kind], mlp, norm) for kind, mlp in zip(kinds, mlps, strict=True)),
        norm,
        modules=WITH_SHARED_EXPERT.replace(recurrent="linear_attn"),
        quirks=Quirks(rotary="joined", position_axes=1 if packed else 3),
        router_loss=any(isinstance(mlp, Experts) for mlp in mlps) and config.flag("output_router_logits"),
    )


@family(
    "qwen3_next",
    "Qwen3-Next",
    sizes(151936, 2048, 5632, 48, 16, 2, 32768) | _MIXERS | _EXPERTS | {"num_experts": 512, "num_experts_per_tok": 10},
    tensor_parallel=True,
)
def qwen3_next(config: Config) -> Shape:
    return _hybrid(config, qwen_mlps(config, shared=True), packed=True)


@family("qwen3_5_text", "Qwen3.5", _DENSE, tensor_parallel=True)
def qwen3_5_text(config: Config) -> Shape:
    return _hybrid(config, [gated_mlp(config)] * config.depth("num_hidden_layers"))


@family("qwen3_5_moe_text", "Qwen3.5-MoE", _SPARSE, tensor_parallel=True)
def qwen3_5_moe_text(config: Config) -> Shape:
    return _hybrid(config, [qwen_experts(config, shared=True, adaptable=False)] * config.depth("num_hidden_layers"))


@family("qwen3_5", "Qwen3.5 with vision", {}, tensor_parallel=True)
def qwen3_5(config: Config) -> Shape:
    return with_qwen3_tower(config, qwen3_5_text(config.text_model(_DENSE)), deepstack=False)


@family("qwen3_5_moe", "Qwen3.5-MoE with vision", {}, tensor_parallel=True)
def qwen3_5_moe(config: Config) -> Shape:
    return with_qwen3_tower(config, qwen3_5_moe_text(config.text_model(_SPARSE)), deepstack=False)
