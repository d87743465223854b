"""Draws the charts of predicted memory."""

from collections.abc import Iterator
from itertools import groupby

from shardwise.hardware.cluster import ANY_DISK_BYTES
from shardwise.report.page import charts
from shardwise.report.page.charts import INK, Chart, PlotlyFigure, bars, figure, rows_axis, rows_height, text, titled
from shardwise.report.phrases import part_name
from shardwise.spec.commands.charts import ChartData, FitMap
from shardwise.spec.prediction import PARTS, BasePrediction, Moment, Prediction
from shardwise.spec.units import byte_unit, format_bytes

_COLOURS = dict(
    zip(
        PARTS, (charts.BLUE, charts.SKY, charts.GREEN, charts.ORANGE, charts.RED, charts.PINK, charts.GREY), strict=True
    )
)
_FITS, _FAILS = "#bfe5d6", "#f6d3bd"
_DIVIDER = {"color": "rgba(0,0,0,0.25)", "width": 1}
_MOST_DIVIDED = 6  # phases; a pipeline alternates too often to mark each change
_NEAR = 4  # a limit further off than this many times the peak would flatten the chart


def memory_charts(prediction: Prediction, chart_data: ChartData) -> Iterator[Chart]:
    if chart_data.timeline:
        yield _through_a_step(prediction, chart_data.timeline)
    yield _devices(prediction)
    if chart_data.block_devices:
        yield _block_devices(chart_data.block_devices)
    if chart_data.fit_map:
        yield _fit_map(prediction, chart_data.fit_map)


def _through_a_step(prediction: Prediction, moments: tuple[Moment, ...]) -> Chart:
    usable, totals = prediction.tightest.usable_bytes, [sum(moment.parts.values()) for moment in moments]
    peak = max(totals)
    unit, size = byte_unit(peak)
    traces: list[PlotlyFigure] = [
        {
            "name": part_name(part),
            "y": [round(moment.parts[part] / size, 3) for moment in moments],
            "stackgroup": "parts",
            "line": {"width": 0},
            "fillcolor": colour,
            "hovertemplate": f"%{{y:.2f}} {unit}",
        }
        for part, colour in _COLOURS.items()
        if any(moment.parts[part] for moment in moments)
    ]
    at = totals.index(peak)
    side = 1 if at < len(totals) / 2 else -1
    rise = -30 if peak <= usable < 1.08 * peak else -8  # clear of a line that lies just above
    notes = [{"x": at, "y": peak / size, "text": f"peak {format_bytes(peak)}", "ax": 80 * side, "ay": rise}]
    lines: list[PlotlyFigure] = []
    is_near = usable < _NEAR * peak
    if is_near:
        level = {"y0": usable / size, "y1": usable / size}
        lines.append(
            {"type": "line", "xref": "paper", "x0": 0, "x1": 1, **level, "line": {"color": INK, "dash": "dash"}}
        )
        place = {"xref": "paper", "x": int(side > 0), "y": usable / size, "yanchor": "bottom", "showarrow": False}
        notes.append(place | {"text": f"{format_bytes(usable)} usable", "bgcolor": "rgba(255,255,255,0.8)"})
    runs = [
        (phase, [index for index, _ in run]) for phase, run in groupby(enumerate(moments), lambda pair: pair[1].phase)
    ]
    named = [(phase, run) for phase, run in runs if len(run) > len(moments) / 8 or len(runs) <= 3]
    ticks = {"tickvals": [(run[0] + run[-1]) / 2 for _, run in named], "ticktext": [phase for phase, _ in named]}
    if len(runs) <= _MOST_DIVIDED:
        lines += [
            {"type": "line", "yref": "paper", "x0": run[0], "x1": run[0], "y0": 0, "y1": 1, "line": _DIVIDER}
            for _, run in runs[1:]
        ]
    top = (max(peak, usable) if is_near else peak) * 1.15 / size
    caption = "Layer by layer, not to scale in time, on the fullest device."
    return Chart(
        "Memory through one step",
        caption + ("" if is_near else f" It has {format_bytes(usable)} usable, far above this chart."),
        figure(
            traces,
            x=ticks | {"showgrid": False, "tickangle": 0},
            y=titled(unit, range=[0, top]),
            height=380,
            annotations=notes,
            shapes=lines,
            hovermode="x",
        ),
    )


