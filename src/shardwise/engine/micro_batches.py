"""Cuts a step's batch into micro-batches, each weighted by the tokens that it predicts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.errors import InputError

IGNORED = -100  # a label without loss, as torch and transformers spell it


class Batch(NamedTuple):
    """A batch holds all sequences of one step, and is the same on every rank. Its fields are as in transformers."""

    input_ids: Tensor
    labels: Tensor | None = None  # None: the ids themselves, except where they are masked
    attention_mask: Tensor | None = None  # needless for padding on the right


class MicroBatches(NamedTuple):
    micro_batches: list[MicroBatch]  # this replica's
    tokens: int  # of the whole batch


@dataclass(frozen=True, kw_only=True)
class TokenBatcher:
    """A token batcher cuts a batch of token ids, of any size, into as few micro-batches of `rows` as will hold it."""

    mesh: Mesh
    rows: int
    vocab: int
    shift: int  # 1 where each position predicts the next token
    length_multiple: int = 1
    masks_padding: bool = False  # for a router loss, which counts every token that is not masked

    def __call__(self, given: Any) -> MicroBatches:
        return self.cut(self.checked(given))

    def cut(self, checked: Batch) -> MicroBatches:
        ids, labels, mask = checked
        if labels is None and mask is not None:
            labels = ids.masked_fill(mask == 0, IGNORED)
        if padding := -ids.shape[1] % self.length_multiple:
            labels = functional.pad(ids if labels is None else labels, (0, padding), value=IGNORED)
            mask = torch.ones_like(ids) if mask is None and self.masks_padding else mask
            mask = None if mask is None else functional.pad(mask, (0, padding))
            ids = functional.pad(ids, (0, padding))
        if labels is not None:
            counts = (labels[:, self.shift :] != IGNORED).sum(dim=1).tolist()
        else:
            counts = [ids.shape[1] - self.shift] * len(ids)
        dp = self.mesh.dp
        pieces = even_pieces(len(ids), dp.size * -(-len(ids) // (dp.size * self.rows)))
        batch, total = Batch(ids, labels, mask), sum(counts)
        taken = (self._take(batch, rows, sum(counts[rows]), total) for rows in pieces[dp.index :: dp.size])
        return MicroBatches([micro_batch.replace(filled=padding) for micro_batch in taken], total)

    def _take(self, batch: Batch, rows: slice, tokens: int, total: int) -> MicroBatch:
        is_filler = rows.start == rows.stop
        rows = slice(0, 1) if is_filler else rows
        ids, labels, mask = (None if tensor is None else tensor[rows].to(self.mesh.device) for tensor in batch)
        assert ids is not None
        # The mean over no tokens is not a number, so the ids stand in for the labels, at no weight.
        targets = labels if labels is not None and tokens else ids
        weight = tokens / total if tokens else 0.0
        return MicroBatch(inputs=ids, targets=targets, mask=mask, tokens=tokens, weight=weight, is_filler=is_filler)

    def checked(self, given: Any) -> Batch:
        batch = _as_batch(given)
        ids = batch.input_ids
        if ids.ndim != 2 or not len(ids) or ids.shape[1] <= self.shift or ids.is_floating_point():
            raise InputError(
                f"input_ids is a {ids.dtype} tensor of shape {tuple(ids.shape)}",
                f"give whole numbers as [sequences, length], with a length of at least {self.shift + 1}",
            )
        for name, tensor in zip(Batch._fields, batch, strict=True):
            if tensor is not None and tensor.shape != ids.shape:
                raise InputError(f"{name} has the shape {tuple(tensor.shape)}, and input_ids {tuple(ids.shape)}")
        ids, labels = ids.long(), None if batch.labels is None else batch.labels.long()
        # A rank with a part of the vocabulary would take a stray id for another rank's.
        self._check_range("input_ids", ids)
        self._check_range("labels", ids[:0] if labels is None else labels[labels != IGNORED])
        return Batch(ids, labels, batch.attention_mask)

    def _check_range(self, name: str, ids: Tensor) -> None:
        if not ids.numel():
            return
        for value in map(int, torch.aminmax(ids)):
            if not 0 <= value < self.vocab:
                raise InputError(
                    f"{name} holds the id {value}, and the model's vocabulary has {self.vocab} entries",
                    "tokenize with this model's tokenizer",
                )


def _as_batch(given: Any) -> Batch:
    if isinstance(given, Tensor):
        return Batch(given)
    if isinstance(given, Mapping):
        if "input_ids" not in given or not set(given) <= set(Batch._fields):
            raise InputError(
                f"the batch has the keys {sorted(given)}", "give input_ids, and at most labels and attention_mask"
            )
        given = Batch(**given)
    if not isinstance(given, Batch) or not all(value is None or isinstance(value, Tensor) for value in given):
        raise InputError("a batch must be a tensor of token ids, or a dict of tensors with input_ids among them")
    return given


@dataclass(frozen=True, kw_only=True)
class PairBatcher:
    """A pair batcher cuts (inputs, targets) along their first dimension into at most `count` micro-batches."""

    count: int

    def __call__(self, given: Any) -> MicroBatches:
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        if not (is_pair and all(isinstance(part, Tensor) and part.ndim for part in given)):
            raise InputError("a batch must be a pair of tensors: (inputs, targets)")
        inputs, targets = given
        if len(inputs) != len(targets):
            raise InputError(f"the batch has {len(inputs)} inputs and {len(targets)} targets", "put the batch first")
        pieces = even_pieces(len(inputs), self.count)
        counts = [_counted(targets[rows]) for rows in pieces]
        if not (total := sum(counts)):
            raise InputError("the batch has no targets to learn from")
        micro_batches = [
            MicroBatch(inputs=inputs[rows], targets=targets[rows], tokens=count, weight=count / total)
            for rows, count in zip(pieces, counts, strict=True)
            if count
        ]
        return MicroBatches(micro_batches, total)


def _counted(targets: Tensor) -> int:
    return int((targets != IGNORED).sum()) if targets.dtype == torch.int64 else targets.numel()


def even_pieces(rows: int, count: int) -> list[slice]:
    """Cut `rows` into `count` slices whose lengths differ by at most one, the longer first."""
    size, extra = divmod(rows, count)
    return [slice(i * size + min(i, extra), (i + 1) * size + min(i + 1, extra)) for i in range(count)]
