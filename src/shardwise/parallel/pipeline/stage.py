"""Defines a pipeline stage, and the micro-batch that passes through it."""

import torch
from torch import Tensor, nn

from shardwise.modeling.varlen import Boundaries
from shardwise.spec.record import Record

TensorMeta = tuple[tuple[int, ...], torch.dtype]


class MicroBatch(Record, frozen=True, kw_only=True):
    inputs: Tensor
    targets: Tensor
    mask: Tensor | None = None
    tokens: int  # that its mean loss is taken over
    weight: float  # of that mean in the loss that is differentiated
    is_filler: bool = False  # no part of the batch: it only keeps this rank in step with its peers
    filled: int = 0  # positions that were added to each row, so that ranks can divide it
    # Where a batch's padding has been left out:
    padded_width: int | None = None  # of that batch
    learnt: Tensor | None = None  # the flat positions whose next token is learnt
    counted: Tensor | None = None  # true for the tokens that a router loss counts
    boundaries: Boundaries | None = None  # of the sequences, if they lie end to end in one row
    positions: Tensor | None = None  # within those


class Stage(nn.Module):
    """A stage runs consecutive layers of a model, given the previous stage's output (or None) and the micro-batch.

    The last stage returns its mean loss times the micro-batch's weight.
    """

    def input_meta(self, micro_batch: MicroBatch) -> TensorMeta | None:
        """Return the shape and dtype of what the stage receives, or None to have the sender announce them."""
        return None
