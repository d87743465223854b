"""Reads the constants of a model that change its output but not its cost, and so are not in its shape."""

import math
from collections.abc import Mapping
from typing import Any

from shardwise.spec.errors import InputError, shown
from shardwise.spec.model import Model

# transformers' values for keys that a config leaves out
_USUAL = {"rope_theta": 10_000, "rms_norm_eps": 1e-6, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
_GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "phi3": {"rms_norm_eps": 1e-5},
    "mixtral": {"rope_theta": 1_000_000, "rms_norm_eps": 1e-5},
    "glm4_moe": {"rms_norm_eps": 1e-5, "norm_topk_prob": True},
    "deepseek_v3": {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    "gpt_oss": {"rope_theta": 150_000, "rms_norm_eps": 1e-5, "rope_scaling": _GPT_OSS_YARN},
}
_LAYER_NORM_KEYS = {"gpt2": "layer_norm_epsilon", "starcoder2": "norm_epsilon"}
_ALWAYS_NORMALIZED = ("mixtral", "gpt_oss")


class ModelConstants:
    def __init__(self, model: Model) -> None:
        self.family = model.id.model_type
        given = {key: value for key, value in model.config.items() if value is not None}
        self.values: dict[str, Any] = _USUAL | _BY_FAMILY.get(self.family, {}) | given
        rope = self.values.get("rope_parameters") or self.values.get("rope_scaling") or {}
        if not isinstance(rope, dict):
            raise InputError(f"the config's RoPE scaling is {shown(rope)}", "make it an object, or remove it")
        self.rope: dict[str, Any] = {"rope_theta": self.values["rope_theta"]} | rope

    def number(self, key: str, default: float | None = None) -> float:
        return _number(self.values, key, default)

    def rope_number(self, key: str, default: float | None = None) -> float:
        return _number(self.rope, key, default)

    @property
    def rope_type(self) -> str:
        return str(self.rope.get("rope_type") or self.rope.get("type") or "default")

    @property
    def norm_eps(self) -> float:
        return self.number(_LAYER_NORM_KEYS.get(self.family, "rms_norm_eps"), 1e-5)

    @property
    def normalizes_routing(self) -> bool:
        """Say whether the weights of a token's chosen experts are scaled to sum to one."""
        return self.family in _ALWAYS_NORMALIZED or bool(self.values.get("norm_topk_prob"))


def _number(values: Mapping[str, Any], key: str, default: float | None) -> float:
    value = default if values.get(key) is None else values[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"the config's `{key}` is {shown(value)}", "make it a number")
    return value
