"""Describes Qwen's mixtures of experts."""

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.parts import decoder, gated_mlp, pre_norm, rms, rotary_attention, sizes
from shardwise.models.registry import family
from shardwise.spec.shape import Attention, Experts, Linear, Mlp, Modules, Shape

WITH_SHARED_EXPERT = Modules(shared="mlp.shared_expert")


def qwen_experts(config: Config, *, shared: bool, adaptable: bool = True) -> Experts:
    mlp = gated_mlp(config, width=config.size("moe_intermediate_size"))
    experts = parts.routed(config, "num_experts", mlp, adaptable=adaptable, routing="softmax-cast")
    if not shared:
        return experts
    return experts.replace(
        shared=gated_mlp(config, width=config.size("shared_expert_intermediate_size")),
        shared_gate=Linear(name="shared_expert_gate", inputs=config.size("hidden_size"), outputs=1),
    )


def qwen_mlps(config: Config, *, shared: bool, adaptable: bool = True) -> list[Mlp | Experts]:
    """Return each block's MLP: a mixture in every `decoder_sparse_step`th, unless the config lists it as dense."""
    dense, layers = gated_mlp(config), range(config.depth("num_hidden_layers"))
    if not config.size("num_experts", least=0):
        return [dense for _ in layers]
    experts = qwen_experts(config, shared=shared, adaptable=adaptable)
    step, listed = config.optional("decoder_sparse_step") or 1, config.numbers("mlp_only_layers") or []
    return [dense if i in listed or (i + 1) % step else experts for i in layers]


@family(
    "qwen2_moe",
    "Qwen1.5-MoE and Qwen2-MoE",
    sizes(151936, 2048, 5632, 24, 16, 16, 32768)
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "num_experts": 60}
    | {"num_experts_per_tok": 4, "sliding_window": 4096, "max_window_layers": 28},
    tensor_parallel=True,
)
def qwen2_moe(config: Config) -> Shape:
    window = config.optional("sliding_window") if config.flag("use_sliding_window") else None
    last = config.size("max_window_layers", least=0) if window else 0
    attention = rotary_attention(config, bias=config.flag("qkv_bias", True), output_bias=False)
    shape = parts.windowed(config, pre_norm(attention, None, rms(config)), window, lambda i: i % 2 == 0 and i < last)
    blocks = (block.replace(mlp=mlp) for block, mlp in zip(shape.blocks, qwen_mlps(config, shared=True), strict=True))
    # With no window it still makes a second mask, of a window of nothing.
    shape = parts.with_quirks(shape, mask_windows=(None, window or 1))
    return shape.replace(
        blocks=tuple(blocks), modules=WITH_SHARED_EXPERT, router_loss=config.flag("output_router_logits")
    )


def qwen3_with_experts(config: Config, attention: Attention, *, adaptable: bool = True) -> Shape:
    attention, norm = parts.with_head_norms(attention), rms(config)
    blocks = tuple(pre_norm(attention, mlp, norm) for mlp in qwen_mlps(config, shared=False, adaptable=adaptable))
    return decoder(config, blocks, norm, router_loss=config.flag("output_router_logits"))


@family(
    "qwen3_moe",
    "Qwen3-MoE",
    sizes(151936, 2048, 6144, 24, 32, 4, 32768)
    | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "sliding_window": 4096},
    aliases={"num_local_experts": "num_experts"},
    tensor_parallel=True,
)
def qwen3_moe(config: Config) -> Shape:
    window = config.optional("sliding_window") if config.flag("use_sliding_window") else None
    return qwen3_with_experts(config, rotary_attention(config, bias=config.flag("attention_bias"), window=window))
