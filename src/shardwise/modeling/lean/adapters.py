"""Runs peft's linear layers with no fp32 copy of their input, and with no output of the adapter's own."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise.modeling.lean.linear_input import Gate, gated, with_projection

_ADAPTER = "default"


def is_adapted_linear(module: nn.Module) -> bool:
    """Say whether a module is peft's wrapper of a linear layer, and not of an embedding or of stacked experts."""
    is_linear = isinstance(getattr(module, "base_layer", None), nn.Linear | Conv1D)
    return is_linear and hasattr(module, "lora_A") and not hasattr(module, "parameter_name")


def lighten_adapter(layer: nn.Module) -> None:
    layer.forward = partial(_forward, layer)


def _dropout(layer: Any) -> float:
    dropout = layer.lora_dropout[_ADAPTER]
    return float(getattr(dropout, "p", 0.0)) if dropout.training else 0.0


def _forward(layer: Any, x: Tensor, gate: Gate | None = None) -> Tensor:
    """The factors stay fp32, and are multiplied in the layer's own type, as they are under autocast."""
    if layer.disable_adapters or layer.merged or layer.active_adapters != [_ADAPTER]:  # in a user's own loop
        return cast(Tensor, type(layer).forward(layer, gated(x, gate) if gate else x))
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    rows, dropout = x.reshape(-1, x.shape[-1]).to(dtype), _dropout(layer)
    if gate:
        gate = gate._replace(up=gate.up.reshape(rows.shape))
    rows, low = with_projection(rows, gate, layer.lora_A[_ADAPTER].weight.to(dtype), dropout)
    base = layer.base_layer
    # Conv1D returns a view, to which autograd could add only through a copy.
    out = torch.addmm(base.bias, rows, base.weight) if isinstance(base, Conv1D) else base(rows)
    up = layer.lora_B[_ADAPTER].weight.to(out.dtype)
    out.addmm_(low.to(out.dtype), up.T, alpha=layer.scaling[_ADAPTER] / (1 - dropout))
    return cast(Tensor, out.view(*x.shape[:-1], -1))
