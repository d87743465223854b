"""Measures this machine: each kind of device, its collectives and its disk."""

import mmap
import os
import statistics
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise.calibration.kernels import measure_rates, upload_rate
from shardwise.console import progress
from shardwise.hardware.catalogue import card_name
from shardwise.launcher.gpu_support import require_usable_gpus
from shardwise.launcher.launch import LaunchConfig, Rank, launch
from shardwise.meter.clock import NOISY_SPREAD, sample
from shardwise.spec.calibration import Calibration, Collectives, Rates
from shardwise.spec.commands.detection import FoundGpu, FoundHost
from shardwise.spec.drafts import scratch_folder
from shardwise.spec.errors import InputError
from shardwise.spec.units import MiB

_SMALL_BYTES = 4096
_LARGE_BYTES = {"cpu": 16 * MiB, "cuda": 256 * MiB}
_DISK_BYTES = 256 * MiB
_DISK_BLOCK_BYTES = 8 * MiB
_DISK_WRITE_SECONDS = 3  # a slow disk is measured on what it has taken by then


def calibrate_machine(
    host: FoundHost, gpus: Sequence[FoundGpu], disk: Path, seconds: float
) -> tuple[list[Calibration], list[str]]:
    """Return a calibration for the processor and each model of GPU, and notes. `seconds` is for all the kernels."""
    notes: list[str] = []
    try:
        if gpus:
            require_usable_gpus(range(len(gpus)))
    except InputError as error:
        notes.append(f"No GPU was measured: {error.message}.")
        gpus = ()
    models = {card_name(gpu): index for index, gpu in reversed(list(enumerate(gpus)))}
    threads = max(1, int(host.cores))
    each = seconds / ((2 if threads > 1 else 1) + 2 * len(models))

    with progress("Measuring two CPU ranks of one thread"):
        collectives, timed = launch(_cpu_pair, each, threads > 1, ranks=LaunchConfig(count=2, threads=1))[0]
    if threads > 1:
        with progress(f"Measuring {threads} CPU threads"):
            timed += launch(_all_threads, each, ranks=LaunchConfig(threads=threads, isolate=True))
    spreads = [spread for _, spread in timed]
    with progress("Measuring the disk"):
        try:
            disk_rate = read_rate(disk)
        except OSError as error:
            disk_rate = None
            notes.append(f"The disk was not measured: {error.strerror or error} ({disk}). --disk names another folder.")
    cpu = Calibration(
        device=host.name,
        device_kind="cpu",
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        rates=tuple(rates for rates, _ in timed),
        collectives=collectives,
        disk_bytes_per_s=disk_rate,
        versions={"torch": str(torch.__version__)},
    )

    made, between = [cpu], None
    if len(gpus) > 1:
        with progress(f"Measuring collectives among {len(gpus)} GPUs"):
            between = launch(_collectives, ranks=LaunchConfig(count=len(gpus), kind="gpu"))[0]
    for name, index in models.items():
        with progress(f"Measuring {name}"):
            rates, spread, upload = launch(_gpu, index, 2 * each, ranks=LaunchConfig(kind="gpu", isolate=True))[0]
        spreads.append(spread)
        measured = {"rates": (rates,), "collectives": between, "host_bytes_per_s": upload, "disk_bytes_per_s": None}
        made.append(cpu.replace(device=name, device_kind="gpu", **measured))
    if max(spreads) > NOISY_SPREAD:
        notes.append(
            f"Repeats differed by {max(spreads):.0%}. If the machine was busy, calibrate again when it is idle."
        )
    return made, notes


def read_rate(folder: Path) -> float:
    """Measure the bytes a second read from the disk under `folder`, past the page cache."""
    if not hasattr(os, "posix_fadvise"):
        raise OSError("this system cannot drop a file from its cache")
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(".calibration-", folder) as scratch, (scratch / "blocks").open("wb") as file:
        block, deadline = os.urandom(_DISK_BLOCK_BYTES), time.monotonic() + _DISK_WRITE_SECONDS
        while file.tell() < _DISK_BYTES and time.monotonic() < deadline:
            file.write(block)
            file.flush()
            os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            descriptor = os.open(file.name, os.O_RDONLY | os.O_DIRECT)  # as streamed weights are read
        except OSError:
            descriptor = os.open(file.name, os.O_RDONLY)
        with os.fdopen(descriptor, "rb", buffering=0) as reader, mmap.mmap(-1, _DISK_BLOCK_BYTES) as aligned:
            start = time.perf_counter()
            total = sum(iter(lambda: reader.readinto(aligned), 0))
            return total / (time.perf_counter() - start)


def _all_threads(rank: Rank, seconds: float) -> tuple[Rates, float]:
    return measure_rates(rank.device, seconds)


def _cpu_pair(rank: Rank, seconds: float, side_by_side: bool) -> tuple[Collectives, list[tuple[Rates, float]]]:
    """Measure collectives and kernel rates on two CPU ranks.

    Both work at once where there are cores for it: ranks share caches and memory in a real run too.
    """
    collectives = _collectives(rank)
    return collectives, [measure_rates(rank.device, seconds)] if side_by_side or rank.index == 0 else []


def _gpu(rank: Rank, index: int, seconds: float) -> tuple[Rates, float, float]:
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return *measure_rates(device, seconds), upload_rate(device)


def _collectives(rank: Rank) -> Collectives:
    def all_reduce_seconds(size_bytes: int, calls: int) -> float:
        tensor = torch.zeros(size_bytes // 4, device=rank.device)
        runs = sample(lambda: [dist.all_reduce(tensor) for _ in range(calls)], rank.device, repeats=7)
        return statistics.median(runs) / calls

    large = _LARGE_BYTES[rank.device.type]
    return Collectives(
        ranks=rank.count,
        latency_seconds=all_reduce_seconds(_SMALL_BYTES, 10),
        bus_bytes_per_s=2 * (1 - 1 / rank.count) * large / all_reduce_seconds(large, 1),
    )
