"""Gives each tensor the type that `llama-quantize` would, by the rules of llama.cpp's `llama-quant.cpp`.

They are those without an importance matrix.
One makes a few tensors of IQ3_XXS and IQ4 smaller, and a few of Q4_0 and Q5_0 larger.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.spec.gguf import FLOAT_TYPES, GGML_TYPES, QUANTS, GgufArchitecture, GgufTensor

_LOWEST = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m")
_UNDER_5_BITS = (
    "q2_k",
    "q3_k_s",
    "q3_k_m",
    "q4_k_s",
    "q4_k_m",
    "iq3_xxs",
    "iq3_xs",
    "iq3_s",
    "iq3_m",
    "iq4_nl",
    "iq4_xs",
)
_ROLES = {"output.weight": "head", "token_embd.weight": "table", "per_layer_token_embd.weight": "table"}
_ROLES |= {f"attn_{name}.weight": "v" for name in ("v", "qkv", "kv_b")}
_ROLES |= {"attn_q.weight": "q", "attn_k.weight": "k", "attn_output.weight": "out"}
_KEPT_IN_F32 = ("_norm.", "ffn_gate_inp", "conv", "position_embd", "altup", "laurel")
# For rows that a block of 256 does not divide. The importance-matrix types fall back to IQ4_NL.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


class _Traits(NamedTuple):
    """These facts of a model change its mix."""

    grouped: bool  # four or more query heads share a key
    experts: int
    is_70b: bool
    is_falcon: bool


def quantized(tensors: Sequence[GgufTensor], architecture: GgufArchitecture, quant: str) -> list[GgufTensor]:
    first, layers = architecture.states[0], len(architecture.states)
    traits = _Traits(
        grouped=first.heads >= 4 * first.kv_heads > 0 or _is_hybrid_grouped(architecture),
        experts=architecture.experts,
        is_70b=layers == 80
        and (
            architecture.name == "qwen2" or (first.heads != first.kv_heads and architecture.name in ("llama", "deci"))
        ),
        is_falcon=architecture.name == "falcon",
    )
    is_tied = all(tensor.name != "output.weight" for tensor in tensors)
    values, seen = sum(_role(tensor.name) == "v" for tensor in tensors), Counter[str]()
    found = []
    for name, layer, row, weights, _, _ in sorted(tensors, key=lambda tensor: tensor.layer or 0):
        role = _role(name) if weights > row else "f32"
        role = "head" if role == "table" and is_tied else role
        # A tensor's place is its number among those of its role, but in most mixes of experts that of its layer.
        counted = role.removesuffix(" experts")
        index = (layer or 0) if traits.experts and role != "v" and quant not in _LOWEST else seen[counted]
        seen[counted] += 1
        kind = _fitted(_chosen(quant, role, index, values if role == "v" else layers, traits), role, row, quant)
        found.append(GgufTensor(name, layer, row, weights, kind, GGML_TYPES[kind].size_bytes(weights)))
    return found


def _is_hybrid_grouped(architecture: GgufArchitecture) -> bool:
    """llama.cpp reads the head counts of layer 0, which Qwen's hybrids state for all layers and Mamba's as none."""
    attends = next((state for state in architecture.states if state.heads), None)
    return bool(attends and architecture.name.startswith("qwen") and attends.heads >= 4 * attends.kv_heads)


@functools.cache
def _role(name: str) -> str:
    if not name.endswith("weight") or any(part in name for part in _KEPT_IN_F32):
        return "f32"
    if name.startswith("per_layer_model_proj"):
        return "f16"
    for role in ("up", "gate", "down"):
        if name.startswith(f"ffn_{role}"):
            return f"{role} experts" if "_exps" in name else role
    return _ROLES.get(name, "other")


def _fitted(kind: str, role: str, row: int, quant: str) -> str:
    if role == "head" and kind not in FLOAT_TYPES and row % GGML_TYPES[QUANTS[quant].base].block:
        kind = "q8_0"
    if row % GGML_TYPES[kind].block:
        kind = _FALLBACKS.get(kind, "iq4_nl" if kind.startswith("iq") else kind)
    return "f16" if row % GGML_TYPES[kind].block else kind


def _chosen(quant: str, role: str, index: int, count: int, traits: _Traits) -> str:
    base = QUANTS[quant].base
    if role in ("f32", "f16") or base in FLOAT_TYPES:
        return role if role in ("f32", "f16") else base
    if quant == "mxfp4_moe":
        return base if role.endswith("experts") else "q8_0"
    role = role.removesuffix(" experts")
    if role == "head":
        low = quant in (*_LOWEST, "iq3_xxs")
        return "q8_0" if traits.is_falcon or base == "q8_0" else "q5_k" if low else "q6_k"
    if quant in _LOWEST:
        return _in_lowest(quant, role, index < count // 8, traits) or base
    if role == "v":
        return _values(quant, index, count, traits)
    if role == "down":
        return _down(quant, index, count, traits) or base
    if role == "out":
        return _attention_output(quant, traits) or base
    if role == "k" and traits.experts == 8:
        return "q8_0"
    if role in ("q", "k"):
        return {"iq3_xs": "iq3_xxs", "iq3_xxs": "iq2_s"}.get(quant, base)
    if role in ("up", "gate") and quant == "iq3_xs" and count // 8 <= index < 7 * count // 8:
        return "iq3_xxs"
    return "iq3_s" if role == "table" and quant == "iq3_xxs" else base


def _is_favoured(index: int, count: int) -> bool:
    """Say whether a layer gets more bits: the first and the last eighth do, and every third between them."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _in_lowest(quant: str, role: str, is_early: bool, traits: _Traits) -> str | None:
    raised = "iq3_s" if quant in ("iq2_s", "iq2_m") else "q2_k"
    if role == "v":
        return "q4_k" if traits.grouped or traits.experts >= 4 else raised
    if traits.experts == 8 and role in ("k", "out"):
        return "q4_k" if role == "k" else "q5_k"
    if role == "out":
        return "iq2_xxs" if quant.startswith("iq1") else raised if raised == "iq3_s" else None
    return raised if role == "table" or (role == "down" and is_early) else None


