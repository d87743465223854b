"""Tokenizes data once into flat files that are then memory-mapped, and checks files of token ids."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from shardwise.spec.errors import InputError, RunError
from shardwise.spec.paths import cache_folder
from shardwise.spec.record import Record
from shardwise.training.data.chat import encode_conversation
from shardwise.training.data.sources import Conversation, DataSource, Passage, read, stamp

VERSION = 1  # part of every key: raise it when the same input would give other files
BATCH_CHARS = 2**20  # enough to keep the tokenizer's threads busy, and little to hold
SCAN_IDS = 2**22

# The files of an entry. `turns` has a row per conversation: its end in `chat`, and the start of its first answer.
DTYPES: dict[str, np.dtype[Any]] = {
    "text": np.dtype("<u4"),
    "chat": np.dtype("<u4"),
    "answers": np.dtype("?"),
    "turns": np.dtype("<i8"),
}

Advance = Callable[[int], None]  # told how many more tokens are done


class CacheEntry(Record, frozen=True, kw_only=True):
    folder: str
    digest: str  # of the tokens, so the same data has the same one wherever it lies and however it was saved
    sizes: dict[str, int] = {}

    def array(self, name: str) -> NDArray[Any]:
        if not self.sizes[name]:  # an empty file cannot be mapped
            return np.empty(0, DTYPES[name])
        return np.memmap(Path(self.folder) / name, DTYPES[name], mode="r")


def tokenized(sources: Sequence[DataSource], tokenizer: Any, vocab: int, advance: Advance) -> CacheEntry:
    key = [[stamp(source) for source in sources], _fingerprint(tokenizer), vocab]
    return _cached(key, lambda folder: _tokenize(sources, _CacheWriter(folder, tokenizer, vocab, advance)))


def checked_ids(source: DataSource, vocab: int, advance: Advance) -> CacheEntry:
    """A .npy file is used where it lies. The entry records only that its ids were checked."""
    return _cached([stamp(source), vocab], lambda folder: _scan(source.name, vocab, advance))


def open_ids(name: str) -> "np.memmap[Any, Any]":
    """The token ids of a .npy file: one stream, or a row for each sequence."""
    hint = "save whole numbers in one or two dimensions: numpy.save(path, numpy.array(ids, dtype='uint32'))"
    try:
        ids = np.lib.format.open_memmap(name, mode="r")
    except Exception as error:  # a damaged header fails in Python's own parser, in many ways
        raise InputError(f"cannot read {name} as a whole .npy file of numbers: {error}", hint) from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise InputError(f"{name} holds {ids.dtype} values in the shape {ids.shape}, not token ids", hint)
    if ids.size == 0:
        raise InputError(f"the data {name} is empty: it holds no token ids", hint)
    return ids


def _cached(key: list[Any], build: Callable[[Path], str]) -> CacheEntry:
    folder = cache_folder() / "tokens" / hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:32]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # under torchrun every rank arrives here, and one does the work
            return _whole_entry(folder) or _build_entry(folder, build)
    except OSError as error:
        raise RunError(
            f"cannot write tokenized data to {folder.parent}: {error.strerror}",
            "free some space, or set SHARDWISE_HOME to another folder",
        ) from error


def _whole_entry(folder: Path) -> CacheEntry | None:
    try:
        entry = msgspec.json.decode((folder / "entry.json").read_bytes(), type=CacheEntry)
        whole = all((folder / name).stat().st_size == size for name, size in entry.sizes.items())
    except (OSError, msgspec.DecodeError):
        return None
    return entry.replace(folder=str(folder)) if whole else None


def _build_entry(folder: Path, build: Callable[[Path], str]) -> CacheEntry:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        digest = build(folder)
        entry = CacheEntry(
            folder=str(folder), digest=digest, sizes={f.name: f.stat().st_size for f in folder.iterdir()}
        )
        (folder / "entry.json").write_bytes(msgspec.json.encode(entry))  # last: it marks the entry as whole
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return entry


def _fingerprint(tokenizer: Any) -> list[Any]:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    return [type(tokenizer).__name__, rules, tokenizer.chat_template, tokenizer.special_tokens_map]


def _scan(name: str, vocab: int, advance: Advance) -> str:
    ids = open_ids(name)
    digest = hashlib.sha256(str(ids.shape).encode())
    for start in range(0, ids.size, SCAN_IDS):
        # Read, not mapped: mapped pages would count as this process's memory.
        chunk = np.fromfile(name, ids.dtype, min(SCAN_IDS, ids.size - start), offset=ids.offset + start * ids.itemsize)
        if int(chunk.min()) < 0 or int(chunk.max()) >= vocab:
            bad = int(np.argmax((chunk < 0) | (chunk >= vocab)))
            index = np.unravel_index(start + bad, ids.shape, order="C" if ids.flags.c_contiguous else "F")
            raise _beyond(f"{name}, index {', '.join(str(i) for i in index)}", int(chunk[bad]), vocab)
        digest.update(chunk.astype(DTYPES["text"]).data)
        advance(chunk.size)
    return digest.hexdigest()


def _beyond(place: str, token: int, vocab: int) -> InputError:
    return InputError(
        f"{place}: the token id {token} is outside the model's vocabulary of {vocab}",
        f"ids run from 0 to {vocab - 1}: check that the data was tokenized for this model",
    )


def _tokenize(sources: Sequence[DataSource], writer: "_CacheWriter") -> str:
    with writer.files:
        for items in _batched(chain.from_iterable(map(read, sources))):
            writer.add_passages([item for item in items if isinstance(item, Passage)])
            for item in items:
                if isinstance(item, Conversation):
                    writer.add_conversation(item)
        return writer.finish()


def _batched(items: Iterator[Passage | Conversation]) -> Iterator[list[Passage | Conversation]]:
    batch: list[Passage | Conversation] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.text) if isinstance(item, Passage) else BATCH_CHARS
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


class _CacheWriter:
    def __init__(self, folder: Path, tokenizer: Any, vocab: int, advance: Advance) -> None:
        self.tokenizer, self.vocab, self.advance = tokenizer, vocab, advance
        self.files = ExitStack()
        self.open = {name: self.files.enter_context((folder / name).open("wb")) for name in DTYPES}
        self.digests = {name: hashlib.sha256() for name in DTYPES}
        self.chat_tokens = 0
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self.opening = [tokenizer.bos_token_id] if starts_with_bos else []
        self.closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def add_passages(self, passages: list[Passage]) -> None:
        if not passages:
            return
        texts = [passage.text for passage in passages]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for passage, ids in zip(passages, encoded["input_ids"], strict=True):
            if not ids:
                raise InputError(
                    f"{passage.place}: the tokenizer gives no tokens for it", "check the model's tokenizer"
                )
            self._add_ids("text", self.opening * passage.opens + ids + self.closing * passage.closes, passage.place)

    def add_conversation(self, conversation: Conversation) -> None:
        ids, answers = encode_conversation(self.tokenizer, conversation)
        if not any(answers[1:]):  # nothing predicts the first token
            raise InputError(f"{conversation.place}: its answers are empty", "fill them, or remove the conversation")
        self._add_ids("chat", ids, conversation.place)
        self.chat_tokens += len(ids)
        self._write("answers", answers)
        self._write("turns", [self.chat_tokens, answers.index(True, 1)])

    def finish(self) -> str:
        for file in self.open.values():
            file.flush()
            os.fsync(file.fileno())
        return hashlib.sha256(b"".join(digest.digest() for digest in self.digests.values())).hexdigest()

    def _add_ids(self, name: str, ids: list[int], place: str) -> None:
        if (largest := max(ids)) >= self.vocab:
            raise _beyond(place, largest, self.vocab)
        self._write(name, ids)
        self.advance(len(ids))

    def _write(self, name: str, values: Sequence[int]) -> None:
        data = np.array(values, DTYPES[name]).tobytes()
        self.open[name].write(data)
        self.digests[name].update(data)
