"""Computes cross-entropy while holding few logits: chunked by positions, or parallel over the vocabulary."""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engine.micro_batches import IGNORED
from shardwise.parallel.mesh import Axis


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary says which token ids this rank has logits for."""

    start: int = 0
    axis: Axis = field(default_factory=Axis)


@dataclass(frozen=True, kw_only=True)
class Chunking:
    rows: int
    scale: float = 1.0  # multiplies the summed loss
    logit_divisor: float = 1.0
    softcap: float | None = None
    vocabulary: Vocabulary = Vocabulary()
    # Gradients are made with the loss, unless this puts them off until backward, for one more matrix product.
    # By default only fp16 does so, where they would underflow without the loss scale that backward brings.
    defer: bool | None = None
    only: Tensor | None = None  # the rows that have a loss, if the others are to take no work


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, how: Chunking
) -> Tensor:
    """Return `how.scale` times the summed loss of `linear(hidden, weight, bias)`, for [N, H] and N targets."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    operands = [None if tensor is None else tensor.to(dtype) for tensor in (hidden, weight, bias)]
    defer = dtype == torch.float16 if how.defer is None else how.defer
    return cast(Tensor, _Chunked.apply(*operands, targets, how, defer or not torch.is_grad_enabled()))  # type: ignore[no-untyped-call]


def sharded_cross_entropy(logits: Tensor, targets: Tensor, vocabulary: Vocabulary, scale: float) -> Tensor:
    """Return `scale` times the summed loss of [N, V / ranks] logits, by vocabulary-parallel cross-entropy."""
    return cast(Tensor, _Sharded.apply(logits, targets, vocabulary, scale))  # type: ignore[no-untyped-call]


def _loss_and_gradient_(logits: Tensor, targets: Tensor, vocabulary: Vocabulary, scale: float) -> Tensor:
    """Return the scaled, summed loss of fp32 logits, and overwrite them with its gradient."""
    axis, vocab_rows = vocabulary.axis, logits.shape[1]
    top = logits.amax(dim=1, keepdim=True)
    if axis.size > 1:
        dist.all_reduce(top, dist.ReduceOp.MAX, group=axis.group)
    column = (targets - vocabulary.start).unsqueeze(1)
    is_here = (column >= 0) & (column < vocab_rows)
    column = column.clamp(0, vocab_rows - 1)
    right = logits.sub_(top).gather(1, column) * is_here
    sums = torch.stack([logits.exp_().sum(dim=1, keepdim=True), right])
    axis.sum_(sums)
    weights = (targets != IGNORED).unsqueeze(1).float() * scale
    logits.mul_(weights / sums[0]).scatter_add_(1, column, -weights * is_here)
    return ((sums[0].log() - sums[1]) * weights).sum()


def _walk(operands: tuple[Any, ...], how: Chunking, scale: float, wanted: tuple[bool, ...]) -> tuple[Tensor, list[Any]]:
    """Compute, chunk by chunk, the loss and those gradients of (hidden, weight, bias) that are `wanted`."""
    hidden, weight, bias, targets = operands
    only, count = how.only, len(hidden if how.only is None else how.only)
    d_hidden = (hidden.new_empty if only is None else hidden.new_zeros)(hidden.shape) if wanted[0] else None
    d_weight = torch.zeros_like(weight) if wanted[1] else None
    d_bias = torch.zeros_like(bias) if wanted[2] else None
    loss = hidden.new_zeros((), dtype=torch.float32)
    # One set of buffers for all chunks: on a CPU, getting fresh memory of this size costs more than using it.
    products = hidden.new_empty((min(how.rows, count), len(weight)))
    picked = None if only is None else hidden.new_empty((len(products), hidden.shape[1]))
    widened = products if products.dtype == torch.float32 else torch.empty_like(products, dtype=torch.float32)
    slopes = torch.empty_like(widened) if how.softcap else None
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, count, how.rows):
            span = slice(start, start + how.rows)
            rows: Any = span if only is None else only[span]
            inputs = hidden[rows] if picked is None else torch.index_select(hidden, 0, rows, out=picked[: len(rows)])
            product, logits = products[: len(inputs)], widened[: len(inputs)]
            torch.mm(inputs, weight.T, out=product)
            if bias is not None:
                product.add_(bias)
            if widened is not products:
                logits.copy_(product)
            if how.logit_divisor != 1:
                logits.div_(how.logit_divisor)
            if how.softcap and slopes is not None:
                slopes[: len(inputs)].copy_(logits.div_(how.softcap).tanh_()).square_().neg_().add_(1)
                logits.mul_(how.softcap)
            loss += _loss_and_gradient_(logits, targets[rows], how.vocabulary, scale / how.logit_divisor)
            if slopes is not None:
                logits.mul_(slopes[: len(inputs)])
            if widened is not products:
                product.copy_(logits)
            if d_weight is not None:
                d_weight.addmm_(product.T, inputs)
            if d_hidden is not None and picked is None:
                torch.mm(product, weight, out=d_hidden[rows])
            elif d_hidden is not None:
                d_hidden.index_copy_(0, rows, torch.mm(product, weight, out=inputs))
            if d_bias is not None:
                d_bias += product.sum(dim=0)
    return loss * how.logit_divisor, [d_hidden, d_weight, d_bias]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.how, ctx.defer = arguments
        wanted = (False,) * 3 if ctx.defer else ctx.needs_input_grad
        loss, ctx.gradients = _walk(tuple(operands), ctx.how, ctx.how.scale, wanted)
        if ctx.defer:
            ctx.save_for_backward(*operands)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: Any) -> Any:
        if ctx.defer:
            _, gradients = _walk(ctx.saved_tensors, ctx.how, factor * ctx.how.scale, ctx.needs_input_grad)
        else:
            gradients = [None if gradient is None else gradient.mul_(factor) for gradient in ctx.gradients]
        del ctx.gradients  # with no other owner, autograd takes them over without a copy
        return *gradients, None, None, None


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, vocabulary: Vocabulary, scale: float) -> Tensor:
        ctx.gradient = logits.to(torch.float32, copy=True)
        return _loss_and_gradient_(ctx.gradient, targets, vocabulary, scale)

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> Any:
        gradient = ctx.gradient.mul_(factor)
        del ctx.gradient
        return gradient, None, None, None
