"""Checks .npy files of token ids, which are used where they lie."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.spec.errors import InputError, RunError
from shardwise.spec.record import Record

SCAN_IDS = 2**22
ID_DTYPE = np.dtype("<u4")

Advance = Callable[[int], None]  # told how many more tokens are done


class IdFile(Record, frozen=True, kw_only=True):
    """An id file is a .npy file as it was when its ids were checked."""

    name: str
    size_bytes: int
    modified_ns: int


class MappedIds:
    """Mapped ids are those of an id file, for as long as nothing writes into it."""

    def __init__(self, file: IdFile) -> None:
        self._file = file
        self._descriptor = os.open(file.name, os.O_RDONLY)  # it follows a file that is moved or replaced, as a map does
        self.require_unchanged()
        self.ids = open_ids(file.name)

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)

    def require_unchanged(self) -> None:
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self._file.size_bytes, self._file.modified_ns):
            raise RunError(
                f"{self._file.name} has been rewritten since its ids were checked",
                "put the earlier file back, and --resume carries on from the newest checkpoint",
            )


def id_file(name: str) -> IdFile:
    status = Path(name).stat()
    return IdFile(name=str(Path(name).absolute()), size_bytes=status.st_size, modified_ns=status.st_mtime_ns)


def open_ids(name: str) -> "np.memmap[Any, Any]":
    """Map the token ids of a .npy file: one stream, or a row for each sequence."""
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


def scan_ids(name: str, vocab: int, advance: Advance) -> str:
    """Check that every id is in the vocabulary, and return their digest."""
    ids = open_ids(name)
    digest = hashlib.sha256(str(ids.shape).encode())
    for start in range(0, ids.size, SCAN_IDS):
        # Read, not mapped: mapped pages would count as this process's memory.
        chunk = np.fromfile(name, ids.dtype, min(SCAN_IDS, ids.size - start), offset=ids.offset + start * ids.itemsize)
        if int(chunk.min()) < 0 or int(chunk.max()) >= vocab:
            bad = int(np.argmax((chunk < 0) | (chunk >= vocab)))
            index = np.unravel_index(start + bad, ids.shape, order="C" if ids.flags.c_contiguous else "F")
            raise outside_vocabulary(f"{name}, index {', '.join(str(i) for i in index)}", int(chunk[bad]), vocab)
        digest.update(chunk.astype(ID_DTYPE).data)
        advance(chunk.size)
    return digest.hexdigest()


def outside_vocabulary(place: str, token: int, vocab: int) -> InputError:
    return InputError(
        f"{place}: the token id {token} is outside the model's vocabulary of {vocab}",
        f"ids run from 0 to {vocab - 1}: check that the data was tokenized for this model",
    )
