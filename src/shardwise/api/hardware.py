"""Lists the GPU catalogue, and detects and calibrates this machine."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from shardwise.hardware.calibration import calibrated_at, calibration_path, save_calibration
from shardwise.hardware.catalogue import (
    HIDDEN_SHARE,
    card_by_id,
    card_name,
    catalogue,
    is_called,
    match_typed_name,
    parse_memory,
    source_credits,
    user_file,
)
from shardwise.hardware.cluster import card_device, describe, resolve_cluster, usual_gpus_per_node, why_unrunnable
from shardwise.hardware.gpus import find_gpus, find_unrunnable_gpus
from shardwise.hardware.host import disk_bytes, find_host
from shardwise.hardware.reserve import with_reserve
from shardwise.spec.architecture import Architecture, Vendor
from shardwise.spec.calibration import Calibrations
from shardwise.spec.commands.catalogue import Card, Catalogue, ListedDevice
from shardwise.spec.commands.detection import Detection, FoundGpu
from shardwise.spec.errors import InputError, require_extra, shown
from shardwise.spec.files import PathLike, check_writable
from shardwise.spec.parsers import choice
from shardwise.spec.paths import cache_folder

_MOST_SECONDS = 3600


def list_hardware(
    *names: str, vendor: str | None = None, architecture: str | None = None, min_memory: int | str | None = None
) -> Catalogue:
    """List the GPUs that `on` can name: all, or those that pass every filter given.

    A device passes `names` if any starts a word of its name, or is its vendor or architecture. `min_memory` allows for
    what drivers and ECC keep, so every 24 GB card passes `"24GiB"`.
    """
    if len(names) > 1 and (named := match_typed_name(" ".join(map(str, names)))):
        names = (named.id,)  # `m4 max` without quotes is one name
    cards = [card for card in catalogue() if not names or any(is_called(card, str(name)) for name in names)]
    if vendor is not None:
        vendor = choice(get_args(Vendor))(vendor, "--vendor")
        cards = [card for card in cards if card.vendor == vendor]
    if architecture is not None:
        architecture = choice(get_args(Architecture))(architecture, "--architecture")
        cards = [card for card in cards if card.architecture == architecture]
    if min_memory is not None:
        least = parse_memory(str(min_memory), "--min-memory")
        cards = [card for card in cards if card.memory_bytes >= least * (1 if card.unified else 1 - HIDDEN_SHARE)]
    return Catalogue(devices=tuple(map(_listed, cards)), sources=source_credits(), user_file=str(user_file()))


def detect_hardware() -> Detection:
    """Describe this machine as a run would see it now: visible GPUs, free memory and container limits."""
    gpus, host, (disk_total, disk_free) = find_gpus() or find_unrunnable_gpus(), find_host(), disk_bytes()
    names = [*(card_name(gpu) for gpu in gpus), host.name]
    return Detection(
        gpus=gpus,
        cpu=host,
        disk_total_bytes=disk_total,
        disk_free_bytes=disk_free,
        on=describe(resolve_cluster(None, "train")),
        calibrated={name: when for name in names if (when := calibrated_at(name))},
        notes=tuple(dict.fromkeys(note for gpu in gpus for note in _notes_on(gpu))),
    )


def _notes_on(gpu: FoundGpu) -> Iterator[str]:
    if (card := card_by_id(gpu.id)) is None:
        yield f"{gpu.name} is not in the catalogue. For MFU give --peak-tflops, or add it to {user_file()}."
    elif card.vendor == "apple" and gpu.name not in card.driver_names:
        yield f"Times are those of the {card.driver_names[0]}. --ram-bandwidth gives this chip's own bandwidth."
    if gpu.in_host_ram:
        yield "The GPU and the CPU share one pool of memory: what either takes is gone for the other."
    if not gpu.runnable:
        yield f"`train`, `generate` and `measure` use the CPU: {why_unrunnable(gpu)}."


def calibrate_hardware(*, disk: PathLike | None = None, seconds: float = 20) -> Calibrations:
    """Measure this machine and save the rates, which later predictions use.

    `disk` is a folder on the disk that weights are streamed from. `seconds` is spent on timing kernels.
    """
    require_extra("run", "calibration")
    if not (isinstance(seconds, int | float) and 0 <= seconds <= _MOST_SECONDS):
        raise InputError(f"--seconds must be from 0 to {_MOST_SECONDS}, not {shown(seconds)}", "20 is enough")
    folder = cache_folder() if disk is None else Path(disk).expanduser()
    if disk is not None and not folder.is_dir():
        raise InputError(f"--disk {disk} is not a folder", "give a folder on the disk that holds your weights")
    start, host = time.monotonic(), find_host()
    check_writable(calibration_path(host.name))
    from shardwise.calibration.calibrate import calibrate_machine

    made, notes = calibrate_machine(host, find_gpus(), folder, seconds)
    files = tuple(str(save_calibration(calibration)) for calibration in made)
    return Calibrations(calibrations=tuple(made), files=files, seconds=time.monotonic() - start, notes=tuple(notes))


def _listed(card: Card) -> ListedDevice:
    device = with_reserve(card_device(card).replace(architecture=card.architecture))
    return ListedDevice(
        id=card.id,
        name=device.name,
        aliases=card.aliases,
        capacity_bytes=device.capacity_bytes,
        reserve_bytes=device.reserve_bytes,
        usable_bytes=max(0, device.usable_bytes),
        peak_flops={dtype: round(tflops * 1e12, 0) for dtype, tflops in card.tflops.items()},
        memory_bytes_per_s=device.memory_bytes_per_s,
        link=card.link,
        link_bytes_per_s=device.link_bytes_per_s,
        host_bytes_per_s=device.host_bytes_per_s,
        note=card.note,
        sources=card.sources,
        vendor=card.vendor,
        architecture=card.architecture,
        unified_bytes=device.unified_bytes,
        gpus_per_node=usual_gpus_per_node([device]),
    )
