"""Gives every weight a source. What cannot be streamed as it is stored is written once into a cache folder."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import transformers
from filelock import FileLock

from shardwise import __version__
from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.lora.experts import MergedExperts
from shardwise.checkpoint.lora.factors import MergedMatrix
from shardwise.checkpoint.store.atomic import leftovers, staged
from shardwise.checkpoint.tensors import Cast, StoredTensor, raw_bytes
from shardwise.console import progress, say
from shardwise.inference.offload.files import Extent, WeightFile, round_up
from shardwise.inference.offload.weight import PHASE_BYTES, SourcedWeight, WeightOrigin
from shardwise.spec.errors import InputError
from shardwise.spec.paths import cache_folder
from shardwise.spec.units import format_bytes

_FORMAT = 1  # tensors end to end, each padded to PHASE_BYTES; a folder's name stands for their list
_FILE, _LOCK = "weights", "lock"


def cache_for(weights: Weights, *facts: object) -> Path:
    """Return the cache folder for what is made from `weights`, keyed by their files and configs, and by `facts`."""
    stamps = [_stamp(file) for file in weights.files]
    configs = json.dumps([weights.config, weights.merged_adapter])  # in order, since the first pattern wins
    makers = __version__, transformers.__version__  # one merges adapters, and the other fuses experts
    return _root() / _digest(_FORMAT, stamps, configs, makers, facts)


def clear_leftovers() -> None:
    """Remove the drafts of conversions that were killed. A live one holds its folder's lock, and is left alone."""
    for folder in _root().glob("*/"):
        with suppress(OSError):  # the lock is taken, or the folder is another user's
            if leftovers(folder):
                with FileLock(folder / _LOCK, blocking=False):
                    for draft in leftovers(folder):
                        shutil.rmtree(draft)


def _root() -> Path:
    return cache_folder() / "converted"


def _stamp(file: Path) -> tuple[object, ...]:
    status = file.stat()  # a copy can keep the size and the time of modification, but not the time of change
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def with_extents(stored: Mapping[str, StoredTensor], dtypes: Mapping[str, torch.dtype]) -> dict[str, SourcedWeight]:
    """Return each tensor as a `SourcedWeight`. Tied names share one."""
    open_file = cache(WeightFile)
    made: dict[tuple[int, torch.dtype], SourcedWeight] = {}
    for name, tensor in stored.items():
        where = tensor.location
        source: WeightOrigin = (
            Extent(open_file(where.file), where.offset, tensor.shape, tensor.dtype) if where else tensor
        )
        if isinstance(source, MergedMatrix | MergedExperts):  # it is more exact than its base's type could hold
            source = Cast(source, dtypes[name])
        made.setdefault((id(tensor), dtypes[name]), SourcedWeight(source, tensor.shape, dtypes[name]))
    return {name: made[id(tensor), dtypes[name]] for name, tensor in stored.items()}


def converted(
    weights: Mapping[str, SourcedWeight], wanted: Callable[[str], bool], folder: Path
) -> dict[str, SourcedWeight]:
    """Return `weights` with every wanted one in a file. Each block has its own, so another budget reuses them."""
    groups: dict[str, dict[str, SourcedWeight]] = defaultdict(dict)
    seen: set[int] = set()
    for name, weight in weights.items():
        if wanted(name) and not isinstance(weight.source, Extent) and weight.size_bytes and id(weight) not in seen:
            seen.add(id(weight))
            groups[_block_of(name)][name] = weight
    if not groups:
        return dict(weights)
    homes = {folder / f"{block}-{_digest(_listing(group))}": group for block, group in groups.items()}
    missing = {home: group for home, group in homes.items() if not _is_whole(home, group)}
    if missing:
        _write(missing, folder)
    total = format_bytes(sum(map(_stored_bytes, homes.values())))
    say(f"{total} of weights cannot be streamed as stored, so a converted copy is kept in {folder}")
    moved: dict[int, SourcedWeight] = {}
    for home, group in homes.items():
        file, offset = WeightFile(home / _FILE), 0
        for weight in group.values():
            extent = Extent(file, offset, weight.shape, _stored_dtype(weight))
            moved[id(weight)], offset = weight._replace(source=extent), round_up(extent.stop, PHASE_BYTES)
    return {name: moved.get(id(weight), weight) for name, weight in weights.items()}


def _write(homes: Mapping[Path, Mapping[str, SourcedWeight]], folder: Path) -> None:
    size_bytes = sum(map(_stored_bytes, homes.values()))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}", "set SHARDWISE_HOME to another folder") from error
    if size_bytes > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"converting the weights takes {format_bytes(size_bytes)} in {folder}, where {format_bytes(free)} is free",
            "free some space, or set SHARDWISE_HOME to a folder on another disk",
        )
    with progress("Converting weights, once", size_bytes, unit="bytes") as bar, FileLock(folder / _LOCK):
        for home, group in homes.items():
            if _is_whole(home, group):  # another process was first
                continue
            shutil.rmtree(home, ignore_errors=True)
            with staged(home) as draft, (draft / _FILE).open("wb") as stream:
                for weight in group.values():
                    for part in _parts(weight):
                        bar.advance(stream.write(raw_bytes(part)))
                    stream.write(bytes(-stream.tell() % PHASE_BYTES))


def _parts(weight: SourcedWeight) -> Iterator[torch.Tensor]:
    if isinstance(weight.source, torch.Tensor):
        return iter([weight.source.contiguous()])
    assert isinstance(weight.source, StoredTensor)
    return weight.source.parts()


def _is_whole(home: Path, group: Mapping[str, SourcedWeight]) -> bool:
    return (home / _FILE).is_file() and (home / _FILE).stat().st_size == _stored_bytes(group)


def _stored_dtype(weight: SourcedWeight) -> torch.dtype:
    return weight.source.dtype


def _stored_bytes(group: Mapping[str, SourcedWeight]) -> int:
    sizes = (weight.size_bytes // weight.dtype.itemsize * _stored_dtype(weight).itemsize for weight in group.values())
    return sum(round_up(size, PHASE_BYTES) for size in sizes)


def _listing(group: Mapping[str, SourcedWeight]) -> list[object]:
    return [(name, weight.shape, _stored_dtype(weight)) for name, weight in group.items()]


def _block_of(name: str) -> str:
    """Return the block that holds a tensor, as `model.layers.3`, or its own name if it lies outside the blocks."""
    parts = name.split(".")
    return ".".join(parts[: next((at + 1 for at, part in enumerate(parts) if part.isdecimal()), len(parts))])


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
