"""Sets the reserve, which is the memory that any run on a device needs beside its tensors."""

import os
import platform
import re

from shardwise.spec.allowance import Allocator, Allowance
from shardwise.spec.architecture import VENDOR, Target
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.units import MiB

# The context with the kernels that a run has loaded. PyTorch's out-of-memory message gives it, as the memory in use
# less what is allocated and cached. Public ones show about 0.1 GiB on a T4, 0.4 to 0.5 on an A100 or an RTX 4090,
# 0.6 on an RTX 5090, and 0.6 to 0.75 on an H100, H200 or B200. AMD's is assumed.
CONTEXT_BYTES: dict[Target, int] = {
    "turing": 256 * MiB,
    "blackwell-rtx": 640 * MiB,
    "hopper": 768 * MiB,
    "blackwell": 768 * MiB,
    "cdna": 768 * MiB,
    "apple": 0,
}
USUAL_CONTEXT_BYTES = 512 * MiB
# cuBLAS and cuBLASLt keep one each for the forward and the backward thread: 8 + 1 MiB, and 32 + 1 from Hopper on,
# where cuDNN's attention takes one too (CublasHandlePool.cpp). hipBLAS takes 128 MiB on an MI300.
WORKSPACE_BYTES: dict[Target, int] = {"hopper": 96 * MiB, "blackwell": 96 * MiB, "cdna": 384 * MiB, "apple": 0}
USUAL_WORKSPACE_BYTES = 32 * MiB
# NCCL's channel buffers, which it takes outside PyTorch's allocator: 544 to 688 MB for a group of A100s
# (github.com/NVIDIA/nccl, issues/964). Over PCIe it opens a few channels in place of 24, so less is assumed.
GROUP_BYTES = 688 * MiB
PCIE_GROUP_BYTES = 256 * MiB

# malloc's holes, thread stacks, matmul packing buffers and the tokenizer.
HOST_SHARE = 0.1
HOST_MOST_BYTES = 512 * MiB

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # in torch's order


def cpu_reserve(capacity_bytes: int) -> int:
    return min(HOST_MOST_BYTES, int(HOST_SHARE * capacity_bytes))


def with_reserve(device: Device, given_bytes: int | None = None) -> Device:
    """Return the device with its reserve: the one given, which replaces every cause, or else its own."""
    if device.kind == "disk":
        return device
    if given_bytes is not None:
        return device.replace(reserve_bytes=given_bytes, allowance=None)
    if device.kind == "cpu":
        return device.replace(reserve_bytes=cpu_reserve(device.capacity_bytes))
    allowance = Allowance(
        context_bytes=CONTEXT_BYTES.get(device.target, USUAL_CONTEXT_BYTES),
        workspace_bytes=WORKSPACE_BYTES.get(device.target, USUAL_WORKSPACE_BYTES),
        group_bytes=PCIE_GROUP_BYTES if device.link == "pcie" else GROUP_BYTES,
    )
    return device.replace(reserve_bytes=allowance.context_bytes + allowance.workspace_bytes, allowance=allowance)


def with_reserves(cluster: Cluster, given_bytes: int | None) -> Cluster:
    return cluster.with_devices(lambda device: with_reserve(device, given_bytes))


def has_expandable_segments(device: Device) -> bool:
    """Say whether PyTorch's builds for this card have them. Its ROCm wheels may ignore the setting."""
    return VENDOR.get(device.target, "nvidia") == "nvidia"


def with_allocator(cluster: Cluster, allocator: Allocator) -> Cluster:
    def changed(device: Device) -> Device:
        if device.allowance is None or not has_expandable_segments(device):
            return device
        return device.replace(allowance=device.allowance.replace(allocator=allocator))

    return cluster.with_devices(changed)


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
