"""The ranks of a job as a pp × dp × tp grid, with tensor-parallel peers next to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise.launcher.rank import group_timeout
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout

AxisName = Literal["dp", "tp"]


class Coordinates(NamedTuple):
    pp: int
    dp: int
    tp: int


@dataclass(frozen=True)
class Axis:
    """This rank and its peers along one dimension of the grid."""

    index: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None for a rank that is alone

    def part(self, length: int) -> slice:
        """This rank's part of `length` rows, cut as `torch.chunk` and DTensor cut: the last may be short or empty."""
        step = -(-length // self.size)
        return slice(min(length, self.index * step), min(length, (self.index + 1) * step))

    def sum_(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)


class Mesh:
    """Making one is collective."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if layout.ranks != world:
            raise InputError(
                f"dp {layout.dp} × tp {layout.tp} × pp {layout.pp} needs {layout.ranks} ranks, and there are {world}",
                "start that many with `shardwise.launch` or torchrun",
            )
        self.device = device
        self.world = Axis(rank, world, dist.group.WORLD if world > 1 else None)
        self._ranks = torch.arange(world).view(layout.pp, layout.dp, layout.tp)
        self.pp, self.dp, self.tp = (self._axis(self._ranks, dimension) for dimension in range(3))

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.pp.index, self.dp.index, self.tp.index)

    def across(self, pipeline_ranks: Sequence[int]) -> Axis:
        """The axis that joins some pipeline ranks, as those that hold one tied weight. All ranks must call it."""
        return self._axis(self._ranks[list(pipeline_ranks)], 0)

    def _axis(self, ranks: torch.Tensor, dimension: int) -> Axis:
        lines: list[list[int]] = ranks.movedim(dimension, -1).flatten(0, -2).tolist()
        size = len(lines[0])
        if size == 1:
            return Axis()
        if size == self.world.size:
            return self.world
        groups = [(line, dist.new_group(line, timeout=group_timeout())) for line in lines]
        rank = self.world.index
        return next((Axis(line.index(rank), size, group) for line, group in groups if rank in line), Axis())

    @cached_property
    def meshes(self) -> dict[tuple[AxisName, ...], DeviceMesh]:
        """This stage's ranks along the axes that shard tensors. tp comes first, because dp divides what tp left."""
        kind = self.device.type
        axes: dict[AxisName, Axis] = {"tp": self.tp, "dp": self.dp}
        groups = {name: axis.group for name, axis in axes.items() if axis.group is not None}
        meshes: dict[tuple[AxisName, ...], DeviceMesh] = {
            (name,): DeviceMesh.from_group(group, kind, mesh_dim_names=(name,)) for name, group in groups.items()
        }
        if len(groups) == len(axes):
            ranks = self._ranks[self.pp.index].T.contiguous()
            meshes["tp", "dp"] = DeviceMesh.from_group(list(groups.values()), kind, ranks, mesh_dim_names=("tp", "dp"))
        return meshes
