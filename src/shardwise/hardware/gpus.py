"""Finds the GPUs of this machine, without starting CUDA in this process."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from shardwise.hardware.amd import amd_gpu, rocm_smi_gpus
from shardwise.hardware.apple import apple_gpus
from shardwise.hardware.catalogue import card_by_id, match_driver_name
from shardwise.hardware.host import find_host
from shardwise.hardware.tools import output_of
from shardwise.hardware.unified import in_pool
from shardwise.spec.architecture import CAPABILITY, architecture_of
from shardwise.spec.commands.detection import FoundGpu

_AMD_NODES = ("/dev/kfd", "/dev/dxg")  # of Linux, and of WSL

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
    card = torch.cuda.get_device_properties(index)
    chip = card.gcnArchName if torch.version.hip else 10 * card.major + card.minor
    print(*torch.cuda.mem_get_info(index), int(card.is_integrated), chip, card.name)
"""


def find_gpus() -> tuple[FoundGpu, ...]:
    """Find the GPUs that a run would see, in the order of `cuda:0`, `cuda:1` and so on."""
    gpus = map(_identified, _nvidia_gpus() or _amd_gpus())
    return tuple(gpu.replace(free_bytes=gpu.free_bytes + _cached_here(index)) for index, gpu in enumerate(gpus))


def find_unrunnable_gpus() -> tuple[FoundGpu, ...]:
    """Find the GPUs that shardwise can only predict for: a Mac's, and AMD's under a torch without ROCm."""
    return tuple(map(_identified, apple_gpus() or rocm_smi_gpus()))


def _identified(gpu: FoundGpu) -> FoundGpu:
    if card := match_driver_name(gpu.name) or card_by_id(gpu.id):
        gpu = gpu.replace(id=card.id, architecture=card.architecture)
    return in_pool(gpu, find_host()) if gpu.in_host_ram or (card and card.unified) else gpu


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
        return _through_torch()  # some containers and integrated GPUs refuse NVML's queries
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
    name = nvml.nvmlDeviceGetName(handle)
    if (card := match_driver_name(name)) and card.unified:  # NVML knows nothing of its memory, which is the host's
        return FoundGpu(name=name, total_bytes=0, free_bytes=0, in_host_ram=True)
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    try:
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    except nvml.NVMLError:  # slices do not answer, and only cards with bf16 have them
        return FoundGpu(name=name, total_bytes=memory.total, free_bytes=memory.free)
    return _nvidia_gpu(name, 10 * major + minor, memory.total, memory.free)


def _nvidia_gpu(name: str, capability: int, total_bytes: int, free_bytes: int) -> FoundGpu:
    return FoundGpu(
        name=name,
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        has_bf16=capability >= CAPABILITY["ampere"],
        architecture=architecture_of(*divmod(capability, 10)),
    )


def _amd_gpus() -> list[FoundGpu]:
    has_driver = sys.platform == "win32" or any(Path(node).exists() for node in _AMD_NODES)
    gpus = _through_torch() if has_driver and _has_rocm_torch() else []
    if any(gpu.in_host_ram for gpu in gpus):  # torch cannot tell whether the firmware set its memory aside
        set_aside = {gpu.id for gpu in rocm_smi_gpus() if gpu.id != "gpu" and not gpu.in_host_ram}
        gpus = [gpu.replace(in_host_ram=False) if gpu.id in set_aside else gpu for gpu in gpus]
    return gpus


def _has_rocm_torch() -> bool:
    from importlib.util import find_spec

    spec = find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_hip*")))


def _through_torch() -> list[FoundGpu]:
    gpus = []
    for line in _ask(_THROUGH_TORCH):
        if row := re.fullmatch(r"(\d+) (\d+) ([01]) (\S+) (.*)", line):
            free, total, integrated, chip, name = row.groups()
            sizes = int(total), int(free)
            gpu = _nvidia_gpu(name, int(chip), *sizes) if chip.isdecimal() else amd_gpu(name, chip, *sizes)
            gpus.append(gpu.replace(in_host_ram=integrated == "1" or gpu.id == "strix-halo"))
    return gpus


def _ask(program: str) -> list[str]:
    """Run `program` in another Python process, and return the lines that it prints."""
    return output_of(sys.executable, "-P", "-c", program).splitlines()
