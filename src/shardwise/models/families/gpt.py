"""Describes the families with LayerNorm and an ungated MLP: GPT-2 and its descendants."""

from typing import Any

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.parts import (
    activation,
    decoder,
    fused_heads,
    heads,
    layer_norm,
    plain_mlp,
    pre_norm,
    repeated,
    with_quirks,
)
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Attention, Block, Modules, Shape

_GPT2: dict[str, object] = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
_GPT2 |= {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "tie_word_embeddings": True}
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def _modules(
    *before: str, blocks: str = "h", norm: str = "ln_f", root: str = "transformer", mixer: str = "attn"
) -> Modules:
    return Modules(
        before=tuple(f"{root}.{name}" for name in before),
        blocks=f"{root}.{blocks}",
        after=(f"{root}.{norm}", "lm_head"),
        mixer=mixer,
        positions=f"{root}.wpe" if "wpe" in before else None,
    )


def _attention(config: Config, keys: tuple[str, str], *, bias: bool, kv_heads: int | None = None) -> Attention:
    """Describe attention from the two config `keys` that name the hidden size and the number of heads."""
    count = config.size(keys[1])
    config.require_multiple(keys[1], count, "num_kv_heads", kv_heads or count)
    return heads(config.size(keys[0]), count, kv_heads or count, config.head_size(*keys), bias=bias, output_bias=bias)


def _gpt2_like(config: Config, attention: Attention, mlp_names: tuple[str, str], act: str, **block: Any) -> Shape:
    config.refuse("add_cross_attention")
    hidden = config.size("n_embd")
    width = config.optional("n_inner") or 4 * hidden
    mlp = plain_mlp(mlp_names, hidden, width, activation(config, "activation_function", act))
    made = pre_norm(
        attention.replace(dropout=config.fraction("attn_pdrop")),
        mlp,
        layer_norm(hidden),
        residual_dropout=config.fraction("resid_pdrop"),
        **block,
    )
    return decoder(
        config,
        repeated(config, made, "n_layer"),
        layer_norm(hidden),
        max_seq=config.size("n_positions"),
        hard_limit=True,
        position_rows=config.size("n_positions"),
        quirks=Quirks(keeps="outputs"),
        embedding_dropout=config.fraction("embd_pdrop"),
        modules=_modules("wte", "wpe", "drop"),
    )


@family("gpt2", "GPT-2", _GPT2, aliases=_GPT2_ALIASES)
def gpt2(config: Config) -> Shape:
    scores = "fp32-product" if config.flag("reorder_and_upcast_attn") else "native"
    attention = fused_heads(_attention(config, ("n_embd", "n_head"), bias=True), ("c_attn", "c_proj"))
    return with_quirks(_gpt2_like(config, attention, ("c_fc", "c_proj"), "gelu_new"), scores=scores)


@family("gpt_bigcode", "GPT-BigCode", _GPT2, aliases=_GPT2_ALIASES)
def gpt_bigcode(config: Config) -> Shape:
    single = config.flag("multi_query", True)
    attention = _attention(config, ("n_embd", "n_head"), bias=True, kv_heads=1 if single else None)
    attention = fused_heads(attention, ("c_attn", "c_proj"))
    shape = _gpt2_like(config, attention, ("c_fc", "c_proj"), "gelu")
    shape = with_quirks(shape, packing="by-role" if single else "by-head")
    causal_mask = shape.position_rows**2
    return shape.replace(buffer_bytes=causal_mask, modules=_modules("wte", "wpe", "drop", "bias"))


_GPTJ = {"vocab_size": 50400, "n_positions": 2048, "n_embd": 4096, "n_layer": 28, "n_head": 16, "rotary_dim": 64}


@family("gptj", "GPT-J", _GPTJ, aliases=_GPT2_ALIASES, tensor_parallel=True)
def gptj(config: Config) -> Shape:
    attention = _attention(config, ("n_embd", "n_head"), bias=False)
    rotated = config.size("rotary_dim", attention.head_dim, most=attention.head_dim)
    attention = attention.replace(output=attention.output.replace(name="out_proj"), rotary_dim=rotated)
    norms = (layer_norm(config.size("n_embd")),)
    shape = _gpt2_like(config, attention, ("fc_in", "fc_out"), "gelu_new", wiring="parallel", norms=norms)
    return with_quirks(shape, rotary="pairs", scores="fp32-product").replace(
        position_rows=0,
        head_bias=True,
        buffer_bytes=4 * shape.position_rows * rotated,
        modules=_modules("wte", "drop", "rotary_emb"),
    )


