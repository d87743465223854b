"""Describes the mixture-of-experts families."""

from typing import Any

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.parts import column, decoder, gated_mlp, pre_norm, repeated, rms, rotary_attention, row, sizes
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Attention, Block, Experts, Latent, Linear, Mlp, Modules, Shape


def _experts(config: Config, count_key: str, mlp: Mlp, **changes: Any) -> Experts:
    count = config.size(count_key)
    mlp = parts.fused_mlp(mlp)
    adaptable = changes.get("routing") != "top-softmax"  # peft has no rule for gpt-oss
    bare: dict[str, Any] = {"module": False, "adaptable": adaptable}
    stacked = {"copies": count, **bare}
    return Experts(
        count=count,
        active=config.size("num_experts_per_tok", most=count),
        router=Linear(name="gate", inputs=config.size("hidden_size"), outputs=count, bias=mlp.output.bias, **bare),
        mlp=mlp.replace(inputs=(mlp.inputs[0].replace(**stacked),), output=mlp.output.replace(**stacked)),
        **changes,
    )


@family(
    "mixtral",
    "Mixtral",
    sizes(32000, 4096, 14336, 32, 32, 8, 131072) | {"num_local_experts": 8, "num_experts_per_tok": 2},
    aliases={"num_experts": "num_local_experts"},
)
def mixtral(config: Config) -> Shape:
    attention = rotary_attention(config, window=config.optional("sliding_window"))
    block = pre_norm(attention, _experts(config, "num_local_experts", gated_mlp(config)), rms(config))
    shape = decoder(config, repeated(config, block), rms(config), router_loss=config.flag("output_router_logits"))
    return shape.replace(modules=Modules(experts=("w1", "w3", "w2")))


@family(
    "qwen3_moe",
    "Qwen3-MoE",
    sizes(151936, 2048, 6144, 24, 32, 4, 32768)
    | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "sliding_window": 4096},
    aliases={"num_local_experts": "num_experts"},
)
def qwen3_moe(config: Config) -> Shape:
    window = config.optional("sliding_window") if config.flag("use_sliding_window") else None
    attention = parts.with_head_norms(rotary_attention(config, bias=config.flag("attention_bias"), window=window))
    experts = _experts(config, "num_experts", gated_mlp(config, width=config.size("moe_intermediate_size")))
    sparse, dense = (pre_norm(attention, mlp, rms(config)) for mlp in (experts, gated_mlp(config)))
    step, listed = config.optional("decoder_sparse_step") or 1, config.get("mlp_only_layers") or []
    if not isinstance(listed, list):
        raise config.fault("mlp_only_layers", listed, "a list of layer numbers")
    layers = range(config.depth("num_hidden_layers"))
    blocks = tuple(dense if i in listed or (i + 1) % step else sparse for i in layers)
    return decoder(config, blocks, rms(config), router_loss=config.flag("output_router_logits"))


@family(
    "gpt_oss",
    "gpt-oss",
    sizes(201088, 2880, 2880, 36, 64, 8, 131072)
    | {"head_dim": 64, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4},
    aliases={"num_experts": "num_local_experts"},
)
def gpt_oss(config: Config) -> Shape:
    attention = rotary_attention(config, bias=config.flag("attention_bias", True), sinks=True)
    mlp = gated_mlp(config, bias=True, act="clamped-swiglu")
    experts = _experts(config, "num_local_experts", mlp, routing="top-softmax")
    block = pre_norm(attention, experts.replace(router=experts.router.replace(name="router")), rms(config, "rms-late"))
    shape = parts.windowed(config, block, config.optional("sliding_window"), lambda index: index % 2 == 0)
    shape = shape.replace(router_loss=config.flag("output_router_logits"))
    return parts.with_quirks(shape, rotary="products", has_sdpa=False)


