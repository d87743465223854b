"""Divides unified memory, which is one pool, between the GPU and the CPU, so that none is counted twice."""

from collections.abc import Sequence

from shardwise.hardware.catalogue import card_by_id
from shardwise.spec.commands.detection import FoundGpu, FoundHost
from shardwise.spec.hardware import Device
from shardwise.spec.units import GiB

# Assumed: what the system and other programs take on a listed machine, beside a GPU that has its whole share.
SYSTEM_SHARE = 0.1
SYSTEM_LEAST_BYTES = 4 * GiB
# Assumed: what a detected GPU leaves of the available RAM to our own process, for its libraries, data and staging.
PROCESS_SHARE = 0.25
PROCESS_MOST_BYTES = 2 * GiB
_FIRMWARE_SHARE = 0.1  # the most of the installed RAM that the system's total is taken to leave out


def in_pool(gpu: FoundGpu, host: FoundHost) -> FoundGpu:
    """Complete a detected GPU of unified memory with the size of its pool, and with what is free of that.

    CUDA's own figure for free memory leaves out the page cache, which gives way, so the host's figure replaces it.
    """
    whole = gpu.unified_bytes or host.total_bytes + (0 if gpu.in_host_ram else gpu.total_bytes)
    if (card := card_by_id(gpu.id)) and 0 < 1 - whole / card.listed_bytes < _FIRMWARE_SHARE:
        whole = card.listed_bytes
    if not gpu.in_host_ram:
        return gpu.replace(unified_bytes=whole)
    total = min(gpu.total_bytes or host.total_bytes, host.total_bytes)
    available = host.free_bytes - min(PROCESS_MOST_BYTES, int(PROCESS_SHARE * host.free_bytes))
    return gpu.replace(unified_bytes=whole, total_bytes=total, free_bytes=min(total, available))


def ram_beside(gpus: Sequence[Device]) -> int | None:
    """Return the RAM that listed GPUs of unified memory leave to the CPU, or None if none has such memory."""
    left = (
        whole - gpu.capacity_bytes - max(SYSTEM_LEAST_BYTES, int(SYSTEM_SHARE * whole))
        for gpu in gpus
        if (whole := gpu.unified_bytes)
    )
    return min(left, default=None)
