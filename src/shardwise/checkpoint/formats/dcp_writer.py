"""Does one rank's part in writing a distributed checkpoint (DCP), with torch's own planner and writer.

The steps of `dcp.save` are taken one by one, so that a rank copies only what it will write, and hashes it on the way
to the disk. Tried on torch 2.13.
"""

import copy
import hashlib
import io
import math
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from shardwise.checkpoint.store.atomic import write_behind
from shardwise.checkpoint.store.manifest import FileEntry, check_file
from shardwise.spec.errors import InputError

Offer = list[tuple[MetadataIndex, int]]  # the pieces that a rank holds, with their bytes


@dataclass
class Written:
    """This record tells rank 0 what a rank wrote, for the metadata and the manifest."""

    items: list[WriteItem]
    results: list[Any]
    files: dict[str, FileEntry]


class RankWriter(DefaultSavePlanner):
    """A rank writer chooses, captures and writes this rank's pieces of a flat state dict."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.set_up_planner(state)
        self._items = [item for item in self.create_local_plan().items if not _is_empty_piece(item)]
        self._data: dict[MetadataIndex, Any] = {}
        for key, value in state.items():
            if not torch.is_tensor(value):
                _check_loadable(key, value)
            elif value.is_meta:
                raise InputError(f"{key} is on the meta device, and has no values to save", "load the weights first")

    def offer(self) -> Offer:
        return [(item.index, _bytes_of(item)) for item in self._items]

    def choose(self, offers: Sequence[Offer], rank: int) -> None:
        """Choose this rank's pieces by greedy load balancing.

        A piece that several ranks hold goes to the one with least to write. Plain values are the first rank's.
        """
        holders: dict[MetadataIndex, tuple[int, list[int]]] = {}
        for holder, offer in enumerate(offers):
            for index, size in offer:
                holders.setdefault(index, (size, []))[1].append(holder)
        loads = [0] * len(offers)
        mine = set()
        for index, (size, ranks) in sorted(holders.items(), key=lambda entry: (len(entry[1][1]), -entry[1][0])):
            writer = min(ranks, key=loads.__getitem__) if size else ranks[0]
            loads[writer] += size
            if writer == rank:
                mine.add(index)
        self._items = [item for item in self._items if item.index in mine]

    def capture(self, buffers: dict[MetadataIndex, torch.Tensor] | None) -> None:
        """Take hold of the values. With `buffers`, which are reused from save to save, training may then go on.

        They are pageable. torch rounds pinned blocks up to a power of two, and those cannot be swapped out.
        """
        for item in self._items:
            value = self.state_dict[item.index.fqn]
            if not torch.is_tensor(value):
                self._data[item.index] = copy.deepcopy(value)
                continue
            with torch.no_grad():
                held = self._data[item.index] = super().lookup_object(item.index).detach()
            if buffers is not None:
                buffer = buffers.get(item.index)
                if buffer is None or (buffer.shape, buffer.dtype) != (held.shape, held.dtype):
                    buffer = torch.empty(held.shape, dtype=held.dtype, device="cpu")
                self._data[item.index] = buffers[item.index] = buffer.copy_(held)
        self.state_dict = {}

    def lookup_object(self, index: MetadataIndex) -> Any:
        value = self._data[index]
        return value.contiguous() if torch.is_tensor(value) else value

    def write(self, draft: Path, rank: int) -> Written:
        """Write this rank's file, flush it, and read it back."""
        writer, files = _writer(draft)
        plan = writer.prepare_global_plan([SavePlan(self._items)] * (rank + 1))[rank]
        results = writer.write_data(plan, self).wait() if self._items else []
        for name, entry in files.entries.items():
            check_file(draft / name, entry, checksums=True)
        return Written(self._items, results, files.entries)


def write_metadata(draft: Path, parts: Sequence[Written]) -> None:
    """Write `.metadata`, or raise ValueError unless the ranks' pieces tile every tensor."""
    planner = DefaultSavePlanner(flatten_state_dict=False)
    _, metadata = planner.create_global_plan([SavePlan(part.items) for part in parts])
    writer, _ = _writer(draft)
    writer.storage_meta = lambda: None  # type: ignore[method-assign]  # it would record the draft's path
    writer.finish(metadata, [part.results for part in parts])


def _writer(draft: Path) -> tuple[FileSystemWriter, "_HashedFiles"]:
    writer = FileSystemWriter(draft, per_thread_copy_ahead=0)  # copying ahead would use CUDA from our thread
    files = writer.fs = _HashedFiles()
    return writer, files


class _HashedFiles(FileSystem):
    def __init__(self) -> None:
        self.entries: dict[str, FileEntry] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        stream = _HashedStream(path)
        try:
            with stream:
                yield stream
        except RuntimeError:  # torch.save hides a full disk behind an error of its own
            if stream.error is None:
                raise
        if stream.error is not None:
            raise stream.error
        self.entries[Path(path).name] = FileEntry(bytes=stream.count, sha256=stream.sha256.hexdigest())


class _HashedStream(io.FileIO):
    """A hashed stream hashes what it writes. It is unbuffered, so that the system has it all when torch calls fsync."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "wb")
        self.sha256 = hashlib.sha256()
        self.count = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
            raise
        if len(whole) > io.DEFAULT_BUFFER_SIZE:
            write_behind(self, len(whole))
        self.sha256.update(whole)
        self.count += len(whole)
        return len(whole)


def _bytes_of(item: WriteItem) -> int:
    data = item.tensor_data
    return math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0


def _is_empty_piece(item: WriteItem) -> bool:
    """Say whether this is an empty shard, of a tensor with fewer rows than there are ranks."""
    return item.tensor_data is not None and not _bytes_of(item) and math.prod(item.tensor_data.size) > 0


def _check_loadable(key: str, value: Any) -> None:
    """Refuse now what could not be loaded on the day that it is needed."""
    if _is_plain(value):
        return
    try:
        stream = io.BytesIO()
        torch.save(value, stream)
        stream.seek(0)
        torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InputError(
            f"{key.removeprefix('shardwise.')} holds an object that `weights_only=True` would refuse to load",
            "use tensors, numbers, strings, lists, tuples and dicts: an object's `state_dict()`, an array's `tolist()`",
        ) from error


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, Mapping) else value))
    return value is None or type(value) in (bool, float, str) or (type(value) is int and value.bit_length() < 64)
