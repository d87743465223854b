"""Builds a `Cluster` from the devices that a user lists, or from this machine."""

from collections.abc import Sequence
from itertools import groupby

from shardwise.hardware.calibration import calibrated_at
from shardwise.hardware.catalogue import card_by_id
from shardwise.hardware.device_list import Item, parse_listing
from shardwise.hardware.gpus import find_gpus, find_unrunnable_gpus
from shardwise.hardware.host import disk_bytes, find_host
from shardwise.hardware.rates import with_known_rates
from shardwise.hardware.reserve import with_reserves
from shardwise.hardware.unified import ram_beside
from shardwise.spec.commands.catalogue import Card
from shardwise.spec.commands.detection import FoundGpu
from shardwise.spec.errors import InputError, shown
from shardwise.spec.hardware import GPUS_PER_NODE, Cluster, Device, DeviceGroup
from shardwise.spec.limits import MAX_DEVICES
from shardwise.spec.notes import Note, warning
from shardwise.spec.settings import Hardware
from shardwise.spec.stack import Task
from shardwise.spec.units import GiB, KiB, MiB, TiB, parse_bytes, parse_count, parse_number, parse_rate

ANY_DISK_BYTES = 16 * TiB  # a listed `disk` of no stated size holds any model
IMPORT_BYTES = 400 * MiB  # torch and transformers, which ranks share through their fork server
MAX_LOCAL_RANKS = 256
_LEAST_PEAK_TFLOPS = 1e-6


def resolve_cluster(on: str | Hardware | None, task: Task, *, to_run: bool = False) -> Cluster:
    """Return the cluster of `on`, or this machine's.

    `to_run` refuses a list that this machine cannot match, and leaves out GPUs that shardwise cannot run on.
    """
    hardware = on if isinstance(on, Hardware) else Hardware(on=on)
    if hardware.on is None:
        groups = _this_machine(hardware.num_gpus, task, to_run)
    elif hardware.num_gpus is not None:
        raise InputError("--on and --num-gpus both say which devices to use", "give one of them, like --on 2xgpu")
    else:
        groups = _listed(parse_listing(hardware.on))
    node = _or(hardware.gpus_per_node, usual_gpus_per_node([group.device for group in groups]))
    cluster = Cluster(
        groups=tuple(groups),
        gpus_per_node=parse_count(node, "--gpus-per-node", most=MAX_DEVICES),
        network_bytes_per_s=None if hardware.network is None else parse_rate(hardware.network),
        ram_bytes_per_s=_host_rate(hardware.ram_bandwidth, "--ram-bandwidth", "80GB/s"),
        pcie_bytes_per_s=_host_rate(hardware.pcie, "--pcie", "16GB/s, which is PCIe 4.0 x8"),
        given_peak_flops=None if hardware.peak_tflops is None else _peak_flops(hardware.peak_tflops),
    )
    if to_run and hardware.on is not None:
        cluster = check_runnable(cluster)
    reserve = None if hardware.reserve is None else parse_bytes(hardware.reserve, "--reserve", least=0)
    return with_reserves(with_known_rates(cluster), reserve)


def check_runnable(cluster: Cluster) -> Cluster:
    """Refuse a cluster that this machine cannot match. Otherwise return it with no memory beyond what is free."""
    wanted = cluster.count("gpu")
    visible = find_gpus() if wanted else ()
    if wanted and not visible and (unrunnable := find_unrunnable_gpus()):
        raise InputError(
            f"{describe(cluster)} needs a GPU, and {why_unrunnable(unrunnable[0])}",
            "leave --on out to run on the CPU, or plan with --on cpu",
        )
    if wanted > len(visible):
        here = ", ".join(gpu.name for gpu in visible) or "none"
        raise InputError(
            f"{describe(cluster)} needs {wanted:,} GPU{'s' if wanted > 1 else ''}, and this machine shows {here}",
            "leave --on out to use this machine, or use --on 2xcpu; `estimate` and `plan` take any hardware",
        )
    if (ranks := cluster.count("cpu")) > MAX_LOCAL_RANKS:
        raise InputError(f"{ranks:,} CPU processes are too many to start", f"use at most {MAX_LOCAL_RANKS}")
    groups = [
        DeviceGroup(device=_matched(device, visible[index], index))
        for index, device in enumerate(cluster.devices("gpu"))
    ]
    taken = sum(group.device.capacity_bytes for group, gpu in zip(groups, visible, strict=False) if gpu.in_host_ram)
    here_cpu = _cpu(ranks, taken) if ranks else None
    for group in cluster.groups:
        if group.device.kind == "cpu" and here_cpu:
            groups.append(group.replace(device=_within(here_cpu, group.device)))
        elif group.device.kind == "disk":
            groups.append(group)
    return with_known_rates(cluster.replace(groups=_merged(groups)))


