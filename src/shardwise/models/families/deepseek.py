"""Describes DeepSeek's mixtures of experts, and the GLMs that are built like them."""

from typing import Any

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.parts import column, decoder, gated_mlp, pre_norm, rms, rotary_attention, row, sizes
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Attention, Indexer, Latent, Linear, Modules, Shape


def _dense_first(config: Config, attention: Attention, routing: str, rotary: Any, *, bias: bool = False) -> Shape:
    """Describe a model with a few dense blocks, and then blocks of routed experts beside shared ones."""
    width = config.size("moe_intermediate_size")
    shared_width = width * config.size("n_shared_experts", least=0)
    shared = gated_mlp(config, width=shared_width, bias=bias) if shared_width else None
    experts = parts.routed(config, "n_routed_experts", gated_mlp(config, width=width), shared=shared, routing=routing)
    sparse, dense = (pre_norm(attention, mlp, rms(config)) for mlp in (experts, gated_mlp(config, bias=bias)))
    first, depth = config.size("first_k_dense_replace", least=0), config.depth("num_hidden_layers")
    kinds = config.layer_kinds("mlp_layer_types", depth, ("dense", "sparse")) if attention.indexer else None
    blocks = tuple(dense if (kinds[i] == "dense" if kinds else i < first) else sparse for i in range(depth))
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
    tensor_parallel=True,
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
    tensor_parallel=True,
)
def deepseek_v2(config: Config) -> Shape:
    return _dense_first(config, _latent_attention(config), "softmax-fp32", "complex", bias=config.flag("mlp_bias"))


@family(
    "deepseek_v3",
    "DeepSeek V3 and Kimi K2",
    sizes(129280, 7168, 18432, 61, 128, 128, 4096) | _routed(2048, 256, 8, 1, 3) | _LATENT,
    aliases=_ROUTED_ALIASES,
    tensor_parallel=True,
)
def deepseek_v3(config: Config) -> Shape:
    rotary = "products" if config.flag("rope_interleave", True) else "halves"
    return _dense_first(config, _latent_attention(config), "sigmoid-fp32", rotary)


def _sparse(config: Config) -> Shape:
    """Describe DeepSeek V3 with sparse attention, in which every block has an indexer."""
    hidden, heads, head_dim = (config.size(key) for key in ("hidden_size", "index_n_heads", "index_head_dim"))
    if head_dim < config.size("qk_rope_head_dim"):
        raise config.fault("index_head_dim", head_dim, "at least `qk_rope_head_dim`")
    projections = (
        Linear(name="wq_b", inputs=config.size("q_lora_rank"), outputs=heads * head_dim),
        Linear(name="wk", inputs=hidden, outputs=head_dim),
        Linear(name="weights_proj", inputs=hidden, outputs=heads),
    )
    indexer = Indexer(top_k=config.size("index_topk"), heads=heads, head_dim=head_dim, projections=projections)
    config.layer_kinds("layer_types", config.depth("num_hidden_layers"), ("indexed_attention",))
    shape = _dense_first(config, _latent_attention(config).replace(indexer=indexer), "sigmoid-fp32", "products")
    return parts.with_quirks(shape, has_flash=False).replace(modules=Modules(untrained=("indexer",)))


_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}


@family(
    "deepseek_v32",
    "DeepSeek V3.2",
    sizes(129280, 7168, 18432, 61, 128, 128, 163840) | _routed(2048, 256, 8, 1, 3) | _LATENT | _INDEXER,
    aliases=_ROUTED_ALIASES,
    tensor_parallel=True,
)
def deepseek_v32(config: Config) -> Shape:
    return _sparse(config)


@family(
    "glm_moe_dsa",
    "GLM-5",
    sizes(154880, 6144, 12288, 78, 64, 64, 202752)
    | _routed(2048, 256, 8, 1, 3)
    | _LATENT
    | _INDEXER
    | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32},
    aliases=_ROUTED_ALIASES,
    tensor_parallel=True,
)
def glm_moe_dsa(config: Config) -> Shape:
    shape = parts.with_quirks(_sparse(config), keeps_picks=True)
    attention = shape.attentions[0]
    assert attention.indexer
    reusing = attention.replace(indexer=attention.indexer.replace(projections=()))
    kinds = zip(shape.blocks, _indexer_kinds(config, len(shape.blocks)), strict=True)
    return shape.replace(
        blocks=tuple(block.replace(mixer=reusing) if kind == "shared" else block for block, kind in kinds)
    )


def _indexer_kinds(config: Config, depth: int) -> list[str]:
    """Say for each block whether it has an indexer, or reuses the pick of the last one before it."""
    letters, key = {"F": "full", "S": "shared"}, "index_topk_pattern"
    if listed := config.layer_kinds("indexer_types", depth, letters.values()):
        return listed
    if isinstance(config.get(key), str):
        spelled = config.spelled_kinds(key, letters)
        if not spelled or len(spelled) < depth:
            raise config.fault(key, config.get(key), f"a string with a letter for each of the {depth} layers")
        return spelled[:depth]
    period, offset = (
        config.optional("index_topk_freq", least=0) or 1,
        config.optional("index_skip_topk_offset", least=0),
    )
    first = 1 if offset is None else offset - 1
    by_period = ["shared" if max(index - first, 0) % period else "full" for index in range(depth)]
    return config.layer_kinds(key, depth, letters.values()) or by_period