def _values(quant: str, index: int, count: int, traits: _Traits) -> str:
    kinds = {"q2_k": "q3_k", "iq3_m": "q4_k", "q3_k_m": "q5_k" if index < 2 else "q4_k", "q3_k_l": "q5_k"}
    kinds["iq3_xxs"] = "iq3_s"
    if traits.grouped:
        kinds |= dict.fromkeys(("q2_k", "q2_k_s", "iq3_xxs", "iq3_xs", "iq3_s"), "q4_k")
        kinds |= dict.fromkeys(("iq4_nl", "iq4_xs"), "q5_k")
    if _is_favoured(index, count):
        kinds |= dict.fromkeys(("q4_k_m", "q5_k_m"), "q6_k")
    kind = "q5_k" if quant == "q4_k_s" and index < 4 else kinds.get(quant, QUANTS[quant].base)
    return "q8_0" if traits.experts == 8 else "q5_k" if traits.is_70b and kind in ("q3_k", "q4_k") else kind


def _down(quant: str, index: int, count: int, traits: _Traits) -> str | None:
    is_first, is_early, is_favoured = index < count // 16, index < count // 8, _is_favoured(index, count)
    kinds: dict[str, str | None] = {"q2_k": "q3_k", "q3_k_m": "q5_k" if is_first else "q4_k", "q3_k_l": "q5_k"}
    kinds["iq3_xxs"] = "q4_k" if is_early else "q3_k"
    if is_favoured:
        kinds |= {"q4_k_m": "q6_k", "q5_k_m": "q6_k", "iq3_m": "q4_k" if traits.experts == 8 else None}
    if is_early:
        kinds |= {"q2_k_s": "q4_k", "iq3_m": "q4_k", "q4_k_s": "q5_k", "iq4_nl": "q5_k", "iq4_xs": "q5_k"}
    if traits.is_falcon:
        kinds |= {"q3_k_l": "q4_k", "q4_k_s": None}
        kinds |= {} if is_first else {"q3_k_m": "q4_k", "q4_k_m": "q5_k"} if is_favoured else {"q3_k_m": None}
    return kinds.get(quant)


def _attention_output(quant: str, traits: _Traits) -> str | None:
    if traits.is_falcon:
        return "q4_k" if quant == "q3_k_l" else None
    if traits.experts == 8:
        return "q5_k" if quant in _UNDER_5_BITS else None
    return {"q2_k": "q3_k", "iq3_xxs": "iq3_s", "q3_k_m": "q4_k", "q3_k_l": "q5_k", "iq3_m": "q4_k"}.get(quant)
