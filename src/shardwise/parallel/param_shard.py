"""Records which shard of each of a model's tensors this rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from shardwise.parallel.mesh import Axis, Mesh, ShardingAxis


@dataclass(eq=False, kw_only=True)
class ParamShard:
    """A shard is this rank's part of a parameter or saved buffer.

    Tensor parallelism cuts the tensor first, and then data parallelism cuts its rows.
    """

    name: str  # in the unsplit model
    shape: torch.Size  # of the whole
    held: Tensor  # as the module holds it between steps: a DTensor under FSDP2
    tp_dim: int | None = None
    tp_partial: bool = False  # whole on each tensor-parallel rank, where it gets only a part of its gradient
    tie: Axis = field(default_factory=Axis)  # the pipeline ranks that each hold a copy
    is_adapter: bool = False

    @property
    def fully_sharded(self) -> bool:
        return isinstance(self.held, DTensor)

    @property
    def local(self) -> Tensor:
        return local_part(self.held.detach())

    def start(self, mesh: Mesh, *, by_rows: bool) -> list[int]:
        """Return where this rank's shard begins in the whole. With `by_rows`, data parallelism has cut it too."""
        start = [0] * len(self.shape)
        if self.tp_dim is not None:
            start[self.tp_dim] = mesh.tp.part(self.shape[self.tp_dim]).start
        if by_rows:
            start[0] += mesh.dp_shard.part(len(self.held)).start
        return start

    def placed(self, part: Tensor, mesh: Mesh, *, by_rows: bool) -> Tensor:
        """Wrap `part`, without a copy, as a DTensor if it is sharded, which is how distributed checkpoints take it."""
        dims: dict[ShardingAxis, int | None] = {"tp": self.tp_dim, "dp_shard": 0 if by_rows else None}
        shard_dims = {axis: Shard(dim) for axis, dim in dims.items() if dim is not None}
        if not shard_dims:
            return part.detach()
        stride = torch.empty(self.shape, device="meta").stride()
        device_mesh = mesh.tensor_meshes[tuple(shard_dims)]
        return DTensor.from_local(
            part.detach(), device_mesh, list(shard_dims.values()), shape=self.shape, stride=stride
        )


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def region(start: Sequence[int], part: Tensor) -> tuple[slice, ...]:
    """Return the slices that `part` covers in a whole, if it begins at `start`."""
    return tuple(slice(first, first + length) for first, length in zip(start, part.shape, strict=True))