def describe(cluster: Cluster) -> str:
    """Spell the devices as `--on` takes them."""
    return ",".join(_described(group) for group in cluster.groups)


def why_unrunnable(gpu: FoundGpu) -> str:
    if gpu.architecture == "apple":
        return f"shardwise does not run on the {gpu.name}"
    return f"shardwise runs on the {gpu.name} only with a ROCm build of torch that can use it"


def unused_gpu_note() -> Note | None:
    """Return the warning for a run on a machine whose only GPUs are ones that shardwise cannot run on."""
    if not (unrunnable := find_unrunnable_gpus()) or find_gpus():
        return None
    return warning("gpu-unused", f"{why_unrunnable(unrunnable[0])}, so this is for the CPU")


def usual_gpus_per_node(devices: Sequence[Device]) -> int:
    """Return the GPUs in a node of these devices: one where memory is unified, and more in a rack."""
    sizes = {
        ((card := card_by_id(device.id)) and card.gpus_per_node) or (1 if device.unified_bytes else GPUS_PER_NODE)
        for device in devices
        if device.kind == "gpu"
    }
    return sizes.pop() if len(sizes) == 1 else GPUS_PER_NODE


def card_device(card: Card, size_bytes: int | None = None) -> Device:
    """Turn a catalogue entry and its `:SIZE` into a device, which has no reserve yet."""
    # An upload within one pool is a copy, which reads and writes each byte.
    upload = card.host_gb_per_s or (card.memory_gb_per_s / 2 if card.unified and card.memory_gb_per_s else None)

    def scaled(figure: float | None, unit: float) -> float | None:
        return None if figure is None else round(figure * unit, 0)

    return Device(
        id=card.id,
        name=card.name or card.id,
        kind="gpu",
        capacity_bytes=card.capacity_bytes(size_bytes),
        unified_bytes=(size_bytes or card.listed_bytes) if card.unified else None,
        reserve_bytes=0,
        fp32_flops=scaled(card.tflops.get("fp32"), 1e12),
        fp16_flops=scaled(card.tflops.get("fp16", card.tflops.get("bf16")), 1e12),
        bf16_flops=scaled(card.tflops.get("bf16"), 1e12),
        memory_bytes_per_s=scaled(card.memory_gb_per_s, 1e9),
        link_bytes_per_s=scaled(card.link_gb_per_s, 1e9),
        host_bytes_per_s=scaled(upload, 1e9),
        has_bf16="bf16" in card.tflops or "fp16" not in card.tflops,
        calibrated=calibrated_at(card.name or card.id),
    )


def found_device(gpu: FoundGpu) -> Device:
    """Turn a GPU of this machine into a device, whose capacity is the memory that is free on it."""
    if card := card_by_id(gpu.id):
        return card_device(card).replace(capacity_bytes=gpu.free_bytes, unified_bytes=gpu.unified_bytes)
    return _unknown_gpu(gpu.free_bytes).replace(
        name=gpu.name,
        has_bf16=gpu.has_bf16,
        architecture=gpu.architecture,
        unified_bytes=gpu.unified_bytes,
        calibrated=calibrated_at(gpu.name),
    )


def _this_machine(num_gpus: int | None, task: Task, to_run: bool) -> tuple[DeviceGroup, ...]:
    visible = find_gpus() or (() if to_run or num_gpus == 0 else find_unrunnable_gpus())
    count = parse_count(_or(num_gpus, len(visible)), "--num-gpus", least=0, most=MAX_DEVICES)
    if count > len(visible):
        noun = "GPU" if len(visible) == 1 else "GPUs"
        raise InputError(
            f"--num-gpus is {count:,}, and this machine shows {len(visible) or 'no'} {noun}",
            f"describe other hardware with --on {count}xh100, or use CPU processes with --on {count}xcpu",
        )
    devices = [found_device(gpu) for gpu in visible[:count]]
    if task != "train" or not devices:
        devices.append(_cpu(1, sum(gpu.free_bytes for gpu in visible[:count] if gpu.in_host_ram)))
    if task != "train":
        devices.append(_disk(disk_bytes()[0]))  # its whole size: weights are read where they already lie
    return _merged([DeviceGroup(device=device) for device in devices])


