"""Describes the first Qwen. It ships its own code, which is never run."""

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Modules, Shape


@family("qwen", "Qwen 1", {})
def qwen(config: Config) -> Shape:
    hidden, count = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim, bias = config.size("kv_channels", hidden // count), not config.flag("no_bias", True)
    attention = parts.fused_heads(
        parts.heads(hidden, count, count, head_dim, bias=True, output_bias=bias),
        ("c_attn", "c_proj"),
        dropout=config.fraction("attn_dropout_prob"),
    )
    # Its `intermediate_size` counts the gate and the up projection together.
    mlp = parts.gated_mlp(config, width=config.size("intermediate_size", least=2) // 2, bias=bias)
    mlp = mlp.replace(
        inputs=(mlp.inputs[0].replace(name="w2"), mlp.inputs[1].replace(name="w1")),
        output=mlp.output.replace(name="c_proj"),
    )
    block = parts.pre_norm(parts.partly_rotated(config, attention, 1.0, "rotary_pct"), mlp, parts.rms(config))
    return parts.decoder(
        config,
        parts.repeated(config, block),
        parts.rms(config),
        native=False,
        quirks=Quirks(rotary="joined"),
        modules=Modules(
            before=("transformer.wte", "transformer.drop", "transformer.rotary_emb"),
            blocks="transformer.h",
            after=("transformer.ln_f", "lm_head"),
            mixer="attn",
        ),
    )
