"""Makes micro-batches without a batch's padding: packed into one row, or else grouped by length and trimmed."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.engine.balance import Balancer, Group
from shardwise.engine.micro_batches import IGNORED, Batch, MicroBatches, TokenBatcher
from shardwise.modeling.varlen import Boundaries
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.errors import InputError
from shardwise.spec.shape import Shape

Array = NDArray[Any]


class Documents(NamedTuple):
    """This is a batch whose rows hold several documents each, none of which is to see those before it."""

    batch: Batch
    starts: Tensor  # true at the first token of each


def refuse_documents(given: Any) -> None:
    if isinstance(given, Documents):
        raise InputError(
            "this model cannot keep documents apart within a row, as its layers do not take their boundaries",
            "leave out --isolate-documents",
        )


class _Table(NamedTuple):
    """A table holds a batch on the host, with the length of each row up to its last token that matters."""

    ids: Array
    labels: Array
    counted: Array | None  # the tokens that a router loss counts
    mask: Array | None  # kept only if it hides a token that matters
    starts: Array | None
    lengths: Array
    tokens: int  # that are learnt


@dataclass(frozen=True, kw_only=True)
class RaggedBatcher:
    """A ragged batcher gives a causal model's loss on a padded batch, with no more memory than `padded` would take."""

    padded: TokenBatcher
    shape: Shape | None
    packs: bool
    pipelined: bool

    def __call__(self, given: Any) -> MicroBatches:
        if not self.packs:
            refuse_documents(given)
        rows, starts = given if isinstance(given, Documents) else (given, None)
        batch = self.padded.checked(rows)
        if starts is None and _learns_all(batch):
            return self.padded.cut(batch)
        table = self._table(batch, starts)
        packs = self.packs and table.mask is None
        assert packs or starts is None, "documents come padded on the right"
        dp = self.padded.mesh.dp
        balancer = Balancer(
            replicas=dp.size,
            rows=self.padded.rows,
            seq=batch.input_ids.shape[1],
            attention_tokens=_attention_tokens(self.shape),
            merges=not self.pipelined,
        )
        share = (balancer.packs if packs else balancer.by_length)(table.lengths.tolist())[dp.index]
        micro_batches = []
        for group in share:
            # A group that fills its rows has next to no padding, and rows share their rotary tables.
            is_roomy = len(group) <= 1 or table.lengths[group].sum() <= balancer.room
            micro_batches.append(self._micro_batch(table, group, packed=packs and (is_roomy or starts is not None)))
        return MicroBatches(micro_batches, table.tokens)

    def _table(self, batch: Batch, starts: Tensor | None) -> _Table:
        ids, given, mask, breaks = (None if each is None else each.cpu().numpy() for each in (*batch, starts))
        assert ids is not None
        real = np.ones(ids.shape, bool) if mask is None else mask != 0
        labels = np.where(real, ids, IGNORED) if given is None else given.copy()
        labels[:, 0] = IGNORED  # nothing predicts a sequence's first token
        if breaks is not None:
            labels[breaks] = IGNORED
        learnt = labels != IGNORED
        matters = learnt | real if self.padded.masks_padding else learnt
        lengths = np.where(matters.any(axis=1), ids.shape[1] - matters[:, ::-1].argmax(axis=1), 1)
        is_hidden = ~real & (np.arange(ids.shape[1]) < lengths[:, None])
        counted = real if self.padded.masks_padding else None
        return _Table(ids, labels, counted, real if is_hidden.any() else None, breaks, lengths, int(learnt.sum()))

    def _micro_batch(self, table: _Table, group: Group, *, packed: bool) -> MicroBatch:
        rows, lengths = (group, table.lengths[group]) if group else ([0], np.array([1]))
        used = int(lengths.sum() if packed else lengths.max())
        multiple, device = self.padded.length_multiple, self.padded.mesh.device
        width = -(-max(used, 2) // multiple) * multiple  # some mixers take a lone token for a step of decoding

        def laid_out(array: Array, filling: int = 0) -> Array:
            pieces = [array[row, :length] for row, length in zip(rows, lengths, strict=True)]
            lines = [np.concatenate(pieces)] if packed else pieces
            return np.stack([np.pad(line, (0, width - len(line)), constant_values=filling) for line in lines])

        def placed(array: Array) -> Tensor:
            return torch.from_numpy(array).to(device)

        labels = laid_out(table.labels, IGNORED)
        tokens = int((labels != IGNORED).sum())
        if not tokens:  # the mean over none is not a number, so one stands in, at no weight
            labels[0, 1] = 0
        micro_batch = MicroBatch(
            inputs=placed(laid_out(table.ids)),
            targets=placed(labels),
            mask=None if table.mask is None else placed(laid_out(table.mask).astype(np.int64)),
            counted=None if table.counted is None else placed(laid_out(table.counted)),
            learnt=placed(np.flatnonzero(labels != IGNORED) - 1) if self.shape and table.mask is None else None,
            padded_width=table.ids.shape[1],
            tokens=tokens,
            weight=tokens / table.tokens if tokens else 0.0,
            is_filler=not group,
        )
        if not packed:
            return micro_batch
        is_first = np.zeros(width + 1, bool)
        if table.starts is not None:
            is_first[:width] = laid_out(table.starts)[0]
        is_first[[0, *np.cumsum(lengths), width]] = True  # what fills the row up is a sequence too
        firsts = np.flatnonzero(is_first)
        sizes = np.diff(firsts)
        positions = np.arange(width) - np.repeat(firsts[:-1], sizes)
        return micro_batch.replace(positions=placed(positions[None]), boundaries=Boundaries.of(sizes.tolist(), device))


def _learns_all(batch: Batch) -> bool:
    _, labels, mask = batch
    return (labels is None or not (labels[:, 1:] == IGNORED).any()) and (mask is None or bool(mask.all()))


def _attention_tokens(shape: Shape | None) -> float:
    """Return the length at which causal attention takes as many FLOPs as the weights do."""
    if shape is None or not shape.attentions:
        return math.inf
    attention = shape.attentions[0]
    return (
        2 * shape.active_parameters / (len(shape.blocks) * attention.heads * (attention.head_dim + attention.value_dim))
    )
