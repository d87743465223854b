"""Sums up what a corpus teaches at one length: its formats, its lengths, what is cut, and a few samples."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.spec.commands.data import DataSummary, LengthBin, TextSpan
from shardwise.spec.notes import Note, warning
from shardwise.training.data.id_files import open_ids
from shardwise.training.data.samples import NO_LOSS, Corpus, Samples
from shardwise.training.data.token_cache import CacheEntry

KEPT_SHARE = 0.99  # "nearly all"
SEQ_MULTIPLE = 8  # tensor cores want it, and it suits sequence parallelism


def summarise(corpus: Corpus, seq: int, tokenizer: Any, shown: int, notes: Sequence[Note] = ()) -> DataSummary:
    samples, entry = Samples(corpus, seq), corpus.entry
    arrays = [open_ids(file.name) for file in corpus.id_files]
    lengths: list[NDArray[Any]] = [np.full(array.size // array.shape[-1], array.shape[-1]) for array in arrays]
    formats = {"token ids": sum(map(len, lengths))} if arrays else {}
    summary = DataSummary(data=corpus.names, seq=seq, samples=len(samples), tokens=sum(array.size for array in arrays))
    summary = summary.replace(learnt_tokens=summary.tokens)
    if entry:
        formats |= entry.formats
        chats = np.diff(entry.array("turns")[::2], prepend=0)
        lengths += [np.diff(entry.array("documents"), prepend=0), chats]
        summary = _with_entry(summary, entry, chats)
    cut = [warning("cut", samples.warning)] if samples.warning else []
    indices = sorted({index * len(samples) // shown for index in range(shown)})
    every = np.concatenate(lengths)
    return summary.replace(
        formats=formats,
        histogram=_histogram(every),
        median_tokens=int(np.median(every)),
        longest_tokens=int(every.max()),
        stop_tokens=tuple(tokenizer.convert_ids_to_tokens(list(entry.stop_ids))) if entry else (),
        examples=tuple(_example(samples, index, tokenizer) for index in indices),
        notes=(*notes, *corpus.notes, *cut),
    )


def _with_entry(summary: DataSummary, entry: CacheEntry, lengths: NDArray[Any]) -> DataSummary:
    answers, text_tokens, seq = entry.array("answers"), len(entry.array("text")), summary.seq
    summary = summary.replace(
        tokens=summary.tokens + text_tokens + len(answers), learnt_tokens=summary.tokens + text_tokens
    )
    if not len(lengths):
        return summary
    ends, first_answers = entry.array("turns").reshape(-1, 2).T
    is_long = lengths > seq
    lost = sum(
        np.count_nonzero(answers[end - over : end])
        for end, over in zip(ends[is_long], lengths[is_long] - seq, strict=True)
    )
    left_out = int(np.count_nonzero(first_answers >= seq))
    enough = int(np.quantile(lengths, KEPT_SHARE, method="inverted_cdf"))
    return summary.replace(
        conversations=len(lengths),
        learnt_tokens=summary.learnt_tokens + int(np.count_nonzero(answers) - lost),
        lost_tokens=int(lost),
        cut=int(np.count_nonzero(is_long)) - left_out,
        left_out=left_out,
        suggested_seq=-(-enough // SEQ_MULTIPLE) * SEQ_MULTIPLE,
    )


def _histogram(lengths: NDArray[Any]) -> tuple[LengthBin, ...]:
    """Count lengths up to each power of two, or in eighths of the range where that is narrow."""
    least, most = int(lengths.min()), int(lengths.max())
    if most >= 8 * least:
        edges = [0, *(2**power for power in range((least - 1).bit_length(), (most - 1).bit_length() + 1))]
    else:
        width = 2 ** ((most - least) // 8).bit_length()
        edges = list(range((least - 1) // width * width, most + width, width))
    counts = np.bincount(np.searchsorted(edges, lengths) - 1, minlength=len(edges) - 1)
    bins = zip(pairwise(edges), counts, strict=True)
    return tuple(LengthBin(least=low + 1, most=high, count=int(count)) for (low, high), count in bins)


def _example(samples: Samples, index: int, tokenizer: Any) -> tuple[TextSpan, ...]:
    rows = samples.rows([index])
    pairs = zip(rows.input_ids[0, : rows.real_tokens].tolist(), (rows.labels[0] != NO_LOSS).tolist(), strict=False)
    spans: list[TextSpan] = []
    previous: list[int] = []
    for is_learnt, group in groupby(pairs, key=lambda pair: pair[1]):
        ids = [token for token, _ in group]
        spans.append(TextSpan(text=_decoded(tokenizer, previous[-1:], ids), learnt=is_learnt, token_ids=tuple(ids)))
        previous = ids
    return tuple(spans)


def _decoded(tokenizer: Any, before: list[int], ids: list[int]) -> str:
    """Decode after the token before, since some tokenizers drop the space that begins a text."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    head, alone, whole = (
        tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (before, ids, before + ids)
    )
    return str(whole[len(head) :] if whole.startswith(head) else alone)
