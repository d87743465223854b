"""Chooses the devices that a benchmark runs on."""

from itertools import groupby

from shardwise.console import warn
from shardwise.hardware.cluster import resolve_cluster
from shardwise.hardware.gpus import find_gpus
from shardwise.launcher.gpu_support import require_usable_gpus
from shardwise.launcher.launch import torchrun_world
from shardwise.meter.machine import describe_machine
from shardwise.spec.errors import DoesNotFitError
from shardwise.spec.hardware import Cluster, DeviceGroup
from shardwise.spec.limits import MAX_DEVICES
from shardwise.spec.measurement import Machine
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import Hardware
from shardwise.spec.units import format_bytes, parse_count


def benchmark_cluster(on: str | Hardware | None, *, cpu_ranks: int = 1) -> Cluster:
    """Return the devices of `on`, with `num_gpus` cut down to those that exist.

    With no devices listed and no GPU to use, return `cpu_ranks` CPU processes, or as many as torchrun started.
    """
    hardware = on if isinstance(on, Hardware) else Hardware(on=on)
    if hardware.on is None:
        visible = len(find_gpus())
        asked = visible if hardware.num_gpus is None else hardware.num_gpus
        asked = parse_count(asked, "--num-gpus", least=0, most=MAX_DEVICES)
        if asked > visible:
            used = f"using {visible}" if visible else f"using the CPU (--on {asked}xcpu starts {asked} processes)"
            warn(f"--num-gpus is {asked}, and this machine shows {visible or 'none'}: {used}")
        if count := min(asked, visible):
            hardware = hardware.replace(num_gpus=count)
        else:
            world = torchrun_world()
            hardware = hardware.replace(on=f"{world[1] if world else cpu_ranks}xcpu", num_gpus=None)
    cluster = resolve_cluster(hardware, "train", to_run=True)
    if cluster.compute_kind == "gpu":
        require_usable_gpus(range(cluster.count("gpu")))
    return cluster


def first_devices(cluster: Cluster, count: int) -> Cluster:
    """Keep the first `count` devices that compute. CPU processes take over the cores of those left out."""
    devices = list(cluster.devices(cluster.compute_kind))
    used = [device.replace(cores=device.cores and device.cores * len(devices) / count) for device in devices[:count]]
    return cluster.replace(
        groups=tuple(DeviceGroup(device=device, count=len(list(run))) for device, run in groupby(used))
    )


def machine_of(cluster: Cluster) -> Machine:
    kind = cluster.compute_kind
    return describe_machine(f"cuda:{index}" if kind == "gpu" else "cpu" for index in range(cluster.count(kind)))


def require_fit(prediction: Prediction, hint: str) -> None:
    if not prediction.fits:
        device = prediction.tightest
        usable = format_bytes(max(0, device.capacity_bytes - device.reserve_bytes))
        raise DoesNotFitError(
            f"the benchmark needs {format_bytes(device.peak_bytes)}, and {device.name} has {usable}", hint, prediction
        )
