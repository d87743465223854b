"""Sets the reserve, which is the memory that a run needs beside its tensors."""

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
