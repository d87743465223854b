"""Records which shard of each of a model's tensors this rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from shardwise.parallel.mesh import Axis, Holders, Mesh
from shardwise.parallel.packed_shard import PackedShard, ShardPiece


@dataclass(eq=False, kw_only=True)
class ParamShard:
    """A shard is this rank's part of a parameter or saved buffer.

    Tensor or expert parallelism cuts the tensor first, and then data parallelism cuts its rows.
    """

    name: str  # in the unsplit model
    shape: torch.Size  # of the whole
    held: Tensor  # as the module holds it between steps: a DTensor under FSDP2
    split_dim: int | None = None
    split_sections: tuple[int, ...] = ()  # the lengths of the matrices packed along it, of which each is cut
    tp_partial: bool = False  # whole on each tensor-parallel rank, where it gets only a part of its gradient
    tie: Axis = field(default_factory=Axis)  # the pipeline ranks that each hold a copy
    is_adapter: bool = False
    is_expert: bool = False  # it lies on the experts' mesh

    @property
    def fully_sharded(self) -> bool:
        return isinstance(self.held, DTensor)

    @property
    def local(self) -> Tensor:
        return local_part(self.held.detach())

    def holders(self, mesh: Mesh) -> Holders:
        return mesh.experts if self.is_expert else mesh.dense

    def pieces(self, part: Tensor, mesh: Mesh, *, by_rows: bool) -> list[tuple[Tensor, tuple[int, ...]]]:
        """Return views that make up `part`, each with where it begins in the whole. Only a packed weight has several.

        `part` is this rank's shard, or has its shape. With `by_rows`, data parallelism has cut it too.
        """
        return [(part[region], start) for region, start in self._pieces(mesh, by_rows=by_rows)]

    def _pieces(self, mesh: Mesh, *, by_rows: bool) -> list[ShardPiece]:
        # For each dimension, the runs of the whole that this rank holds one after another.
        runs, holders = [[range(length)] for length in self.shape], self.holders(mesh)
        if self.split_dim is not None:
            lengths = self.split_sections or (self.shape[self.split_dim],)
            sections = pairwise(accumulate(lengths, initial=0))
            runs[self.split_dim] = [range(first, end)[holders.split.part(end - first)] for first, end in sections]
        if by_rows:
            runs[0] = _within(runs[0], holders.shard.part(len(self.held)))
        boxes = product(*([(place, run.start) for place, run in _places(along)] for along in runs))
        return [ShardPiece(tuple(place for place, _ in box), tuple(start for _, start in box)) for box in boxes]

    def placed(self, part: Tensor, mesh: Mesh, *, by_rows: bool) -> Tensor:
        """Wrap `part`, without a copy, as a DTensor if it is sharded, which is how distributed checkpoints take it."""
        holders = self.holders(mesh)
        # FSDP2 divides what the split left, so that axis comes first.
        dims = ((holders.split, self.split_dim), (holders.shard, 0 if by_rows else None))
        cuts = {axis: Shard(dim) for axis, dim in dims if dim is not None and axis.size > 1}
        if not cuts:
            return part.detach()
        if self.split_sections or part.device.type != mesh.device.type:  # a DTensor would move it out of RAM
            return PackedShard(part.detach(), self._pieces(mesh, by_rows=by_rows), self.shape)
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(
            part.detach(), mesh.device_mesh(*cuts), list(cuts.values()), shape=self.shape, stride=stride
        )


def _places(runs: list[range]) -> list[tuple[slice, range]]:
    """Pair each run with its place, when they are laid end to end."""
    ends = accumulate(map(len, runs))
    return [(slice(end - len(run), end), run) for end, run in zip(ends, runs, strict=True)]


def _within(runs: list[range], part: slice) -> list[range]:
    """Return what `part` covers of runs that are laid end to end."""
    cut = [run[max(part.start - place.start, 0) : max(part.stop - place.start, 0)] for place, run in _places(runs)]
    return [run for run in cut if run] or cut[:1]


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor | PackedShard) else tensor


def region(start: Sequence[int], part: Tensor) -> tuple[slice, ...]:
    """Return the slices that `part` covers in a whole, if it begins at `start`."""
    return tuple(slice(first, first + length) for first, length in zip(start, part.shape, strict=True))
