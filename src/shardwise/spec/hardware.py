"""Defines devices, and the clusters that they form."""

from collections.abc import Callable, Iterator
from typing import Literal, Self, cast

from shardwise.spec.allowance import Allowance
from shardwise.spec.architecture import CAPABILITY, Target
from shardwise.spec.calibration import Calibration
from shardwise.spec.record import Record
from shardwise.spec.workload import DType

DeviceKind = Literal["gpu", "cpu", "disk"]

GPUS_PER_NODE = 8
_LARGEST_SERVER = 16  # GPUs; a larger node is a rack of many hosts on one NVLink switch
_GPUS_PER_TRAY = 4  # of an NVL72 rack


class Device(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A device is one GPU, one CPU process with its share of RAM, or a disk. An unknown rate is None."""

    id: str  # as `--on` takes it: "rtx-4090", "gpu", "cpu", "disk"
    name: str  # as answers print it: "RTX 4090"
    kind: DeviceKind
    capacity_bytes: int
    reserve_bytes: int  # set aside for what is no tensor, when the device is full
    allowance: Allowance | None = None  # a GPU's reserve by cause, unless `--reserve` gave it
    fp32_flops: float | None = None  # dense peaks, per second
    fp16_flops: float | None = None
    bf16_flops: float | None = None
    fp8_flops: float | None = None  # None also where it has no such units
    fp4_flops: float | None = None
    unified_bytes: int | None = None  # the whole RAM of a machine with unified memory; the capacity is a share of it
    memory_bytes_per_s: float | None = None
    link_bytes_per_s: float | None = None  # to its peers in a node, one way
    host_bytes_per_s: float | None = None  # from RAM, one way
    has_bf16: bool = True
    cores: float | None = None  # a CPU process's share; below 1 when processes outnumber cores
    calibrated: str | None = None  # when this machine measured it
    # From the catalogue and the calibration files, so that the cost model reads no file and a plan carries its rates.
    architecture: str | None = None
    link: str | None = None
    best_matmul_flops: float | None = None
    calibration: Calibration | None = None
    read_bytes_per_s: float | None = None  # of a disk

    @property
    def target(self) -> Target:
        if self.kind != "gpu":
            return "cpu"
        if self.architecture in (None, "other"):
            return "gpu" if self.has_bf16 else "turing"
        return cast(Target, self.architecture)

    @property
    def usable_bytes(self) -> int:
        """Return the memory left for tensors. It is below zero on a device that is smaller than its reserve."""
        return self.capacity_bytes - self.reserve_bytes

    def peak_flops(self, dtype: DType) -> float | None:
        return {"float32": self.fp32_flops, "float16": self.fp16_flops, "bfloat16": self.bf16_flops}[dtype]


class DeviceGroup(Record, frozen=True, kw_only=True):
    device: Device
    count: int = 1


class Cluster(Record, frozen=True, kw_only=True, cache_hash=True):
    """A cluster lists the devices that a job may use, in order."""

    groups: tuple[DeviceGroup, ...]
    gpus_per_node: int = GPUS_PER_NODE
    network_bytes_per_s: float | None = None  # per node, one way
    given_peak_flops: float | None = None  # `--peak-tflops`
    ram_bytes_per_s: float | None = None  # `--ram-bandwidth`
    pcie_bytes_per_s: float | None = None  # `--pcie`

    def devices(self, kind: DeviceKind) -> Iterator[Device]:
        for group in self.groups:
            if group.device.kind == kind:
                yield from (group.device for _ in range(group.count))

    def count(self, kind: DeviceKind) -> int:
        return sum(group.count for group in self.groups if group.device.kind == kind)

    @property
    def ranks_per_node(self) -> int:
        """Return the GPUs that a job uses in each node. It takes equal parts of racks: 512 GPUs are 8 × 64 of 72."""
        node, gpus = self.gpus_per_node, self.count("gpu")
        if node <= _LARGEST_SERVER or gpus <= node:
            return node
        return next((part for part in range(node, node // 2, -1) if gpus % part == 0), node)

    @property
    def gpus_per_host(self) -> int:
        """Return the GPUs under one operating system, which in a rack are those of one tray."""
        return self.gpus_per_node if self.gpus_per_node <= _LARGEST_SERVER else _GPUS_PER_TRAY

    @property
    def compute_kind(self) -> DeviceKind:
        """Return the kind of device that does the arithmetic: GPUs if there are any, or else CPUs."""
        return "gpu" if self.count("gpu") else "cpu"

    @property
    def main(self) -> Device:
        """Return the first device that computes."""
        return next(self.devices(self.compute_kind))

    @property
    def computing(self) -> list[Device]:
        """Return the distinct devices that compute."""
        kind = self.compute_kind
        return [group.device for group in self.groups if group.device.kind == kind]

    @property
    def target(self) -> Target:
        """Return the oldest architecture among the devices that compute, since all run the same code."""
        usual = CAPABILITY["ampere"]
        return min(self.computing, key=lambda device: (device.has_bf16, CAPABILITY.get(device.target, usual))).target

    @property
    def smallest(self) -> Device:
        """Return the computing device with the least usable memory. Ranks do equal work, so it decides what fits."""
        return min(self.computing, key=lambda device: device.usable_bytes)

    def with_devices(self, change: Callable[[Device], Device], kind: DeviceKind | None = None) -> Self:
        """Return a copy with `change` applied to every device, or to those of one kind."""
        groups = (
            group.replace(device=change(group.device)) if kind in (None, group.device.kind) else group
            for group in self.groups
        )
        return self.replace(groups=tuple(groups))

    def with_gpus(self, count: int) -> Self:
        """Return a copy with more of the first GPU, or fewer, so that there are `count` in all."""
        groups = list(self.groups)
        first = next(index for index, group in enumerate(groups) if group.device.kind == "gpu")
        groups[first] = groups[first].replace(count=groups[first].count + count - self.count("gpu"))
        return self.replace(groups=tuple(groups))

    def peak_flops(self, dtype: DType) -> float | None:
        """Return the peak FLOP/s per device behind MFU: the one given, or the datasheets' mean dense peak."""
        if self.given_peak_flops:
            return self.given_peak_flops
        kind = self.compute_kind
        peaks = [(group.device.peak_flops(dtype), group.count) for group in self.groups if group.device.kind == kind]
        if not all(peak for peak, _ in peaks):
            return None
        return sum(peak * count for peak, count in peaks if peak) / self.count(kind)
