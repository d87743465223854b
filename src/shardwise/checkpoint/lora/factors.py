"""Defines a matrix with its LoRA factors merged in, which is computed tile by tile as it is read."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise.checkpoint.tensors import Computed, Index, StoredTensor, like, tiles

_TILE_ELEMENTS = 2**21


class Factors(NamedTuple):
    """These factors add scale × left × right to a matrix."""

    left: StoredTensor  # (out, rank)
    right: StoredTensor  # (rank, in)
    scale: float
    transposed: bool  # the matrix is (in, out), as in embeddings and GPT-2


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedMatrix(StoredTensor):
    """A merged weight reads as base + scale × left × right, summed in fp32 and rounded once, to the reader's type."""

    base: StoredTensor
    factors: Factors
    magnitude: StoredTensor | None  # DoRA's

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        left, right = self.factors.left.read(dtype=torch.float32), self.factors.right.read(dtype=torch.float32)
        if self.factors.transposed:
            left, right = right.T, left.T

        base = self.base.read() if isinstance(self.base, Computed) else None  # it can only be made whole

        def summed(corner: Index, shape: Index) -> torch.Tensor:
            rows, columns = (slice(at, at + size) for at, size in zip(corner, shape, strict=True))
            frozen = self.base.read((rows, columns)) if base is None else base[rows, columns]
            return (left[rows] @ right[:, columns]).mul_(self.factors.scale).add_(frozen)

        rescale = None
        if self.magnitude is not None:
            norms = summed((0, 0), self.shape).norm(dim=int(not self.factors.transposed), keepdim=True)
            rescale = (self.magnitude.read(dtype=torch.float32).view_as(norms) / norms).expand(self.shape)
        for (row, column), (rows, columns) in tiles(tuple(out.shape), _TILE_ELEMENTS):
            top, first = start[0] + row, start[1] + column
            tile = summed((top, first), (rows, columns))
            if rescale is not None:
                tile *= rescale[top : top + rows, first : first + columns]
            out[row : row + rows, column : column + columns] = tile


def merged_bias(old: StoredTensor, added: StoredTensor, scale: float) -> StoredTensor:
    def compute() -> torch.Tensor:
        return (old.read(dtype=torch.float32) + scale * added.read(dtype=torch.float32)).to(old.dtype)

    return Computed(**like(old), compute=compute)
