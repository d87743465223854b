"""Describes Llama, and the families that differ from it in a few details."""

from shardwise.models import parts
from shardwise.models.config import Config, NotDescribedError
from shardwise.models.parts import decoder, gated_mlp, pre_norm, repeated, rms, rotary_attention, sizes, windowed
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Attention, Block, Shape


@family("llama", "Llama", sizes(32000, 4096, 11008, 32, 32, None, 2048), tensor_parallel=True)
def llama(config: Config) -> Shape:
    if config.optional("head_dim") is None:  # other families round the head size down
        config.head_size("hidden_size", "num_attention_heads")
    attention = rotary_attention(config, bias=config.flag("attention_bias"))
    block = pre_norm(attention, gated_mlp(config, bias=config.flag("mlp_bias")), rms(config))
    return decoder(config, repeated(config, block), rms(config))


@family("granite", "Granite", sizes(32000, 4096, 11008, 32, 32, None, 2048), tensor_parallel=True)
def granite(config: Config) -> Shape:
    shape = llama(config)
    blocks = repeated(config, shape.blocks[0].replace(residual_scaled=True))
    return shape.replace(blocks=blocks, inputs_scaled=True, logits="scaled")


@family(
    "mistral", "Mistral", sizes(32000, 4096, 14336, 32, 32, 8, 131072) | {"sliding_window": 4096}, tensor_parallel=True
)
def mistral(config: Config) -> Shape:
    if "layer_types" in config.values:  # transformers builds another class for these
        raise NotDescribedError("layer_types")
    attention = rotary_attention(config, window=config.optional("sliding_window"))
    return decoder(config, repeated(config, pre_norm(attention, gated_mlp(config), rms(config))), rms(config))


@family(
    "ministral3", "Ministral 3", sizes(131072, 4096, 14336, 34, 32, 8, 262144) | {"head_dim": 128}, tensor_parallel=True
)
def ministral3(config: Config) -> Shape:
    return parts.with_quirks(mistral(config), scaled_query=True)


_QWEN = sizes(151936, 4096, 22016, 32, 32, 32, 32768) | {"sliding_window": 4096, "max_window_layers": 28}


def _qwen(config: Config, attention: Attention) -> Shape:
    window = config.optional("sliding_window") if config.flag("use_sliding_window") else None
    first = config.size("max_window_layers", least=0) if window else 0
    block = pre_norm(attention, gated_mlp(config), rms(config))
    return parts.with_quirks(windowed(config, block, window, lambda index: index >= first), mask_windows=(None,))


@family("qwen2", "Qwen 2 and 2.5", _QWEN, tensor_parallel=True)
def qwen2(config: Config) -> Shape:
    return _qwen(config, rotary_attention(config, bias=True, output_bias=False))


@family("qwen3", "Qwen 3", _QWEN | {"head_dim": 128}, tensor_parallel=True)
def qwen3(config: Config) -> Shape:
    return _qwen(config, parts.with_head_norms(rotary_attention(config, bias=config.flag("attention_bias"))))


@family("phi3", "Phi-3 and Phi-4", sizes(32064, 3072, 8192, 32, 32, None, 4096), tensor_parallel=True)
def phi3(config: Config) -> Shape:
    attention = parts.partly_rotated(config, rotary_attention(config, window=config.optional("sliding_window")), 1.0)
    block = pre_norm(
        parts.fused_heads(attention, ("qkv_proj", "o_proj")),
        parts.fused_mlp(gated_mlp(config)),
        rms(config),
        residual_dropout=config.fraction("resid_pdrop"),
    )
    return decoder(config, repeated(config, block), rms(config), quirks=Quirks(rotary="joined"))


_OLMO = sizes(50304, 4096, 11008, 32, 32, None, 2048)


def _olmo_block(config: Config) -> Block:
    attention = rotary_attention(config, bias=config.flag("attention_bias"))
    norms = tuple(rms(config, "rms-late", linear.outputs) for linear in attention.projections[:2])
    return pre_norm(attention.replace(norms=norms), gated_mlp(config), rms(config, "rms-late"), wiring="post")


@family("olmo2", "OLMo 2", _OLMO, tensor_parallel=True)
def olmo2(config: Config) -> Shape:
    return decoder(
        config, repeated(config, _olmo_block(config)), rms(config, "rms-late"), quirks=Quirks(rotary="halves-fp32")
    )


@family("olmo3", "OLMo 3", _OLMO | {"sliding_window": 4096}, tensor_parallel=True)
def olmo3(config: Config) -> Shape:
    shape = windowed(config, _olmo_block(config), config.optional("sliding_window"), lambda index: index % 4 != 3)
    return parts.with_quirks(shape.replace(rotary_per_window=True), rotary="halves-fp32")


@family(
    "starcoder2",
    "StarCoder2",
    sizes(49152, 3072, 12288, 30, 24, 2, 4096) | {"tie_word_embeddings": True},
    tensor_parallel=True,
)
def starcoder2(config: Config) -> Shape:
    hidden, bias = config.size("hidden_size"), config.flag("use_bias", True)
    act = parts.activation(config, default="gelu")
    block = pre_norm(
        rotary_attention(config, bias=bias, window=config.optional("sliding_window")),
        parts.plain_mlp(("c_fc", "c_proj"), hidden, config.size("intermediate_size"), act, bias=bias),
        parts.layer_norm(hidden),
        residual_dropout=config.fraction("residual_dropout"),
    )
    dropout = config.fraction("embedding_dropout")
    return decoder(config, repeated(config, block), parts.layer_norm(hidden), embedding_dropout=dropout)
