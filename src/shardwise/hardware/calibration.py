"""Reads and writes calibration files: one for each processor or model of GPU that was measured on this machine."""

import functools
import re
from pathlib import Path

from shardwise.spec.calibration import Calibration
from shardwise.spec.documents import read_document, write_document
from shardwise.spec.errors import InputError
from shardwise.spec.paths import config_folder


def calibration_path(name: str) -> Path:
    """Return the path of a calibration. It is named after the device, so unequal machines can share a home folder."""
    return config_folder() / "calibrations" / (re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:100] + ".json")


def load_calibration(name: str) -> Calibration | None:
    path = calibration_path(name)
    try:
        status = path.stat()
    except OSError:
        return None
    return _read(path, status.st_mtime_ns, status.st_size)


def calibrated_at(name: str) -> str | None:
    calibration = load_calibration(name)
    return calibration.measured_at if calibration else None


def save_calibration(calibration: Calibration) -> Path:
    path = calibration_path(calibration.device)
    write_document(path, calibration)
    return path


@functools.lru_cache(maxsize=16)
def _read(path: Path, *_version: int) -> Calibration:
    try:
        calibration: Calibration = read_document(path, Calibration, "calibration")
    except InputError as error:
        raise InputError(error.message, "run `shardwise hardware calibrate` again, or delete the file") from error
    return calibration
