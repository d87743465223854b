"""Finds AMD's GPUs through `rocm-smi`, which needs no torch, and tells their architectures by their LLVM targets."""

import json
import os
import re
from typing import Any

from shardwise.hardware.tools import output_of
from shardwise.spec.architecture import Architecture
from shardwise.spec.commands.detection import FoundGpu

_ARCHITECTURES: dict[str, Architecture] = {
    r"gfx9(08|0a|[45].)": "cdna",
    r"gfx103.": "rdna2",
    r"gfx11..": "rdna3",
    r"gfx120.": "rdna4",
}
_WITHOUT_BF16 = r"gfx(8..|90[0-69c]|10..)"
_STRIX_HALO = "gfx1151"
_OTHER_INTEGRATED = r"gfx(90[29c]|103[3567]|1103|115.)"  # these drive a display, beside the card that computes


def amd_gpu(name: str, target: str, total_bytes: int, free_bytes: int) -> FoundGpu:
    """Describe a card whose target is such as `gfx1100` or `gfx942:sramecc+:xnack-`."""
    target = target.partition(":")[0]
    return FoundGpu(
        name=name,
        id="strix-halo" if target == _STRIX_HALO else "gpu",  # its driver often says only "AMD Radeon Graphics"
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        has_bf16=not re.fullmatch(_WITHOUT_BF16, target),
        architecture=next((kind for form, kind in _ARCHITECTURES.items() if re.fullmatch(form, target)), None),
    )


def rocm_smi_gpus() -> list[FoundGpu]:
    """Return the cards that `rocm-smi` shows, in HIP's order. Visibility variables count if they hold indices."""
    text = output_of("rocm-smi", "--showproductname", "--showmeminfo", "vram", "gtt", "--json")
    try:
        report, _ = json.JSONDecoder().raw_decode(text, text.index("{"))  # warnings may come first
    except ValueError:
        return []
    entries = (entry for name, entry in report.items() if name.startswith("card") and isinstance(entry, dict))
    cards = [{key.lower(): value for key, value in entry.items()} for entry in entries]  # capitals vary by release
    cards.sort(key=lambda card: _number(card, "node id"))
    for variable in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):  # the second chooses among those of the first
        if re.fullmatch(r"[\d\s,-]*", setting := os.environ.get(variable, "all")):
            cards = [cards[index] for index in map(int, re.findall(r"-?\d+", setting)) if 0 <= index < len(cards)]
    return [gpu for card in cards if (gpu := _from_report(card))]


def _from_report(card: dict[str, Any]) -> FoundGpu | None:
    target, name = str(card.get("gfx version", "")), str(card.get("card series", "N/A"))
    if target != _STRIX_HALO and re.fullmatch(_OTHER_INTEGRATED, target):
        return None
    # Strix Halo has RAM that the firmware set aside (VRAM) and RAM that the driver maps (GTT), and uses the larger.
    mapped = target == _STRIX_HALO and _number(card, "gtt total memory (b)") > _number(card, "vram total memory (b)")
    pool = "gtt" if mapped else "vram"
    total, used = _number(card, f"{pool} total memory (b)"), _number(card, f"{pool} total used memory (b)")
    gpu = amd_gpu(f"AMD {target or 'GPU'}" if name == "N/A" else name, target, total, max(0, total - used))
    return gpu.replace(in_host_ram=mapped, runnable=False) if total else None


def _number(card: dict[str, Any], key: str) -> int:
    text = str(card.get(key, ""))
    return int(text) if text.isdecimal() else 0
