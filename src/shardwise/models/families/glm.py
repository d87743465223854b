"""Describes ChatGLM 1 to 3 and GLM-4. The `chatglm` type ships its own code, which is never run."""

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.parts import decoder, fused_heads, gated_mlp, heads, layer_norm, pre_norm, repeated, rms
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Modules, Shape

_GLM = parts.sizes(151552, 4096, 13696, 40, 32, 2, 131072) | {"head_dim": 128}
_NAMES = ("query_key_value", "dense")


@family("glm", "GLM-4", _GLM, tensor_parallel=True)
def glm(config: Config) -> Shape:
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias", True), output_bias=False)
    block = pre_norm(parts.partly_rotated(config, attention, 0.5), parts.fused_mlp(gated_mlp(config)), rms(config))
    return decoder(config, repeated(config, block), rms(config), quirks=Quirks(rotary="joined"))


@family("glm4", "GLM-4-0414", _GLM, tensor_parallel=True)
def glm4(config: Config) -> Shape:
    shape = glm(config)
    return shape.replace(blocks=repeated(config, shape.blocks[0].replace(wiring="sandwich", norms=(rms(config),) * 4)))


@family("chatglm", "ChatGLM 1 to 3, and GLM-4 as first published", {})
def chatglm(config: Config) -> Shape:
    # Two architectures share the type, and only the first has this key.
    shape = _first(config) if "inner_hidden_size" in config.values else _second(config)
    return shape.replace(native=False)


def _first(config: Config) -> Shape:
    hidden, count = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.head_size("hidden_size", "num_attention_heads")
    attention = heads(hidden, count, count, head_dim, bias=True, output_bias=True)
    attention = fused_heads(attention, _NAMES, rotary_dim=head_dim)
    width = config.size("inner_hidden_size", 4 * hidden)
    mlp = parts.plain_mlp(("dense_h_to_4h", "dense_4h_to_h"), hidden, width, "gelu")
    return decoder(
        config,
        repeated(config, pre_norm(attention, mlp, layer_norm(hidden), residual_scaled=True), "num_layers"),
        layer_norm(hidden),
        tied=config.tied(True),
        max_seq=config.optional("max_sequence_length"),
        quirks=Quirks(rotary="joined", packing="by-head", has_sdpa=False),
        modules=Modules(
            before=("transformer.word_embeddings",),
            blocks="transformer.layers",
            after=("transformer.final_layernorm", "lm_head"),
            mixer="attention",
        ),
    )


def _second(config: Config) -> Shape:
    hidden, count, bias = config.size("hidden_size"), config.size("num_attention_heads"), config.flag("add_bias_linear")
    head_dim = config.size("kv_channels")
    kv_count = config.size("multi_query_group_num") if config.flag("multi_query_attention") else count
    config.require_multiple("num_attention_heads", count, "multi_query_group_num", kv_count)
    attention = heads(hidden, count, kv_count, head_dim, bias=bias or config.flag("add_qkv_bias"), output_bias=bias)
    attention = fused_heads(attention, _NAMES, rotary_dim=head_dim // 2, dropout=config.fraction("attention_dropout"))
    mlp = parts.fused_mlp(gated_mlp(config, width=config.size("ffn_hidden_size"), bias=bias), "dense_h_to_4h")
    norm = rms(config, "rms-late") if config.flag("rmsnorm", True) else layer_norm(hidden)
    block = pre_norm(
        attention,
        mlp.replace(output=mlp.output.replace(name="dense_4h_to_h")),
        norm,
        residual_dropout=config.fraction("hidden_dropout"),
    )
    normed = config.flag("post_layer_norm", True)
    norm_modules = ("transformer.encoder.final_layernorm",) if normed else ()
    return Shape(
        model_type="",
        vocab=config.size("padded_vocab_size"),
        hidden=hidden,
        blocks=repeated(config, block, "num_layers"),
        final_norm=norm if normed else None,
        tied=False,
        max_seq=config.optional("seq_length"),
        quirks=Quirks(rotary="joined"),
        modules=Modules(
            before=("transformer.embedding", "transformer.rotary_pos_emb"),
            blocks="transformer.encoder.layers",
            after=(*norm_modules, "transformer.output_layer"),
            mixer="self_attention",
        ),
    )
