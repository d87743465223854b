"""Fuses the decoder with its cross-entropy, a chunk of positions at a time.

This decoder is so narrow that on a CPU the passes over the logits cost as much as the products that make and use them.
So fp32 on a CPU has a path of its own, with fewer such passes. All else uses `engine.losses`.

The one private torch API of this layer is here: oneDNN's linear operator, tried on torch 2.13.
"""

import functools
import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardwise.engine.losses import Chunking, chunked_cross_entropy
from shardwise.hardware.host import processor_name
from shardwise.spec.engine import LOSS_CHUNK_ROWS

# Enough for the products to run at full speed, and few enough that the logits (14 MiB) stay in the last-level cache.
NARROW_CHUNK_ROWS = 128
_LOG2_E = math.log2(math.e)


def decoder_loss(decoder: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of `cross_entropy(decoder(hidden), targets)`, computed in chunks.

    `hidden` is (batch, length, width), and `targets` is (batch, length).
    """
    operands = hidden.flatten(0, 1), decoder.weight, decoder.bias, targets.flatten()
    if hidden.is_cpu and hidden.dtype == torch.float32:
        return cast(Tensor, _Narrow.apply(*operands, torch.is_grad_enabled()))  # type: ignore[no-untyped-call]
    chunking = Chunking(rows=LOSS_CHUNK_ROWS["cpu" if hidden.is_cpu else "gpu"], scale=1 / targets.numel())
    return chunked_cross_entropy(*operands, chunking)


@functools.cache
def _prefers_onednn() -> bool:
    """Say whether fp32 matmuls should go through oneDNN.

    torch gives them to MKL, which wins on Intel processors and has half of oneDNN's speed on AMD's.
    """
    available = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return available and "intel" not in processor_name().lower()


def _times_transposed(left: Tensor, right: Tensor, spare: Tensor | None = None) -> Tensor:
    """Return `left @ right.T`, which may reuse the memory of `spare`, an earlier result."""
    if _prefers_onednn():
        return cast(Tensor, torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    return torch.mm(left, right.T, out=None if spare is None else spare[: len(left)])


class _Narrow(torch.autograd.Function):
    """This function makes the gradients with the loss, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, training: bool) -> Tensor:
        # The bias is one more feature, whose input is 1. Logits are in base 2, as exp2 is four times as fast as exp.
        inputs = nn.functional.pad(hidden, (0, 1), value=1.0)
        table = torch.cat([weight, bias[:, None]], dim=1).mul_(_LOG2_E)
        d_hidden, d_table = torch.empty_like(hidden), table.new_zeros(table.T.shape)
        losses = hidden.new_empty(len(hidden))
        spare = None
        for start in range(0, len(hidden), NARROW_CHUNK_ROWS):
            rows = slice(start, start + NARROW_CHUNK_ROWS)
            scores = _times_transposed(inputs[rows], table, spare)
            right = scores.sub_(scores.amax(dim=1, keepdim=True)).gather(1, targets[rows, None])
            totals = scores.exp2_().sum(dim=1, keepdim=True)
            losses[rows] = (totals.log() - right / _LOG2_E).squeeze(1)
            if training:  # the scores are divided by their totals on the narrow side of each product
                scores.scatter_add_(1, targets[rows, None], -totals)
                d_hidden[rows] = _times_transposed(scores, weight.T).div_(totals)
                d_table += _times_transposed((inputs[rows] / totals).T.contiguous(), scores.T)
            spare = None if _prefers_onednn() else scores
            del scores
        ctx.gradients = d_hidden, d_table
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_table = ctx.gradients
        del ctx.gradients
        scale = factor / len(d_hidden)
        return d_hidden.mul_(scale), d_table[:-1].T.contiguous().mul_(scale), d_table[-1] * scale, None, None