@family("gpt_neox", "GPT-NeoX and Pythia", parts.sizes(50432, 6144, 24576, 44, 64, None, 2048), tensor_parallel=True)
def gpt_neox(config: Config) -> Shape:
    hidden, dropout = config.size("hidden_size"), config.fraction("hidden_dropout")
    attention = _attention(config, ("hidden_size", "num_attention_heads"), bias=config.flag("attention_bias", True))
    attention = fused_heads(
        parts.partly_rotated(config, attention, 0.25, "rotary_pct"),
        ("query_key_value", "dense"),
        dropout=config.fraction("attention_dropout"),
    )
    width, act = config.size("intermediate_size"), activation(config, default="gelu")
    block = pre_norm(
        attention,
        plain_mlp(("dense_h_to_4h", "dense_4h_to_h"), hidden, width, act),
        layer_norm(hidden),
        wiring="parallel" if config.flag("use_parallel_residual", True) else "pre",
        residual_dropout=dropout,
    )
    modules = _modules(
        "embed_in",
        "emb_dropout",
        "rotary_emb",
        blocks="layers",
        norm="final_layer_norm",
        root="gpt_neox",
        mixer="attention",
    )
    shape = decoder(config, repeated(config, block), layer_norm(hidden), embedding_dropout=dropout, modules=modules)
    return with_quirks(shape, rotary="joined", packing="by-head")


@family(
    "opt",
    "OPT",
    parts.sizes(50272, 768, 3072, 12, 12, None, 2048) | {"ffn_dim": 3072, "dropout": 0.1, "tie_word_embeddings": True},
    tensor_parallel=True,
)
def opt(config: Config) -> Shape:
    hidden, bias = config.size("hidden_size"), config.flag("enable_bias", True)
    norm = layer_norm(hidden).replace(learned=config.flag("layer_norm_elementwise_affine", True))
    before = config.flag("do_layer_norm_before", True)
    attention = _attention(config, ("hidden_size", "num_attention_heads"), bias=bias)
    act = activation(config, "activation_function", "relu")
    block = pre_norm(
        attention.replace(
            output=attention.output.replace(name="out_proj"),
            dropout=config.fraction("attention_dropout"),
        ),
        plain_mlp(("fc1", "fc2"), hidden, config.size("ffn_dim"), act, bias=bias),
        norm,
        wiring="pre" if before else "after-sum",
        residual_dropout=config.fraction("dropout"),
    )
    width = config.optional("word_embed_proj_dim") or hidden
    projected, normed = width != hidden, before and not config.flag("_remove_final_layer_norm")
    first = ["embed_tokens", "embed_positions"]
    last = ["final_layer_norm"] if normed else []
    if projected:
        first.append("project_in")
        last.append("project_out")
    return decoder(config, repeated(config, block), norm).replace(
        final_norm=norm if normed else None,
        position_rows=config.size("max_position_embeddings") + 2,
        hard_limit=True,
        quirks=Quirks(scaled_query=True, positions_per_row=True),
        embedding_dim=width if projected else 0,
        modules=Modules(
            before=tuple(f"model.decoder.{name}" for name in first),
            blocks="model.decoder.layers",
            after=(*(f"model.decoder.{name}" for name in last), "lm_head"),
            mlp="",
        ),
    )


