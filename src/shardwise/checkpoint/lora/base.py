"""Describes an adapter's base: where each of the model's tensors is stored, and how its matrices lie."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.expected_model import own_model, unchecked_because
from shardwise.checkpoint.lora.experts import stored_as_in_by_out
from shardwise.checkpoint.lora.options import USE_PEFT
from shardwise.checkpoint.matching import match_weights
from shardwise.spec.errors import InputError


@dataclass(frozen=True, kw_only=True)
class AdapterBase:
    """An adapter's base has a key for each of the model's names, tied ones too. Its other fields go by those keys."""

    weights: Weights
    tables: list[str]  # the tensors with a row for each token, the embedding first
    model: Any = None  # on the meta device; None if transformers cannot build it
    keys: Mapping[str, str] = field(default_factory=dict)  # by the model's names
    in_by_out: Mapping[str, bool] = field(default_factory=dict)  # a square matrix's shape does not tell


def describe_base(weights: Weights, *, fuse_experts: bool) -> AdapterBase:
    """Describe `weights`. With `fuse_experts` they get the model's own names, in its order."""
    if (model := own_model(weights)) is None:
        if fuse_experts:
            message = f"adapters on bare parameters cannot be merged into {weights.path}: {unchecked_because(weights)}"
            raise InputError(message, USE_PEFT)
        vocab = vocabulary_of(weights.config)
        tables = [key for key, tensor in weights.tensors.items() if len(tensor.shape) == 2 and tensor.shape[0] == vocab]
        return AdapterBase(weights=weights, tables=tables)
    if fuse_experts:
        weights = replace(weights, tensors=match_weights(weights, model), fused=True)
        keys = {name: name for name in weights.tensors}
    else:
        keys, weights = _stored_keys(weights, model)
    in_by_out = dict(stored_as_in_by_out(model))
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            in_by_out[f"{name}.weight"] = isinstance(module, Conv1D)
    return AdapterBase(
        weights=weights,
        tables=[keys[name] for name in _table_names(model) if name in keys],
        model=model,
        keys=keys,
        in_by_out={keys[name]: value for name, value in in_by_out.items() if name in keys},
    )


def vocabulary_of(config: Mapping[str, Any] | None) -> Any:
    config = config or {}
    return (config.get("text_config") or config).get("vocab_size")


def _stored_keys(weights: Weights, model: nn.Module) -> tuple[dict[str, str], Weights]:
    """Return the stored key of each of the model's tensors, and the weights with a key for each tied name."""
    keys = {id(tensor): key for key, tensor in reversed(weights.tensors.items())}
    tensors, names, taken = dict(weights.tensors), {}, set()
    for name, tensor in match_weights(weights, model).items():
        if id(tensor) in keys:
            names[name] = name if name in tensors or id(tensor) in taken else keys[id(tensor)]
            tensors[names[name]] = tensor
            taken.add(id(tensor))
    return names, replace(weights, tensors=tensors)


def _table_names(model: Any) -> list[str]:
    try:
        ends = [end for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None]
    except NotImplementedError:  # it takes no tokens
        return []
    named = list(model.named_parameters(remove_duplicate=False))
    return list(dict.fromkeys(name for end in ends for own in end.parameters() for name, one in named if one is own))
