"""Runs RMSNorm by the family's own code, and keeps only its input for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn


class _Formula(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    eps: float
    offset: float  # Gemma scales by one more than its weight


def is_plain_rms_norm(module: nn.Module) -> bool:
    """Say whether a module is an RMSNorm over its input's last dimension, with no gate."""
    kind = type(module)
    if not kind.__name__.endswith(("RMSNorm", "L2Norm")) or isinstance(module, nn.RMSNorm):
        return False
    return kind.forward.__code__.co_argcount == 2 and _eps(module) is not None


def lighten_norm(norm: nn.Module, *, offset: float) -> None:
    norm.forward = partial(_forward, norm, _Formula(norm.forward, cast(float, _eps(norm)), offset))


def _eps(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _forward(norm: nn.Module, formula: _Formula, x: Tensor) -> Tensor:
    return cast(Tensor, _Normed.apply(x, getattr(norm, "weight", None), formula))  # type: ignore[no-untyped-call]


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, formula: _Formula) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.formula = formula
        return formula.forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), (_, eps, offset) = ctx.saved_tensors, ctx.formula
        normed = x.to(torch.float32, copy=True)
        inverse = torch.linalg.vector_norm(normed, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        normed.mul_(inverse)
        scale = 1.0 if weight is None else weight.float() + offset
        work = gradient.to(torch.float32, copy=True).mul_(normed)
        d_weight = work.sum(tuple(range(x.ndim - 1))) if ctx.needs_input_grad[1] else None
        if not ctx.needs_input_grad[0]:
            return None, d_weight, None
        along = work.mul_(scale).mean(-1, keepdim=True)
        work.copy_(gradient).mul_(scale).addcmul_(normed, along, value=-1).mul_(inverse)
        del normed
        return work.to(x.dtype), d_weight, None
