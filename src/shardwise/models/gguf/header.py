"""Reads the header of a GGUF file from a stream of bytes.

The `gguf` package needs numpy, maps the whole file, and takes seconds over a vocabulary. This skips the vocabulary.
"""

import math
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwise.spec.errors import InputError, shown
from shardwise.spec.files import refuse_lfs_pointer
from shardwise.spec.gguf import GGML_TYPES, GgufTensor
from shardwise.spec.limits import MAX_BYTES, MAX_LAYERS
from shardwise.spec.units import MiB, format_bytes

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 * MiB  # real ones have under 20
MAX_ENTRIES = 50_000  # keys, or tensors
MAX_ITEMS = 2**21  # of an array
_KEPT = MAX_LAYERS  # longer arrays and strings are the tokenizer's, and are skipped
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TYPE_NAMES = {kind.id: name for name, kind in GGML_TYPES.items()}
_LENGTH = struct.Struct("<Q")
# One match walks a run of strings of under 64 bytes, several times as fast as a loop.
_RUN = 64
_SHORT_STRINGS = re.compile(rb"(?s)(?:%b){%d}+" % (b"|".join(rb"\x%02x\0{7}.{%d}" % (n, n) for n in range(64)), _RUN))
_AGAIN = "download the file again"


class SkippedArray(NamedTuple):
    length: int


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]
    missing_bytes: int  # of the tensors' data, in a file that is cut short


def read_header(chunks: Iterator[bytes], file_bytes: int, origin: str) -> GgufHeader:
    """Read the header of a file of `file_bytes`, and take no more chunks than that needs."""
    cursor = _Cursor(chunks, file_bytes, origin)
    _check_start(cursor)
    tensors, keys = cursor.count("tensors", MAX_ENTRIES), cursor.count("keys", MAX_ENTRIES)
    metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(keys)}
    table = sorted(_entry(cursor) for _ in range(tensors))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise cursor.damaged(f"its alignment is {shown(alignment)}")
    data_bytes = file_bytes - -(-cursor.at // alignment) * alignment
    sized, end = [], 0
    for (offset, tensor), following in zip(table, [*table[1:], None], strict=False):
        if offset < end:
            raise cursor.damaged(f"the data of {shown(tensor.name)} overlaps another tensor's")
        # A type that is newer than this table takes the room before the next tensor.
        size = tensor.size_bytes or max((following[0] if following else data_bytes) - offset, 0)
        sized.append(tensor._replace(size_bytes=size))
        end = offset + size
    return GgufHeader(metadata, [_in_layer(tensor) for tensor in sized], max(end - max(data_bytes, 0), 0))


class _Cursor:
    def __init__(self, chunks: Iterator[bytes], file_bytes: int, origin: str) -> None:
        self.chunks = chunks
        self.file_bytes = file_bytes
        self.origin = origin
        self.data = bytearray()
        self.at = 0

    def reach(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header runs past {format_bytes(MAX_HEADER_BYTES)}")
        while len(self.data) < end:
            if end > self.file_bytes or not (chunk := next(self.chunks, b"")):
                cause = f"{self.origin} is cut short: it ends within its header, after {self.file_bytes:,} bytes"
                raise InputError(cause, _AGAIN)
            self.data += chunk

    def skip(self, size: int) -> int:
        """Move on by `size` bytes, and return where they begin."""
        self.reach(self.at + size)
        self.at += size
        return self.at - size

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.data, self.skip(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, what: str, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return int(count)

    def text(self) -> str:
        size = self.number("Q")
        start = self.skip(size)
        return self.data[start : start + min(size, _KEPT)].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.number(self._code(kind))
        kind, count = self.number("I"), self.count("items in an array", MAX_ITEMS)
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= _KEPT:
            return self.numbers(self._code(kind), count)
        else:
            self.skip(count * struct.calcsize(self._code(kind)))
        return SkippedArray(count)

    def _skip_strings(self, count: int) -> None:
        data, at, last, length_at = self.data, self.at, -1, _LENGTH.unpack_from
        for left in range(count, 0, -_RUN):
            if left >= _RUN and at <= last and (run := _SHORT_STRINGS.match(data, at)):
                at = run.end()
                continue
            for _ in range(min(left, _RUN)):
                if at > last:
                    self.reach(at + 8)
                    last = len(data) - 8
                at += 8 + length_at(data, at)[0]
        self.skip(at - self.at)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"a value has the unknown type {kind}")
        return _NUMBERS[kind]

    def damaged(self, fault: str) -> InputError:
        return InputError(f"{self.origin} is damaged: {fault}", _AGAIN)


def _check_start(cursor: _Cursor) -> None:
    cursor.skip(len(MAGIC))
    refuse_lfs_pointer(cursor.origin, bytes(cursor.data[:64]), "model")
    if not cursor.data.startswith(MAGIC):
        raise InputError(f"{cursor.origin} is not a GGUF file: it begins with {bytes(cursor.data[:12])!r}", _AGAIN)
    if (version := cursor.number("I")) not in (2, 3):
        kind = "is big-endian" if version and not version & 0xFFFF else f"has version {version} of GGUF"
        raise InputError(f"{cursor.origin} {kind}", "give a little-endian file of version 2 or 3")


def _entry(cursor: _Cursor) -> tuple[int, GgufTensor]:
    name, rank = cursor.text(), cursor.number("I")
    if not 1 <= rank <= 4:
        raise cursor.damaged(f"{shown(name)} has {rank:,} dimensions")
    shape, number, offset = cursor.numbers("Q", rank), cursor.number("I"), cursor.number("Q")
    weights, kind = math.prod(shape), GGML_TYPES.get(_TYPE_NAMES.get(number, ""))
    if not 0 < weights < MAX_BYTES // MAX_ENTRIES or offset > MAX_BYTES or (kind and shape[0] % kind.block):
        raise cursor.damaged(f"{shown(name)} has the shape {shape} at offset {offset:,}")
    size = kind.size_bytes(weights) if kind else 0
    return offset, GgufTensor(name, 0, shape[0], weights, _TYPE_NAMES.get(number, f"type {number}"), size)


def _in_layer(tensor: GgufTensor) -> GgufTensor:
    """Split the layer's number off a name such as `blk.3.attn_q.weight`."""
    prefix, number, name = [*tensor.name.split(".", 2), "", ""][:3]
    if prefix == "blk" and number.isascii() and number.isdecimal() and len(number) < 9:
        return tensor._replace(name=name, layer=int(number))
    return tensor._replace(layer=None)
