"""Arranges a job's ranks in named axes, by torch's `init_device_mesh`. `spec.layout` gives their order and degrees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise.launcher.rank import backend_for, group_timeout
from shardwise.parallel.torch_private import flattened, set_timeout
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout

ShardingAxis = Literal["tp", "dp_shard"]  # the axes that divide a tensor, in the order in which they do


class Coordinates(NamedTuple):
    pp: int
    dp: int
    tp: int


@dataclass(frozen=True)
class Axis:
    """An axis is this rank and its peers along one dimension of the mesh."""

    index: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None for a rank that is alone

    def part(self, length: int) -> slice:
        """Return this rank's slice of `length` rows, as `torch.chunk` and DTensor cut.

        The last may be short or empty.
        """
        step = -(-length // self.size)
        return slice(min(length, self.index * step), min(length, (self.index + 1) * step))

    def sum_(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)


class Mesh:
    """A mesh gives this rank its place and its peers on each axis. Making one is collective."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if layout.ranks != world:
            raise InputError(
                f"dp {layout.dp} × tp {layout.tp} × pp {layout.pp} needs {layout.ranks} ranks, and there are {world}",
                "start that many with `shardwise.launch` or torchrun",
            )
        self.device = device
        self.rank, self.ranks = rank, world
        self.is_ring = layout.virtual_stages > 1  # the last pipeline rank sends to the first
        self._stage_ranks = torch.arange(world).view(layout.pp, -1)
        # An axis of one rank is left out, as torch would make a process group of each rank for it.
        self._degrees: dict[str, int] = {name: degree for name, degree in layout.mesh.items() if degree > 1}
        if self._degrees:
            shape, names = tuple(self._degrees.values()), tuple(self._degrees)
            self._backend = backend_for(device.type)
            backends: Any = dict.fromkeys(names, self._backend) if self._backend else None
            self._root = init_device_mesh(device.type, shape, mesh_dim_names=names, backend_override=backends)
        self.pp, self.tp = self._axis("pp"), self._axis("tp")
        self.dp_shard = self._axis("dp_shard")
        self.dp_replicate = self._axis("dp_replicate")
        self.dp = self._axis("dp_replicate", "dp_shard")
        # The axes that together sum over all replicas. Under HSDP, `dp` itself would be a third communicator.
        data_axes = [self.dp] if layout.shard == "none" else [self.dp_shard, self.dp_replicate]
        self.data_axes = [axis for axis in data_axes if axis.size > 1]

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.pp.index, self.dp.index, self.tp.index)

    def submesh(self, *names: str) -> DeviceMesh:
        """Return the mesh of these axes through this rank, less those of one rank."""
        return self._root[tuple(name for name in names if name in self._degrees)]

    def _axis(self, *names: str) -> Axis:
        if not any(name in self._degrees for name in names):
            return Axis()
        line = flattened(self.submesh(*names), self._backend)
        if timeout := group_timeout():
            set_timeout(line.get_group(), timeout)
        return Axis(line.get_local_rank(), line.size(), line.get_group())

    def across(self, pipeline_ranks: Sequence[int]) -> Axis:
        """Return the axis that joins some pipeline ranks, as those that tie a weight. All ranks must call it."""
        lines: list[list[int]] = self._stage_ranks[list(pipeline_ranks)].T.tolist()
        if len(pipeline_ranks) == self.pp.size:
            return self.pp
        groups = [(line, dist.new_group(line, timeout=group_timeout(), backend=self._backend)) for line in lines]
        rank = self.rank
        return next((Axis(line.index(rank), len(line), group) for line, group in groups if rank in line), Axis())

    def sum_(self, figures: torch.Tensor) -> None:
        """Sum a few figures over all ranks, by the communicators that exist anyway: one of all ranks would cost memory.

        The sum is taken in fp64, so that groups which add in different orders round to the same result.
        """
        if self.ranks == 1:
            return
        total = figures.double()
        for axis in (self.tp, *self.data_axes):
            axis.sum_(total)
        index, last, group = self.pp.index, self.pp.size - 1, self.pp.group
        if index > 0:
            earlier = torch.empty_like(total)
            dist.recv(earlier, group=group, group_src=index - 1)
            total += earlier
        if index < last:
            dist.send(total, group=group, group_dst=index + 1)
            dist.recv(total, group=group, group_src=index + 1)
        if index > 0:
            dist.send(total, group=group, group_dst=index - 1)
        figures.copy_(total)

    @cached_property
    def tensor_meshes(self) -> dict[tuple[ShardingAxis, ...], DeviceMesh]:
        """Return the meshes that a checkpoint's DTensors lie on. tp comes first, because FSDP divides what tp left."""
        axes: dict[ShardingAxis, Axis] = {"tp": self.tp, "dp_shard": self.dp_shard}
        groups = {name: axis.group for name, axis in axes.items() if axis.group is not None}
        meshes: dict[tuple[ShardingAxis, ...], DeviceMesh] = {(name,): self.submesh(name) for name in groups}
        if len(groups) == len(axes):  # torch slices a mesh only in its own order, so this one is put together by hand
            ranks = self.submesh("dp_shard", "tp").mesh.T.contiguous()
            both = DeviceMesh.from_group(list(groups.values()), self.device.type, ranks, mesh_dim_names=tuple(axes))
            meshes[tuple(axes)] = both
        return meshes
