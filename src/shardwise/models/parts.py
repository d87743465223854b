"""Builds the parts that families are put together from, by the config keys that most of them share."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from shardwise.models.config import Config, NotDescribedError
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Activation, Attention, Block, Experts, Linear, Mixer, Mlp, Norm, Shape

_ACTIVATIONS = {"swish": "silu", "gelu_pytorch_tanh": "gelu"}  # the same single kernel, as memory and time go


def sizes(
    vocab: int, hidden: int, ffn: int, layers: int, heads: int, kv_heads: int | None, limit: int
) -> dict[str, Any]:
    """Return a family's default sizes, under Llama's config keys."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": limit,
    }


def activation(config: Config, key: str = "hidden_act", default: str = "silu") -> Any:
    name = config.text(key, default)
    name = _ACTIVATIONS.get(name, name)
    if name not in get_args(Activation):
        raise NotDescribedError(f"{key}={name}")
    return name


def rms(config: Config, kind: Any = "rms", width: int | None = None) -> Norm:
    return Norm(kind=kind, width=width or config.size("hidden_size"))


def layer_norm(width: int) -> Norm:
    return Norm(kind="layer", width=width, bias=True)


def column(name: str, inputs: int, outputs: int, bias: bool = False) -> Linear:
    return Linear(name=name, inputs=inputs, outputs=outputs, bias=bias, split="columns")


def row(name: str, inputs: int, outputs: int, bias: bool = False) -> Linear:
    return Linear(name=name, inputs=inputs, outputs=outputs, bias=bias, split="rows")


def plain_mlp(names: tuple[str, str], hidden: int, width: int, act: Activation, *, bias: bool = True) -> Mlp:
    up, down = column(names[0], hidden, width, bias), row(names[1], width, hidden, bias)
    return Mlp(inputs=(up,), output=down, activation=act, gated=False)


def gated_mlp(config: Config, *, width: int | None = None, bias: bool = False, act: Activation | None = None) -> Mlp:
    hidden, width = config.size("hidden_size"), width or config.size("intermediate_size")
    return Mlp(
        inputs=(column("gate_proj", hidden, width, bias), column("up_proj", hidden, width, bias)),
        output=row("down_proj", width, hidden, bias),
        activation=act or activation(config),
        gated=True,
    )


def fuse(linears: Sequence[Linear], name: str) -> tuple[Linear]:
    return (linears[0].replace(name=name, outputs=sum(linear.outputs for linear in linears)),)


def fused_mlp(mlp: Mlp, name: str = "gate_up_proj") -> Mlp:
    return mlp.replace(inputs=fuse(mlp.inputs, name))


def stacked(linear: Linear, count: int, *, adaptable: bool) -> Linear:
    """Describe a matrix that all experts hold in one tensor."""
    return linear.replace(copies=count, module=False, adaptable=adaptable)


def routed(
    config: Config,
    count_key: str,
    mlp: Mlp,
    *,
    router: str = "gate",
    adaptable: bool = True,
    active_key: str = "num_experts_per_tok",
    **changes: Any,
) -> Experts:
    """Describe a mixture of copies of `mlp`. They are `adaptable` in the families that peft has a rule for."""
    count, hidden = config.size(count_key), config.size("hidden_size")
    up, down = (
        stacked(linear, count, adaptable=adaptable) for linear in (fused_mlp(mlp) if mlp.gated else mlp).linears()
    )
    return Experts(
        count=count,
        active=config.size(active_key, most=count),
        router=Linear(name=router, inputs=hidden, outputs=count, bias=down.bias, module=False, adaptable=adaptable),
        mlp=mlp.replace(inputs=(up,), output=down),
        **changes,
    )


