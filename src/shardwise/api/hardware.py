"""Lists the GPU catalogue, and detects and calibrates this machine."""

import time
from pathlib import Path

from shardwise.hardware.calibration import calibrated_at, calibration_path, save_calibration
from shardwise.hardware.catalogue import card_name, catalogue, source_credits, user_file
from shardwise.hardware.cluster import card_device, describe, resolve_cluster
from shardwise.hardware.gpus import find_gpus
from shardwise.hardware.host import disk_bytes, find_host
from shardwise.spec.calibration import Calibrations
from shardwise.spec.commands.catalogue import Card, Catalogue, ListedDevice
from shardwise.spec.commands.detection import Detection
from shardwise.spec.errors import InputError, require_extra, shown
from shardwise.spec.files import PathLike, check_writable
from shardwise.spec.paths import cache_folder

_MOST_SECONDS = 3600


def list_hardware() -> Catalogue:
    """List every GPU that `on` can name."""
    return Catalogue(devices=tuple(map(_listed, catalogue())), sources=source_credits(), user_file=str(user_file()))


def detect_hardware() -> Detection:
    """Describe this machine as a run would see it now: visible GPUs, free memory and container limits."""
    gpus, host, (disk_total, disk_free) = find_gpus(), find_host(), disk_bytes()
    names = [*(card_name(gpu) for gpu in gpus), host.name]
    strangers = dict.fromkeys(gpu.name for gpu in gpus if gpu.id == "gpu")
    return Detection(
        gpus=gpus,
        cpu=host,
        disk_total_bytes=disk_total,
        disk_free_bytes=disk_free,
        on=describe(resolve_cluster(None, "train")),
        calibrated={name: when for name in names if (when := calibrated_at(name))},
        notes=tuple(
            f"{name} is not in the catalogue. For MFU give --peak-tflops, or add it to {user_file()}."
            for name in strangers
        ),
    )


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
    device = card_device(card)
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
    )
