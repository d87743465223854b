"""Reads and writes files of `torch.save`. They are read with `weights_only=True` and nothing else.

Such a file is a zip archive of a pickle and uncompressed storages. Loading it to the meta device gives each storage's
offset (`_checkpoint_offset`, which is private; tried on torch 2.13), so tensors can stay on disk.
"""

import errno
import io
import pickle
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import torch

from shardwise.checkpoint.errors import BadFileError, file_size
from shardwise.checkpoint.store.atomic import write_behind
from shardwise.checkpoint.tensors import Computed, InFile, StoredTensor, raw_bytes

_ZIP_START = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip record; the lengths of its name and extra field come last
_ZIP64_FIELD_BYTES = 20
_CHECKERS, _CHECKED_BYTES = 4, 2**20  # threads, and what each reads at a time
_ALIGNMENT = 64  # of storages, as torch writes them, so that `mmap=True` works
_STORAGE = re.compile(r"[^/]+/data/(\d+)")


class _Window(io.RawIOBase):
    """A window presents a byte range of a file as a file of its own."""

    def __init__(self, stream: io.FileIO, start: int, length: int) -> None:
        self._stream, self._start, self._length, self._at = stream, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._at)
        count = self._stream.readinto(memoryview(buffer)[: max(0, self._length - self._at)])
        self._at += count
        return count


def read_torch_file(path: Path, span: tuple[int, int] | None = None) -> Any:
    """Return what was saved, with a `StoredTensor` for each tensor. `span` is its (offset, length) in a larger file."""
    span = span or (0, file_size(path))
    records = _records(path, span)
    if records is not None:
        saved = load_values(path, span, "meta")
        storages = [
            tensor.untyped_storage() for tensor in leaves(saved, torch.Tensor) if tensor.layout == torch.strided
        ]
        if all(records.get(getattr(one, "_checkpoint_offset", -1), -1) >= one.nbytes() for one in storages):
            return mapped(saved, torch.Tensor, partial(_in_file, path, span[0], {}))
    return _in_memory(path, span)


def load_values(path: Path, span: tuple[int, int], device: str = "cpu") -> Any:
    try:
        with io.FileIO(path) as stream, warnings.catch_warnings(action="ignore"):
            return torch.load(io.BufferedReader(_Window(stream, *span)), map_location=device, weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if needed:
            raise BadFileError(
                path,
                f"{path} holds more than tensors and plain values: loading it would run {needed[1]}",
                "only `weights_only=True` is used. If you trust the file, load it and save its state dict alone",
            ) from error
        raise BadFileError(path, f"{path} is damaged, cut short, or not a file of torch.save") from error


def _records(path: Path, span: tuple[int, int]) -> dict[int, int] | None:
    """Return the size of the zip record at each offset, or None if tensors cannot be read in place."""
    with io.FileIO(path) as stream:
        window = io.BufferedReader(_Window(stream, *span))
        if window.read(len(_ZIP_START)) != _ZIP_START:
            return None  # the format from before torch 1.6
        try:
            with zipfile.ZipFile(window) as archive:
                sizes = {}
                for record in archive.infolist():
                    swapped = record.filename.endswith("/byteorder") and archive.read(record) != b"little"
                    if swapped or record.compress_type != zipfile.ZIP_STORED:
                        return None
                    window.seek(record.header_offset)
                    lengths = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
                    sizes[record.header_offset + _LOCAL_HEADER.size + sum(lengths)] = record.file_size
                return sizes
        except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError, EOFError, RuntimeError) as error:
            raise BadFileError(path, f"{path} is cut short or damaged: its list of contents cannot be read") from error


def _in_file(path: Path, start: int, seen: dict[object, StoredTensor], tensor: torch.Tensor) -> StoredTensor:
    if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise BadFileError(path, f"{path} holds a sparse or sharded tensor", "save whole, dense tensors")
    storage: Any = tensor.untyped_storage()
    offset = start + storage._checkpoint_offset + int(tensor.storage_offset()) * tensor.dtype.itemsize
    shape, strides = tuple(tensor.shape), None if tensor.is_contiguous() else tensor.stride()
    stored = InFile(shape=shape, dtype=tensor.dtype, file=path, offset=offset, strides=strides)
    return seen.setdefault((offset, shape, strides, tensor.dtype), stored) if tensor.numel() else stored


