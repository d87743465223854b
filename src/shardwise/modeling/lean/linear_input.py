"""Makes a linear layer's input and its adapter's low-rank projection, from the least that their gradients need."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor


class GateActivation(NamedTuple):
    """This is the function on a gated MLP's gate, with torch's kernel for its gradient."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # takes the output's gradient, and the input


class Gate(NamedTuple):
    """A gate turns `x` into `activation(x) * up`, which is cheaper to make again than to keep."""

    up: Tensor
    activation: GateActivation


def gated(x: Tensor, gate: Gate) -> Tensor:
    return cast(Tensor, _Input.apply(x, None, 0.0, *gate)[0])  # type: ignore[no-untyped-call]


def with_projection(x: Tensor, gate: Gate | None, factor: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    """Return the input for a frozen layer, and that input times `factor.T` after unscaled dropout.

    Only that layer may read the first: its gradient is written to.
    """
    made = _Input.apply(x, factor, dropout, *(gate or (None, None)))  # type: ignore[no-untyped-call]
    return cast(tuple[Tensor, Tensor], made)


class _Input(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, factor: Tensor | None, dropout: float, up: Tensor | None, activation: GateActivation
    ) -> tuple[Tensor, Tensor | None]:
        inputs = x.view_as(x) if up is None else activation.forward(x).mul_(up)
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
        ctx.save_for_backward(x, factor, up, kept)
        ctx.activation = activation
        ctx.set_materialize_grads(False)
        if not (ctx.needs_input_grad[0] or (up is not None and ctx.needs_input_grad[3])):
            ctx.mark_non_differentiable(inputs)
        return inputs, None if factor is None else _masked(inputs, kept) @ factor.T

    @staticmethod
    def backward(ctx: Any, d_inputs: Any, d_low: Any) -> Any:
        x, factor, up, kept = ctx.saved_tensors
        activated = x if up is None else ctx.activation.forward(x)
        d_factor = None
        if factor is not None:
            d_factor = d_low.T @ _masked(x if up is None else activated * up, kept)
            if d_inputs is not None and kept is None:
                d_inputs.addmm_(d_low, factor)
            elif d_inputs is not None:
                d_inputs.add_(_masked(d_low @ factor, kept))
        if up is None or d_inputs is None:
            return d_inputs, d_factor, None, None, None
        d_up = activated.mul_(d_inputs)
        return ctx.activation.backward(d_inputs.mul_(up), x), d_factor, None, d_up, None


def _masked(x: Tensor, kept: Tensor | None) -> Tensor:
    return x if kept is None else x.where(kept, 0)
