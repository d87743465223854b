"""Keeps tokenized data in flat files, which are written once and then memory-mapped."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from shardwise.spec.errors import InputError, RunError
from shardwise.spec.notes import Note
from shardwise.spec.paths import cache_folder
from shardwise.spec.record import Record
from shardwise.training.data.encoder import Encoded, Encoder
from shardwise.training.data.id_files import ID_DTYPE, Advance, outside_vocabulary, scan_ids
from shardwise.training.data.sources import DataSource
from shardwise.training.data.tables import data_set

VERSION = 2  # part of every key: raise it when the same input would give other files

# The files of an entry. `turns` has a row per conversation: its end in `chat`, and the start of its first answer.
# `documents` has the end of each in `text`.
DTYPES: dict[str, np.dtype[Any]] = {
    "text": ID_DTYPE,
    "chat": ID_DTYPE,
    "answers": np.dtype("?"),
    "turns": np.dtype("<i8"),
    "documents": np.dtype("<i8"),
}
_IN_DIGEST = ("text", "chat", "answers", "turns")  # saved runs hold this digest, so its recipe must not change
_ENTRY_FILE = "entry.json"


class CacheEntry(Record, frozen=True, kw_only=True):
    """An entry is the tokens of some sources, with what was found in reading them."""

    digest: str  # of the tokens, so the same data has the same one wherever it lies and however it was saved
    folder: str = ""
    sizes: dict[str, int] = {}
    formats: dict[str, int] = {}  # rows, or documents, of each
    stop_ids: tuple[int, ...] = ()
    notes: tuple[Note, ...] = ()

    def array(self, name: str) -> NDArray[Any]:
        if not self.sizes[name]:  # an empty file cannot be mapped
            return np.empty(0, DTYPES[name])
        return np.memmap(Path(self.folder) / name, DTYPES[name], mode="r")


def tokenized(sources: Sequence[DataSource], encoder: Encoder, vocab: int, advance: Advance) -> CacheEntry:
    def build(folder: Path) -> CacheEntry:
        digest = _write(folder, encoder.encode(sources), vocab, advance)
        found = {
            "formats": dict(encoder.formats),
            "stop_ids": tuple(encoder.stop_ids),
            "notes": encoder.findings.notes(),
        }
        return CacheEntry(digest=digest).replace(**found)

    return _cached([[_stamp(source) for source in sources], _fingerprint(encoder), vocab], build)


def checked_ids(source: DataSource, vocab: int, advance: Advance) -> CacheEntry:
    """Check a .npy file. Its entry records only that this was done."""
    return _cached([_stamp(source), vocab], lambda _: CacheEntry(digest=scan_ids(source.name, vocab, advance)))


def _stamp(source: DataSource) -> list[Any]:
    """Return what changes whenever the source's content may have, without reading it."""
    if source.kind in ("hub", "saved"):
        stamp = [data_set(source)._fingerprint]  # `datasets` has no public name for it
        files = sorted(Path(source.name).rglob("*.arrow")) if source.kind == "saved" else []
    else:
        stamp, files = [], [Path(source.name)]
    for file in files:
        status = file.stat()
        stamp += [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    return [source.to_dict(), *stamp]


def _fingerprint(encoder: Encoder) -> list[Any]:
    """Return all but the data that the tokens depend on."""
    tokenizer = encoder.tokenizer
    if tokenizer.is_fast:
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        files = filter(None, map(tokenizer.init_kwargs.get, tokenizer.vocab_files_names))
        rules = [sorted(tokenizer.get_vocab().items()), [Path(file).read_bytes().hex() for file in files]]
    settings = {name: value for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
    return [
        [type(tokenizer).__name__, rules, settings, tokenizer.chat_template, tokenizer.special_tokens_map],
        [metadata.version(name) for name in ("transformers", "tokenizers")],
        [sorted(encoder.end_ids), encoder.rules.to_dict()],
    ]


def _cached(key: list[Any], build: Callable[[Path], CacheEntry]) -> CacheEntry:
    folder = cache_folder() / "tokens" / hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:32]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(folder.parent)
        with FileLock(folder.with_suffix(".lock")):  # under torchrun every rank arrives here, and one does the work
            return _whole_entry(folder) or _build_entry(folder, build)
    except OSError as error:
        raise RunError(
            f"cannot write tokenized data to {folder.parent}: {error.strerror}",
            "free some space, or set SHARDWISE_HOME to another folder",
        ) from error


def _clear_leftovers(cache: Path) -> None:
    """Remove the entries that a kill left unfinished. One that is being written is locked."""
    for folder in cache.iterdir():
        if folder.is_dir() and not (folder / _ENTRY_FILE).exists():
            with suppress(Timeout), FileLock(folder.with_suffix(".lock"), timeout=0):
                if not (folder / _ENTRY_FILE).exists():
                    shutil.rmtree(folder, ignore_errors=True)


def _whole_entry(folder: Path) -> CacheEntry | None:
    try:
        entry = msgspec.json.decode((folder / _ENTRY_FILE).read_bytes(), type=CacheEntry)
        whole = all((folder / name).stat().st_size == size for name, size in entry.sizes.items())
    except (OSError, msgspec.DecodeError):
        return None
    return entry.replace(folder=str(folder)) if whole else None


def _build_entry(folder: Path, build: Callable[[Path], CacheEntry]) -> CacheEntry:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        entry = build(folder)
        entry = entry.replace(folder=str(folder), sizes={file.name: file.stat().st_size for file in folder.iterdir()})
        (folder / _ENTRY_FILE).write_bytes(msgspec.json.encode(entry))  # last: it marks the entry as whole
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return entry


def _write(folder: Path, encoded: Iterable[Encoded], vocab: int, advance: Advance) -> str:
    """Write the files of an entry, and return their digest."""
    digests = {name: hashlib.sha256() for name in DTYPES}
    text_tokens = chat_tokens = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in DTYPES}

        def append(name: str, values: Sequence[int]) -> None:
            data = np.array(values, DTYPES[name]).tobytes()
            files[name].write(data)
            digests[name].update(data)

        for ids, place, answers, closes in encoded:
            if (largest := max(ids)) >= vocab:
                raise outside_vocabulary(place, largest, vocab)
            if answers is None:
                append("text", ids)
                text_tokens += len(ids)
                if closes:
                    append("documents", [text_tokens])
            elif (first_answer := answers.find(1, 1)) < 0:  # nothing predicts the first token
                raise InputError(f"{place}: it has no token to predict", "fill it, or remove it")
            else:
                chat_tokens += len(ids)
                append("chat", ids)
                append("answers", answers)
                append("turns", [chat_tokens, first_answer])
            advance(len(ids))
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    return hashlib.sha256(b"".join(digests[name].digest() for name in _IN_DIGEST)).hexdigest()
