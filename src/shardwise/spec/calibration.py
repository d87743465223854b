"""Defines the records of a calibration, which holds the rates that were measured on this machine."""

from bisect import bisect_left
from math import log
from typing import Annotated, Literal

from msgspec import Meta

from shardwise.spec.documents import Document
from shardwise.spec.record import Record
from shardwise.spec.workload import DType

Positive = Annotated[float, Meta(ge=1e-12, le=1e24)]

MOVED_PER_OUTPUT = 2.5  # bytes that the timed element-wise kernels read and write, for each byte of their outputs


class Curve(Record, frozen=True, kw_only=True):
    """A curve gives a rate that depends on the size of the work."""

    sizes: tuple[Positive, ...]
    rates: tuple[Positive, ...]

    def __post_init__(self) -> None:
        if not self.sizes or len(self.sizes) != len(self.rates) or list(self.sizes) != sorted(set(self.sizes)):
            raise ValueError("a curve needs rising sizes, and one rate for each")

    def at(self, size: float) -> float:
        """Return the rate at `size`, interpolated on log-log scales and constant beyond the ends."""
        right = bisect_left(self.sizes, size)
        if right in (0, len(self.sizes)):
            return self.rates[-1] if right else self.rates[0]
        along = log(size / self.sizes[right - 1]) / log(self.sizes[right] / self.sizes[right - 1])
        return float(self.rates[right - 1] * (self.rates[right] / self.rates[right - 1]) ** along)


class Rates(Record, frozen=True, kw_only=True):
    """These are the rates that one process gets from a GPU, or from a number of cores."""

    threads: Annotated[int, Meta(ge=1)] = 1
    matmul_flops: dict[DType, Curve]  # by `matmul_size`
    attention_flops: dict[DType, Positive]  # fused and causal, counting the half that is computed
    memory_bytes_per_s: Curve  # element-wise kernels, by the bytes that one reads and writes
    update_bytes_per_s: Positive  # a fused optimizer
    launch_seconds: Positive  # the host's time for one operation

    def __post_init__(self) -> None:
        if "float32" not in self.matmul_flops or self.matmul_flops.keys() != self.attention_flops.keys():
            raise ValueError("matmul and attention rates are needed for the same types, float32 among them")


class Collectives(Record, frozen=True, kw_only=True):
    """This record holds the latency and bus bandwidth of an all-reduce among the ranks of this machine."""

    ranks: Annotated[int, Meta(ge=2)]
    latency_seconds: Positive
    bus_bytes_per_s: Positive


class Calibration(Document, frozen=True, kw_only=True, tag="calibration"):
    device: str  # the processor's or GPU's name
    device_kind: Literal["gpu", "cpu"]
    measured_at: str
    rates: Annotated[tuple[Rates, ...], Meta(min_length=1)]  # on a CPU: one thread, then all
    collectives: Collectives | None = None
    host_bytes_per_s: Positive | None = None  # from RAM to the GPU
    disk_bytes_per_s: Positive | None = None
    versions: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash((self.device, self.measured_at))  # its dicts have no hash, and devices are keys of caches


class Calibrations(Document, frozen=True, kw_only=True, tag="calibrations"):
    """This document is the answer of `hardware calibrate`."""

    calibrations: tuple[Calibration, ...]
    files: tuple[str, ...]
    seconds: float
    notes: tuple[str, ...] = ()


def matmul_size(m: int, n: int, k: int) -> float:
    """Return the harmonic mean of the sides: the side of the square matmul with the same arithmetic intensity."""
    return 3 / (1 / m + 1 / n + 1 / k)
