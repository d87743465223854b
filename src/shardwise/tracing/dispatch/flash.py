"""Stands in for the flash-attn package, which exists only for GPUs."""

from typing import Any, cast

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from shardwise.cost.profile import flash_obstacle
from shardwise.spec.architecture import Target
from shardwise.spec.model import Model
from shardwise.spec.workload import AttentionImpl, Workload

_NAME = "shardwise_traced"  # transformers takes any name with "flash" in it for the package


def traceable(model: Model, workload: Workload, target: Target) -> Workload:
    """Return the workload to trace, in which flash attention becomes torch's kernel of the same algorithm."""
    if workload.attention != "flash":
        return workload
    if flash_obstacle(model.shape, workload, target):
        return workload.replace(attention="sdpa")
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, lambda *args, **kwargs: None)  # windows and causality are in the kernel
    return workload.replace(attention=cast(AttentionImpl, _NAME))


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    width = value.shape[-1]
    if width < query.shape[-1]:  # the kernel takes one head size
        value = torch.nn.functional.pad(value, (0, query.shape[-1] - width))
    causal = getattr(module, "is_causal", True) and query.shape[2] > 1
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, options.get("dropout", 0.0), causal)
    return output[0].transpose(1, 2).contiguous()[..., :width], None
