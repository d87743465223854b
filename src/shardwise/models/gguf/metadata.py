"""Finds a model's sizes in a GGUF header, as llama.cpp's `llama-hparams.cpp` and `models/` read them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwise.models.gguf.header import SkippedArray
from shardwise.spec.errors import InputError, shown
from shardwise.spec.gguf import GgufArchitecture, GgufTensor, LayerState
from shardwise.spec.limits import MAX_DIMENSION, MAX_LAYERS
from shardwise.spec.notes import Note, warning

# The architectures whose sliding windows llama.cpp uses, each with the period at which a layer sees everything.
_FULL_EVERY = {"gemma2": 2, "gpt-oss": 2, "gemma3n": 5, "gemma3": 6, "plamo3": 8} | dict.fromkeys(
    ("afmoe", "cohere2", "exaone-moe", "llama4", "mellum", "olmo2"), 4
)
_BUILT_IN_WINDOWS = {"gemma2": 4096, "llama4": 8192, "exaone-moe": 128}
_IGNORE_WINDOWS = ("llama", "mistral3", "phi3", "phimoe", "qwen2", "qwen2moe", "qwen3", "starcoder2")
_RECURRENT_TENSORS = ("ssm_", "shortconv", "time_mix")
_NO_MODEL = {"clip": "a vision projector", "mmproj": "a vision projector", "adapter": "an adapter"}
_NO_MODEL |= {"imatrix": "an importance matrix"}


class _Keys:
    """These are the keys under an architecture's name. Each holds a whole number, or one for each layer."""

    def __init__(self, metadata: Mapping[str, Any], name: str, origin: str) -> None:
        self.values = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
        self.name = name
        self.origin = origin

    def get(self, key: str, default: int = 0, layer: int = 0) -> int:
        value = self.values.get(key, default)
        if type(value) is tuple and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or not 0 <= value <= MAX_DIMENSION:
            raise self.refusal(f"{shown(f'{self.name}.{key}')} is {shown(value)}")
        return int(value)

    def needed(self, key: str, most: int = MAX_DIMENSION) -> int:
        if not 0 < (value := self.get(key)) <= most:
            raise self.refusal(f"{shown(f'{self.name}.{key}')} is {shown(self.values.get(key, 'missing'))}")
        return value

    def refusal(self, fault: str) -> InputError:
        return InputError(f"{self.origin} is damaged: {fault}", "download or convert the file again")


def architecture_in(metadata: Mapping[str, Any], tensors: Sequence[GgufTensor], origin: str) -> GgufArchitecture:
    keys = _Keys(metadata, _name(metadata, origin), origin)
    layers, hidden = keys.needed("block_count", MAX_LAYERS), keys.needed("embedding_length")
    names: dict[int | None, dict[str, GgufTensor]] = defaultdict(dict)
    for tensor in tensors:
        names[tensor.layer][tensor.name] = tensor
    if (table := names[None].get("token_embd.weight")) is None:
        raise InputError(f"{origin} has no `token_embd.weight`, so it is no whole language model", "give the model")
    if not keys.get("attention.causal", 1) or any(name.startswith("enc.") for name in names[None]):
        raise InputError(f"{origin} holds an encoder, {shown(keys.name)}", "only decoders are described for llama.cpp")
    idle = min(keys.get("nextn_predict_layers"), layers - 1)
    if strays := [layer for layer in names if layer is not None and layer >= layers]:
        raise keys.refusal(f"it has {layers} layers, and tensors of layer {strays[0]}")
    if absent := [layer for layer in range(layers - idle) if layer not in names]:
        raise keys.refusal(f"it has {layers} layers, and no tensor of layer {absent[0]}")
    states = [_state(keys, layer, layers - idle, list(names[layer])) for layer in range(layers - idle)]
    experts = keys.get("expert_count")
    return GgufArchitecture(
        name=keys.name,
        hidden=hidden,
        vocab=table.weights // table.row,
        max_seq=keys.get("context_length") or None,
        experts=experts,
        active_experts=min(keys.get("expert_used_count"), experts),
        states=(*states, *[LayerState()] * idle),
        idle_layers=idle,
    )


