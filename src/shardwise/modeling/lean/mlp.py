"""Runs a gated MLP so that it keeps only the outputs of its first two projections."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.modeling.lean.adapters import is_adapted_linear
from shardwise.modeling.lean.linear_input import Gate, GateActivation, gated

_SILU = GateActivation(functional.silu, torch.ops.aten.silu_backward)
_GELU, _TANH_GELU = (
    GateActivation(partial(functional.gelu, approximate=how), partial(torch.ops.aten.gelu_backward, approximate=how))
    for how in ("none", "tanh")
)
_ACTIVATIONS = {"SiLU": _SILU, "SiLUActivation": _SILU, "GELUActivation": _GELU, "GELUTanh": _TANH_GELU}
# All that the stock `forward` may name. One that also clamps, scales or drops out is left as it is.
_STOCK_NAMES = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "chunk", "down_proj"})
_ACTIVATION_NAMES = {"act_fn", "activation_fn"}


def lean_gated_mlp(mlp: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return what can replace the `forward` of a plain gated MLP, or None for any other module."""
    if not hasattr(mlp, "down_proj"):
        return None
    names = set(type(mlp).forward.__code__.co_names)
    if names - _ACTIVATION_NAMES not in _STOCK_NAMES or not (called := names & _ACTIVATION_NAMES):
        return None
    activation = _ACTIVATIONS.get(type(getattr(mlp, called.pop())).__name__)
    return activation and partial(_forward, mlp, activation)


def _forward(mlp: Any, activation: GateActivation, x: Tensor) -> Tensor:
    is_packed = hasattr(mlp, "gate_up_proj")
    first, up = mlp.gate_up_proj(x).chunk(2, dim=-1) if is_packed else (mlp.gate_proj(x), mlp.up_proj(x))
    gate = Gate(up, activation)
    if is_adapted_linear(mlp.down_proj):  # it makes its own input, so as not to keep it
        return cast(Tensor, mlp.down_proj(first, gate))
    return cast(Tensor, mlp.down_proj(gated(first, gate)))
