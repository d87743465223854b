"""Translates peft's names for LoRA adapters, and merges adapters into their base one tensor at a time."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError
from shardwise.checkpoint.lora.experts import MergedExperts, adapted_parameter
from shardwise.checkpoint.tensors import Computed, Index, StoredTensor, tiles
from shardwise.modeling.names import without_base_layers
from shardwise.spec.errors import InputError, shown

T = TypeVar("T")

_PEFT_PREFIX = "base_model.model."
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")
_PART = re.compile(r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(?P<own>\..+)?")
_UNMERGEABLE = (
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")  # initialisations that leave the adapter a different base
_TILE_ELEMENTS = 2**21
_RIGHT_BASE = "give the model that the adapter was trained on, with --base"


def is_adapter(name: str) -> bool:
    return _PART.fullmatch(name) is not None


def plain_name(name: str) -> str:
    """Return a tensor's name without peft's wrappers and the adapter's name, as for the unwrapped model."""
    own = _ADAPTER_NAME.sub("", name).removeprefix(_PEFT_PREFIX)
    return own if ".lora_" in own else without_base_layers(own)


def plain_names(tensors: Mapping[str, T]) -> dict[str, T]:
    return {plain_name(name): tensor for name, tensor in tensors.items() if ".original_module." not in name}


def as_peft_saves(adapter: Weights) -> dict[str, StoredTensor]:
    """Return the trained tensors, under the names in peft's own files."""
    with_base = adapter.format != "peft" and holds_its_base(adapter)
    biases = (adapter.adapter or {}).get("bias", "none") != "none"
    return {
        _PEFT_PREFIX + _ADAPTER_NAME.sub("", name).removeprefix(_PEFT_PREFIX): tensor
        for name, tensor in adapter.tensors.items()
        if not with_base or is_adapter(name) or ".modules_to_save." in name or (biases and name.endswith(".bias"))
    }


def holds_its_base(adapter: Weights) -> bool:
    """Say whether the frozen weights were saved with the adapters."""
    tensors = plain_names(adapter.tensors)
    frozen = {name.rpartition(".")[0] for name in tensors if not (is_adapter(name) or name.endswith("bias"))}
    return all(without_base_layers(match["module"]) in frozen for match in map(_PART.fullmatch, tensors) if match)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Merged(StoredTensor):
    """A merged weight reads as base + scale × left × right, summed in fp32 and rounded once."""

    base: StoredTensor
    left: StoredTensor
    right: StoredTensor
    scale: float
    transposed: bool  # the base is (in, out), as in embeddings and GPT-2
    magnitude: StoredTensor | None  # DoRA's

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        left, right = self.left.read(dtype=torch.float32), self.right.read(dtype=torch.float32)
        if self.transposed:
            left, right = right.T, left.T

        def summed(corner: Index, shape: Index) -> torch.Tensor:
            rows, columns = (slice(at, at + size) for at, size in zip(corner, shape, strict=True))
            return self.base.read((rows, columns), torch.float32).add_(left[rows] @ right[:, columns] * self.scale)

        factors = None
        if self.magnitude is not None:
            norms = summed((0, 0), self.shape).norm(dim=int(not self.transposed), keepdim=True)
            factors = (self.magnitude.read(dtype=torch.float32).view_as(norms) / norms).expand(self.shape)
        for (row, column), (rows, columns) in tiles(tuple(out.shape), _TILE_ELEMENTS):
            top, first = start[0] + row, start[1] + column
            tile = summed((top, first), (rows, columns))
            if factors is not None:
                tile *= factors[top : top + rows, first : first + columns]
            out[row : row + rows, column : column + columns] = tile.to(self.dtype)


def merge(adapter: Weights, base: Weights, stored_names: Mapping[str, str], in_by_out: Mapping[str, bool]) -> Weights:
    """Return `base` with the adapter merged in.

    `stored_names` gives the base's key for a name of the model's, and `in_by_out` how each stack of experts lies.
    """
    config = adapter.adapter or {}
    _check_mergeable(config, base)
    tensors = dict(base.tensors)
    parts: dict[str, dict[str, StoredTensor]] = {}
    changed, targets = set(), config.get("target_parameters")

    def key_of(name: str) -> str:
        key = stored_names.get(name, name)
        if key not in base.tensors:
            raise BadFileError(adapter.path, f"{adapter.path} adapts {name}, which {base.path} lacks", _RIGHT_BASE)
        return key

    for name, tensor in plain_names(adapter.tensors).items():
        if match := _PART.fullmatch(name):
            parts.setdefault(match["module"], {})[match["part"] + (match["own"] or "").removesuffix(".weight")] = tensor
        elif tensor is not base.tensors.get(name):  # a module that was trained whole
            changed.add(key_of(name))
            tensors[key_of(name)] = tensor
    for module, part in parts.items():
        bare = adapted_parameter(module, targets, base.tensors) if targets else None
        key = key_of(bare or f"{module}.weight")
        changed.add(key)
        if key in in_by_out:
            tensors[key] = _merged_experts(tensors[key], part, key, adapter, in_by_out[key])
            continue
        scale = _merge_weight(tensors, key, part, bare or module, adapter)
        if "B.bias" in part:
            old, added = tensors[key_of(f"{module}.bias")], part["B.bias"]
            tensors[key_of(f"{module}.bias")] = _bias(old, added, scale)
    merged_config = base.config
    if base.config and any(sum(one is base.tensors[key] for one in base.tensors.values()) > 1 for key in changed):
        merged_config = {**base.config, "tie_word_embeddings": False}  # only one of the pair has changed
    return replace(base, tensors=tensors, config=merged_config, adapter=None, step=adapter.step, path=adapter.path)


