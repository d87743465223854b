"""Cuts tokenized data into numbered samples of one length, and makes batches of them."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.spec.errors import InputError
from shardwise.spec.notes import Note
from shardwise.spec.record import Record
from shardwise.training.data.encoder import Encoder
from shardwise.training.data.id_files import Advance, IdFile, MappedIds, id_file
from shardwise.training.data.sources import DataSource
from shardwise.training.data.token_cache import CacheEntry, checked_ids, tokenized

NO_LOSS = -100  # the label that transformers and torch pass over
MIN_TOKENS = 2  # one to read and one to predict

Ids = NDArray[np.int64]


class Corpus(Record, frozen=True, kw_only=True):
    """A corpus says where checked tokens lie. It is small enough to hand to every rank."""

    names: str
    digest: str
    id_files: tuple[IdFile, ...] = ()
    entry: CacheEntry | None = None

    @property
    def notes(self) -> tuple[Note, ...]:
        return self.entry.notes if self.entry else ()


def prepare_corpus(
    sources: Sequence[DataSource], encoder: Callable[[], Encoder], vocab: int, advance: Advance
) -> Corpus:
    """Read and check all of the data. `encoder` is called only if some of it is not token ids already."""
    arrays = [source for source in sources if source.kind == "npy"]
    others = [source for source in sources if source.kind != "npy"]
    id_files = tuple(id_file(source.name) for source in arrays)  # first, so that a change during the check shows too
    digests = [checked_ids(source, vocab, advance).digest for source in arrays]
    entry = tokenized(others, encoder(), vocab, advance) if others else None
    return Corpus(
        names=sources[0].name + (f" and {len(sources) - 1} more" if len(sources) > 1 else ""),
        digest=hashlib.sha256(" ".join([*digests, entry.digest if entry else ""]).encode()).hexdigest(),
        id_files=id_files,
        entry=entry,
    )


class Rows(Record, frozen=True, kw_only=True):
    """Rows are samples padded on the right, where causal attention never looks."""

    input_ids: Ids
    labels: Ids  # in line with the inputs, as transformers takes them
    present: Ids  # 0 for padding
    starts: NDArray[np.bool_] | None = None  # true where a document begins after another, if they are kept apart

    @property
    def real_tokens(self) -> int:
        return int(self.present.sum())


class _Windows:
    """Windows are each row of ids, cut every `seq` tokens. `ends` are those of the documents in a single row."""

    def __init__(self, ids: NDArray[Any], seq: int, ends: NDArray[Any] | None = None) -> None:
        self.ids, self.seq, self.ends = ids[None] if ids.ndim == 1 else ids, seq, ends
        whole, rest = divmod(self.ids.shape[1], seq)
        self.per_row = whole + (rest >= MIN_TOKENS)

    def __len__(self) -> int:
        return int(len(self.ids) * self.per_row)

    def sample(self, index: int) -> tuple[Ids, Ids]:
        row, window = divmod(index, self.per_row)
        ids = self.ids[row, window * self.seq : (window + 1) * self.seq].astype(np.int64)
        return ids, ids

    @property
    def longest(self) -> int:
        return min(int(self.ids.shape[1]), self.seq)

    def starts(self, index: int, ids: Ids, end_ids: Sequence[int]) -> NDArray[Any]:
        """Return where in a sample documents begin after another: as recorded, or else after one of `end_ids`."""
        if self.ends is None:
            return np.flatnonzero(np.isin(ids[:-1], end_ids)) + 1
        offset = index * self.seq
        first, last = np.searchsorted(self.ends, [offset + 1, offset + len(ids)])
        return np.asarray(self.ends[first:last] - offset)


class _Conversations:
    """Each conversation is a sample, so that none attends to another. One with no answer within `seq` is left out."""

    def __init__(self, entry: CacheEntry, seq: int) -> None:
        self.ids, self.answers, self.seq = entry.array("chat"), entry.array("answers"), seq
        self.ends, self.first_answers = entry.array("turns").reshape(-1, 2).T
        left_out = np.flatnonzero(self.first_answers >= seq)
        self.kept_before = left_out - np.arange(len(left_out))  # for each one left out, how many kept ones precede it

    def __len__(self) -> int:
        return len(self.ends) - len(self.kept_before)

    def sample(self, index: int) -> tuple[Ids, Ids]:
        index += int(np.searchsorted(self.kept_before, index, side="right"))
        start = self.ends[index - 1] if index else 0
        part = slice(start, min(self.ends[index], start + self.seq))
        ids = self.ids[part].astype(np.int64)
        return ids, np.where(self.answers[part], ids, NO_LOSS)

    @property
    def longest(self) -> int:
        return min(int(np.diff(self.ends, prepend=0)[self.first_answers < self.seq].max()), self.seq)

    def too_long(self) -> str | None:
        lengths = np.diff(self.ends, prepend=0)
        if not (long := int((lengths > self.seq).sum())):
            return None
        left_out = (
            f", and {len(self.kept_before):,} with no answer by then are left out" if len(self.kept_before) else ""
        )
        return (
            f"{long:,} of {len(lengths):,} conversations are cut at --seq {self.seq}{left_out}; "
            f"the longest has {int(lengths.max()):,} tokens"
        )


class Samples:
    """Samples are all that an epoch sees, in the order of the data.

    With `end_ids`, rows say where their documents start. Those ids end a document in files of token ids.
    """

    def __init__(self, corpus: Corpus, seq: int, end_ids: Sequence[int] | None = None) -> None:
        if seq < MIN_TOKENS:
            raise InputError(f"--seq {seq} leaves no next token to predict", f"use at least --seq {MIN_TOKENS}")
        self.seq, self._end_ids = seq, end_ids
        self.warning: str | None = None
        self._mapped = [MappedIds(file) for file in corpus.id_files]
        self._parts: list[_Windows | _Conversations] = [_Windows(file.ids, seq) for file in self._mapped]
        if corpus.entry:
            conversations = _Conversations(corpus.entry, seq)
            self._parts += [_Windows(corpus.entry.array("text"), seq, corpus.entry.array("documents")), conversations]
            self.warning = (fault := conversations.too_long()) and f"{corpus.names}: {fault}"
        self._starts = list(accumulate(map(len, self._parts), initial=0))
        if self.warning and not len(self):
            raise InputError(self.warning, "raise --seq: no conversation is left to train on")
        if not len(self):
            why = "".join(f"; {note.text}" for note in corpus.notes)
            raise InputError(
                f"{corpus.names} has no sequence of {MIN_TOKENS} tokens or more to learn{why}", "give more data"
            )

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def longest(self) -> int:
        """Return the tokens of the longest sample. Any `seq` from that up to this one gives the same samples."""
        return max(part.longest for part in self._parts if len(part))

    def rows(self, indices: Sequence[int]) -> Rows:
        input_ids = np.zeros((len(indices), self.seq), np.int64)
        labels = np.full_like(input_ids, NO_LOSS)
        present = np.zeros_like(input_ids)
        starts = np.zeros(input_ids.shape, bool)
        for row, index in enumerate(indices):
            part = bisect_right(self._starts, index) - 1
            ids, targets = self._sample(part, index - self._starts[part])
            input_ids[row, : len(ids)], labels[row, : len(ids)], present[row, : len(ids)] = ids, targets, 1
            if self._end_ids is not None and isinstance(windows := self._parts[part], _Windows):
                starts[row, windows.starts(index - self._starts[part], ids, self._end_ids)] = True
        return Rows(input_ids=input_ids, labels=labels, present=present, starts=starts if starts.any() else None)

    def _sample(self, part: int, index: int) -> tuple[Ids, Ids]:
        if part >= len(self._mapped):
            return self._parts[part].sample(index)
        self._mapped[part].require_unchanged()  # reading past the end of a file that has shrunk kills the process
        sample = self._parts[part].sample(index)
        self._mapped[part].require_unchanged()
        return sample