@family(
    "bloom",
    "BLOOM",
    {"vocab_size": 250880, "hidden_size": 64, "n_layer": 2, "n_head": 8, "tie_word_embeddings": True},
    aliases={"n_embed": "hidden_size", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"},
    tensor_parallel=True,
)
def bloom(config: Config) -> Shape:
    hidden = config.size("hidden_size")
    attention = fused_heads(
        _attention(config, ("hidden_size", "n_head"), bias=True),
        ("query_key_value", "dense"),
        dropout=config.fraction("attention_dropout"),
    )
    mlp = plain_mlp(("dense_h_to_4h", "dense_4h_to_h"), hidden, 4 * hidden, "gelu-bloom")
    norm = layer_norm(hidden)
    block = pre_norm(attention, mlp, norm, residual_dropout=config.fraction("hidden_dropout"))
    modules = _modules("word_embeddings", "word_embeddings_layernorm", mixer="self_attention")
    quirks = Quirks(packing="by-head", scores="biased", keeps="weights", has_sdpa=False, attention_interface=False)
    return decoder(
        config, repeated(config, block, "n_layer"), norm, embedding_norm=norm, quirks=quirks, modules=modules
    )


_FALCON = {"vocab_size": 65024, "hidden_size": 4544, "num_hidden_layers": 32, "num_attention_heads": 71}
_FALCON |= {"max_position_embeddings": 2048, "tie_word_embeddings": True}


@family("falcon", "Falcon", _FALCON, aliases={"n_embed": "hidden_size"}, tensor_parallel=True)
def falcon(config: Config) -> Shape:
    hidden, bias, alibi = config.size("hidden_size"), config.flag("bias"), config.flag("alibi")
    grouped, single = config.flag("new_decoder_architecture"), config.flag("multi_query", True)
    kv_heads = config.optional("num_kv_heads") if grouped else 1 if single else None
    attention = _attention(config, ("hidden_size", "num_attention_heads"), bias=bias, kv_heads=kv_heads)
    attention = fused_heads(
        attention,
        ("query_key_value", "dense"),
        rotary_dim=0 if alibi else attention.head_dim,
        dropout=config.fraction("attention_dropout"),
    )
    width, act = config.optional("ffn_hidden_size") or 4 * hidden, activation(config, "activation", "gelu")
    mlp = plain_mlp(("dense_h_to_4h", "dense_4h_to_h"), hidden, width, act, bias=bias)
    parallel = config.flag("parallel_attn", True)
    norm_count = (config.optional("num_ln_in_parallel_attn", most=2) or (2 if grouped else 1)) if parallel else 2
    block = Block(
        mixer=attention,
        mlp=mlp,
        norms=(layer_norm(hidden),) * norm_count,
        wiring="parallel" if parallel else "pre",
        residual_dropout=config.fraction("hidden_dropout"),
    )
    quirks = Quirks(
        packing="by-group" if grouped else "by-role" if single else "by-head",
        mask="per-head" if alibi else "always",
        keeps="everything",
        bare_products=True,
        attention_interface=False,
    )
    modules = _modules("word_embeddings", "rotary_emb", mixer="self_attention")
    return decoder(config, repeated(config, block), layer_norm(hidden), quirks=quirks, modules=modules)


@family(
    "mpt",
    "MPT",
    {
        "d_model": 2048,
        "n_heads": 16,
        "n_layers": 24,
        "max_seq_len": 2048,
        "vocab_size": 50368,
        "tie_word_embeddings": True,
    },
    aliases={"num_attention_heads": "n_heads", "hidden_size": "d_model", "num_hidden_layers": "n_layers"},
    tensor_parallel=True,
)
def mpt(config: Config) -> Shape:
    hidden, dropout = config.size("d_model"), config.nested("attn_config", {}).fraction("attn_pdrop")
    attention = _attention(config, ("d_model", "n_heads"), bias=False)
    norm = layer_norm(hidden).replace(bias=False)
    block = pre_norm(
        fused_heads(attention, ("Wqkv", "out_proj"), dropout=dropout),
        plain_mlp(("up_proj", "down_proj"), hidden, 4 * hidden, "gelu", bias=False),  # transformers fixes the ratio
        norm,
        residual_dropout=dropout,
    )
    return decoder(
        config,
        repeated(config, block, "n_layers"),
        norm,
        max_seq=config.size("max_seq_len"),
        hard_limit=True,
        quirks=Quirks(scores="filled", keeps="everything", has_sdpa=False, attention_interface=False),
        modules=_modules("wte", blocks="blocks", norm="norm_f").replace(mlp="ffn"),
    )
