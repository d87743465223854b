"""Describes Granite's mixtures of experts, and Granite 4, in which most blocks have Mamba 2."""

from collections.abc import Sequence

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.families.mamba import mamba2_layer
from shardwise.models.parts import decoder, gated_mlp, pre_norm, rms, rotary_attention, sizes
from shardwise.models.registry import family
from shardwise.spec.shape import Experts, Mixer, Mlp, Modules, Shape

_DEFAULTS = sizes(32000, 4096, 11008, 32, 32, None, 2048) | {"num_local_experts": 8, "num_experts_per_tok": 2}
_MAMBA_KEYS = {
    "num_heads": "mamba_n_heads",
    "n_groups": "mamba_n_groups",
    "state_size": "mamba_d_state",
    "conv_kernel": "mamba_d_conv",
    "chunk_size": "mamba_chunk_size",
    "use_bias": "mamba_proj_bias",
    "use_conv_bias": "mamba_conv_bias",
}


def _experts(config: Config, shared: Mlp | None = None) -> Experts:
    mlp = gated_mlp(config)
    return parts.routed(
        config, "num_local_experts", mlp, router="router", adaptable=False, routing="top-softmax", shared=shared
    )


def _granite(config: Config, mixers: Sequence[Mixer], mlp: Mlp | Experts) -> Shape:
    norm = rms(config)
    return decoder(
        config,
        tuple(pre_norm(mixer, mlp, norm, residual_scaled=True) for mixer in mixers),
        norm,
        inputs_scaled=True,
        logits="scaled",
        router_loss=isinstance(mlp, Experts) and config.flag("output_router_logits"),
        modules=Modules(recurrent="mamba", mlp="shared_mlp", moe="block_sparse_moe", shared="shared_mlp"),
    )


@family("granitemoe", "Granite MoE", _DEFAULTS, tensor_parallel=True)
def granitemoe(config: Config) -> Shape:
    attention = rotary_attention(config, bias=config.flag("attention_bias"))
    return _granite(config, [attention] * config.depth("num_hidden_layers"), _experts(config))


def _mamba(config: Config) -> Mixer:
    width, heads = config.size("hidden_size") * config.size("mamba_expand"), config.size("mamba_n_heads")
    if width % heads:
        raise config.fault("mamba_n_heads", heads, f"a divisor of `mamba_expand` × `hidden_size`, which is {width}")
    if (given := config.get("mamba_d_head", "auto")) not in ("auto", width // heads):
        raise config.fault(
            "mamba_d_head", given, f"`mamba_expand` × `hidden_size` ÷ `mamba_n_heads`, or {width // heads}"
        )
    return mamba2_layer(config, width // heads, _MAMBA_KEYS, adaptable_output=True)


@family(
    "granitemoehybrid",
    "Granite 4",
    _DEFAULTS
    | {"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256}
    | {"mamba_d_conv": 4, "mamba_expand": 2, "mamba_chunk_size": 256},
    aliases={"layers_block_type": "layer_types"},
)
def granitemoehybrid(config: Config) -> Shape:
    depth, attention = config.depth("num_hidden_layers"), rotary_attention(config, bias=config.flag("attention_bias"))
    rotates = config.get("position_embedding_type") == "rope"
    mixers = {
        "linear_attention": _mamba(config),
        "full_attention": attention if rotates else attention.replace(rotary_dim=0),
    }
    kinds = config.layer_kinds("layer_types", depth, mixers) or ["linear_attention"] * depth
    shared = parts.fused_mlp(gated_mlp(config, width=config.size("shared_intermediate_size")), "input_linear")
    shared = shared.replace(output=shared.output.replace(name="output_linear"))
    mlp = _experts(config, shared) if config.size("num_local_experts", least=0) else shared
    shape = _granite(config, [mixers[kind] for kind in kinds], mlp)
    return shape if rotates else shape.replace(modules=shape.modules.replace(before=shape.modules.before[:1]))
