"""Sets the reserve, which is the memory that a run needs beside its tensors."""

import os
import platform
import re

from shardwise.spec.allowance import Allocator
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.stack import Task
from shardwise.spec.units import MiB

# The CUDA context takes 287 to 400 MB (github.com/pytorch/pytorch, pull/86509 and issues/109888). The rest is left for
# kernels that load later and for library workspaces.
CONTEXT_BYTES = 512 * MiB
# Large cards hold large tensors, which leave larger holes in the caching allocator. This share, an assumption,
# replaces the figure above where it is more.
FRAGMENTATION_SHARE = 0.02
# NCCL's channel buffers, which it takes outside PyTorch's allocator: 544 to 688 MB for a group of A100s
# (github.com/NVIDIA/nccl, issues/964).
COMMUNICATION_BYTES = 688 * MiB

# malloc's holes, thread stacks, matmul packing buffers and the tokenizer.
HOST_SHARE = 0.1
HOST_MOST_BYTES = 512 * MiB

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # in torch's order


def gpu_reserve(capacity_bytes: int, *, communicates: bool = False) -> int:
    alone = max(CONTEXT_BYTES, int(FRAGMENTATION_SHARE * capacity_bytes))
    return alone + COMMUNICATION_BYTES if communicates else alone


def cpu_reserve(capacity_bytes: int) -> int:
    return min(HOST_MOST_BYTES, int(HOST_SHARE * capacity_bytes))


def with_reserves(cluster: Cluster, given_bytes: int | None, task: Task) -> Cluster:
    """Return the cluster with a reserve on each device: the one given, or else its own."""
    communicates = task == "train" and cluster.count("gpu") > 1

    def reserved(device: Device) -> Device:
        if device.kind == "disk":
            return device
        if given_bytes is not None:
            return device.replace(reserve_bytes=given_bytes)
        if device.kind == "cpu":
            return device.replace(reserve_bytes=cpu_reserve(device.capacity_bytes))
        return device.replace(reserve_bytes=gpu_reserve(device.capacity_bytes, communicates=communicates))

    return cluster.replace(groups=tuple(group.replace(device=reserved(group.device)) for group in cluster.groups))


def configured_allocator() -> Allocator | None:
    """Return the allocator that the user's environment sets up, if it configures one at all."""
    setting = next(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)), None)
    if setting is None:
        return None
    return "expandable" if re.search(r"expandable_segments\s*:\s*True", setting) else "default"


def can_expand_segments() -> bool:
    """Say whether our own runs on this machine's NVIDIA cards have expandable segments.

    Windows lacks them, and under WSL they can fail at the first allocation (github.com/pytorch/pytorch, issues/192330).
    """
    if platform.system() != "Linux":
        return False
    if configured := configured_allocator():
        return configured == "expandable"
    return "microsoft" not in platform.release().lower()
