"""Reads a folder of torch's distributed checkpoints (DCP), without torch's reader.

torch unpickles `.metadata` and plain values with no restriction. Here `.metadata` may name only the few classes that
belong in it, and gets inert stand-ins for them, so nothing of the file's choosing runs. Tried on torch 2.13.
"""

import io
import math
import pickle
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.errors import BadFileError, file_size, inside
from shardwise.checkpoint.formats.torch_save import load_values, read_torch_file
from shardwise.checkpoint.tensors import Deferred, Joined, StoredTensor

METADATA = ".metadata"
_INERT_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem", "pathlib")


class _Inert:
    """An inert stand-in keeps what a pickle hands it, and does nothing with it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.removesuffix("._local") in _INERT_MODULES or (module, name) == ("torch.serialization", "_get_layout"):
            return type("Inert", (_Inert,), {})
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        raise pickle.UnpicklingError(f"loading it would run {module}.{name}")


@dataclass
class DcpFolder:
    """A DCP folder lists a distributed checkpoint's tensors and plain values under their dotted keys."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    values: dict[str, tuple[Path, tuple[int, int]]] = field(default_factory=dict)  # each one's file and span
    ends: dict[Path, int] = field(default_factory=dict)  # how long each file must be

    def value(self, key: str) -> Any:
        return load_values(*self.values[key])

    def under(self, top: str) -> dict[str, StoredTensor]:
        return {key.removeprefix(f"{top}."): one for key, one in self.tensors.items() if key.startswith(f"{top}.")}

    def check_file(self, file: Path) -> None:
        if (size := file_size(file)) < self.ends[file]:
            raise BadFileError(file, f"{file} is cut short: it has {size:,} of {self.ends[file]:,} bytes")


def is_dcp(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob("*.distcp"))


def read_dcp(folder: Path) -> DcpFolder:
    path = folder / METADATA
    file_size(path)
    try:
        return _described(folder, _MetadataUnpickler(io.BytesIO(path.read_bytes())).load().state)
    except BadFileError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise BadFileError(path, f"{path} is not sound metadata of a distributed checkpoint: {error}") from error


def _described(folder: Path, metadata: dict[str, Any]) -> DcpFolder:
    found = DcpFolder()
    places = {}
    files: dict[str, Path] = {}
    for index, place in metadata["storage_data"].items():
        name, offset, length = (place.state[key] for key in ("relative_path", "offset", "length"))
        file = files.get(name) or files.setdefault(name, inside(folder / METADATA, name))
        places[index.state["fqn"], index.state.get("offset")] = (file, (offset, length))
        found.ends[file] = max(found.ends.get(file, 0), offset + length)
    for key, entry in metadata["state_dict_metadata"].items():
        if not entry.state:
            found.values[key] = places[key, None]
            continue
        shape, dtype = entry.state["size"], entry.state["properties"].state[0]
        pieces = []
        for corner, size in ((chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"]):
            file, span = places[key, corner]
            pieces.append(
                (corner, Deferred(shape=size, dtype=dtype, file=file, find=partial(read_torch_file, file, span)))
            )
        if sum(math.prod(piece.shape) for _, piece in pieces) != math.prod(shape):
            raise ValueError(f"the pieces of {key} do not make up the tensor")
        found.tensors[key] = Joined(shape=shape, dtype=dtype, file=pieces[0][1].file, pieces=tuple(pieces))
    return found
