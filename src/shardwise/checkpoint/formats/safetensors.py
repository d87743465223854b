"""Reads and writes one safetensors file: eight bytes of length, a JSON header, then the tensors' bytes end to end.

The safetensors library is not used: it gives no offsets, and writes only tensors that are all in memory.
"""

import json
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import msgspec
import torch

from shardwise.checkpoint.errors import BadFileError, file_size
from shardwise.checkpoint.store.atomic import write_behind
from shardwise.checkpoint.tensors import InFile, StoredTensor, dtype_name, raw_bytes
from shardwise.spec.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_LENGTH_BYTES = 8
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Return a file's tensors from its header, which must account for every byte.

    A tied tensor's other names, recorded as `safetensors.torch.save_model` does, give the same object.
    """
    size = file_size(path)
    entries, metadata, start = _header(path, size)
    tensors: dict[str, StoredTensor] = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise BadFileError(path, f"{path} holds {name} in the unknown dtype {entry.dtype!r}")
        dtype = _DTYPES[entry.dtype]
        if entry.data_offsets != (end, end + math.prod(entry.shape) * dtype.itemsize):
            raise BadFileError(path, f"{path} is damaged: the place of {name} does not fit its shape and neighbours")
        tensors[name] = InFile(shape=entry.shape, dtype=dtype, file=path, offset=start + end)
        end = entry.data_offsets[1]
    if size != start + end:
        state = "is cut short" if size < start + end else "is too long"
        raise BadFileError(path, f"{path} {state}: it has {size:,} bytes, and its header describes {start + end:,}")
    return tensors | {
        alias: tensors[name] for alias, name in metadata.items() if name in tensors and alias not in tensors
    }


def _header(path: Path, size: int) -> tuple[dict[str, _HeaderEntry], dict[str, str], int]:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > MAX_HEADER_BYTES:
            raise BadFileError(path, f"{path} is not a safetensors file")
        if _LENGTH_BYTES + length > size:
            raise BadFileError(path, f"{path} is cut short: it has {size:,} bytes, and ends inside its header")
        text = stream.read(length)
    try:
        header = msgspec.json.decode(text, type=dict)
        metadata = msgspec.convert(header.pop("__metadata__", None) or {}, dict[str, str])
        return msgspec.convert(header, dict[str, _HeaderEntry]), metadata, _LENGTH_BYTES + length
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise BadFileError(path, f"{path} has a damaged header: {error}") from error


def write_safetensors(
    path: Path,
    tensors: Mapping[str, StoredTensor],
    metadata: Mapping[str, str] | None = None,
    *,
    advance: Callable[[int], None] | None = None,
    will_flush: bool = True,
) -> None:
    """Stream `tensors` into a new file. `advance` is told of the bytes written."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # widest first, so that all are aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _CODES:
            raise InputError(f"safetensors cannot hold {name}, which is {dtype_name(tensor.dtype)}", "cast it first")
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with path.open("wb") as stream, ThreadPoolExecutor(1) as writer:

        def write(data: bytes | memoryview) -> None:
            count = stream.write(data)
            if will_flush:
                write_behind(stream, count)

        writing = writer.submit(write, len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            for part in tensors[name].parts():  # each is read while the one before is written
                writing.result()
                writing = writer.submit(write, raw_bytes(part))
                if advance:
                    advance(part.nbytes)
        writing.result()