def _in_memory(path: Path, span: tuple[int, int]) -> Any:
    """Read a file that can only be loaded whole. One such file is held in memory at a time."""
    key = (path, span, path.stat().st_mtime_ns)
    saved = _latest(*key)[0]
    numbers = iter(range(len(_latest(*key)[1])))
    seen: dict[object, StoredTensor] = {}

    def stand_in(tensor: torch.Tensor) -> StoredTensor:
        number = next(numbers)
        shape = tuple(tensor.shape)
        stored = Computed(shape=shape, dtype=tensor.dtype, file=path, compute=lambda: _latest(*key)[1][number].detach())
        return seen.setdefault((tensor.data_ptr() or object(), shape, tensor.stride(), tensor.dtype), stored)

    return mapped(saved, torch.Tensor, stand_in)


@lru_cache(maxsize=1)
def _latest(path: Path, span: tuple[int, int], modified_ns: int) -> tuple[Any, list[torch.Tensor]]:
    saved = load_values(path, span)
    return saved, list(leaves(saved, torch.Tensor))


def check_crcs(path: Path) -> bool:
    """Check the CRC-32 of each record in the archive, which torch does not. Return False if it has none."""
    if not zipfile.is_zipfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(record.CRC for record in archive.infolist() if _STORAGE.fullmatch(record.filename)):
                return False  # torch can be told to leave them out
            records = archive.infolist()
        with ThreadPoolExecutor(_CHECKERS) as pool:
            shares = (records[first::_CHECKERS] for first in range(_CHECKERS))
            damaged = next(filter(None, pool.map(partial(_first_damaged, path), shares)), None)
    except (zipfile.BadZipFile, zlib.error, ValueError, NotImplementedError, EOFError, RuntimeError) as error:
        raise BadFileError(path, f"{path} is damaged: {error}") from error
    if damaged:
        raise BadFileError(path, f"{path} is damaged: its record {damaged} fails its CRC-32")
    return True


def _first_damaged(path: Path, records: list[zipfile.ZipInfo]) -> str | None:
    with zipfile.ZipFile(path) as archive:
        for record in records:
            try:
                with archive.open(record) as stream:
                    while stream.read(_CHECKED_BYTES):
                        pass
            except zipfile.BadZipFile:
                return record.filename
    return None


def write_torch_file(path: Path, value: Any, *, advance: Callable[[int], None] | None = None) -> None:
    """Write `value` as `torch.save` would. Its `StoredTensor`s are streamed, and never all in memory."""
    tensors = list(leaves(value, StoredTensor))  # torch numbers storages in this order
    outline = _outline(value, path.with_name(f"{path.name}.outline"))
    with path.open("wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, content in outline.items():
            with archive.open(_aligned(name, stream), "w", force_zip64=True) as out:
                out.write(content)
                if not (storage := _STORAGE.fullmatch(name)):
                    continue
                for part in tensors[int(storage[1])].parts():
                    out.write(raw_bytes(part))
                    write_behind(stream, part.nbytes)
                    if advance:
                        advance(part.nbytes)


def _outline(value: Any, scratch: Path) -> dict[str, bytes]:
    """Return the zip records that `torch.save` would write, with storages left empty."""
    blank = mapped(value, StoredTensor, lambda one: torch.empty(one.shape, dtype=one.dtype, device="cpu"))
    try:
        with torch.serialization.skip_data():  # the blank tensors are never touched, so they take no memory
            torch.save(blank, scratch)
    except RuntimeError as error:  # all that torch tells of a failed write
        raise OSError(errno.EIO, "the disk is full, or refuses the file") from error
    with zipfile.ZipFile(scratch) as archive:
        # `.format_version` would promise torch's own spacing of records.
        names = [name for name in archive.namelist() if not name.endswith("/.format_version")]
        records = {name: b"" if _STORAGE.fullmatch(name) else archive.read(name) for name in names}
    scratch.unlink()
    return records


def _aligned(name: str, stream: IO[bytes]) -> zipfile.ZipInfo:
    field = struct.Struct("<2sH")
    padding = -(stream.tell() + _LOCAL_HEADER.size + len(name.encode()) + field.size + _ZIP64_FIELD_BYTES) % _ALIGNMENT
    record = zipfile.ZipInfo(name)
    record.extra = field.pack(b"FB", padding) + bytes(padding)
    return record


def leaves(value: Any, kind: type) -> Iterator[Any]:
    """Yield the objects of `kind` inside nested dicts, lists and tuples."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(inner, kind)


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Return a copy in which `change` has replaced each of `leaves(value, kind)`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        return {key: mapped(inner, kind, change) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(inner, kind, change) for inner in value)
    return value
