"""Writes a result as one HTML page, after working out what its charts need."""

from shardwise.api.requests import ModelLike, model_behind, model_of
from shardwise.cost.memory import offload
from shardwise.cost.memory.inference import shape_pieces
from shardwise.cost.predict import inference_devices, timeline, training_devices
from shardwise.models.presets import find_preset
from shardwise.spec import schedule
from shardwise.spec.commands.charts import ChartData, FitMap
from shardwise.spec.errors import InputError, require_extra
from shardwise.spec.files import PathLike
from shardwise.spec.model import Model
from shardwise.spec.outputs import PAGE, write_output
from shardwise.spec.prediction import Moment, Prediction
from shardwise.spec.record import Record
from shardwise.spec.server_plan import ServerPlanResult, ServerPrediction
from shardwise.spec.shape import Shape

MOST_MOMENTS = 600
MAP_SIDE = 7  # powers of two along each side of the map
MOST_SLOTS = 2048


def write_html(path: PathLike, result: Record, *, model: ModelLike | None = None, command: str = "") -> None:
    """Write what `estimate`, `plan`, `measure` or `train` returned as one page that needs no network.

    Three charts need the `model` itself: memory through a step, the map of what fits, and where blocks sit. A preset
    is found without it. `command` is shown as the way to reproduce the page.
    """
    require_extra("report", "An HTML page")
    from shardwise.report.page import page, predictions_in, server_page

    if not isinstance(result, Record):
        raise InputError(f"a page shows one of shardwise's results, not a {type(result).__name__}")
    if isinstance(result, ServerPrediction | ServerPlanResult):
        write_output(path, PAGE, server_page(result, command))
        return
    chart_data = [_chart_data(prediction, model) for prediction in predictions_in(result)]
    write_output(path, PAGE, page(result, chart_data, command))


def _chart_data(prediction: Prediction, given: ModelLike | None) -> ChartData:
    slots = _schedule(prediction)
    model = _described(prediction, given)
    if model is None or model.shape is None:
        return ChartData(schedule=slots)
    return ChartData(
        timeline=_thinned(timeline(model, prediction)),
        fit_map=_fit_map(model.shape, prediction),
        block_devices=_block_devices(model.shape, prediction),
        schedule=slots,
    )


def _described(prediction: Prediction, given: ModelLike | None) -> Model | None:
    if prediction.method != "model" or (given is None and not find_preset(prediction.model.name)):
        return None
    model = model_of(prediction.model.name) if given is None else model_behind(given, or_twin=True)
    if model.id.fingerprint == prediction.model.fingerprint:
        return model
    if given is None:  # a preset with changed values
        return None
    raise InputError(f"this result is for {prediction.model.name}, not for {model.id.name}", "give that model")


def _thinned(moments: list[Moment]) -> tuple[Moment, ...]:
    """Downsample a memory timeline by keeping the highest of each few moments, so that the peak stays."""
    step = -(-len(moments) // MOST_MOMENTS) or 1
    groups = (moments[start : start + step] for start in range(0, len(moments), step))
    return tuple(max(group, key=lambda moment: sum(moment.parts.values())) for group in groups)


def _around(value: int, below: int, most: int | None = None) -> tuple[int, ...]:
    """Return the ticks of one axis of the fit map: `value` and the powers of two around it."""
    first = max(value.bit_length() - 1 - below, 0)
    powers = {2**power for power in range(first, first + MAP_SIDE)}
    return tuple(sorted({value} | {power for power in powers if most is None or power <= most}))


def _fit_map(shape: Shape, prediction: Prediction) -> FitMap:
    layout, placement, cluster = prediction.layout, prediction.placement, prediction.cluster

    def share(batch: int, length: int) -> float:
        workload = prediction.workload.replace(seq=length)
        if layout:
            devices = training_devices(shape, workload, layout.replace(batch=batch), cluster)
        else:
            assert placement
            devices = inference_devices(shape, workload, placement.replace(batch=batch), cluster)
        return max(device.peak_bytes / max(device.usable_bytes, 1) for device in devices)

    split = layout or placement
    assert split
    batches, lengths = _around(split.batch, 2), _around(prediction.workload.seq, 4, shape.max_seq)
    shares = tuple(tuple(share(batch, length) for length in lengths) for batch in batches)
    return FitMap(batches=batches, lengths=lengths, shares=shares)


def _block_devices(shape: Shape, prediction: Prediction) -> tuple[str, ...]:
    layout, placement = prediction.layout, prediction.placement
    if layout and layout.pp > 1:
        stages = enumerate(layout.stage_blocks(len(shape.blocks)))
        return tuple(f"rank {stage % layout.pp}" for stage, blocks in stages for _ in blocks)
    if not placement or len(set(placement.device_map.values())) < 2:
        return ()
    table = shape_pieces(shape, prediction.workload, prediction.cluster.target, batch=1, prefill_chunk=0)
    places = offload.places_of([piece for piece in table if piece.role == "block"], placement.device_map)
    return tuple({"cpu": "RAM", "disk": "disk"}.get(str(place), f"GPU {place}") for place in places)


def _schedule(prediction: Prediction) -> tuple[schedule.Slot, ...]:
    """Return the pipeline schedule's slots, for only as many micro-batches as a chart can tell apart."""
    layout = prediction.layout
    if layout is None or layout.pp == 1:
        return ()
    shown = min(layout.grad_accum, MOST_SLOTS // (2 * layout.stage_count), max(4 * layout.pp, 16))
    if shown < 1:
        return ()
    return tuple(schedule.timeline(schedule.Pipeline(layout.schedule, layout.pp, layout.virtual_stages, shown)))
