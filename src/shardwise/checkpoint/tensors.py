"""Defines lazy tensors, which stay in their files until some region of them is asked for.

Every format comes down to these few classes, so that loading, re-sharding and converting are written once. Files are
read into small buffers and never mapped: memory stays bounded, and a file cut under us is an error, not a SIGBUS.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from itertools import cycle, product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise.checkpoint.errors import BadFileError
from shardwise.spec.errors import InputError

BUFFER_BYTES = 8 * 2**20  # large enough to hide the cost of a call, small enough to stay in the CPU's cache

Index = tuple[int, ...]


class Location(NamedTuple):
    """A location says where a tensor's bytes lie, in row-major order."""

    file: Path
    offset: int


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredTensor(ABC):
    shape: Index
    dtype: torch.dtype
    file: Path  # the one to name in messages

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def location(self) -> Location | None:
        """Return where the tensor lies, or None unless it lies in one file just as it would in memory."""
        return None

    def read(self, region: Sequence[slice] = (), dtype: torch.dtype | None = None) -> torch.Tensor:
        """Read into a new CPU tensor. `region` slices the leading dimensions, with steps of one."""
        slices = [*region, *[slice(None)] * (len(self.shape) - len(region))]
        ranges = [range(*part.indices(size)) for part, size in zip(slices, self.shape, strict=True)]
        if any(part.step != 1 for part in ranges):
            raise ValueError(f"a region has steps of one, not {region}")
        out = torch.empty([len(part) for part in ranges], dtype=dtype or self.dtype, device="cpu")
        self.read_into(out, [part.start for part in ranges])
        return out

    def read_into(self, out: torch.Tensor, start: Sequence[int] = ()) -> None:
        """Copy the region that begins at `start` and has the shape of `out`, to its dtype and device."""
        corner = (*start, *[0] * (len(self.shape) - len(start)))
        if out.ndim != len(self.shape):
            raise ValueError(f"cannot read a tensor of shape {self.shape} into one of shape {tuple(out.shape)}")
        if not out.numel():
            return
        if any(at < 0 or at + size > whole for at, size, whole in zip(corner, out.shape, self.shape, strict=True)):
            raise ValueError(f"{tuple(out.shape)} at {corner} is outside a tensor of shape {self.shape}")
        self._read_into(out.detach(), corner)

    def fill(self, target: torch.Tensor) -> None:
        """Load `target`, which has this shape. Of a DTensor, only this rank's shard is read."""
        if tuple(target.shape) != self.shape:
            raise ValueError(f"cannot fill a tensor of shape {tuple(target.shape)} from one of shape {self.shape}")
        for piece, start in local_pieces(target):
            self.read_into(piece, start)

    def parts(self) -> Iterator[torch.Tensor]:
        """Yield the tensor in row-major parts, double-buffered: a part stays valid while the next one is read."""
        count = min(self.nbytes, BUFFER_BYTES) // self.dtype.itemsize
        buffers = [torch.empty(count, dtype=self.dtype, device="cpu") for _ in range(2)]
        for buffer, (start, shape) in zip(cycle(buffers), tiles(self.shape, count)):
            part = buffer[: math.prod(shape)].view(shape)
            self.read_into(part, start)
            yield part

    @abstractmethod
    def _read_into(self, out: torch.Tensor, start: Index) -> None: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class InFile(StoredTensor):
    offset: int
    strides: Index | None = None  # in elements; None is row-major

    @property
    def location(self) -> Location | None:
        return Location(self.file, self.offset) if self.strides is None else None

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        strides = self.strides or tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        try:
            with FileIO(self.file) as stream:
                self._gather(stream, out, sum(at * step for at, step in zip(start, strides, strict=True)), strides)
        except OSError as error:
            raise BadFileError(self.file, f"cannot read {self.file}: {error.strerror}") from error

    def _gather(self, stream: FileIO, out: torch.Tensor, first: int, strides: Index) -> None:
        reach = [(size - 1) * step for size, step in zip(out.shape, strides, strict=True)]
        span = 1 + sum(reach)
        as_stored = self.strides is None and span == out.numel() and out.dtype == self.dtype
        if as_stored and out.is_cpu and out.is_contiguous():
            self._pull(stream, out, first)
        elif span * self.dtype.itemsize <= BUFFER_BYTES:
            buffer = torch.empty(span, dtype=self.dtype, device="cpu")
            self._pull(stream, buffer, first)
            out.copy_(buffer.as_strided(out.shape, strides))
        else:
            dim = reach.index(max(reach))
            half = out.shape[dim] // 2
            self._gather(stream, out.narrow(dim, 0, half), first, strides)
            self._gather(stream, out.narrow(dim, half, out.shape[dim] - half), first + half * strides[dim], strides)

    def _pull(self, stream: FileIO, out: torch.Tensor, first: int) -> None:
        stream.seek(self.offset + first * self.dtype.itemsize)
        rest = raw_bytes(out)
        while rest:
            count = stream.readinto(rest)
            if not count:
                raise BadFileError(self.file, f"{self.file} is cut short: it ends inside a tensor")
            rest = rest[count:]


