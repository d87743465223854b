"""Charts llama.cpp's answer: where the model lies, and its speeds as the context fills."""

from collections.abc import Iterator

from shardwise.report.page.charts import (
    BLUE,
    GREEN,
    ORANGE,
    Chart,
    figure,
    titled,
)
from shardwise.report.page.memory import placement_chart
from shardwise.spec.llama_cpp import LlamaCppPrediction
from shardwise.spec.prediction import Speed

_PARTS = {"weights": ("weights", BLUE), "cache": ("cache", GREEN), "activations": ("compute buffer", ORANGE)}


def charts(prediction: LlamaCppPrediction) -> Iterator[Chart]:
    yield placement_chart(prediction, _PARTS)
    if prediction.prefill and prediction.decode:
        points = prediction.by_context
        depths = [point.depth for point in points]
        yield _by_depth("Decoding", prediction.decode, depths, [point.decode_tokens_per_second for point in points])
        yield _by_depth("Prompt", prediction.prefill, depths, [point.prefill_tokens_per_second for point in points])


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
