"""From a time to tokens a second, MFU and cost; and what a time rests on."""

from typing import Literal

from shardwise.cost.timing.constants import Constants, fitted
from shardwise.cost.timing.network import network_bytes_per_s
from shardwise.cost.timing.roofline import calibration_of, speed_is_known
from shardwise.hardware.calibration import load_calibration
from shardwise.hardware.host import processor_name
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.prediction import Bill, Timing
from shardwise.spec.units import format_figure
from shardwise.spec.workload import Workload

_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def tokens_per_step(workload: Workload, split: Layout | Placement) -> int:
    """For the whole job. Tensor and pipeline ranks share their tokens; in generation only new ones count."""
    if isinstance(split, Layout):
        return split.global_batch * workload.seq
    return split.batch * (workload.new_tokens if workload.task == "generate" else workload.seq)


def mfu(
    tokens_per_second: float | None, flops_per_token: float, devices: int, peak_flops: float | None
) -> float | None:
    """Model FLOPs utilisation as PaLM defines it: the FLOPs that the model needs, over the devices' dense peak."""
    if tokens_per_second is None or not peak_flops:
        return None
    return tokens_per_second * flops_per_token / (devices * peak_flops)


def mfu_warnings(fraction: float | None) -> tuple[str, ...]:
    if fraction is None or fraction <= 1:
        return ()
    return (
        f"MFU is {fraction:.0%}, over 100%: either the peak is too low (see --peak-tflops), or the kernels skip much "
        "of the attention that MFU counts in full",
    )


def bill(tokens: int, tokens_per_second: float, devices: int, price: float | None = None) -> Bill:
    """`price` is for one device and one hour."""
    hours = tokens / tokens_per_second / 3600
    cost = None if price is None else hours * devices * price
    return Bill(tokens=tokens, days=hours / 24, gpu_hours=hours * devices, cost=cost)


def speeds_are_known(cluster: Cluster) -> bool:
    return all(speed_is_known(device, cluster.given_peak_flops) for device in _computing(cluster))


def basis_of(cluster: Cluster) -> Literal["datasheet", "calibration"]:
    return "calibration" if all(map(calibration_of, _computing(cluster))) else "datasheet"


def disk_bytes_per_s(constants: Constants) -> float:
    calibration = load_calibration(processor_name())
    return (calibration and calibration.disk_bytes_per_s) or constants["disk_bytes_per_s"]


def upload_bytes_per_s(device: Device, constants: Constants) -> float:
    calibration = calibration_of(device)
    rated = device.host_bytes_per_s or constants["typical_link_bytes_per_s"]
    return (calibration and calibration.host_bytes_per_s) or rated * constants["upload_share"]


def time_assumptions(workload: Workload, cluster: Cluster, timing: Timing | None = None) -> tuple[str, ...]:
    """What the times and the MFU of an answer rest on."""
    if not speeds_are_known(cluster):
        return ("No times: the GPU's speed is unknown (give --peak-tflops, or run `shardwise hardware calibrate`)",)
    notes = list(dict.fromkeys(map(_basis, _computing(cluster))))
    gpus = cluster.count("gpu")
    if workload.task == "train" and gpus > cluster.gpus_per_node and cluster.network_bytes_per_s is None:
        rate = network_bytes_per_s(cluster, fitted()) * 8 / 1e9
        notes.append(f"Nodes of {cluster.gpus_per_node} GPUs with {rate:,.0f} Gbit/s each (see --network)")
    if timing and "offload" in timing.parts and cluster.count("disk"):
        rate = disk_bytes_per_s(fitted()) / 1e9
        notes.append(f"Weights on disk are read at {rate:.1f} GB/s; they come faster if the page cache holds them")
    if workload.task != "generate" and (peak := cluster.peak_flops(workload.compute_dtype)):
        source = (
            "the given peak" if cluster.given_peak_flops else f"the dense {_SHORT_DTYPES[workload.compute_dtype]} peak"
        )
        convention = "attention counts in full, recomputation not at all"
        notes.append(f"MFU is of {source}, {format_figure(peak / 1e12)} TFLOP/s; {convention}")
    return tuple(notes)


def _basis(device: Device) -> str:
    if calibration := calibration_of(device):
        return f"Times use this machine's calibration of {calibration.measured_at[:10]}"
    if device.kind == "cpu":
        return "Times are rough, from generic CPU rates (`shardwise hardware calibrate` measures this machine)"
    if not (device.memory_bytes_per_s and (device.fp16_flops or device.fp32_flops)):
        return "Times are rough: the GPU's peak is known, and its bandwidth is taken as typical for that"
    return "Times come from datasheets, with efficiencies fitted to published runs"


def _computing(cluster: Cluster) -> list[Device]:
    kind = cluster.compute_kind
    return [group.device for group in cluster.groups if group.device.kind == kind]
