"""Describes the mixtures of experts that have no shared expert and no dense blocks."""

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.parts import decoder, gated_mlp, pre_norm, repeated, rms, rotary_attention, sizes
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Modules, Shape


@family(
    "mixtral",
    "Mixtral",
    sizes(32000, 4096, 14336, 32, 32, 8, 131072) | {"num_local_experts": 8, "num_experts_per_tok": 2},
    aliases={"num_experts": "num_local_experts"},
    tensor_parallel=True,
)
def mixtral(config: Config) -> Shape:
    attention = rotary_attention(config, window=config.optional("sliding_window"))
    block = pre_norm(attention, parts.routed(config, "num_local_experts", gated_mlp(config)), rms(config))
    shape = decoder(config, repeated(config, block), rms(config), router_loss=config.flag("output_router_logits"))
    return shape.replace(modules=Modules(experts=("w1", "w3", "w2")))


@family(
    "gpt_oss",
    "gpt-oss",
    sizes(201088, 2880, 2880, 36, 64, 8, 131072)
    | {"head_dim": 64, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4},
    aliases={"num_experts": "num_local_experts"},
    tensor_parallel=True,
)
def gpt_oss(config: Config) -> Shape:
    attention = rotary_attention(config, bias=config.flag("attention_bias", True), sinks=True)
    mlp = gated_mlp(config, bias=True, act="clamped-swiglu")
    experts = parts.routed(config, "num_local_experts", mlp, router="router", adaptable=False, routing="top-softmax")
    block = pre_norm(attention, experts, rms(config, "rms-late"))
    shape = parts.windowed(config, block, config.optional("sliding_window"), lambda index: index % 2 == 0)
    shape = shape.replace(router_loss=config.flag("output_router_logits"))
    return parts.with_quirks(shape, rotary="products", has_sdpa=False)


@family(
    "minimax_m2",
    "MiniMax-M2",
    sizes(200064, 3072, 1536, 62, 48, 8, 196608)
    | {"head_dim": 128, "num_local_experts": 256, "num_experts_per_tok": 8},
    aliases={"num_experts": "num_local_experts"},
    tensor_parallel=True,
)
def minimax_m2(config: Config) -> Shape:
    attention = rotary_attention(config)
    attention = parts.partly_rotated(
        config, attention, (config.optional("rotary_dim") or attention.head_dim) / attention.head_dim
    )
    attention = attention.replace(
        norms=tuple(rms(config, width=linear.outputs) for linear in attention.projections[:2])
    )
    block = pre_norm(
        attention, parts.routed(config, "num_local_experts", gated_mlp(config), routing="sigmoid"), rms(config)
    )
    shape = decoder(config, repeated(config, block), rms(config), router_loss=config.flag("output_router_logits"))
    return shape.replace(modules=Modules(experts=("w1", "w3", "w2")), quirks=Quirks(rotary="joined"))


@family(
    "phimoe",
    "Phi-3.5-MoE",
    sizes(32064, 4096, 6400, 32, 32, 8, 131072) | {"num_local_experts": 16, "num_experts_per_tok": 2},
    tensor_parallel=True,
)
def phimoe(config: Config) -> Shape:
    attention = rotary_attention(config, bias=config.flag("attention_bias"), window=config.optional("sliding_window"))
    experts = parts.routed(
        config, "num_local_experts", gated_mlp(config), router="router", adaptable=False, routing="top-softmax"
    )
    # Its router is a linear module, and picks two experts whatever the config says.
    experts = experts.replace(router=experts.router.replace(module=True), active=min(2, experts.count))
    norm = parts.layer_norm(config.size("hidden_size"))
    shape = decoder(config, repeated(config, pre_norm(attention, experts, norm)), norm)
    return shape.replace(head_bias=config.flag("lm_head_bias"), router_loss=config.flag("output_router_logits"))