def heads(hidden: int, count: int, kv_count: int, head_dim: int, *, bias: bool, output_bias: bool) -> Attention:
    """Describe attention with a matrix each for queries, keys and values, and no rotary positions."""
    widths = {"q_proj": count * head_dim, "k_proj": kv_count * head_dim, "v_proj": kv_count * head_dim}
    return Attention(
        heads=count,
        kv_heads=kv_count,
        head_dim=head_dim,
        value_dim=head_dim,
        projections=tuple(column(name, hidden, width, bias) for name, width in widths.items()),
        output=row("o_proj", count * head_dim, hidden, output_bias),
    )


def fused_heads(attention: Attention, names: tuple[str, str], **changes: Any) -> Attention:
    projections, output = fuse(attention.projections, names[0]), attention.output.replace(name=names[1])
    return attention.replace(projections=projections, output=output, **changes)


def rotary_attention(
    config: Config, *, bias: bool = False, output_bias: bool | None = None, **changes: Any
) -> Attention:
    hidden, count = config.size("hidden_size"), config.size("num_attention_heads")
    kv_count = config.size("num_key_value_heads", count)
    config.require_multiple("num_attention_heads", count, "num_key_value_heads", kv_count)
    head_dim = config.optional("head_dim") or hidden // count or config.head_size("hidden_size", "num_attention_heads")
    attention = heads(
        hidden, count, kv_count, head_dim, bias=bias, output_bias=bias if output_bias is None else output_bias
    )
    return attention.replace(**{"rotary_dim": head_dim, "dropout": config.fraction("attention_dropout"), **changes})


def partly_rotated(
    config: Config, attention: Attention, default: float, key: str = "partial_rotary_factor"
) -> Attention:
    share = config.nested("rope_parameters", {}).fraction("partial_rotary_factor", config.fraction(key, default))
    return attention.replace(rotary_dim=int(attention.head_dim * share))


def with_head_norms(attention: Attention, kind: Any = "rms") -> Attention:
    return attention.replace(norms=(Norm(kind=kind, width=attention.head_dim),) * 2)


def with_output_gate(attention: Attention) -> Attention:
    query, *others = attention.projections
    return attention.replace(projections=(query.replace(outputs=2 * query.outputs), *others), gated=True)


def with_quirks(shape: Shape, **quirks: Any) -> Shape:
    return shape.replace(quirks=shape.quirks.replace(**quirks))


def pre_norm(mixer: Mixer, mlp: Any, norm: Norm, **changes: Any) -> Block:
    return Block(mixer=mixer, mlp=mlp, norms=(norm, norm)).replace(**changes)


def repeated(config: Config, block: Block, key: str = "num_hidden_layers") -> tuple[Block, ...]:
    return (block,) * config.depth(key)


def windowed(config: Config, block: Block, window: int | None, slides: Callable[[int], bool]) -> Shape:
    """Describe a model with sliding-window and full attention, as `layer_types` or else the family's rule says."""
    depth, kinds = config.depth("num_hidden_layers"), ("full_attention", "sliding_attention")
    listed = config.layer_kinds("layer_types", depth, kinds)
    sliding = block.replace(mixer=block.mixer.replace(window=window))
    blocks = tuple(sliding if (listed[i] == kinds[1] if listed else slides(i)) else block for i in range(depth))
    return decoder(config, blocks, block.norms[0], quirks=Quirks(mask_windows=(None, window)))


def decoder(config: Config, blocks: tuple[Block, ...], final_norm: Norm, **changes: Any) -> Shape:
    """Describe a whole model that uses Llama's config keys and module names."""
    rotary_dim = max((block.mixer.rotary_dim for block in set(blocks) if isinstance(block.mixer, Attention)), default=0)
    rotary_tables = 2 * 4 * (rotary_dim // 2)  # fp32 frequencies, and their original copy
    shape = Shape(
        model_type="",
        vocab=config.size("vocab_size"),
        hidden=final_norm.width,
        blocks=blocks,
        final_norm=final_norm,
        tied=config.tied(),
        max_seq=config.optional("max_position_embeddings"),
        buffer_bytes=rotary_tables,
    )
    return shape.replace(**changes)
