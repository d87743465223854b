"""Says what a measurement was taken on."""

import contextlib
import platform
from collections.abc import Iterable
from importlib import metadata

import psutil
import torch

from shardwise import __version__
from shardwise.hardware.host import processor_name
from shardwise.spec.measurement import Machine


def describe_machine(devices: Iterable[torch.device | str] = ("cpu",)) -> Machine:
    """Describe this machine, with the name of each of `devices`: one per rank, or per device of a placement."""
    used = [torch.device(device) for device in devices]
    versions = {"shardwise": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["transformers"] = metadata.version("transformers")
    if any(device.type == "cuda" for device in used):
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
    return Machine(
        devices=tuple(
            torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name() for device in used
        ),
        cores=_usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
    )


def _usable_cores() -> int:
    with contextlib.suppress(AttributeError, psutil.Error):  # macOS has no affinity
        return len(psutil.Process().cpu_affinity())
    return psutil.cpu_count() or 1
