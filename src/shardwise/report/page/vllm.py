"""Charts vLLM's answer: throughput against the speed that each user sees, and each GPU's memory."""

from collections.abc import Iterator
from itertools import cycle, groupby

from shardwise.report.page.charts import BLUE, GREEN, GREY, INK, ORANGE, SERIES, Chart, PlotlyFigure, figure, titled
from shardwise.report.page.memory import placement_chart
from shardwise.spec.units import format_seconds
from shardwise.spec.vllm import VllmPrediction

_PARTS = {
    "weights": ("weights", BLUE),
    "cache": ("KV cache", GREEN),
    "activations": ("a step", ORANGE),
    "temporaries": ("other", GREY),
}


def charts(prediction: VllmPrediction) -> Iterator[Chart]:
    if prediction.tpot_seconds and prediction.tokens_per_second:
        traces: list[PlotlyFigure] = []
        for (layout, equal), colour in zip(groupby(prediction.by_load, key=lambda point: point.layout), cycle(SERIES)):
            points = list(equal)
            traces.append(
                {
                    "name": layout,
                    "mode": "lines+markers",
                    "x": [1 / point.tpot_seconds for point in points],
                    "y": [point.tokens_per_second_per_gpu for point in points],
                    "text": [
                        f"{each.concurrency:,} users, first token in {format_seconds(each.ttft_seconds)}"
                        for each in points
                    ],
                    "line": {"color": colour},
                }
            )
        own = {"x": [1 / prediction.tpot_seconds], "y": [prediction.tokens_per_second / prediction.setup.gpus]}
        traces.append(
            {"name": "this set-up", "mode": "markers", "marker": {"size": 18, "symbol": "star", "color": INK}, **own}
        )
        axes = {
            "x": titled("tokens/s for each user", rangemode="tozero"),
            "y": titled("tokens/s for each GPU", rangemode="tozero"),
        }
        caption = "Along each line the users double, for as long as the cache holds them."
        yield Chart(
            "Throughput against speed for each user", caption, figure(traces, x=axes["x"], y=axes["y"], height=420)
        )
    yield placement_chart(prediction, _PARTS)
