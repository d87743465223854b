"""Defines the interface of a predictor, and makes the records that all predictors return."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from shardwise.cost.memory.allowance import StepAllowance
from shardwise.cost.memory.device import in_training
from shardwise.cost.segments import Piece
from shardwise.cost.timing import throughput
from shardwise.spec.architecture import Target
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.model import Model
from shardwise.spec.notes import Note
from shardwise.spec.prediction import DeviceMemory, ModelId, Prediction, Timing
from shardwise.spec.workload import Workload


class Predictor(Protocol):
    """A predictor gives the memory and time of one set-up. `cost.predict` and `tracing.predict` are the two."""

    QUICK: bool  # quick enough for a search to ask hundreds of times

    def predict_training(self, model: Model, workload: Workload, layout: Layout, cluster: Cluster) -> Prediction: ...

    def predict_inference(
        self, model: Model, workload: Workload, placement: Placement, cluster: Cluster
    ) -> Prediction: ...

    def pieces(
        self, model: Model, workload: Workload, target: Target, *, batch: int, prefill_chunk: int
    ) -> Sequence[Piece]:
        """Return the pieces that a device map places (embedding, blocks, head), with the memory that each needs."""


class ModelFigures(NamedTuple):
    """These figures belong to the whole model, whatever the split."""

    model: ModelId
    parameters: int
    active_parameters: int
    flops_per_token: int
    kv_cache_bytes: int = 0


def predict(
    predictor: Predictor, model: Model, workload: Workload, split: Layout | Placement, cluster: Cluster
) -> Prediction:
    if isinstance(split, Layout):
        return predictor.predict_training(model, workload, split, cluster)
    return predictor.predict_inference(model, workload, split, cluster)


def make_prediction(
    figures: ModelFigures,
    workload: Workload,
    split: Layout | Placement,
    cluster: Cluster,
    devices: Sequence[DeviceMemory],
    notes: Iterable[Note] = (),
    allowance: StepAllowance | None = None,
) -> Prediction:
    """Make a prediction without times. It fits if every pool of memory does; a disk has no part in its peak."""
    if isinstance(split, Layout):
        devices = in_training(devices, allowance or StepAllowance(cluster.smallest, workload, split))
    fits = all(device.fits for device in devices)
    return Prediction(
        **figures._asdict(),
        fits=fits,
        tight=fits and any(device.safe_spare_bytes < 0 for device in devices),
        device_weight_bytes=max((each.state["weights"] for each in devices if each.place == "device"), default=0),
        peak_bytes=max(device.peak_bytes for device in devices if device.place != "disk"),
        devices=tuple(devices),
        workload=workload,
        layout=split if isinstance(split, Layout) else None,
        placement=split if isinstance(split, Placement) else None,
        cluster=cluster,
    ).noted(*notes)


def with_time(prediction: Prediction, timing: Timing | None) -> Prediction:
    """Add the figures that follow from a time."""
    workload, cluster = prediction.workload, prediction.cluster
    split = prediction.layout or prediction.placement
    reads_disk = any(device.place == "disk" for device in prediction.devices)
    prediction = prediction.noted(*throughput.time_notes(workload, cluster, reads_disk=reads_disk))
    if timing is None or split is None:
        return prediction
    speed = throughput.tokens_per_step(workload, split) / timing.total_seconds
    peak = cluster.peak_flops(workload.compute_dtype)
    places = (
        split.ranks
        if isinstance(split, Layout)
        else max(split.tp, len(set(split.weight_map.values()) - {"cpu", "disk"}))
    )
    mfu = throughput.mfu(speed, prediction.flops_per_token, places, peak)
    return prediction.replace(
        step_seconds=timing.total_seconds,
        tokens_per_second=speed,
        mfu=mfu,
        peak_flops=peak,
        bottleneck=timing.bottleneck,
        timing=timing,
    ).noted(*throughput.mfu_warnings(mfu))