def _devices(prediction: Prediction) -> Chart:
    devices = prediction.devices
    is_pipeline = prediction.layout is not None and prediction.layout.pp > 1
    labels = [
        f"rank {i}"
        if is_pipeline and device.place == "device"
        else text(f"{i}: {device.name}" if len(devices) > 1 else device.name)
        for i, device in enumerate(devices)
    ]
    fullest = max(device.peak_bytes for device in devices)
    unit, size = byte_unit(fullest)
    traces = [
        bars(part_name(part), labels, [device.parts.get(part, 0) / size for device in devices], colour)
        | {"hovertemplate": f"%{{x:.2f}} {unit}"}
        for part, colour in _COLOURS.items()
        if any(device.parts.get(part) for device in devices)
    ]
    limits = {label: device.usable_bytes for label, device in zip(labels, devices, strict=True)}
    if near := {label: limit / size for label, limit in limits.items() if limit < _NEAR * fullest}:
        marker = {"symbol": "line-ns", "size": 26, "line": {"width": 3, "color": INK}}
        traces.append({"name": "usable", "mode": "markers", "y": [*near], "x": [*near.values()], "marker": marker})
    made = figure(traces, x=titled(unit, rangemode="tozero"), y=rows_axis(), height=rows_height(len(devices), 40))
    made["layout"] |= {"barmode": "stack", "showlegend": True}
    return Chart("The peak on each device", "What is alive at each device's own highest point.", made)


def _block_devices(block_devices: tuple[str, ...]) -> Chart:
    runs = [
        (home, [index for index, _ in run]) for home, run in groupby(enumerate(block_devices), lambda pair: pair[1])
    ]
    colours = {home: charts.SERIES[index % 4] for index, home in enumerate(dict.fromkeys(block_devices))}
    trace = bars(
        "blocks",
        [home for home, _ in runs],
        [len(run) for _, run in runs],
        INK,
        base=[run[0] for _, run in runs],
        text=[f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for _, run in runs],
        hoverinfo="y+text",
        insidetextanchor="middle",
        textangle=0,
        marker={"color": [colours[home] for home, _ in runs]},
    )
    made = figure([trace], x=titled("block"), y=rows_axis(), height=rows_height(len(colours)) - 40, barmode="overlay")
    return Chart(
        "Which blocks sit where", f"The model's {len(block_devices)} blocks, in the order that they run.", made
    )


def _fit_map(prediction: Prediction, found: FitMap) -> Chart:
    split = prediction.layout or prediction.placement
    assert split
    column, row = found.lengths.index(prediction.workload.seq), found.batches.index(split.batch)
    trace = {
        "type": "heatmap",
        "x": [f"{length // 1024}k" if length % 1024 == 0 else str(length) for length in found.lengths],
        "y": [str(batch) for batch in found.batches],
        "z": [[int(share > 1) for share in shares] for shares in found.shares],
        "text": [[_share_words(share) for share in shares] for shares in found.shares],
        "texttemplate": "%{text}",
        "textfont": {"color": INK, "size": 11},
        "colorscale": [[0, _FITS], [1, _FAILS]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        "hoverinfo": "skip",
    }
    asked = {"type": "rect", "x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
    axis = {"type": "category", "showgrid": False}
    return Chart(
        "What else fits",
        "The peak as a share of usable memory, with all else as it is. Green fits; the frame is what was asked.",
        figure(
            [trace], x=titled("length", **axis), y=titled("batch", **axis), shapes=[asked | {"line": {"color": INK}}]
        ),
    )


def _share_words(share: float) -> str:
    if share <= 1:
        return f"{share:.0%}"
    digits = 2 if share < 1.1 else 1 if share < 10 else 0
    return f"{share:.{digits}f}×"


def placement_chart(prediction: BasePrediction, parts: dict[str, tuple[str, str]]) -> Chart:
    """Chart each device's memory. `parts` gives each part's name and colour."""
    devices = prediction.devices
    unit, size = byte_unit(max(device.peak_bytes for device in devices))
    labels = [text(f"{device.name}: {device.blocks} layers") for device in devices]
    traces = [
        bars(name, labels, [device.parts.get(part, 0) / size for device in devices], colour)
        for part, (name, colour) in parts.items()
    ]
    listed = [each for each in zip(labels, devices, strict=True) if each[1].capacity_bytes != ANY_DISK_BYTES]
    marker = {"symbol": "line-ns-open", "size": 26, "color": INK, "line": {"width": 2}}
    ends = {"x": [device.usable_bytes / size for _, device in listed], "y": [label for label, _ in listed]}
    traces.append({"name": "usable", "mode": "markers", "marker": marker, **ends})
    layout = figure(traces, x=titled(unit), y=rows_axis(), height=rows_height(len(devices), 44), barmode="stack")
    return Chart("Where the model lies", "The mark is the memory that each device can give.", layout)
