"""Translates the names that peft gives to tensors, in a live model and in its files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.modeling.names import without_base_layers

T = TypeVar("T")

TOKEN_ROWS = "trainable_tokens_delta"  # despite peft's name, these rows replace the table's
_PEFT_PREFIX = "base_model.model."
_ADAPTER_NAME = re.compile(r"\.(modules_to_save|default)(?=\.|$)")
_PART = re.compile(
    rf"(?P<module>.+)\.(lora_|token_adapter\.)(?P<part>(embedding_)?[AB]|B\.bias|magnitude_vector|{TOKEN_ROWS})"
    r"(\.weight)?"
)


def is_adapter(name: str) -> bool:
    return _PART.fullmatch(_ADAPTER_NAME.sub("", name)) is not None


def plain_name(name: str) -> str:
    """Return a tensor's name without peft's wrappers and the adapter's name, as for the unwrapped model."""
    own = _ADAPTER_NAME.sub("", name).removeprefix(_PEFT_PREFIX)
    return own if is_adapter(own) else without_base_layers(own.replace(".token_adapter.base_layer.", "."))


def plain_names(tensors: Mapping[str, T]) -> dict[str, T]:
    return {plain_name(name): tensor for name, tensor in tensors.items() if ".original_module." not in name}


def adapter_parts(tensors: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Group the adapters' tensors by the module that they adapt, each under its part, such as `A` or `B.bias`."""
    parts: dict[str, dict[str, T]] = defaultdict(dict)
    for name, tensor in plain_names(tensors).items():
        if match := _PART.fullmatch(name):
            parts[match["module"]][match["part"]] = tensor
    return dict(parts)


def whole_tensors(tensors: Mapping[str, T], copied_modules: list[str]) -> tuple[dict[str, T], dict[str, T]]:
    """Return the base's own tensors that were saved with the adapters, and the copies that `modules_to_save` trained.

    They differ under a tie: the base's tensor is shared by its tied modules, and a copy belongs to one.
    """
    originals = {key: tensor for key, tensor in tensors.items() if ".original_module." in key}
    shared = {plain_name(key.replace(".original_module.", ".")): tensor for key, tensor in originals.items()}
    copies = {}
    for name, tensor in plain_names(tensors).items():
        if is_adapter(name):
            continue
        if name in shared or any(f"{module}." in name for module in copied_modules):
            copies[name] = tensor
        else:
            shared[name] = tensor
    return shared, copies


def as_peft_saves(adapter: Weights) -> dict[str, StoredTensor]:
    """Return the trained tensors, under the names in peft's own files."""
    if adapter.format == "peft":
        return dict(adapter.tensors)
    with_base = holds_its_base(adapter)
    biases = (adapter.adapter or {}).get("bias", "none") != "none"
    return {
        _PEFT_PREFIX + _ADAPTER_NAME.sub("", name).removeprefix(_PEFT_PREFIX): tensor
        for name, tensor in adapter.tensors.items()
        if not with_base or is_adapter(name) or ".modules_to_save." in name or (biases and name.endswith(".bias"))
    }


def holds_its_base(adapter: Weights) -> bool:
    """Say whether all the frozen weights were saved with the adapters."""
    tensors, adapted = plain_names(adapter.tensors), adapter_parts(adapter.tensors)
    if adapter.format == "peft" and not any(re.search(r"\.\d+\.", module) for module in adapted):
        return False  # peft saves an adapted embedding or head, without the blocks
    frozen = {name.rpartition(".")[0] for name in tensors if not (is_adapter(name) or name.endswith("bias"))}
    return all(without_base_layers(module) in frozen for module in adapted)
