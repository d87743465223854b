"""Joins memory, FLOPs and time into a `Prediction`."""

from shardwise.cost.assumptions import check_targets, memory_assumptions, sharding_assumptions
from shardwise.cost.flops import flops_per_token
from shardwise.cost.memory import offload
from shardwise.cost.memory.inference import kv_cache_bytes, pieces, resident_memory, resident_timeline
from shardwise.cost.memory.training import RankMemory
from shardwise.cost.profile import training_profile
from shardwise.cost.timing import throughput
from shardwise.cost.timing.inference import inference_time
from shardwise.cost.timing.training import training_time
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.model import Model
from shardwise.spec.prediction import DeviceMemory, Moment, Prediction, Timing
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload


def predict_training(model: Model, workload: Workload, layout: Layout, cluster: Cluster) -> Prediction:
    shape, device = _shape(model, workload), smallest_device(cluster)
    profile = training_profile(shape, workload, layout, device.kind)
    devices = training_devices(shape, workload, layout, cluster)
    prediction = _prediction(
        model, workload, cluster, devices, sharding_assumptions(shape, workload, layout, device.kind)
    )
    return with_time(prediction.replace(layout=layout), training_time(profile, workload, layout, cluster))


def training_devices(shape: Shape, workload: Workload, layout: Layout, cluster: Cluster) -> tuple[DeviceMemory, ...]:
    device = smallest_device(cluster)
    profile = training_profile(shape, workload, layout, device.kind)
    return tuple(
        RankMemory.of(profile, workload, layout, device.kind, rank).memory(device) for rank in range(layout.pp)
    )


def predict_inference(model: Model, workload: Workload, placement: Placement, cluster: Cluster) -> Prediction:
    shape, devices = _shape(model, workload), inference_devices(_shape(model, workload), workload, placement, cluster)
    prediction = _prediction(model, workload, cluster, devices, []).replace(
        placement=placement, kv_cache_bytes=kv_cache_bytes(shape, workload, placement.batch)
    )
    if "disk" in placement.device_map.values() and len(devices) > 1:  # its row comes last, and is not memory
        prediction = prediction.replace(peak_bytes=max(device.peak_bytes for device in devices[:-1]))
    return with_time(prediction, inference_time(shape, workload, placement, cluster))


def inference_devices(
    shape: Shape, workload: Workload, placement: Placement, cluster: Cluster
) -> tuple[DeviceMemory, ...]:
    if device := _only_device(placement, cluster):
        return (resident_memory(shape, workload, placement, device),)
    table = pieces(shape, workload, cluster.compute_kind, batch=placement.batch, prefill_chunk=placement.prefill_chunk)
    return offload.device_memories(table, placement.device_map, cluster)


def timeline(model: Model, prediction: Prediction) -> list[Moment]:
    """Memory through one step on the device that decides the verdict. Empty where only its peak is known."""
    shape, workload, kind = model.shape, prediction.workload, prediction.cluster.compute_kind
    if shape is None or prediction.method != "model":
        return []
    if layout := prediction.layout:
        rank = prediction.devices.index(prediction.tightest)
        return RankMemory.of(training_profile(shape, workload, layout, kind), workload, layout, kind, rank).timeline()
    placement = prediction.placement
    if placement is None or not _only_device(placement, prediction.cluster):
        return []
    return resident_timeline(shape, workload, placement, kind)


def with_time(prediction: Prediction, timing: Timing | None) -> Prediction:
    """Add the figures that follow from a time."""
    workload, cluster = prediction.workload, prediction.cluster
    split = prediction.layout or prediction.placement
    notes = throughput.time_assumptions(workload, cluster, timing)
    prediction = prediction.replace(assumptions=(*prediction.assumptions, *notes))
    if timing is None or split is None:
        return prediction
    speed = throughput.tokens_per_step(workload, split) / timing.total_seconds
    peak = cluster.peak_flops(workload.compute_dtype)
    places = (
        split.ranks
        if isinstance(split, Layout)
        else max(split.tp, len(set(split.device_map.values()) - {"cpu", "disk"}))
    )
    mfu = throughput.mfu(speed, prediction.flops_per_token, places, peak)
    return prediction.replace(
        step_seconds=timing.total_seconds,
        tokens_per_second=speed,
        mfu=mfu,
        peak_flops=peak,
        bottleneck=timing.bottleneck,
        timing=timing,
        warnings=(*prediction.warnings, *throughput.mfu_warnings(mfu)),
    )


def _shape(model: Model, workload: Workload) -> Shape:
    assert model.shape, "an architecture that is not described goes to the trace"
    check_targets(model.shape, workload.lora)
    return model.shape


def smallest_device(cluster: Cluster) -> Device:
    """Ranks do equal work, so the device with the least room decides."""
    devices = (group.device for group in cluster.groups if group.device.kind == cluster.compute_kind)
    return min(devices, key=lambda device: device.capacity_bytes - device.reserve_bytes)


def _only_device(placement: Placement, cluster: Cluster) -> Device | None:
    """The device that holds the whole model, or a tensor-parallel slice of the whole, if there is one."""
    if placement.tp > 1:
        return smallest_device(cluster)
    places = set(placement.device_map.values())
    if len(places) > 1 or any(offload.is_streamed(place, cluster) for place in places):
        return None
    place = next(iter(places), 0)
    return next(device for index, device in enumerate(cluster.devices(cluster.compute_kind)) if place in (index, "cpu"))


def _prediction(
    model: Model, workload: Workload, cluster: Cluster, devices: tuple[DeviceMemory, ...], notes: list[str]
) -> Prediction:
    assert model.shape
    return Prediction(
        fits=all(device.fits for device in devices),
        peak_bytes=max(device.peak_bytes for device in devices),
        parameters=model.shape.parameters,
        active_parameters=model.shape.active_parameters,
        flops_per_token=flops_per_token(model.shape, workload),
        devices=devices,
        assumptions=(*model.assumptions, *notes, *memory_assumptions(model.shape, workload, cluster.compute_kind)),
        model=model.id,
        workload=workload,
        cluster=cluster,
    )