def _dense_first(config: Config, attention: Attention, routing: str, rotary: Any, *, bias: bool = False) -> Shape:
    """Describe a model with a few dense blocks, and then blocks of routed experts beside shared ones."""
    width = config.size("moe_intermediate_size")
    shared_width = width * config.size("n_shared_experts", least=0)
    shared = gated_mlp(config, width=shared_width, bias=bias) if shared_width else None
    experts = _experts(config, "n_routed_experts", gated_mlp(config, width=width), shared=shared, routing=routing)
    sparse, dense = (pre_norm(attention, mlp, rms(config)) for mlp in (experts, gated_mlp(config, bias=bias)))
    first = config.size("first_k_dense_replace", least=0)
    blocks: tuple[Block, ...] = tuple(dense if i < first else sparse for i in range(config.depth("num_hidden_layers")))
    return decoder(config, blocks, rms(config), quirks=Quirks(rotary=rotary))


def _routed(width: int, count: int, active: int | None, shared: int, dense: int) -> dict[str, Any]:
    keys = (
        "moe_intermediate_size",
        "n_routed_experts",
        "num_experts_per_tok",
        "n_shared_experts",
        "first_k_dense_replace",
    )
    return dict(zip(keys, (width, count, active, shared, dense), strict=True))


_ROUTED_ALIASES = {"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"}


@family(
    "glm4_moe",
    "GLM-4.5",
    sizes(151552, 4096, 10944, 46, 96, 8, 131072) | _routed(1408, 128, 8, 1, 1),
    aliases=_ROUTED_ALIASES,
)
def glm4_moe(config: Config) -> Shape:
    attention = rotary_attention(config, bias=config.flag("attention_bias"), output_bias=False)
    attention = parts.partly_rotated(config, attention, 0.5)
    return _dense_first(
        config, parts.with_head_norms(attention) if config.flag("use_qk_norm") else attention, "sigmoid-fp32", "joined"
    )


_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def _latent_attention(config: Config) -> Attention:
    hidden, count, bias = config.size("hidden_size"), config.size("num_attention_heads"), config.flag("attention_bias")
    latent = Latent(query_rank=config.optional("q_lora_rank"), kv_rank=config.size("kv_lora_rank"))
    plain, rotated, value = (config.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    queries = [column("q_proj", hidden, count * (plain + rotated))]
    if latent.query_rank:
        down = Linear(name="q_a_proj", inputs=hidden, outputs=latent.query_rank, bias=bias)
        queries = [down, queries[0].replace(name="q_b_proj", inputs=latent.query_rank)]
    return Attention(
        heads=count,
        kv_heads=count,
        head_dim=plain + rotated,
        value_dim=value,
        projections=(
            *queries,
            Linear(name="kv_a_proj_with_mqa", inputs=hidden, outputs=latent.kv_rank + rotated, bias=bias),
            column("kv_b_proj", latent.kv_rank, count * (plain + value)),
        ),
        output=row("o_proj", count * value, hidden, bias),
        norms=tuple(rms(config, width=rank) for rank in (latent.query_rank, latent.kv_rank) if rank),
        rotary_dim=rotated,
        latent=latent,
        dropout=config.fraction("attention_dropout"),
    )


@family(
    "deepseek_v2",
    "DeepSeek V2",
    sizes(102400, 4096, 11008, 32, 32, None, 2048) | _routed(1407, 64, None, 2, 0) | _LATENT,
    aliases=_ROUTED_ALIASES,
)
def deepseek_v2(config: Config) -> Shape:
    return _dense_first(config, _latent_attention(config), "softmax-fp32", "complex", bias=config.flag("mlp_bias"))


@family(
    "deepseek_v3",
    "DeepSeek V3 and Kimi K2",
    sizes(129280, 7168, 18432, 61, 128, 128, 4096) | _routed(2048, 256, 8, 1, 3) | _LATENT,
    aliases=_ROUTED_ALIASES,
)
def deepseek_v3(config: Config) -> Shape:
    rotary = "products" if config.flag("rope_interleave", True) else "halves"
    return _dense_first(config, _latent_attention(config), "sigmoid-fp32", rotary)
