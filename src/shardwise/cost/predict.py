"""Predicts from the description of a model. This module is a `Predictor`."""

from collections.abc import Sequence

from shardwise.cost.assumptions import layout_notes, workload_notes
from shardwise.cost.flops import flops_per_token
from shardwise.cost.memory import offload
from shardwise.cost.memory.allowance import StepAllowance
from shardwise.cost.memory.device import in_training
from shardwise.cost.memory.host import host_memory, offloaded_bytes, with_host
from shardwise.cost.memory.inference import kv_cache_bytes, resident_memory, resident_timeline, shape_pieces
from shardwise.cost.memory.training import RankMemory
from shardwise.cost.predictor import ModelFigures, make_prediction, with_time
from shardwise.cost.profile import training_profile
from shardwise.cost.segments import Piece, Profile
from shardwise.cost.timing.inference import inference_time
from shardwise.cost.timing.training import training_time
from shardwise.spec.architecture import Target
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.model import Model
from shardwise.spec.prediction import DeviceMemory, Moment, Prediction
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload

QUICK = True


def predict_training(model: Model, workload: Workload, layout: Layout, cluster: Cluster) -> Prediction:
    shape, target = _shape(model), cluster.target
    profile = training_profile(shape, workload, layout, target)
    notes = (*model.notes, *layout_notes(profile, workload, layout), *workload_notes(shape, workload, layout, cluster))
    devices = _ranks(profile, workload, layout, cluster)
    allowance = step_allowance(shape, profile, workload, layout, cluster)
    prediction = make_prediction(_figures(model, workload), workload, layout, cluster, devices, notes, allowance)
    if layout.offload:
        prediction = with_host(prediction, offloaded_bytes(profile, workload, layout, cluster))
    return with_time(prediction, training_time(profile, workload, layout, cluster))


def training_devices(shape: Shape, workload: Workload, layout: Layout, cluster: Cluster) -> tuple[DeviceMemory, ...]:
    profile = training_profile(shape, workload, layout, cluster.target)
    allowance = step_allowance(shape, profile, workload, layout, cluster)
    devices = in_training(_ranks(profile, workload, layout, cluster), allowance)
    return *devices, *host_memory(profile, workload, layout, cluster)


def step_allowance(
    shape: Shape, profile: Profile, workload: Workload, layout: Layout, cluster: Cluster
) -> StepAllowance:
    return StepAllowance(cluster.smallest, workload, layout, shape.tied, profile.embedding.largest_bytes)


def _ranks(profile: Profile, workload: Workload, layout: Layout, cluster: Cluster) -> tuple[DeviceMemory, ...]:
    device = cluster.smallest
    return tuple(
        RankMemory.of(profile, workload, layout, device.kind, rank).memory(device) for rank in range(layout.pp)
    )


def predict_inference(model: Model, workload: Workload, placement: Placement, cluster: Cluster) -> Prediction:
    shape = _shape(model)
    figures = _figures(model, workload)._replace(kv_cache_bytes=kv_cache_bytes(shape, workload, placement.batch))
    notes = (*model.notes, *workload_notes(shape, workload, placement, cluster))
    devices = inference_devices(shape, workload, placement, cluster)
    prediction = make_prediction(figures, workload, placement, cluster, devices, notes)
    return with_time(prediction, inference_time(shape, workload, placement, cluster))


def pieces(model: Model, workload: Workload, target: Target, *, batch: int, prefill_chunk: int) -> Sequence[Piece]:
    return shape_pieces(_shape(model), workload, target, batch=batch, prefill_chunk=prefill_chunk)


def inference_devices(
    shape: Shape, workload: Workload, placement: Placement, cluster: Cluster
) -> tuple[DeviceMemory, ...]:
    if device := _only_device(placement, cluster):
        return (resident_memory(shape, workload, placement, device),)
    table = shape_pieces(shape, workload, cluster.target, batch=placement.batch, prefill_chunk=placement.prefill_chunk)
    return offload.device_memories(table, placement.weight_map, cluster)


def timeline(model: Model, prediction: Prediction) -> list[Moment]:
    """Return the memory through one step on the tightest device, or nothing where only its peak is known."""
    shape, workload, cluster = model.shape, prediction.workload, prediction.cluster
    if shape is None or prediction.method != "model":
        return []
    if layout := prediction.layout:
        rank = min(range(layout.pp), key=lambda rank: prediction.computing[rank].spare_bytes)
        profile = training_profile(shape, workload, layout, cluster.target)
        return RankMemory.of(profile, workload, layout, cluster.compute_kind, rank).timeline()
    placement = prediction.placement
    if placement is None or not _only_device(placement, prediction.cluster):
        return []
    return resident_timeline(shape, workload, placement, cluster.target)


def _shape(model: Model) -> Shape:
    assert model.shape, "an architecture that is not described goes to the trace"
    return model.shape


def _figures(model: Model, workload: Workload) -> ModelFigures:
    shape = _shape(model)
    return ModelFigures(model.id, shape.parameters, shape.active_parameters, flops_per_token(shape, workload))


def _only_device(placement: Placement, cluster: Cluster) -> Device | None:
    """Return the device that holds the whole model, or a tensor-parallel shard of the whole, if there is one."""
    if placement.tp > 1:
        return cluster.smallest
    places = set(placement.device_map.values())
    if len(places) > 1 or any(offload.is_streamed(place, cluster) for place in places):
        return None
    place = next(iter(places), 0)
    return next(device for index, device in enumerate(cluster.devices(cluster.compute_kind)) if place in (index, "cpu"))
