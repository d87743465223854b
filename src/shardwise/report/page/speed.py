"""Charts predicted time: its causes, the pipeline's schedule, and the layouts that were tried."""

from shardwise.report.page.charts import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    Chart,
    PlotlyFigure,
    bars,
    figure,
    rows_axis,
    rows_height,
    text,
    titled,
)
from shardwise.report.phrases import describe_setup
from shardwise.spec.layout import Layout
from shardwise.spec.plan import PlanResult
from shardwise.spec.prediction import Timing
from shardwise.spec.schedule import Slot
from shardwise.spec.units import byte_unit, format_seconds

_LEAST_SHARE = 0.001
_MOST_NUMBERED = 200  # slots; more leave no room for their numbers


def time_chart(timing: Timing) -> Chart:
    visible = (pair for pair in timing.parts.items() if pair[1] > _LEAST_SHARE * timing.total_seconds)
    causes = sorted(visible, key=lambda pair: -pair[1])
    shares = [100 * seconds / timing.total_seconds for _, seconds in causes]
    labels = [f"{format_seconds(seconds)} ({share:.0f}%)" for (_, seconds), share in zip(causes, shares, strict=True)]
    trace = bars("time", [text(name) for name, _ in causes], shares, BLUE, text=labels, textangle=0, hoverinfo="skip")
    return Chart(
        "Where the time goes",
        f"{format_seconds(timing.total_seconds)} in all, predicted from {timing.basis} figures.",
        figure([trace], x=titled("share of the time, %"), y=rows_axis(), height=rows_height(len(causes)) - 50),
    )


def schedule_chart(layout: Layout, slots: tuple[Slot, ...]) -> Chart:
    ranks = [f"rank {rank}" for rank in range(layout.pp)]
    traces = []
    for kind, colour in (("forward", BLUE), ("backward", ORANGE)):
        own = [slot for slot in slots if slot.action.kind == kind]
        traces.append(
            bars(
                kind,
                [ranks[slot.action.stage % layout.pp] for slot in own],
                [slot.end - slot.start for slot in own],
                colour,
                base=[slot.start for slot in own],
                text=[slot.action.micro_batch + 1 for slot in own],
                textposition="inside" if len(slots) <= _MOST_NUMBERED else "none",
                insidetextanchor="middle",
                textangle=0,
                hovertemplate="micro-batch %{text}",
                marker={"color": colour, "line": {"color": "white", "width": 0.5}},
            )
        )
    shown = 1 + max(slot.action.micro_batch for slot in slots)
    count = f"{shown} micro-batches"
    if shown < layout.grad_accum:
        count += f" in place of the step's {layout.grad_accum}"
    rows = rows_axis() | {"categoryorder": "array", "categoryarray": ranks}
    return Chart(
        "The pipeline's schedule",
        f"{layout.schedule}, drawn for equal stages and {count}. The gaps are bubbles.",
        figure(
            traces,
            x=titled("time", showticklabels=False, showgrid=False),
            y=rows,
            height=rows_height(layout.pp),
            barmode="overlay",
        ),
    )


def layouts_chart(result: PlanResult) -> Chart | None:
    picked = result.prediction
    timed = [other for other in result.alternatives if other.tokens_per_second]
    if not timed or not picked.tokens_per_second:
        return None
    unit, size = byte_unit(picked.peak_bytes)
    groups: dict[str, tuple[str, list[tuple[int, float | None, str]]]] = {
        "fits": (BLUE, [(one.peak_bytes, one.tokens_per_second, one.summary) for one in timed if one.fits]),
        "does not fit": (GREY, [(one.peak_bytes, one.tokens_per_second, one.summary) for one in timed if not one.fits]),
        "the pick": (RED, [(picked.peak_bytes, picked.tokens_per_second, describe_setup(picked))]),
    }
    traces: list[PlotlyFigure] = [
        {
            "name": name,
            "mode": "markers",
            "x": [peak / size for peak, _, _ in points],
            "y": [speed for _, speed, _ in points],
            "text": [text(words).replace(", ", "<br>") for _, _, words in points],
            "hovertemplate": f"%{{text}}<br>%{{x:.1f}} {unit}, %{{y:,.0f}} tokens/s<extra></extra>",
            "marker": {"color": colour} | ({"size": 18, "symbol": "star"} if colour == RED else {"size": 8}),
        }
        for name, (colour, points) in groups.items()
        if points
    ]
    usable, fastest = picked.tightest.usable_bytes, max(max(trace["y"]) for trace in traces)
    if usable < 4 * max(one.peak_bytes for one in timed):
        limit = {"x": [usable / size] * 2, "y": [0, fastest * 1.1], "line": {"dash": "dash", "color": "black"}}
        traces.append({"name": "usable", "mode": "lines", "hoverinfo": "skip", **limit})
    return Chart(
        "Every layout that was tried",
        f"{len(timed) + 1} layouts. Point at one to see what it is.",
        figure(traces, x=titled(f"peak, {unit}", type="log"), y=titled("tokens/s", rangemode="tozero"), height=380),
    )
