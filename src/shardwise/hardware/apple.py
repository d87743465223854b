"""Finds the GPU of Apple silicon, through `sysctl` and `ioreg`."""

import re
import sys

from shardwise.hardware.catalogue import match_driver_name
from shardwise.hardware.tools import output_of
from shardwise.spec.commands.catalogue import metal_bytes
from shardwise.spec.commands.detection import FoundGpu
from shardwise.spec.units import MiB

_CHIP, _RAM, _LIMIT = "machdep.cpu.brand_string", "hw.memsize", "iogpu.wired_limit_mb"


def apple_gpus() -> list[FoundGpu]:
    """Return this Mac's GPU, with the share of the RAM that Metal lets it take. An Intel Mac has none that counts."""
    if sys.platform != "darwin":
        return []
    values = dict(re.findall(r"^(\S+): (.*?)\s*$", output_of("sysctl", _CHIP, _RAM, _LIMIT), re.MULTILINE))
    chip, ram, limit = (values.get(key, "") for key in (_CHIP, _RAM, _LIMIT))
    if not (chip.startswith("Apple") and ram.isdecimal()):
        return []
    cores = re.search(r'"gpu-core-count" = (\d+)', output_of("ioreg", "-r", "-d", "1", "-c", "AGXAccelerator"))
    name = f"{chip} {cores[1]}-core GPU" if cores else chip
    card = match_driver_name(name) or match_driver_name(chip)
    raised = int(limit) * MiB if limit.isdecimal() else 0  # 0 leaves it to macOS
    share = min(int(ram), raised or metal_bytes(int(ram)))
    return [
        FoundGpu(
            name=name,
            id=card.id if card else "gpu",
            total_bytes=share,
            free_bytes=share,
            architecture="apple",
            unified_bytes=int(ram),
            in_host_ram=True,
            runnable=False,
        )
    ]
