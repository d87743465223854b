"""Builds the model that a checkpoint's own config describes, to check its tensors against."""

from typing import Any

import transformers

from shardwise.checkpoint.contents import Weights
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
