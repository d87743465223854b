"""Times one kernel on one device, by a roofline model of its datasheet or from a calibration."""

import functools
from dataclasses import dataclass
from math import inf, log
from typing import Literal, Protocol

from shardwise.cost.segments import Kernel
from shardwise.cost.timing.constants import Constants
from shardwise.spec.calibration import MOVED_PER_OUTPUT, Calibration, Rates, matmul_size
from shardwise.spec.hardware import Device
from shardwise.spec.units import MiB
from shardwise.spec.workload import DType, Workload

# Whose fitted rates apply. compiled: torch's own attention and products, with generated kernels between them.
# fused: apex's kernels and flash-attn. te: Transformer Engine's, with cuDNN's attention.
KernelStyle = Literal["stock", "compiled", "fused", "te"]

_OLDER_HOSTS = ("volta", "turing", "ampere")
_MAPPED_BYTES = 32 * MiB  # from here up, glibc's malloc always asks the system for new pages
_LARGEST_HEAD = 256
_FEW_HEADS = 64  # over all sequences: the most in the published runs, which decode one sequence


class Speeds(Protocol):
    """Speeds time one kernel, as (arithmetic, memory traffic) seconds that add up, and give other work its rates."""

    @property
    def stream_bytes_per_s(self) -> float: ...
    @property
    def host_seconds(self) -> float: ...
    @property
    def product_host_seconds(self) -> float: ...
    def matmul(self, kernel: Kernel) -> tuple[float, float]: ...
    def attention(self, kernel: Kernel) -> tuple[float, float]: ...
    def elementwise(self, moved_bytes: float, launches: int = 1, in_place: bool = False) -> float: ...
    def __hash__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class DatasheetSpeeds:
    """These speeds follow a roofline model, with losses for small matmuls and short sequences."""

    half_flops: float  # sustained, on large 16-bit products
    single_flops: float
    attention_share: float
    stream_bytes_per_s: float
    elementwise_bytes_per_s: float
    host_seconds: float
    product_host_factor: float = 1.0
    kernel_seconds: float = 0.0
    tail_elements: float = 0.0
    blend: float = 1.0
    thin_share: float = 1.0
    ramp_keys: float = 0.0
    heads_bytes_per_s: float = inf
    fault_bytes_per_s: float = inf  # of new pages, on a CPU
    fp8_gain: float = 1.0
    grouped_share: float = 1.0

    @property
    def product_host_seconds(self) -> float:
        return self.host_seconds * self.product_host_factor

    def matmul(self, kernel: Kernel) -> tuple[float, float]:
        products, m, n, k = kernel.dims
        outputs = products * m * n
        # Products too small to fill the device are split along k, so the tail at most doubles their time.
        tail = self.tail_elements / (outputs + self.tail_elements or 1)
        arithmetic = kernel.flops / self._flops(kernel) * (1 + tail)
        thin = products > 1 and min(m, n, k) <= _LARGEST_HEAD
        arithmetic /= self.grouped_share if products > 1 and not thin else 1
        arithmetic, traffic = self._roofline(kernel, arithmetic, kernel.moved_bytes / (self.thin_share if thin else 1))
        return arithmetic, traffic + kernel.launches * _mapped_output(kernel) / self.fault_bytes_per_s

    def attention(self, kernel: Kernel) -> tuple[float, float]:
        rate = self._flops(kernel) * self.attention_share
        arithmetic = kernel.flops / rate * (1 + self.ramp_keys / max(kernel.dims[2], 1))
        walked = _decoding_seconds(kernel, self.heads_bytes_per_s) * self.stream_bytes_per_s
        return self._roofline(kernel, arithmetic, max(kernel.moved_bytes, walked))

    def elementwise(self, moved_bytes: float, launches: int = 1, in_place: bool = False) -> float:
        written = moved_bytes / MOVED_PER_OUTPUT
        faults = written / self.fault_bytes_per_s if written >= launches * _MAPPED_BYTES and not in_place else 0.0
        return moved_bytes / self.elementwise_bytes_per_s + faults + launches * self.kernel_seconds

    def _flops(self, kernel: Kernel) -> float:
        return self.single_flops if kernel.itemsize == 4 else self.half_flops * self.fp8_gain ** (kernel.itemsize == 1)

    def _roofline(self, kernel: Kernel, arithmetic: float, moved_bytes: float) -> tuple[float, float]:
        traffic, least = moved_bytes / self.stream_bytes_per_s, kernel.launches * self.kernel_seconds
        if arithmetic > traffic:
            return arithmetic + least, self.blend * traffic
        return self.blend * arithmetic, traffic + least