@dataclass(frozen=True, eq=False, kw_only=True)
class Joined(StoredTensor):
    """A joined tensor is tiled by pieces: ranks' shards, or experts that a model fuses. A piece may lack leading 1s."""

    pieces: tuple[tuple[Index, StoredTensor], ...]  # each with its corner

    @property
    def location(self) -> Location | None:
        return self.pieces[0][1].location if len(self.pieces) == 1 else None

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        for corner, piece in self.pieces:
            lacking = len(corner) - len(piece.shape)
            shape = (*[1] * lacking, *piece.shape)
            low = [max(pair) for pair in zip(start, corner, strict=True)]
            high = [min(a + m, b + n) for a, m, b, n in zip(start, out.shape, corner, shape, strict=True)]
            if all(a < b for a, b in zip(low, high, strict=True)):
                part = out[tuple(slice(a - at, b - at) for a, b, at in zip(low, high, start, strict=True))]
                inside = [a - at for a, at in zip(low, corner, strict=True)]
                piece.read_into(part[(0,) * lacking], inside[lacking:])


@dataclass(frozen=True, eq=False, kw_only=True)
class Deferred(StoredTensor):
    """A deferred tensor looks up its place in its file on first use."""

    find: Callable[[], StoredTensor]

    @cached_property
    def _found(self) -> StoredTensor:
        found = self.find()
        if found.shape != self.shape:
            raise BadFileError(self.file, f"{self.file} holds a tensor of shape {found.shape}, not {self.shape}")
        return found

    @property
    def location(self) -> Location | None:
        return self._found.location if self._found.dtype == self.dtype else None

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        self._found.read_into(out, start)


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(StoredTensor):
    """A computed tensor comes from a function, so it can only be made whole."""

    compute: Callable[[], torch.Tensor]

    def parts(self) -> Iterator[torch.Tensor]:
        yield self.compute().to(self.dtype).contiguous()

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        out.copy_(self.compute()[tuple(slice(at, at + size) for at, size in zip(start, out.shape, strict=True))])


@dataclass(frozen=True, eq=False, init=False)
class Cast(StoredTensor):
    """A cast gives `source` in another floating-point dtype. Integers, such as positions and masks, are not cast."""

    source: StoredTensor

    def __init__(self, source: StoredTensor, dtype: torch.dtype) -> None:
        super().__init__(
            shape=source.shape, dtype=dtype if source.dtype.is_floating_point else source.dtype, file=source.file
        )
        object.__setattr__(self, "source", source)

    @property
    def location(self) -> Location | None:
        return self.source.location if self.dtype == self.source.dtype else None

    def parts(self) -> Iterator[torch.Tensor]:
        if self.dtype.itemsize > self.source.dtype.itemsize:  # a computed source need not round to its own type first
            yield from super().parts()
            return
        narrower = self.dtype == torch.float16 != self.source.dtype
        for part in self.source.parts():
            cast = part.to(self.dtype)
            if narrower and _has_infinity(cast) and not torch.equal(cast.isinf(), part.isinf()):
                raise InputError(
                    f"a tensor in {self.file} has values beyond 65,504, which fp16 cannot hold", "use bf16 or fp32"
                )
            yield cast

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        if self.dtype in (out.dtype, self.source.dtype):
            self.source.read_into(out, start)
        else:  # rounds twice, as reading a cast file would
            rounded = torch.empty(out.shape, dtype=self.dtype, device="cpu")
            self.source.read_into(rounded, start)
            out.copy_(rounded)


def like(tensor: StoredTensor) -> dict[str, Any]:
    """Return the fields with which another stored tensor takes this one's place."""
    return {"shape": tensor.shape, "dtype": tensor.dtype, "file": tensor.file}


def _has_infinity(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel()) and not all(math.isfinite(end) for end in tensor.aminmax())


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, without a copy."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def tiles(shape: Index, most: int) -> Iterator[tuple[Index, Index]]:
    """Yield the corner and shape of each tile of at most `most` elements, in row-major order."""
    if math.prod(shape) <= most:
        yield (0,) * len(shape), shape
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= most)
    tail = shape[dim + 1 :]
    rows = most // math.prod(tail)
    for *lead, row in product(*map(range, shape[:dim]), range(0, shape[dim], rows)):
        yield (*lead, row, *[0] * len(tail)), (*[1] * dim, min(rows, shape[dim] - row), *tail)


def local_pieces(tensor: Any) -> list[tuple[torch.Tensor, Index]]:
    """Return the pieces that this rank holds of a tensor, each with its corner in the whole."""
    if not hasattr(tensor, "__create_chunk_list__"):  # how a DTensor describes itself to torch's checkpoints
        return [(tensor, (0,) * tensor.ndim)]
    from torch.distributed.checkpoint.metadata import MetadataIndex  # slow to import, and only ranks need it

    corners = [chunk.offsets for chunk in tensor.__create_chunk_list__()]
    with torch.no_grad():
        return [(tensor.__get_tensor_shard__(MetadataIndex("", corner)), tuple(corner)) for corner in corners]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
