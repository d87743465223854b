"""Turns a time into tokens a second, MFU and cost, and says what the time rests on."""

from collections.abc import Iterator
from typing import Literal

from shardwise.cost.timing.constants import Constants, fitted
from shardwise.cost.timing.network import network_bytes_per_s
from shardwise.cost.timing.roofline import speed_is_known
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.prediction import Bill
from shardwise.spec.units import format_figure
from shardwise.spec.workload import Workload

_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_UNFITTED = ("rdna2", "rdna3", "rdna4", "apple")


def tokens_per_step(workload: Workload, split: Layout | Placement) -> int:
    """Count the whole job's tokens in a step.

    Tensor- and pipeline-parallel ranks work on the same tokens. In generation only new ones count.
    """
    if isinstance(split, Layout):
        return split.global_batch * workload.seq
    return split.batch * (workload.new_tokens if workload.task == "generate" else workload.seq)


def mfu(
    tokens_per_second: float | None, flops_per_token: float, devices: int, peak_flops: float | None
) -> float | None:
    """Return model FLOPs utilisation as PaLM defines it: the FLOP/s that the model needs, over the dense peak."""
    if tokens_per_second is None or not peak_flops:
        return None
    return tokens_per_second * flops_per_token / (devices * peak_flops)


def mfu_warnings(fraction: float | None) -> Iterator[Note]:
    if fraction is not None and fraction > 1:
        yield warning(
            "mfu-over-peak",
            f"MFU is {fraction:.0%}, over 100%: either the peak is too low (see --peak-tflops), or the kernels skip "
            "much of the attention that MFU counts in full",
        )


def bill(tokens: int, tokens_per_second: float, devices: int, price: float | None = None) -> Bill:
    """Work out the days, GPU-hours and cost of so many tokens. `price` is for one device and one hour."""
    hours = tokens / tokens_per_second / 3600
    cost = None if price is None else hours * devices * price
    return Bill(tokens=tokens, days=hours / 24, gpu_hours=hours * devices, cost=cost)


def speeds_are_known(cluster: Cluster) -> bool:
    return all(speed_is_known(device, cluster.given_peak_flops) for device in cluster.computing)


def basis_of(cluster: Cluster) -> Literal["datasheet", "calibration"]:
    return "calibration" if all(device.calibration for device in cluster.computing) else "datasheet"


def disk_bytes_per_s(cluster: Cluster, constants: Constants) -> float:
    measured = next((disk.read_bytes_per_s for disk in cluster.devices("disk")), None)
    return measured or constants["disk_bytes_per_s"]


def upload_bytes_per_s(device: Device, constants: Constants) -> float:
    rated = device.host_bytes_per_s or constants["typical_link_bytes_per_s"]
    return (device.calibration and device.calibration.host_bytes_per_s) or rated * constants["upload_share"]


def time_notes(workload: Workload, cluster: Cluster, *, reads_disk: bool) -> Iterator[Note]:
    """Say what the times and the MFU of an answer rest on."""
    if not speeds_are_known(cluster):
        text = "No times: the GPU's speed is unknown (give --peak-tflops, or run `shardwise hardware calibrate`)"
        yield assumption("no-times", text)
        return
    for device in cluster.computing:
        yield assumption("time-basis", _basis(device))
    if workload.task == "train" and cluster.count("gpu") > cluster.gpus_per_node and not cluster.network_bytes_per_s:
        rate = network_bytes_per_s(cluster, fitted()) * 8 / 1e9
        node, used = cluster.gpus_per_node, cluster.ranks_per_node
        size = f"{node} GPU{'s' if node > 1 else ''}" + (f" ({used} in use)" if used < node else "")
        yield assumption("network", f"Nodes of {size} with {rate:,.0f} Gbit/s each (see --network)")
    if reads_disk:
        rate = disk_bytes_per_s(cluster, fitted()) / 1e9
        text = f"Weights on disk are read at {rate:.1f} GB/s; they come faster if the page cache holds them"
        yield assumption("disk-rate", text)
    if workload.task != "generate" and (peak := cluster.peak_flops(workload.compute_dtype)):
        dense = f"the dense {_SHORT_DTYPES[workload.compute_dtype]} peak"
        source = "the given peak" if cluster.given_peak_flops else dense
        convention = "attention counts in full, recomputation not at all"
        yield assumption("mfu-convention", f"MFU is of {source}, {format_figure(peak / 1e12)} TFLOP/s; {convention}")


def _basis(device: Device) -> str:
    if calibration := device.calibration:
        return f"Times use this machine's calibration of {calibration.measured_at[:10]}"
    if device.kind == "cpu" and device.memory_bytes_per_s:
        return "Times are rough, from the given RAM bandwidth and generic CPU rates"
    if device.kind == "cpu":
        return "Times are rough, from generic CPU rates (`shardwise hardware calibrate` measures this machine)"
    if not (device.memory_bytes_per_s and (device.fp16_flops or device.fp32_flops)):
        return "Times are rough: the GPU's peak is known, and its bandwidth is taken as typical for that"
    if device.architecture in _UNFITTED:
        return "Times are rough: they come from datasheets, with efficiencies fitted to runs on other architectures"
    return "Times come from datasheets, with efficiencies fitted to published runs"