@dataclass(frozen=True, eq=False)
class CalibratedSpeeds:
    """These speeds follow the curves that `hardware calibrate` measured."""

    rates: Rates
    half: DType  # the 16-bit type in use
    scale: float  # this device's share of the cores that were measured
    heads_bytes_per_s: float
    host_seconds: float
    kernel_seconds: float
    maps_pages: bool  # a large output is new memory, each page of which faults when first written

    @property
    def stream_bytes_per_s(self) -> float:
        return self.rates.update_bytes_per_s * self.scale

    @property
    def product_host_seconds(self) -> float:
        return self.host_seconds  # measured as a mean over all kinds of kernel

    def matmul(self, kernel: Kernel) -> tuple[float, float]:
        curve = self.rates.matmul_flops[self._dtype(kernel)]
        size = matmul_size(*(max(side, 1) for side in kernel.dims[1:]))
        rate = curve.at(size) * min(1.0, size / curve.sizes[0])
        seconds = kernel.flops / (rate * self.scale)
        arithmetic = kernel.flops / (max(curve.rates) * self.scale)
        if self.maps_pages and (output := _mapped_output(kernel)):
            seconds += kernel.launches * self.elementwise(MOVED_PER_OUTPUT * output)
        return arithmetic, seconds - arithmetic + kernel.launches * self.kernel_seconds

    def attention(self, kernel: Kernel) -> tuple[float, float]:
        arithmetic = kernel.flops / (self.rates.attention_flops[self._dtype(kernel)] * self.scale)
        traffic = max(kernel.moved_bytes / self.stream_bytes_per_s, _decoding_seconds(kernel, self.heads_bytes_per_s))
        return arithmetic, max(0.0, traffic - arithmetic) + kernel.launches * self.kernel_seconds

    def elementwise(self, moved_bytes: float, launches: int = 1, in_place: bool = False) -> float:
        rate = self.rates.memory_bytes_per_s.at(moved_bytes / max(launches, 1)) * self.scale
        rate = max(rate, self.stream_bytes_per_s) if in_place else rate
        return moved_bytes / rate + launches * self.kernel_seconds

    def _dtype(self, kernel: Kernel) -> DType:
        return self.half if kernel.itemsize < 4 and self.half in self.rates.matmul_flops else "float32"


def _mapped_output(kernel: Kernel) -> int:
    """Return the bytes of a matmul's output if on a CPU they would be newly mapped pages, or else 0."""
    products, m, n, _ = kernel.dims
    size = products * m * n * kernel.itemsize
    return size if size >= _MAPPED_BYTES and not kernel.in_place else 0


def _decoding_seconds(kernel: Kernel, heads_bytes_per_s: float) -> float:
    """Return a lower bound on attention's time for one new token, where each query head reads the KV cache itself."""
    heads, queries, keys, head_dim = kernel.dims
    if queries > 1:
        return 0.0
    return 2 * min(heads, _FEW_HEADS) * keys * head_dim * kernel.itemsize / heads_bytes_per_s


def kernel_style(workload: Workload) -> KernelStyle:
    """Return the style of a training step. Megatron-LM runs bf16 weights and fused attention in Transformer Engine."""
    facts = workload.facts
    if facts.kernels == "stock":
        return "compiled" if workload.compile or facts.layers.fused_elementwise else "stock"
    return "te" if workload.weight_dtype == "bfloat16" and workload.attention != "eager" else "fused"


def speed_is_known(device: Device, given_peak_flops: float | None) -> bool:
    peak = device.fp16_flops or device.fp32_flops or given_peak_flops
    return device.kind == "cpu" or bool(peak) or device.calibration is not None


@functools.lru_cache(maxsize=256)
def speeds_of(
    device: Device, dtype: DType, kernels: KernelStyle, peak_flops: float | None, constants: Constants
) -> Speeds:
    """Return a device's speeds, from its calibration if it has one.

    `peak_flops` is that of `dtype` as the user gave it, and counts only for a GPU that has none.
    """
    calibration = device.calibration
    if calibration:
        return _measured(calibration, device, dtype, kernels, constants)
    if device.kind == "cpu":
        return _generic_cpu(device, kernels, constants)
    return _datasheet(device, dtype, kernels, peak_flops, constants)