def _bias(old: StoredTensor, added: StoredTensor, scale: float) -> StoredTensor:
    def compute() -> torch.Tensor:
        return (old.read(dtype=torch.float32) + scale * added.read(dtype=torch.float32)).to(old.dtype)

    return Computed(shape=old.shape, dtype=old.dtype, file=old.file, compute=compute)


def _merge_weight(
    tensors: dict[str, StoredTensor], key: str, part: dict[str, StoredTensor], module: str, adapter: Weights
) -> float:
    config, base = adapter.adapter or {}, tensors[key]
    embedding = "embedding_A" in part
    left, right = _factors(part, "embedding_" if embedding else "", module, adapter)
    rank, shape = right.shape[0], (left.shape[0], right.shape[-1])
    square = shape[0] == shape[1]
    transposed = embedding or (bool(config.get("fan_in_fan_out")) if square else base.shape != shape)
    if len(right.shape) != 2 or left.shape[1:] != (rank,) or base.shape != (shape[::-1] if transposed else shape):
        message = f"the adapter of {module} is for a weight of shape {list(shape)}, and {key} is {list(base.shape)}"
        raise BadFileError(adapter.path, message, _RIGHT_BASE)
    scale = _scale(config, module, rank)
    tensors[key] = _Merged(
        shape=base.shape,
        dtype=base.dtype,
        file=base.file,
        base=base,
        left=left,
        right=right,
        scale=scale,
        transposed=transposed,
        magnitude=part.get("magnitude_vector"),
    )
    return scale


def _merged_experts(
    base: StoredTensor, part: dict[str, StoredTensor], name: str, adapter: Weights, in_by_out: bool
) -> StoredTensor:
    left, right = _factors(part, "", name, adapter)
    (rank, rest), shape = divmod(right.shape[0], base.shape[0]), (left.shape[0], right.shape[-1])
    transposed = in_by_out if shape[0] == shape[1] else base.shape[1:] != shape
    if rest or left.shape[1:] != right.shape[:1] or base.shape[1:] != (shape[::-1] if transposed else shape):
        message = f"the adapter of {name} does not go with its shape, {list(base.shape)}"
        raise BadFileError(adapter.path, message, _RIGHT_BASE)
    return MergedExperts(
        shape=base.shape,
        dtype=base.dtype,
        file=base.file,
        base=base,
        left=left,
        right=right,
        scale=_scale(adapter.adapter or {}, name, rank),
        transposed=transposed,
    )


def _factors(
    part: dict[str, StoredTensor], prefix: str, module: str, adapter: Weights
) -> tuple[StoredTensor, StoredTensor]:
    if not {f"{prefix}A", f"{prefix}B"} <= part.keys():
        raise BadFileError(adapter.path, f"{adapter.path} has only one of the two LoRA matrices of {module}")
    return part[f"{prefix}B"], part[f"{prefix}A"]


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    alpha = next((value for name, value in patterns.items() if re.fullmatch(rf"(.*\.)?({name})", module)), None)
    alpha = config.get("lora_alpha", 8) if alpha is None else alpha  # peft's default
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _check_mergeable(config: Mapping[str, Any], base: Weights) -> None:
    options = {name: config[name] for name in _UNMERGEABLE if config.get(name)}
    if config.get("peft_type", "LORA") != "LORA":
        options = {"peft_type": config["peft_type"]}
    elif str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        options = {"init_lora_weights": config["init_lora_weights"]}
    for name, value in options.items():
        raise InputError(
            f"an adapter with `{name}` = {shown(value)} cannot be merged here", "use peft's merge_and_unload"
        )
    if (base.config or {}).get("quantization_config"):
        raise InputError(
            f"{base.path} is quantized, so an adapter cannot be merged into it", "give unquantized weights with --base"
        )
