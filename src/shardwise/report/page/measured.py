"""Draws the charts of what real runs measured."""

import statistics
from collections.abc import Iterator

from shardwise.report.measured import expected_devices, highest_peaks
from shardwise.report.page.charts import (
    BLUE,
    GREY,
    ORANGE,
    Chart,
    PlotlyFigure,
    bars,
    figure,
    rows_axis,
    rows_height,
    titled,
)
from shardwise.spec.commands.bench import TpResult
from shardwise.spec.commands.training import TrainResult
from shardwise.spec.measurement import Measurement
from shardwise.spec.units import byte_unit, format_figure


def measured_charts(measurement: Measurement) -> Iterator[Chart]:
    prediction, runs = measurement.prediction, measurement.runs
    if peaks := highest_peaks(runs):
        unit, size = byte_unit(max(peaks))
        expected = [device.peak_bytes / size if device else None for device in expected_devices(prediction, len(peaks))]
        labels = [f"rank {rank}" for rank in range(len(peaks))]
        made = _beside(labels, expected, [peak / size for peak in peaks], unit)
        yield Chart("Peak memory, predicted beside measured", "Live tensor bytes on each rank or device.", made)
    if runs:
        speed = statistics.median(run.tokens_per_second for run in runs)
        made = _beside([" "], [prediction.tokens_per_second if prediction else None], [speed], "tokens/s")
        caption = f"The median of {len(runs)} runs." if len(runs) > 1 else ""
        yield Chart("Speed, predicted beside measured", caption, made)
    if isinstance(measurement, TrainResult) and measurement.losses:
        yield _losses(measurement)


def mode_charts(result: TpResult) -> Iterator[Chart]:
    names, modes = [name.upper() for name in result.modes], list(result.modes.values())
    traces = [
        bars("forward", names, [1e3 * mode.forward_seconds for mode in modes], BLUE),
        bars("backward", names, [1e3 * mode.backward_seconds for mode in modes], ORANGE),
    ]
    made = figure(traces, x=titled("ms a step"), y=rows_axis(), height=rows_height(len(modes)), barmode="stack")
    yield Chart("Time of each mode", "Measured on the slowest rank.", made)
    unit, size = byte_unit(max(mode.peak_bytes for mode in modes))
    expected: list[float | None] = [mode.prediction.peak_bytes / size for mode in modes]
    made = _beside(names, expected, [mode.peak_bytes / size for mode in modes], unit)
    yield Chart("Peak memory of each mode", "On the fullest rank, predicted beside measured.", made)


def _beside(labels: list[str], predicted: list[float | None], measured: list[float], unit: str) -> PlotlyFigure:
    traces = [
        bars(name, labels, [value or 0 for value in values], colour)
        | {"text": [format_figure(value) if value else "" for value in values], "textangle": 0, "hoverinfo": "skip"}
        for name, values, colour in (("predicted", predicted, GREY), ("measured", measured, BLUE))
        if any(values)
    ]
    return figure(traces, x=titled(unit), y=rows_axis(), height=rows_height(len(labels), 54), showlegend=True)


def _losses(result: TrainResult) -> Chart:
    traces: list[PlotlyFigure] = [
        {"name": "training", "x0": result.first_step, "dx": 1, "y": list(result.losses), "line": {"color": BLUE}}
    ]
    if checks := result.validations:
        points = {"x": [check.step for check in checks], "y": [check.loss for check in checks]}
        traces.append({"name": "validation", "mode": "lines+markers", "line": {"color": ORANGE}, **points})
    return Chart("Loss", "", figure(traces, x=titled("step"), y=titled("loss")))