def _datasheet(
    device: Device, dtype: DType, kernels: KernelStyle, given: float | None, constants: Constants
) -> DatasheetSpeeds:
    family = device.architecture or "other"
    fp32_share = constants["typical_fp32_share"]
    single = device.fp32_flops or (given if dtype == "float32" and not device.fp16_flops else None)
    half = device.fp16_flops or (single / fp32_share if single else given or constants["typical_flops"])
    single = single or half * fp32_share
    bandwidth = device.memory_bytes_per_s or half / constants["typical_flops_per_byte"]
    measured = device.best_matmul_flops
    best = min(half, measured) if measured else half * constants["best_matmul_share"]
    if dtype == "bfloat16" and not device.has_bf16:  # emulated without tensor cores
        best = single * constants["best_matmul_share"]
    sustained = constants.of("matmul_share", family) if measured else constants["matmul_share"]
    sustained = constants.of("matmul_share", device.id, default=sustained)
    older = constants["older_host_factor"] if family in _OLDER_HOSTS else 1.0
    return DatasheetSpeeds(
        half_flops=best * sustained,
        single_flops=single * constants["best_matmul_share"] * sustained,
        attention_share=constants.of(f"attention_share.{'stock' if kernels == 'compiled' else kernels}", family),
        stream_bytes_per_s=bandwidth * constants["stream_share"],
        elementwise_bytes_per_s=bandwidth * constants[f"elementwise_share.{kernels}"],
        host_seconds=_host_seconds(kernels, constants) * older,
        product_host_factor=constants["host_product_factor"],
        kernel_seconds=constants["kernel_seconds"],
        tail_elements=constants["matmul_tail_elements"],
        blend=constants["roofline_blend"],
        thin_share=constants["thin_matmul_share"],
        ramp_keys=constants["attention_ramp_keys"],
        heads_bytes_per_s=constants["decode_heads_bytes_per_s"],
        fp8_gain=(device.fp8_flops or 2 * half) / half * constants.of("fp8_share", family),
        grouped_share=constants["grouped_matmul_share"],
    )


def _host_seconds(kernels: KernelStyle, constants: Constants) -> float:
    return constants[f"host_seconds.{'fused' if kernels == 'compiled' else kernels}"]


def _generic_cpu(device: Device, kernels: KernelStyle, constants: Constants) -> DatasheetSpeeds:
    cores = device.cores or 1.0
    flops = cores * constants["cpu_core_flops"]
    bandwidth = min(cores * constants["cpu_core_bytes_per_s"], constants["cpu_bytes_per_s"])
    if device.memory_bytes_per_s:  # `--ram-bandwidth`
        bandwidth = device.memory_bytes_per_s * constants["ram_share"]
    return DatasheetSpeeds(
        half_flops=flops,
        single_flops=flops,
        attention_share=constants["attention_share.stock"],
        stream_bytes_per_s=bandwidth,
        elementwise_bytes_per_s=bandwidth,
        host_seconds=_host_seconds(kernels, constants) / min(cores, 1.0),
        fault_bytes_per_s=min(cores * constants["cpu_core_fault_bytes_per_s"], bandwidth),
    )


def _measured(
    calibration: Calibration, device: Device, dtype: DType, kernels: KernelStyle, constants: Constants
) -> CalibratedSpeeds:
    on_gpu = device.kind == "gpu"
    cores = 1.0 if on_gpu else device.cores or 1.0
    threads = int(cores) if cores >= 1 else cores  # a rank starts whole threads
    rates = min(calibration.rates, key=lambda measured: abs(log(measured.threads / threads)))
    style_factor = _host_seconds(kernels, constants) / constants["host_seconds.stock"]
    return CalibratedSpeeds(
        rates=rates,
        half="bfloat16" if dtype == "float32" else dtype,
        scale=threads / rates.threads,
        heads_bytes_per_s=constants["decode_heads_bytes_per_s"] if on_gpu else inf,
        host_seconds=rates.launch_seconds * style_factor / min(cores, 1.0),
        kernel_seconds=constants["kernel_seconds"] if on_gpu else 0.0,
        maps_pages=not on_gpu,
    )
