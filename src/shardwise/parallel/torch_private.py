"""Wraps the private torch APIs that this layer uses. Tried with torch 2.13."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init

# torch 2.13 renamed these two, and warns about the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
# Whether one FSDP2 unit can keep its parameters on several meshes.
HAS_MESH_PER_PARAMETER = hasattr(_fsdp_common, "ShardPlacementResult")

_lone_groups = count()


def flattened(mesh: DeviceMesh, backend: str | None) -> DeviceMesh:
    """Return a mesh's axes as one. With several, that makes a process group, and is collective."""
    return mesh if mesh.ndim == 1 else mesh._flatten(backend_override=backend)


def mesh_of(groups: Sequence[dist.ProcessGroup | None], ranks: Tensor, rank: int, device_type: str) -> DeviceMesh:
    """Do as `DeviceMesh.from_group`, with None for an axis of one rank. Such axes need no default process group."""
    names = tuple(f"axis_{index}" for index in range(len(groups)))
    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False, _rank=rank)
    filled = dict((group.group_name, group) if group else _lone_group() for group in groups)
    mesh._dim_group_names, mesh._pg_registry = list(filled), filled  # the second keeps them alive
    return mesh


def _lone_group() -> tuple[Any, dist.ProcessGroup]:
    """Make and name a group of this rank alone. It has no backend, as FSDP2 only asks for its size."""
    name: Any = f"lone-{next(_lone_groups)}"
    group = dist.ProcessGroup(torch._C._distributed_c10d.HashStore(), 0, 1)
    torch._C._distributed_c10d._register_process_group(name, group)
    return name, group


def placing_on(mesh: DeviceMesh, parameters: set[Tensor]) -> Callable[[Tensor], Any]:
    """Return a `shard_placement_fn` for FSDP2 that shards the rows of `parameters` over `mesh`."""
    placed = _fsdp_common.ShardPlacementResult(None, _fsdp_init._get_mesh_info(mesh))  # type: ignore[arg-type]
    return lambda parameter: placed if parameter in parameters else None


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Give a mesh's group the job's timeout, which torch does not pass on from the default group."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def fp32_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's Euclidean norm in fp32, in a few CUDA kernels."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)
