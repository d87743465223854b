"""Lists the tensors that llama.cpp's converter would write for a described model. Towers go in a file of their own."""

import functools
from collections.abc import Iterator

from shardwise.spec.errors import InputError
from shardwise.spec.gguf import GgufArchitecture, GgufTensor, LayerState
from shardwise.spec.recurrent import GatedDeltaNet, Mamba, Recurrent
from shardwise.spec.shape import Attention, Block, Experts, Linear, Mlp, Shape

_NO_CONVERTER = ("opt", "mllama", "gptj")
# llama.cpp ignores the sliding windows of every other family.
_WINDOWED = ("gemma2", "gemma3", "gemma4", "gpt_oss", "llama4", "olmo3")
_LLAMA3_ROPE = "rope_freqs.weight"


def architecture_of(shape: Shape) -> GgufArchitecture:
    if shape.model_type in _NO_CONVERTER:
        raise InputError(f"llama.cpp has no converter for {shape.model_type} models", "use --stack transformers")
    experts = next((block.mlp for block in shape.blocks if isinstance(block.mlp, Experts)), None)
    states = {block: _state(block, shape.model_type.startswith(_WINDOWED)) for block in set(shape.blocks)}
    return GgufArchitecture(
        name=shape.model_type,
        hidden=shape.hidden,
        vocab=shape.vocab,
        max_seq=shape.max_seq,
        experts=experts.count if experts else 0,
        active_experts=experts.active if experts else 0,
        states=tuple(states[block] for block in shape.blocks),
    )


def tensors_of(shape: Shape, *, scaled_rope: bool) -> list[GgufTensor]:
    """Return the tensors, still without types. Each layer's norms and biases are one entry."""
    table = shape.vocab * shape.hidden
    vectors = sum(norm.parameters for norm in (shape.embedding_norm, shape.final_norm) if norm)
    found = [
        _vectors(vectors + shape.head_bias * shape.vocab),
        GgufTensor("token_embd.weight", None, shape.hidden, table),
    ]
    if not shape.tied:
        found.append(GgufTensor("output.weight", None, shape.hidden, table))
    if shape.position_rows:
        found.append(GgufTensor("position_embd.weight", None, shape.hidden, shape.position_rows * shape.hidden))
    if scaled_rope:
        found.append(_vectors(shape.attentions[0].head_dim // 2)._replace(name=_LLAMA3_ROPE))
    if inputs := shape.per_layer:
        width = inputs.projection.outputs
        found.append(GgufTensor("per_layer_token_embd.weight", None, width, inputs.vocab * width))
        found += [_matrix("per_layer_model_proj", inputs.projection), _vectors(inputs.norm.parameters)]
    for layer, block in enumerate(shape.blocks):
        found += [GgufTensor(name, layer, row, weights) for name, _, row, weights, _, _ in _block(block)]
    return [tensor for tensor in found if tensor.weights]


def _state(block: Block, windowed: bool) -> LayerState:
    mixer = block.mixer
    if isinstance(mixer, Recurrent):
        return LayerState(state_floats=(mixer.conv_kernel - 1) * mixer.conv_channels + mixer.state_dim * mixer.width)
    if not isinstance(mixer, Attention):
        return LayerState()
    if latent := mixer.latent:
        key_dim = mixer.projections[-2].outputs  # the bottleneck, with the rotary part of the key
        keys = key_dim + (mixer.indexer.head_dim if mixer.indexer else 0)
        return LayerState(mixer.heads, 1, key_dim, latent.kv_rank, keys=keys)
    cached = 0 if mixer.kv == "borrowed" else mixer.kv_heads
    window = mixer.window if windowed else None
    dims = mixer.head_dim, mixer.value_dim
    return LayerState(mixer.heads, mixer.kv_heads, *dims, window, cached * dims[0], cached * dims[1])


@functools.lru_cache(maxsize=64)
def _block(block: Block) -> tuple[GgufTensor, ...]:
    matrices = [*_mixer(block), *_feed_forward(block.mlp)]
    if block.per_layer:
        matrices += [_matrix("inp_gate", block.per_layer.inputs[0]), _matrix("proj", block.per_layer.output)]
    rest = block.parameters - block.other_parameters - sum(tensor.weights for tensor in matrices)
    if isinstance(block.mlp, Experts) and block.mlp.routing.startswith("sigmoid"):
        rest += block.mlp.count  # the routing bias, which transformers keeps as a buffer
    return (*matrices, _vectors(rest))


def _mixer(block: Block) -> Iterator[GgufTensor]:
    mixer = block.mixer
    if isinstance(mixer, GatedDeltaNet):
        inputs = mixer.output.outputs
        yield GgufTensor("attn_qkv.weight", None, inputs, inputs * mixer.conv_channels)
        yield GgufTensor("attn_gate.weight", None, inputs, inputs * mixer.width)
        yield GgufTensor("ssm_ba.weight", None, inputs, inputs * 2 * mixer.heads)
    elif isinstance(mixer, Recurrent):
        names = ("ssm_in", "ssm_x", "ssm_dt") if isinstance(mixer, Mamba) else ("ssm_in",)
        yield from map(_matrix, names, mixer.projections)
    elif isinstance(mixer, Attention):
        yield from _attention(mixer)
    if isinstance(mixer, Recurrent):
        yield _matrix("ssm_out", mixer.output)


def _attention(mixer: Attention) -> Iterator[GgufTensor]:
    if latent := mixer.latent:
        *queries, compressed, _ = mixer.projections
        yield from map(_matrix, ("attn_q_a", "attn_q_b") if latent.query_rank else ("attn_q",), queries)
        yield _matrix("attn_kv_a_mqa", compressed)
        plain = mixer.head_dim - (compressed.outputs - latent.kv_rank)  # the keys' half is stored transposed
        yield GgufTensor("attn_k_b.weight", None, plain, mixer.heads * latent.kv_rank * plain)
        yield GgufTensor("attn_v_b.weight", None, latent.kv_rank, mixer.heads * latent.kv_rank * mixer.value_dim)
    else:
        is_fused = len(mixer.projections) == 1 and mixer.kv != "borrowed"
        yield from map(_matrix, ("attn_qkv",) if is_fused else ("attn_q", "attn_k", "attn_v"), mixer.projections)
    if mixer.indexer:
        yield from (_matrix(f"indexer.{linear.name}", linear) for linear in mixer.indexer.projections)
    yield _matrix("attn_output", mixer.output)


def _feed_forward(mlp: Mlp | Experts | None, suffix: str = "") -> Iterator[GgufTensor]:
    if isinstance(mlp, Experts):
        yield from _feed_forward(mlp.mlp, "_exps")
        yield from _feed_forward(mlp.shared, "_shexp")
        yield _matrix("ffn_gate_inp", mlp.router)
        yield from (_matrix(f"ffn_latent_{index}", linear) for index, linear in enumerate(mlp.latent))
    elif mlp:
        inputs = mlp.inputs
        if suffix and mlp.gated and len(inputs) == 1:  # the converter parts what transformers has fused
            inputs = (inputs[0].replace(outputs=inputs[0].outputs // 2),) * 2
        yield from map(_matrix, (f"ffn_up{suffix}", f"ffn_gate{suffix}"), inputs)
        yield _matrix(f"ffn_down{suffix}", mlp.output)


def _matrix(name: str, linear: Linear) -> GgufTensor:
    return GgufTensor(f"{name}.weight", None, linear.inputs, linear.copies * linear.inputs * linear.outputs)


def _vectors(count: int) -> GgufTensor:
    return GgufTensor("vectors", None, count, count)
