"""Wraps the private torch APIs that this layer uses. Tried with torch 2.13."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

# torch 2.13 renamed these two, and warns about the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def flattened(mesh: DeviceMesh, backend: str | None) -> DeviceMesh:
    """Return a mesh's axes as one. With several, that makes a process group, and is collective."""
    return mesh if mesh.ndim == 1 else mesh._flatten(backend_override=backend)


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Give a mesh's group the job's timeout, which torch does not pass on from the default group."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def fp32_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's Euclidean norm in fp32, in a few CUDA kernels."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)
