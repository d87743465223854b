"""Defines a pipeline stage, and the micro-batch that passes through it."""

import torch
from torch import Tensor, nn

from shardwise.spec.record import Record

TensorMeta = tuple[tuple[int, ...], torch.dtype]


class MicroBatch(Record, frozen=True, kw_only=True):
    inputs: Tensor
    targets: Tensor
    mask: Tensor | None = None
    tokens: int  # that its mean loss is taken over
    weight: float  # of that mean in the loss that is differentiated
    is_filler: bool = False  # no part of the batch: it only keeps this rank in step with its peers


class Stage(nn.Module):
    """A stage runs consecutive layers of a model, given the previous stage's output (or None) and the micro-batch.

    The last stage returns its mean loss times the micro-batch's weight.
    """

    def input_meta(self, micro_batch: MicroBatch) -> TensorMeta | None:
        """Return the shape and dtype of what the stage receives, or None to have the sender announce them."""
        return None
