"""Defines what all charts share. A chart is a plotly figure, written as plain data."""

import html
from typing import Any, NamedTuple

PlotlyFigure = dict[str, Any]

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, SKY, GREEN, ORANGE, RED, PINK, YELLOW = (
    "#0072b2",
    "#56b4e9",
    "#009e73",
    "#e69f00",
    "#d55e00",
    "#cc79a7",
    "#f0e442",
)
GREY, INK = "#a8afb8", "#1c2128"
SERIES = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY)


class Chart(NamedTuple):
    title: str
    caption: str
    figure: PlotlyFigure


def text(words: str) -> str:
    """Escape a label, since plotly reads tags in labels and names come from users."""
    return html.escape(words, quote=False)


def figure(
    traces: list[PlotlyFigure], *, x: PlotlyFigure, y: PlotlyFigure, height: int = 300, **layout: Any
) -> PlotlyFigure:
    axis = {"automargin": True, "gridcolor": "#e8ebef", "zeroline": False, "fixedrange": True}
    return {
        "data": traces,
        "layout": {
            "height": height,
            "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
            "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
            "xaxis": axis | x,
            "yaxis": axis | y,
            **layout,
        },
    }


def titled(title: str, **more: Any) -> PlotlyFigure:
    return {"title": {"text": title, "standoff": 8}, **more}


def rows_axis() -> PlotlyFigure:
    """Return an axis that lists categories from the top down."""
    return {"type": "category", "autorange": "reversed", "showgrid": False, "ticksuffix": " "}


def rows_height(rows: int, each: int = 30) -> int:
    return 120 + rows * max(10, min(each, 600 // max(rows, 1)))


def bars(name: str, labels: list[str], values: list[float], colour: str, **more: Any) -> PlotlyFigure:
    """Return one series of horizontal bars."""
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": labels,
        "x": values,
        "marker": {"color": colour},
    } | more
