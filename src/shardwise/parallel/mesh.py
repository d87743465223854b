"""Arranges a job's ranks in named axes, by torch's `init_device_mesh`. `spec.layout` gives their order and degrees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise.launcher.rank import backend_for, group_timeout
from shardwise.parallel.torch_private import flattened, mesh_of, set_timeout
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout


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
            assert self.group is not None
            dist.all_reduce(tensor, group=self.group)


@dataclass(frozen=True, kw_only=True)
class Holders:
    """Holders are the ranks of a stage, arranged by how they share a weight. Routed experts have their own."""

    split: Axis  # cuts the weight for good: tensor parallelism, or expert parallelism
    replicas: Axis  # use the same cut on different tokens. They are `replicate` groups of `shard` ranks
    replicate: Axis
    shard: Axis  # ZeRO divides the cut's state among them, by rows
    summing: tuple[Axis, ...]  # together sum over the replicas. Under HSDP, `replicas` would be a third communicator

    def is_first(self, *, by_rows: bool) -> bool:
        """Say whether no earlier replica holds the same elements. `by_rows` says that `shard` has divided them."""
        return (self.replicate if by_rows else self.replicas).index == 0


class Mesh:
    """A mesh gives this rank its place and its peers on each axis. Making one is collective."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if layout.ranks != world:
            cp = f" × cp {layout.cp}" if layout.cp > 1 else ""
            raise InputError(
                f"dp {layout.dp}{cp} × tp {layout.tp} × pp {layout.pp} needs {layout.ranks} ranks, "
                f"and there are {world}",
                "start that many with `shardwise.launch` or torchrun",
            )
        self.device = device
        self.rank, self.ranks = rank, world
        self.is_ring = layout.virtual_stages > 1  # the last pipeline rank sends to the first
        self._stage_ranks = torch.arange(world).view(layout.pp, -1)
        self._device_meshes: dict[tuple[Axis, ...], DeviceMesh] = {}
        # To the weights, dp_shard and cp are one axis. One of one rank is left out, as each would get a process group.
        degrees = {"pp": layout.pp, "replicate": layout.dp_replicate, "shard": layout.shard_ranks, "tp": layout.tp}
        self._degrees = {name: degree for name, degree in degrees.items() if degree > 1}
        if self._degrees:
            shape, names = tuple(self._degrees.values()), tuple(self._degrees)
            self._backend = backend_for(device.type)
            backends: Any = dict.fromkeys(names, self._backend) if self._backend else None
            self._root = init_device_mesh(device.type, shape, mesh_dim_names=names, backend_override=backends)
        self.pp, self.tp = self._axis("pp"), self._axis("tp")
        self._is_sharded = layout.shard != "none" or layout.offloads_state
        replicas = self._axis("replicate", "shard")
        self.dense = self.experts = self._holders(self.tp, replicas, self._axis("replicate"), self._axis("shard"))
        self.cp = self._among(self._stage_ranks.view(-1, layout.cp, layout.tp).mT)
        self.dp = replicas if layout.cp == 1 else Axis(replicas.index // layout.cp, layout.dp)  # to deal out rows
        self.ep = self._among(self._stage_ranks.view(-1, layout.ep))
        if layout.ep > 1:
            replicate = self.dense.replicate
            shard = self._among(self._stage_ranks.view(-1, layout.expert_shard_ranks, layout.ep).mT)
            replicas = shard if replicate.size == 1 else replicate
            if min(shard.size, replicate.size) > 1:
                replicas = self._among(self._stage_ranks.view(layout.pp, -1, layout.ep).mT)
            self.experts = self._holders(self.ep, replicas, replicate, shard)

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.pp.index, self.dp.index, self.tp.index)

    def _holders(self, split: Axis, replicas: Axis, replicate: Axis, shard: Axis) -> Holders:
        summing = tuple(axis for axis in ((shard, replicate) if self._is_sharded else (replicas,)) if axis.size > 1)
        return Holders(split=split, replicas=replicas, replicate=replicate, shard=shard, summing=summing)

    def _axis(self, *names: str) -> Axis:
        if not (present := tuple(name for name in names if name in self._degrees)):
            return Axis()
        line = flattened(self._root[present], self._backend)
        if timeout := group_timeout():
            set_timeout(line.get_group(), timeout)
        return Axis(line.get_local_rank(), line.size(), line.get_group())

    def _among(self, ranks: torch.Tensor) -> Axis:
        """Make a group of each line along the last dimension of `ranks`, and return this rank's. It is collective."""
        if ranks.shape[-1] == 1:
            return Axis()
        lines: list[list[int]] = ranks.flatten(0, -2).tolist()
        groups = [(line, dist.new_group(line, timeout=group_timeout(), backend=self._backend)) for line in lines]
        rank = self.rank
        return next((Axis(line.index(rank), len(line), group) for line, group in groups if rank in line), Axis())

    def across(self, pipeline_ranks: Sequence[int]) -> Axis:
        """Return the axis that joins some pipeline ranks, as those that tie a weight. All ranks must call it."""
        if len(pipeline_ranks) == self.pp.size:
            return self.pp
        return self._among(self._stage_ranks[list(pipeline_ranks)].T)

    def device_mesh(self, *axes: Axis) -> DeviceMesh:
        """Return these axes through this rank as FSDP2 and DTensors take them, in any order and of any size."""
        if axes not in self._device_meshes:
            ranks = torch.tensor(self.rank)
            for axis in axes:
                peers = dist.get_process_group_ranks(axis.group) if axis.group else [self.rank]
                ranks = ranks.unsqueeze(-1) + torch.tensor(peers) - self.rank
            self._device_meshes[axes] = mesh_of([axis.group for axis in axes], ranks, self.rank, self.device.type)
        return self._device_meshes[axes]

    def sum_(self, figures: torch.Tensor) -> None:
        """Sum a few figures over all ranks, by the communicators that exist anyway: one of all ranks would cost memory.

        The sum is taken in fp64, so that groups which add in different orders round to the same result.
        """
        if self.ranks == 1:
            return
        total = figures.double()
        for axis in (self.tp, *self.dense.summing):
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
