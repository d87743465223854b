"""Records where each weight comes from, and reads it on demand, without prefetching."""

from typing import NamedTuple

import torch

from shardwise.checkpoint.tensors import StoredTensor, raw_bytes
from shardwise.inference.offload.files import Extent
from shardwise.spec.units import MiB

CAST_BYTES = 1 * MiB  # as stored, at a time: small enough to stay in a core's cache between the read and the cast
# transformers computes on mapped files, where a tensor may start anywhere, and MKL's float32 sums depend on that
# start. Copies keep the address modulo this, so that their results are the same to the bit.
PHASE_BYTES = 64

# The last has to be put together as it is read, as fused experts are.
WeightOrigin = Extent | torch.Tensor | StoredTensor


class SourcedWeight(NamedTuple):
    """A sourced weight pairs a source with the shape and dtype in which the model wants it."""

    source: WeightOrigin
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def load(self, device: torch.device) -> torch.Tensor:
        """Read the weight into a new tensor on `device`."""
        source = self.source
        if device.type == "cpu" and isinstance(source, Extent) and source.dtype == self.dtype and self.size_bytes:
            out = _empty_in_phase(self, source.offset % PHASE_BYTES)
        else:
            out = torch.empty(self.shape, dtype=self.dtype, device=device)
        self.read_into(out)
        return out

    def read_into(self, out: torch.Tensor) -> None:
        """Fill a contiguous tensor on any device, through a small buffer at most."""
        if isinstance(self.source, torch.Tensor):
            out.copy_(self.source)
        elif isinstance(self.source, Extent):
            _read_extent(self.source, out)
        else:
            self.source.read_into(out)

    def rows(self, start: int, stop: int) -> "SourcedWeight":
        assert isinstance(self.source, Extent | torch.Tensor)
        part = self.source.rows(start, stop) if isinstance(self.source, Extent) else self.source[start:stop]
        return SourcedWeight(part, tuple(part.shape), self.dtype)

    def gather(self, indices: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Look up rows as an embedding does, reading each distinct row once and no others."""
        if isinstance(self.source, torch.Tensor):
            return torch.embedding(self.source, indices.cpu()).to(device, self.dtype)
        assert isinstance(self.source, Extent)
        distinct, order = indices.cpu().unique(return_inverse=True)
        wanted = distinct.tolist()
        if wanted and not 0 <= wanted[0] <= wanted[-1] < self.shape[0]:
            raise IndexError(f"index out of range: the embedding has {self.shape[0]:,} rows")
        self.source.file.check()
        table = torch.empty((len(wanted), *self.shape[1:]), dtype=self.source.dtype)
        target, row_bytes = raw_bytes(table), self.source.rows(0, 1).stop - self.source.offset
        for at, row in enumerate(wanted):
            self.source.file.read(target[at * row_bytes : (at + 1) * row_bytes], self.source.offset + row * row_bytes)
        return torch.embedding(table.to(device, self.dtype), order.to(device))


def _empty_in_phase(weight: SourcedWeight, phase: int) -> torch.Tensor:
    if not phase:
        return torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    raw = torch.empty(weight.size_bytes + phase, dtype=torch.uint8, device="cpu")  # torch aligns to 64 bytes
    return torch.frombuffer(raw_bytes(raw), dtype=weight.dtype, offset=phase).view(weight.shape)


def _read_extent(extent: Extent, out: torch.Tensor) -> None:
    extent.file.check()
    if out.device.type == "cpu" and out.dtype == extent.dtype:
        extent.file.read(raw_bytes(out), extent.offset)
        return
    step = CAST_BYTES // extent.dtype.itemsize
    flat, buffer = out.view(-1), torch.empty(min(step, out.numel()), dtype=extent.dtype, device="cpu")
    for start in range(0, out.numel(), step):
        part = extent.elements(start, start + step)
        extent.file.read(raw_bytes(buffer[: part.count_elements]), part.offset)
        flat[start : start + step].copy_(buffer[: part.count_elements])
