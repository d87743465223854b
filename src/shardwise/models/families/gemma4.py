"""Describes Gemma 4."""

from shardwise.models import parts, towers
from shardwise.models.config import Config, NotDescribedError
from shardwise.models.parts import decoder, gated_mlp, rms, sizes
from shardwise.models.registry import family
from shardwise.models.towers import Tower
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Attention, Block, Experts, Linear, Mlp, Modules, NoMixer, PerLayerInputs, Shape

_SLIDING, _FULL = "sliding_attention", "full_attention"
_TEXT = sizes(262144, 2304, 9216, 30, 8, 4, 131072) | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512}
_TEXT |= {"tie_word_embeddings": True, "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256}
_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
_VISION |= {"num_key_value_heads": 12, "head_dim": 64, "patch_size": 16, "position_embedding_size": 10240}
_AUDIO = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "conv_kernel_size": 5}
_AUDIO_ENDS = {"output_proj_dims": 1536, "subsampling_conv_channels": [128, 32]}


def _layer_kinds(config: Config) -> list[str]:
    depth = config.depth("num_hidden_layers")
    listed = config.layer_kinds("layer_types", depth, (_SLIDING, _FULL))
    return [*(listed or [_SLIDING if (index + 1) % 6 else _FULL for index in range(depth)])[:-1], _FULL]


