"""Renders the gate's verdict, for the terminal and for a pull request."""

import re

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardwise.spec.commands.gate import Check, Difference, GateResult
from shardwise.spec.units import format_bytes, format_figure, format_seconds

_TITLES = {
    "pass": ("Pass", "green"),
    "regression": ("Regression", "red"),
    "inconclusive": ("Inconclusive", "yellow"),
    "not-comparable": ("Not comparable", "yellow"),
}
_CHECK_COLUMNS = ("", "golden", "run", "change", "limit", "verdict")
_DIFFERENCE_COLUMNS = ("", "golden", "run")

TableRows = list[tuple[str, ...]]


def gate_view(result: GateResult) -> RenderableType:
    title, colour = _TITLES[result.verdict]
    parts: list[RenderableType] = [Text.assemble((f"{title}:", f"bold {colour}"), f" {_plain(result.summary)}.")]
    for heading, columns, rows in _tables(result):
        table = Table(box=None, pad_edge=False, header_style="dim")
        for index, name in enumerate(columns):
            numeric = heading == "figure" and 0 < index < len(columns) - 1
            table.add_column(name or heading, justify="right" if numeric else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(_plain(cell)) for cell in row))
        parts += ["", table]
    if notes := _notes(result):
        parts += ["", *(Text(_plain(note), style="dim") for note in notes)]
    return Group(*parts)


def gate_markdown(result: GateResult) -> str:
    lines = [f"### Performance gate: {_TITLES[result.verdict][0].lower()}", "", f"{_escaped(result.summary)}."]
    for heading, columns, rows in _tables(result):
        lines += ["", _markdown_row((heading, *columns[1:])), "|" + " --- |" * len(columns), *map(_markdown_row, rows)]
    for note in _notes(result):
        lines += ["", _escaped(note)]
    return "\n".join(lines) + "\n"


def _tables(result: GateResult) -> list[tuple[str, tuple[str, ...], TableRows]]:
    tables: list[tuple[str, tuple[str, ...], TableRows]] = [
        ("figure", _CHECK_COLUMNS, [_check_row(check) for check in result.checks]),
        ("must be equal", _DIFFERENCE_COLUMNS, _difference_rows(result.differences)),
        ("also changed", _DIFFERENCE_COLUMNS, _difference_rows(result.changes)),
    ]
    renamed = {"golden": "predicted"} if result.against == "prediction" else {}
    return [(title, tuple(renamed.get(name, name) for name in names), rows) for title, names, rows in tables if rows]


def _difference_rows(differences: tuple[Difference, ...]) -> TableRows:
    return [(item.name, item.golden, item.run) for item in differences]


def _check_row(check: Check) -> tuple[str, ...]:
    name = {"speed": "tokens/s", "memory": f"peak {'' if check.device is None else check.device}", "loss": "loss"}
    name["latency"] = check.name or ""
    change = _signed(check.change)
    if check.interval:
        change += f" ({_signed(check.interval[0])} to {_signed(check.interval[1])})"
    figures = (_figure(check, check.golden), _figure(check, check.run))
    return (f"{check.mode or ''} {name[check.figure]}".strip(), *figures, change, _signed(check.limit), check.verdict)


def _figure(check: Check, value: float | None) -> str:
    if value is None:
        return "-"
    if check.figure == "latency":
        return format_seconds(value)
    if check.figure == "loss":
        return f"{value:.4f}"
    return format_bytes(value) if check.figure == "memory" else format_figure(value)


def _signed(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:+.1%}"


def _notes(result: GateResult) -> list[str]:
    notes = list(result.notes)
    if confidence := next((check.confidence for check in result.checks if check.confidence), None):
        notes.insert(0, f"In brackets: the {confidence:.0%} interval. Peaks are numbered by rank or device.")
    if result.differences and all(item.name in ("devices", "cores") for item in result.differences):
        notes.append("To compare memory across machines, add --only memory --any-device.")
    return notes


def _plain(text: str) -> str:
    """Replace line breaks and terminal escapes with spaces, since the text comes from a file."""
    return "".join(character if character.isprintable() else " " for character in text)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#@$!]", lambda match: "\\" + match[0], _plain(text))


def _markdown_row(cells: tuple[str, ...]) -> str:
    return "| " + " | ".join(map(_escaped, cells)) + " |"
