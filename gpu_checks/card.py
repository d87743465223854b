"""Holds every call that only CUDA answers. In a rehearsal the process's own RAM stands in, so all else still runs."""

import gc
import os
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch

from gpu_checks.findings import REHEARSAL
from shardwise.spec.hardware import DeviceKind
from tests.tiny import write_config

REHEARSING = REHEARSAL in os.environ
KIND: DeviceKind = "cpu" if REHEARSING else "gpu"  # also what `on` calls the first device
DEVICE = torch.device("cpu") if REHEARSING else torch.device("cuda", 0)


def count() -> int:
    return 2 if REHEARSING else torch.cuda.device_count()


def config_folder(config: dict[str, Any]) -> Path:
    return Path(write_config(Path(tempfile.mkdtemp()), config))


def free_bytes(device: torch.device = DEVICE) -> int:
    """Return the free memory, with what torch's allocator holds. It falls only by what is taken beside that."""
    if REHEARSING:
        return int(psutil.virtual_memory().available)
    torch.cuda.synchronize(device)
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def workspace_bytes() -> int:
    """Return what stays allocated once no tensor is left, which is the workspaces of cuBLAS and its like."""
    gc.collect()
    return 0 if REHEARSING else torch.cuda.memory_allocated(DEVICE)


def reserved_bytes() -> int:
    """Return the most that the allocator has held since the peaks were last reset, as `measure` does for each phase."""
    return int(psutil.Process().memory_info().rss) if REHEARSING else torch.cuda.max_memory_reserved(DEVICE)


def start_afresh(limit_bytes: int | None = None) -> None:
    """Give the allocator's cache back, and let it hold at most `limit_bytes` from here on."""
    gc.collect()
    if REHEARSING or not torch.cuda.is_initialized():
        return
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info(DEVICE)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, (limit_bytes or total) / total), DEVICE)
