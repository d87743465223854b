"""Checks a checkpoint against the model that its own config describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import transformers

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.lora.experts import stored_as_in_by_out
from shardwise.checkpoint.matching import match_weights
from shardwise.modeling.skeleton import config_from_dict, saved_class_skeleton
from shardwise.spec.errors import InputError


def unchecked_because(weights: Weights) -> str | None:
    """Say why the config gives no model to compare the tensors with, or return None if it gives one."""
    config = weights.config
    if weights.adapter is not None:
        return "they are adapters"
    if config is None:
        return "there is no config.json"
    if config.get("quantization_config"):
        return "they are quantized"
    if config.get("auto_map"):
        return "it has code of its own"
    if not isinstance(config.get("model_type"), str) or config["model_type"] not in transformers.CONFIG_MAPPING:
        return "transformers does not know its type"
    return None


def own_model(weights: Weights) -> Any:
    """Build the class that the config names, on the meta device. Return None if `unchecked_because` gives a reason."""
    if unchecked_because(weights):
        return None
    assert weights.config is not None
    config = config_from_dict(weights.config)
    try:
        return saved_class_skeleton(config)
    except Exception as error:  # models check their configs in ways of their own
        raise InputError(f"the config of {weights.path} describes no model: {error}", "mend the config") from error


def with_experts_fused(weights: Weights) -> tuple[Mapping[str, bool], Weights]:
    """Return which stacks of experts are (in, out), and the weights under the model's own names, in its order."""
    if (model := own_model(weights)) is None:
        raise InputError(
            f"adapters on bare parameters cannot be merged into {weights.path}: {unchecked_because(weights)}",
            "use peft's merge_and_unload",
        )
    return stored_as_in_by_out(model), replace(weights, tensors=match_weights(weights, model), fused=True)


def stored_names(weights: Weights) -> tuple[dict[str, str], Weights]:
    """Return the stored key of each of the model's tensors, and the weights with a key for each tied name."""
    model = own_model(weights)
    if model is None:
        return {}, weights
    keys = {id(tensor): key for key, tensor in reversed(weights.tensors.items())}
    tensors, names, taken = dict(weights.tensors), {}, set()
    for name, tensor in match_weights(weights, model).items():
        if id(tensor) in keys:
            names[name] = name if name in tensors or id(tensor) in taken else keys[id(tensor)]
            tensors[names[name]] = tensor
            taken.add(id(tensor))
    return names, replace(weights, tensors=tensors)
