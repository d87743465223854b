"""The common part of the benchmarks' predictions. Their models are not transformers', so they describe themselves."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.cost.segments import Kernel
from shardwise.cost.spans import Span, named
from shardwise.cost.timing.throughput import basis_of, mfu, time_assumptions
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout
from shardwise.spec.prediction import DeviceMemory, ModelId, Prediction, Timing
from shardwise.spec.workload import Workload

_WORKSPACES = "peaks leave out cuBLAS's workspaces, tens of MiB that a GPU's measured peak holds"


class Subject(NamedTuple):
    """What is predicted."""

    model: ModelId
    workload: Workload
    layout: Layout
    parameters: int
    flops_per_token: int


def matmul(m: int, n: int, k: int, itemsize: int = 4, launches: int = 1) -> Kernel:
    moved = (m * k + k * n + m * n) * itemsize
    return Kernel("matmul", launches * moved, launches * 2 * m * n * k, (1, m, n, k), itemsize, launches)


def device_memory(device: Device, phases: dict[str, Span], state: dict[str, int]) -> DeviceMemory:
    """`phases` follow one another, from an empty device."""
    peaks, level = {}, Span()
    for phase, span in phases.items():
        peaks[phase] = Span(level.net, level.net).then(span).peak
        level = level.then(span)
    highest = max(peaks, key=lambda phase: sum(peaks[phase]))
    return DeviceMemory(
        name=device.name,
        blocks=0,
        peak_bytes=sum(peaks[highest]),
        parts=named(peaks[highest]),
        state=state,
        reserve_bytes=device.reserve_bytes,
        capacity_bytes=device.capacity_bytes,
        peak_phase=highest,
    )


def prediction(
    subject: Subject, devices: Sequence[DeviceMemory], seconds: dict[str, float] | None, cluster: Cluster
) -> Prediction:
    timing = Timing(parts=seconds, basis=basis_of(cluster)) if seconds else None
    rate = subject.layout.global_batch * subject.workload.seq / timing.total_seconds if timing else None
    peak_flops = cluster.peak_flops(subject.workload.compute_dtype)
    return Prediction(
        fits=all(device.fits for device in devices),
        peak_bytes=max(device.peak_bytes for device in devices),
        parameters=subject.parameters,
        active_parameters=subject.parameters,
        flops_per_token=subject.flops_per_token,
        step_seconds=timing.total_seconds if timing else None,
        tokens_per_second=rate,
        mfu=mfu(rate, subject.flops_per_token, subject.layout.ranks, peak_flops),
        peak_flops=peak_flops,
        bottleneck=timing.bottleneck if timing else None,
        timing=timing,
        devices=tuple(devices),
        assumptions=(*time_assumptions(subject.workload, cluster), *[_WORKSPACES] * (cluster.compute_kind == "gpu")),
        model=subject.model,
        workload=subject.workload,
        layout=subject.layout,
        cluster=cluster,
    )


def prediction_notes(predicted: Prediction) -> list[str]:
    """What the predicted figures rest on. The views show no MFU, so its convention is left out."""
    return [f"Predicted: {assumption}." for assumption in predicted.assumptions if not assumption.startswith("MFU")]