def architecture_notes(metadata: Mapping[str, Any], architecture: GgufArchitecture) -> Iterator[Note]:
    name = architecture.name
    has_window = metadata.get(f"{name}.attention.sliding_window") and name not in _IGNORE_WINDOWS
    if has_window and not any(state.window for state in architecture.states):
        text = (
            f"which layers of {shown(name)} have its sliding window is unknown, so the cache may be smaller than said"
        )
        yield warning("unknown-windows", text)


def _name(metadata: Mapping[str, Any], origin: str) -> str:
    name = metadata.get("general.architecture")
    if what := _NO_MODEL.get(str(metadata.get("general.type"))) or _NO_MODEL.get(str(name)):
        raise InputError(f"{origin} holds {what}, and no language model", "give the model's own GGUF file")
    if not isinstance(name, str):
        raise InputError(
            f"{origin} names no `general.architecture`", "of a split model, keep all parts and their names"
        )
    return name


def _state(keys: _Keys, layer: int, layers: int, tensors: list[str]) -> LayerState:
    heads = keys.get("attention.head_count", 0, layer)
    kv_heads = keys.get("attention.head_count_kv", heads, layer)
    is_recurrent = any(name.startswith(_RECURRENT_TENSORS) for name in tensors)
    state = LayerState(state_floats=_state_floats(keys) if is_recurrent else 0)
    # Gated linear attention calls its input projection `attn_qkv` too.
    queries = ("attn_q.", "attn_q_b.") if is_recurrent else ("attn_q.", "attn_q_b.", "attn_qkv.")
    if not (heads and kv_heads and any(name.startswith(queries) for name in tensors)):
        return state
    window, usual = _window(keys, layer), keys.get("embedding_length") // heads
    key_dim, value_dim = (keys.get(f"attention.{side}_length", usual) for side in ("key", "value"))
    if window:
        key_dim = keys.get("attention.key_length_swa", key_dim)
        value_dim = keys.get("attention.value_length_swa", value_dim)
    state = state._replace(heads=heads, kv_heads=kv_heads, key_dim=key_dim, value_dim=value_dim, window=window)
    if layer >= layers - keys.get("attention.shared_kv_layers"):
        return state
    is_latent = keys.get("attention.key_length_mla") > 0
    indexed = keys.get("attention.indexer.key_length")
    return state._replace(keys=kv_heads * key_dim + indexed, values=0 if is_latent else kv_heads * value_dim)


def _window(keys: _Keys, layer: int) -> int | None:
    size, pattern = (
        keys.get("attention.sliding_window", _BUILT_IN_WINDOWS.get(keys.name, 0)),
        "attention.sliding_window_pattern",
    )
    if keys.name in _IGNORE_WINDOWS or isinstance(keys.values.get(pattern), SkippedArray):
        return None
    if isinstance(keys.values.get(pattern), tuple):
        return (size or None) if keys.get(pattern, 0, layer) else None
    period = keys.get(pattern, _FULL_EVERY.get(keys.name, 1))
    return (size or None) if not period or (layer + 1) % period else None


def _state_floats(keys: _Keys) -> int:
    hidden, kernel = keys.get("embedding_length"), keys.get("ssm.conv_kernel")
    if head := keys.get("wkv.head_size"):  # RWKV
        return hidden * (keys.get("token_shift_count", 2) + head)
    if taps := keys.get("shortconv.l_cache"):  # LFM2
        return hidden * (taps - 1)
    if head := keys.get("kda.head_dim"):  # Kimi's delta attention
        return keys.get("attention.head_count") * head * (3 * ((kernel or 4) - 1) + head)
    inner, state = keys.get("ssm.inner_size"), keys.get("ssm.state_size")
    return max(kernel - 1, 0) * (inner + 2 * keys.get("ssm.group_count") * state) + state * inner