def _head_sizes(config: Config, kinds: list[str], kind: str) -> tuple[int, int]:
    """Return the number of KV heads, and the size of a head, in the blocks of one kind."""
    kv_heads, head_dim = config.size("num_key_value_heads"), config.size("head_dim")
    if "per_layer_config" not in config.values:
        if kind == _SLIDING:
            return kv_heads, head_dim
        fewer = config.optional("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
        return fewer or kv_heads, config.size("global_head_dim")
    # transformers saves those two keys as changes to single blocks.
    changes = config.nested("per_layer_config", {})
    keys = {int(key): key for key in changes.values if str(key).isdecimal()}
    found = [changes.nested(keys.get(index, ""), {}) for index, other in enumerate(kinds) if other == kind]
    first = found[0]
    if any(layer.values != first.values for layer in found) or set(first.values) - {"num_key_value_heads", "head_dim"}:
        raise NotDescribedError("per_layer_config")
    return first.optional("num_key_value_heads") or kv_heads, first.optional("head_dim") or head_dim


def _attention(config: Config, kinds: list[str], kind: str) -> Attention:
    count, (kv_heads, head_dim) = config.size("num_attention_heads"), _head_sizes(config, kinds, kind)
    config.require_multiple("num_attention_heads", count, "num_key_value_heads", kv_heads)
    bias, norm = config.flag("attention_bias"), rms(config, "rms-wide", head_dim)
    attention = parts.heads(config.size("hidden_size"), count, kv_heads, head_dim, bias=bias, output_bias=bias)
    values_are_keys = kind == _FULL and config.flag("attention_k_eq_v")
    return attention.replace(
        projections=attention.projections[: 2 if values_are_keys else 3],
        values_are_keys=values_are_keys,
        norms=(norm, norm, norm.replace(learned=False)),
        rotary_dim=head_dim,
        window=config.size("sliding_window") if kind == _SLIDING else None,
        dropout=config.fraction("attention_dropout"),
    )


def _attentions(config: Config) -> list[Attention]:
    """Return each block's attention. The last ones may borrow the keys and values of an earlier one."""
    kinds = _layer_kinds(config)
    by_kind = {kind: _attention(config, kinds, kind) for kind in set(kinds)}
    borrowing = config.optional("num_kv_shared_layers", least=0, most=len(kinds) - 1) or 0
    first = len(kinds) - borrowing
    if set(kinds[:first]) != set(kinds):
        raise config.fault("num_kv_shared_layers", borrowing, "small enough to leave a layer of each type its own keys")
    attentions = [by_kind[kind] for kind in kinds]
    for index, own in list(enumerate(attentions))[first:]:
        attentions[index] = own.replace(kv="borrowed", projections=own.projections[:1], norms=own.norms[:1])
    # The last of each kind is kept for later blocks, even where there are none.
    for kind, index in {kind: index for index, kind in enumerate(kinds[:first])}.items():
        attentions[index] = by_kind[kind].replace(kv="lent")
    return attentions


def _mlp(config: Config, *, double: bool) -> Mlp | Experts:
    act = parts.activation(config, "hidden_activation", "gelu")
    dense = gated_mlp(config, width=config.size("intermediate_size") * (2 if double else 1), act=act)
    if not config.flag("enable_moe_block"):
        return dense
    expert = gated_mlp(config, width=config.size("moe_intermediate_size"), act=act)
    experts = parts.routed(
        config, "num_experts", expert, router="router.proj", adaptable=False, active_key="top_k_experts"
    )
    router = experts.router.replace(module=True, adaptable=True)
    return experts.replace(router=router, shared=dense, norms=(rms(config, "rms-wide"),) * 4)


def _with_per_layer_inputs(config: Config, shape: Shape, width: int) -> Shape:
    mlp = Mlp(
        inputs=(Linear(name="per_layer_input_gate", inputs=shape.hidden, outputs=width),),
        output=Linear(name="per_layer_projection", inputs=width, outputs=shape.hidden),
        activation=parts.activation(config, "hidden_activation", "gelu"),
        gated=False,
    )
    names = ("model.embed_tokens_per_layer", "model.per_layer_model_projection", "model.per_layer_projection_norm")
    projection = Linear(name=names[1], inputs=shape.hidden, outputs=len(shape.blocks) * width)
    vocab, norm = config.size("vocab_size_per_layer_input"), rms(config, "rms-wide", width)
    return shape.replace(
        blocks=tuple(block.replace(per_layer=mlp, norms=(*block.norms, block.norms[0])) for block in shape.blocks),
        per_layer=PerLayerInputs(vocab=vocab, projection=projection, norm=norm),
        modules=shape.modules.replace(before=(*shape.modules.before, *names)),
    )


@family("gemma4_text", "Gemma 4", _TEXT, tensor_parallel=True)
def gemma4_text(config: Config) -> Shape:
    if config.get("use_bidirectional_attention") == "all":
        raise NotDescribedError("use_bidirectional_attention=all")
    norm, narrow = rms(config, "rms-wide"), _mlp(config, double=False)
    wide = _mlp(config, double=config.flag("use_double_wide_mlp"))
    block = Block(mixer=NoMixer(), mlp=narrow, norms=(norm,) * 4, wiring="sandwich", output_scaled=True)
    shape = decoder(
        config,
        tuple(block.replace(mixer=own, mlp=wide if own.kv == "borrowed" else narrow) for own in _attentions(config)),
        norm,
        embedding_scaled=True,
        rotary_per_window=True,
        logits="plain" if config.get("final_logit_softcapping") is None else "capped",
        modules=Modules(moe="", shared="mlp"),
        quirks=Quirks(
            mask_windows=(None, config.size("sliding_window")),
            has_flash=config.get("use_bidirectional_attention") is None,
        ),
    )
    width = config.optional("hidden_size_per_layer_input", least=0)
    return _with_per_layer_inputs(config, shape, width) if width else shape


def _add_layers(tower: Tower, path: str, depth: int, sides: towers.Sides, vectors: int) -> None:
    """Add layers whose matrices each lie in a wrapper that clips, which peft cannot adapt."""
    wrapped = {f"{name}.linear": pair for name, pair in sides.items()}
    tower.add_layers(path, depth, wrapped, bias=False, vectors=vectors, adaptable=False)


def _add_vision(tower: Tower, vision: Config, text_hidden: int) -> None:
    path, hidden, head_dim = "model.vision_tower", vision.size("hidden_size"), vision.size("head_dim")
    count, kv_count = vision.size("num_attention_heads"), vision.size("num_key_value_heads")
    attention = parts.heads(hidden, count, kv_count, head_dim, bias=False, output_bias=False)
    sides = {f"self_attn.{linear.name}": (linear.inputs, linear.outputs) for linear in attention.linears()}
    sides |= towers.gated_sides("mlp", hidden, vision.size("intermediate_size"))
    _add_layers(tower, f"{path}.encoder.layers", vision.depth("num_hidden_layers"), sides, 4 * hidden + 2 * head_dim)
    sides = {"vision_tower.patch_embedder.input_proj": (3 * vision.size("patch_size") ** 2, hidden)}
    sides["embed_vision.embedding_projection"] = (hidden, text_hidden)
    tower.add("model", sides, bias=False, vectors=2 * vision.size("position_embedding_size") * hidden, adaptable=False)
    tower.modules += (path, "model.embed_vision")


def _add_audio(tower: Tower, audio: Config, text_hidden: int) -> None:
    path, hidden, depth = "model.audio_tower", audio.size("hidden_size"), audio.depth("num_hidden_layers")
    sides = towers.attention_sides("self_attn", hidden, "post")
    sides |= {"lconv1d.linear_start": (hidden, 2 * hidden), "lconv1d.linear_end": (hidden, hidden)}
    for name in ("feed_forward1", "feed_forward2"):
        sides |= towers.mlp_sides(hidden, 4 * hidden, f"{name}.ffw_layer_1", f"{name}.ffw_layer_2")
    # Nine norms, a convolution, and a scale for each element of a head.
    vectors = (9 + audio.size("conv_kernel_size")) * hidden + audio.head_size("hidden_size", "num_attention_heads")
    _add_layers(tower, f"{path}.layers", depth, sides, vectors)
    tower.add_layers(
        f"{path}.layers", depth, {"self_attn.relative_k_proj": (hidden, hidden)}, bias=False, adaptable=False
    )
    channels, outputs = audio.numbers("subsampling_conv_channels") or [], audio.size("output_proj_dims")
    if len(channels) != 2:
        raise audio.fault("subsampling_conv_channels", channels, "a list of two whole numbers")
    first, second = channels
    sides = {"audio_tower.subsample_conv_projection.input_proj_linear": (first // 4 * second, hidden)}
    sides["embed_audio.embedding_projection"] = (outputs, text_hidden)
    # Two 3 × 3 convolutions, each with a norm.
    tower.add("model", sides, bias=False, vectors=10 * first + (9 * first + 1) * second, adaptable=False)
    tower.add(path, {"output_proj": (hidden, outputs)}, bias=True, adaptable=False)
    tower.modules += (path, "model.embed_audio")


@family("gemma4", "Gemma 4 with vision and audio", {}, tensor_parallel=True)
def gemma4(config: Config) -> Shape:
    text, tower = gemma4_text(config.text_model(_TEXT)), Tower()
    if config.get("vision_config") is not None:
        _add_vision(tower, config.tower("vision_config", _VISION), text.hidden)
    if config.get("audio_config") is not None:
        _add_audio(tower, config.tower("audio_config", _AUDIO | _AUDIO_ENDS), text.hidden)
    return parts.with_quirks(towers.beside(text, tower, tied=config.tied(True)), keeps_lookup=True)
