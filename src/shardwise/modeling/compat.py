"""Wraps every private name of transformers that shardwise uses. Tried with transformers 5.17 and 5.27."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as _loading
from transformers.conversion_mapping import get_model_conversion_mapping as _conversion_mapping
from transformers.integrations import sdpa_attention as _sdpa
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as _EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as _MASK_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as _ATTENTION_FUNCTIONS

rename_source_key = _loading.rename_source_key
revert_weight_conversion = _loading.revert_weight_conversion
repeat_kv = _sdpa.repeat_kv


def weight_transforms(model: nn.Module) -> tuple[list[Any], list[Any]]:
    """Return the renamings and the converters that lead from published tensors to the model's own."""
    transforms = _conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
    renamings = [entry for entry in transforms if isinstance(entry, _loading.WeightRenaming)]
    return renamings, [entry for entry in transforms if isinstance(entry, _loading.WeightConverter)]


def decoded_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a saved config with its floats, where JSON had to write `{"__float__": "Infinity"}`."""
    return dict(PreTrainedConfig._decode_special_floats(copy.deepcopy(dict(values))))


def may_be_missing(model: nn.Module) -> Sequence[str]:
    """Return the patterns of the tensors that a checkpoint may lack."""
    return getattr(model, "_keys_to_ignore_on_load_missing", None) or ()


def may_be_unexpected(model: nn.Module) -> Sequence[str]:
    """Return the patterns of the stored tensors that the model passes over."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def attention_implementation(config: Any) -> str:
    return str(config._attn_implementation)


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


@contextmanager
def attention_named(configs: Sequence[Any], name: str) -> Iterator[None]:
    """Have these configs, and none within them, name another attention for a while."""
    before = [config._attn_implementation_internal for config in configs]
    for config in configs:
        config._attn_implementation_internal = name
    try:
        yield
    finally:
        for config, own in zip(configs, before, strict=True):
            config._attn_implementation_internal = own


def mask_function(name: str) -> Any:
    return _MASK_FUNCTIONS[name]


def attention_function(name: str) -> Any:
    return _ATTENTION_FUNCTIONS[name]


def experts_function(name: str) -> Any:
    return _EXPERTS_FUNCTIONS[name]


def grouped_products() -> tuple[Any, ...]:
    """Return the operators that `grouped_mm` multiplies with: torch's, and transformers' own where that cannot run."""
    return torch._grouped_mm, torch.ops.transformers.grouped_mm_fallback


def is_routed_experts(module: Any) -> bool:
    """Say whether a module holds stacked experts, and takes tokens with their choices and routing weights."""
    return hasattr(module, "has_gate")


def has_grouped_experts(module: Any) -> bool:
    """Say whether a module holds experts in floats, and runs them by one of transformers' two stock functions."""
    if not is_routed_experts(module) or type(module).__module__.startswith("transformers.integrations"):
        return False
    return getattr(module.config, "_experts_implementation", None) in ("auto", "grouped_mm", "batched_mm")


def init_weights(owner: Any, module: nn.Module) -> None:
    """Initialise one module by the rules of the model that owns it."""
    owner._init_weights(module)


def unmoved_arguments(model: Any) -> Any:
    """Return the names of the arguments, such as the cache, that stay on their device when a block is called."""
    return getattr(model, "_skip_keys_device_placement", None)


def dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the patterns of the weights that keep a type of their own when the rest is loaded in `dtype`."""
    return dict(model._get_dtype_plan(dtype)) if hasattr(model, "_get_dtype_plan") else {}


def fp32_modules(model: nn.Module) -> Sequence[str]:
    return getattr(model, "_keep_in_fp32_modules", None) or ()
