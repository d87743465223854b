"""Defines the differentiable collectives that tensor, expert and context parallelism are made of."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from shardwise.parallel import torch_private
from shardwise.parallel.mesh import Axis

Move = Callable[[Tensor, Axis], Tensor]


def exchange(tensor: Tensor, axis: Axis, there: Move, back: Move) -> Tensor:
    """Move a tensor by `there`, and its gradient by `back`, which must be its transpose. Nothing is saved."""
    return cast(Tensor, _Exchange.apply(tensor, axis, there, back))  # type: ignore[no-untyped-call]


def sum_values(partial: Tensor, axis: Axis) -> Tensor:
    """Sum in place, unseen by autograd: each rank's term has the sum's own gradient. Nothing may have saved it."""
    axis.sum_(partial.detach())
    return partial


def sum_gradients(whole: Tensor, axis: Axis) -> Tensor:
    """Return `whole` as it is, and all-reduce its gradient, since each rank uses it for only a part of the work."""
    return cast(Tensor, _SumGradients.apply(whole, axis))  # type: ignore[no-untyped-call]


def gather_sequence(part: Tensor, axis: Axis) -> Tensor:
    """All-gather [batch, seq / ranks, width] into [batch, seq, width]."""
    return exchange(part, axis, _gather, _scatter)


def scatter_sequence(partial: Tensor, axis: Axis) -> Tensor:
    """Sum [batch, seq, width] over the ranks, and keep this rank's positions."""
    return exchange(partial, axis, _scatter, _gather)


def _gather(part: Tensor, axis: Axis) -> Tensor:
    batch, length, width = part.shape
    stacked = part.new_empty((axis.size * batch, length, width))
    torch_private.all_gather(stacked, part.contiguous(), group=axis.group)
    return stacked.view(axis.size, batch, length, width).transpose(0, 1).reshape(batch, -1, width)


def _scatter(partial: Tensor, axis: Axis) -> Tensor:
    batch, length, width = partial.shape
    stacked = partial.reshape(batch, axis.size, -1, width).transpose(0, 1).contiguous().flatten(0, 1)
    part = partial.new_empty((batch, length // axis.size, width))
    torch_private.reduce_scatter(part, stacked, group=axis.group)
    return part


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, there: Any, back: Any) -> Any:
        ctx.axis, ctx.back = axis, back
        return there(tensor, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.back(gradient, ctx.axis), None, None, None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        total = gradient.clone(memory_format=torch.contiguous_format)  # autograd may hand the same tensor to others
        ctx.axis.sum_(total)
        return total, None
