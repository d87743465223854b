"""Finds where each expert's matrix lies, so that it is read from the original files without the others."""

from typing import NamedTuple

from shardwise.checkpoint.tensors import Joined
from shardwise.inference.offload.files import Extent, OpenFile
from shardwise.inference.offload.weight import PHASE_BYTES, SourcedWeight


class ExpertStack(NamedTuple):
    """A stack is one matrix of every expert of a block, as transformers holds them in one tensor."""

    weight: SourcedWeight
    first: int  # the number of its first expert, among those of all blocks
    extents: list[list[Extent]]  # of each expert, end to end; none if the weight is held in RAM

    @property
    def size(self) -> int:
        return self.weight.shape[0]

    @property
    def matrix_bytes(self) -> int:
        return self.weight.size_bytes // self.size

    def phase(self, expert: int) -> int:
        """Return where the resident model's matrix would start, modulo `PHASE_BYTES`."""
        source, itemsize = self.weight.source, self.weight.dtype.itemsize
        start = source.offset if isinstance(source, Extent) and source.dtype == self.weight.dtype else 0
        return (start + expert * self.matrix_bytes) % PHASE_BYTES // itemsize * itemsize


def expert_extents(weight: SourcedWeight, open_file: OpenFile) -> list[list[Extent]] | None:
    """Return the stretches of files that make up each expert's matrix, or None if it must be converted first."""
    source, count = weight.source, weight.shape[0]
    if isinstance(source, Extent):
        return [[source.rows(expert, expert + 1)] for expert in range(count)]
    if not isinstance(source, Joined):
        return None
    extents: list[list[Extent]] = [[] for _ in range(count)]
    for (expert, *_), piece in sorted(source.pieces, key=lambda each: each[0]):
        if (where := piece.location) is None or piece.shape[1:] != weight.shape[2:]:  # not whole rows of one expert
            return None
        extents[expert].append(Extent(open_file(where.file), where.offset, piece.shape, piece.dtype))
    return extents
