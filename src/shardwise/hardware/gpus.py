"""Finds the GPUs that a run on this machine would see, without starting CUDA in this process."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from shardwise.hardware.catalogue import match_driver_name
from shardwise.spec.commands.detection import FoundGpu

_FIRST_WITH_BF16 = 8  # compute capability
_ASK_SECONDS = 60

# CUDA numbers unequal cards fastest first, and NVML by bus. Only CUDA knows its order, and once started it cannot be
# forked, so another process asks.
_CUDA_ORDER = """
import ctypes, sys
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, bus = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == 0 and cuda.cuDeviceGetPCIBusId(bus, 32, device) == 0
    print(bus.value.decode())
"""
# NVML does not know AMD's cards. A ROCm build of torch does, with their own visibility variables.
_THROUGH_TORCH = """
import torch
for index in range(torch.cuda.device_count()):
    print(*torch.cuda.mem_get_info(index), torch.cuda.get_device_name(index))
"""


def find_gpus() -> tuple[FoundGpu, ...]:
    """Find the visible GPUs, in the order of `cuda:0`, `cuda:1` and so on."""
    gpus = _nvidia_gpus() or _amd_gpus()
    gpus = [gpu.replace(free_bytes=gpu.free_bytes + _cached_here(index)) for index, gpu in enumerate(gpus)]
    return tuple(gpu.replace(id=card.id) if (card := match_driver_name(gpu.name)) else gpu for gpu in gpus)


def visible_indices(setting: str | None, uuids: list[str]) -> list[int]:
    """Parse `CUDA_VISIBLE_DEVICES` as CUDA does: the list ends at its first bad entry, and a repeat hides all."""
    if setting is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in map(str.strip, setting.split(",")):
        if number := re.match(r"\+?[0-9]{1,9}", entry):
            matches = [int(number[0])] if int(number[0]) < len(uuids) else []
        else:
            matches = [i for i, uuid in enumerate(uuids) if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _cached_here(index: int) -> int:
    """Return the bytes that PyTorch's allocator caches here after an earlier run. The driver counts them as used."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized() or index >= torch.cuda.device_count():
        return 0
    return int(torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index))


def _nvidia_gpus() -> list[FoundGpu]:
    try:
        import pynvml as nvml
    except ImportError:
        return []
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return []
    try:
        return [_read(nvml, handle) for handle in _visible_handles(nvml)]
    except nvml.NVMLError:
        return _through_torch()  # some containers and unified-memory machines refuse NVML's queries
    finally:
        nvml.nvmlShutdown()


def _visible_handles(nvml: Any) -> list[Any]:
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting and setting.startswith("MIG-"):  # a process sees one slice at most
        return [nvml.nvmlDeviceGetHandleByUUID(setting.split(",")[0].strip())]
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    unequal = len({nvml.nvmlDeviceGetName(handle) for handle in handles}) > 1
    if unequal and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and (buses := _ask(_CUDA_ORDER)):
        handles = [nvml.nvmlDeviceGetHandleByPciBusId(bus) for bus in buses]
    else:
        uuids = [nvml.nvmlDeviceGetUUID(handle) for handle in handles]
        handles = [handles[index] for index in visible_indices(setting, uuids)]
    return next(([piece] for handle in handles if (piece := _first_slice(nvml, handle)) is not None), handles)


def _first_slice(nvml: Any, handle: Any) -> Any:
    try:
        return nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0) if nvml.nvmlDeviceGetMigMode(handle)[0] else None
    except nvml.NVMLError:
        return None


def _read(nvml: Any, handle: Any) -> FoundGpu:
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    try:
        has_bf16 = nvml.nvmlDeviceGetCudaComputeCapability(handle)[0] >= _FIRST_WITH_BF16
    except nvml.NVMLError:  # slices do not answer, and only cards with bf16 have them
        has_bf16 = True
    name = nvml.nvmlDeviceGetName(handle)
    return FoundGpu(name=name, total_bytes=memory.total, free_bytes=memory.free, has_bf16=has_bf16)


def _amd_gpus() -> list[FoundGpu]:
    return _through_torch() if Path("/dev/kfd").exists() and _has_rocm_torch() else []


def _has_rocm_torch() -> bool:
    from importlib.util import find_spec

    spec = find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/libtorch_hip*")))


def _through_torch() -> list[FoundGpu]:
    found = (re.fullmatch(r"(\d+) (\d+) (.*)", line) for line in _ask(_THROUGH_TORCH))
    return [FoundGpu(name=row[3], total_bytes=int(row[2]), free_bytes=int(row[1])) for row in found if row]


def _ask(program: str) -> list[str]:
    """Run `program` in another Python process, and return the lines that it prints, or none if it fails."""
    import subprocess

    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", program], capture_output=True, text=True, timeout=_ASK_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()