def _listed(items: list[Item]) -> tuple[DeviceGroup, ...]:
    ranks = sum(item.copies for item in items if item.kind == "cpu")
    cpu = _cpu(ranks) if ranks else None
    unsized = any(item.kind == "gpu" and item.card is None and item.cap_bytes is None for item in items)
    visible = (find_gpus() or find_unrunnable_gpus()) if unsized else ()
    groups: list[DeviceGroup] = []
    gpus = 0
    for item in items:
        if item.card:
            groups.append(DeviceGroup(device=card_device(item.card, item.cap_bytes), count=item.copies))
        elif item.kind == "cpu" and cpu:
            size = item.cap_bytes or cpu.capacity_bytes
            groups.append(DeviceGroup(device=cpu.replace(capacity_bytes=size), count=item.copies))
        elif item.kind == "disk":
            groups.append(DeviceGroup(device=_disk(item.cap_bytes or ANY_DISK_BYTES)))
        elif item.cap_bytes:
            groups.append(DeviceGroup(device=_unknown_gpu(item.cap_bytes), count=item.copies))
        elif gpus + item.copies <= len(visible):
            groups += [DeviceGroup(device=found_device(gpu)) for gpu in visible[gpus : gpus + item.copies]]
        else:
            raise InputError(
                f"`gpu` without a size means a GPU of this machine, which shows {len(visible) or 'none'}",
                "give its memory, like gpu:24GiB, or name it, like rtx-4090",
            )
        if item.kind == "gpu":
            gpus += item.copies
    return _merged(_within_pool(groups, items))


def _within_pool(groups: list[DeviceGroup], items: list[Item]) -> list[DeviceGroup]:
    """Cut the listed RAM down to what GPUs of unified memory leave. It is dropped where they leave none."""
    left = ram_beside([group.device for group in groups])
    ranks = sum(item.copies for item in items if item.kind == "cpu")
    if left is None or not ranks:
        return groups
    share = left // ranks // MiB * MiB
    caps = iter(item.cap_bytes or share for item in items if item.kind == "cpu")  # not this machine's free RAM
    return [
        group.replace(device=group.device.replace(capacity_bytes=min(next(caps), share)))
        if group.device.kind == "cpu"
        else group
        for group in groups
        if group.device.kind != "cpu" or share > 0
    ]


def _unknown_gpu(capacity_bytes: int) -> Device:
    return Device(id="gpu", name="GPU", kind="gpu", capacity_bytes=capacity_bytes, reserve_bytes=0)


def _disk(capacity_bytes: int) -> Device:
    return Device(id="disk", name="disk", kind="disk", capacity_bytes=capacity_bytes, reserve_bytes=0)


def _cpu(ranks: int, gpu_bytes: int = 0) -> Device:
    """Return the device of one of `ranks` CPU processes that share this machine, of whose RAM GPUs take `gpu_bytes`."""
    host = find_host()
    free = max(0, host.free_bytes - gpu_bytes)
    share = max(free - IMPORT_BYTES, free // 2) // ranks
    return Device(
        id="cpu",
        name="CPU",
        kind="cpu",
        capacity_bytes=max(1, share // MiB * MiB or share),
        reserve_bytes=0,
        cores=host.cores / ranks,
        calibrated=calibrated_at(host.name),
    )


def _matched(listed: Device, gpu: FoundGpu, index: int) -> Device:
    if listed.id not in ("gpu", gpu.id):
        raise InputError(
            f"GPU {index} is listed as {listed.name}, and this machine's is {gpu.name}",
            f"leave --on out or list it as `{gpu.id}`; CUDA_VISIBLE_DEVICES sets the order",
        )
    return _within(found_device(gpu), listed)


def _within(real: Device, listed: Device) -> Device:
    capacity = min(real.capacity_bytes, listed.capacity_bytes)
    return real.replace(capacity_bytes=capacity, reserve_bytes=listed.reserve_bytes, allowance=listed.allowance)


def _merged(groups: list[DeviceGroup]) -> tuple[DeviceGroup, ...]:
    return tuple(
        DeviceGroup(device=device, count=sum(group.count for group in equal))
        for device, equal in groupby(groups, key=lambda group: group.device)
    )


def _described(group: DeviceGroup) -> str:
    device, size = group.device, group.device.capacity_bytes
    text = f"{group.count}x{device.id}" if group.count > 1 else device.id
    card = card_by_id(device.id)
    if card and card.unified:
        size = device.unified_bytes or size
    if size == (card.listed_bytes if card else ANY_DISK_BYTES if device.kind == "disk" else None):
        return text
    units = (("TiB", TiB), ("GiB", GiB), ("GB", 10**9), ("MiB", MiB), ("MB", 10**6), ("KiB", KiB), ("B", 1))
    return next(f"{text}:{size // unit}{name}" for name, unit in units if size % unit == 0)


def _host_rate(text: str | None, flag: str, example: str) -> float | None:
    return None if text is None else parse_rate(text, flag, example=example)


def _peak_flops(tflops: float) -> float:
    if (peak := parse_number(tflops, "--peak-tflops", example="989")) < _LEAST_PEAK_TFLOPS:
        raise InputError(f"--peak-tflops must be above 0, not {shown(tflops)}", "write it like 989")
    return peak * 1e12


def _or(value: int | None, default: int) -> int:
    return default if value is None else value
