"""Charts llama.cpp's answer: where the model lies, and its speeds as the context fills."""

from collections.abc import Iterator

from shardwise.cost.llama_cpp.predict import UNLISTED_RAM
from shardwise.report.page.charts import (
    BLUE,
    GREEN,
    INK,
    ORANGE,
    Chart,
    bars,
    figure,
    rows_axis,
    rows_height,
    text,
    titled,
)
from shardwise.spec.llama_cpp import LlamaCppPrediction
from shardwise.spec.prediction import BasePrediction, Speed
from shardwise.spec.units import byte_unit

_PARTS = {"weights": ("weights", BLUE), "cache": ("cache", GREEN), "activations": ("compute buffer", ORANGE)}


def charts(prediction: LlamaCppPrediction) -> Iterator[Chart]:
    yield placement_chart(prediction, _PARTS)
    if prediction.prefill and prediction.decode:
        points = prediction.by_context
        depths = [point.depth for point in points]
        yield _by_depth("Decoding", prediction.decode, depths, [point.decode_tokens_per_second for point in points])
        yield _by_depth("Prompt", prediction.prefill, depths, [point.prefill_tokens_per_second for point in points])


def placement_chart(prediction: BasePrediction, parts: dict[str, tuple[str, str]]) -> Chart:
    """Chart each device's memory. `parts` gives each part's name and colour."""
    devices = prediction.devices
    unit, size = byte_unit(max(device.peak_bytes for device in devices))
    labels = [text(f"{device.name}: {device.blocks} layers") for device in devices]
    traces = [
        bars(name, labels, [device.parts.get(part, 0) / size for device in devices], colour)
        for part, (name, colour) in parts.items()
    ]
    listed = [
        each for each in zip(labels, devices, strict=True) if each[1].capacity_bytes != UNLISTED_RAM.capacity_bytes
    ]
    marker = {"symbol": "line-ns-open", "size": 26, "color": INK, "line": {"width": 2}}
    ends = {"x": [device.usable_bytes / size for _, device in listed], "y": [label for label, _ in listed]}
    traces.append({"name": "usable", "mode": "markers", "marker": marker, **ends})
    layout = figure(traces, x=titled(unit), y=rows_axis(), height=rows_height(len(devices), 44), barmode="stack")
    return Chart("Where the model lies", "The mark is the memory that each device can give.", layout)


def _by_depth(name: str, speed: Speed, depths: list[int], rates: list[float]) -> Chart:
    band = {"x": depths, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False}
    traces = [
        band | {"y": [rate * speed.low / speed.value for rate in rates]},
        band | {"y": [rate * speed.high / speed.value for rate in rates], "fill": "tonexty", "fillcolor": "#0072b222"},
        {"x": depths, "y": rates, "line": {"color": BLUE}, "showlegend": False, "name": name},
    ]
    return Chart(
        f"{name} speed against context",
        "As the context fills, up to the longest that fits. The band is the range of the prediction.",
        figure(traces, x=titled("tokens in the context"), y=titled("tokens/s", rangemode="tozero")),
    )
