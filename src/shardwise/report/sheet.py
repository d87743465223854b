"""Lays out answers as lines, labelled paragraphs, columns and bars, for any width and encoding."""

import re
import textwrap
from collections.abc import Callable, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

LABEL_WIDTH = 9
INDENT = "  "
NO_BREAK = "\N{NO-BREAK SPACE}"  # holds a flag and its value on one line; printed as a plain space

_ASCII = str.maketrans({"█": "#", "▒": "+", "░": ".", "│": "|", "×": "x"})
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Cell = str | Text


class Sheet:
    """A sheet collects the lines of an answer. What users typed stays text, with no markup or control codes."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.lines: list[Text] = []

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.lines.append(Text())

    def line(self, text: str, style: str = "") -> None:
        self.lines += [Text(part, style) for part in _wrapped(text, self.width)]

    def verbatim(self, text: str, style: str = "") -> None:
        """Add a line that is to be copied, and so is never wrapped."""
        self.lines.append(Text(printable(text), style, no_wrap=True, overflow="ignore"))

    def aside(self, text: str) -> None:
        """Add a dim remark on the row above."""
        margin = 2 * INDENT
        self.lines += [Text(margin + part, "dim") for part in _wrapped(text, self.width - len(margin)) if part]

    def labelled(self, label: str, *paragraphs: str, style: str = "") -> None:
        parts = [part for text in paragraphs if text for part in _wrapped(text, self.width - LABEL_WIDTH)]
        for index, part in enumerate(parts):
            self.lines.append(Text.assemble((f"{'' if index else label:{LABEL_WIDTH}}", "bold"), (part, style)))

    def columns(
        self,
        rows: Sequence[Sequence[Cell]],
        right: Sequence[int] = (),
        *,
        heading: bool = False,
        below: Sequence[Sequence[tuple[str, str]]] = (),
    ) -> None:
        """Add aligned columns, of which the first wraps. A heading starts at the margin, and rows are indented.

        `below` holds, for each row, the lines to be copied that follow it, with their styles.
        """
        cells = [[Text(printable(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
        room = self.width - len(INDENT) - sum(width + 2 for width in widths[1:] if width)
        widths[0] = max(min(widths[0], room), 12)
        for number, (first, *rest) in enumerate(cells):
            margin = "" if heading and number == 0 else INDENT
            width = widths[0] + len(INDENT) - len(margin)
            start, *more = _wrapped(first.plain, width, hanging=INDENT) or [""]
            line = Text.assemble(margin, (start.ljust(width), first.style if margin else "bold"))
            for index, cell in enumerate(rest, start=1):
                if widths[index]:
                    padded = cell.copy()
                    padded.align("right" if index in right else "left", widths[index])
                    padded.stylize("" if margin else "dim")
                    line += Text("  ") + padded
            self.lines += [line, *(Text(margin + part, first.style) for part in more)]
            for text, style in below[number] if below else ():
                self.verbatim(2 * INDENT + text, style)


class Page:
    """A page is a rich renderable that fills a sheet once the width is known."""

    def __init__(self, fill: Callable[[Sheet], None]) -> None:
        self.fill = fill

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        sheet = Sheet(max(options.max_width, 40))
        self.fill(sheet)
        for line in sheet.lines:
            if not line.no_wrap:
                plain = line.plain.replace(NO_BREAK, " ")
                line.plain = plain.translate(_ASCII) if options.ascii_only else plain
            line.rstrip()
            yield line


def bar(start: float, stop: float, limit: float, scale: float, cells: int, style: str) -> Text:
    """Draw a bar from `start` to `stop` in a row whose full width stands for `scale`, with a mark at `limit`."""
    first, last, mark = (min(round(cells * value / scale), cells) for value in (start, stop, limit))
    if stop > start and last == first:  # too small to see: one cell, on its own side of the limit
        first = max(min(first, mark - 1), 0) if stop <= limit else min(first, cells - 1)
        last = first + 1
    if stop > limit:  # however slightly
        last = max(last, mark + 1)
    within = " " * min(first, mark) + "█" * (min(last, mark) - first)
    beyond = " " * (first - mark) + "▒" * (last - max(first, mark))
    return Text.assemble((within.ljust(mark), style), ("│", "dim"), (beyond, "red"))


def in_phrases(text: str) -> str:
    """Make spaces non-breaking, so that the text wraps only after its commas and semicolons."""
    return re.sub(r"(?<![,;]) ", NO_BREAK, text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    return _CONTROLS.sub("?", text)


def _wrapped(text: str, width: int, hanging: str = "") -> list[str]:
    held = re.sub(r"(--[a-z-]+) (?=[^-\s])", rf"\1{NO_BREAK}", printable(text))
    return textwrap.wrap(held, max(width, 12), subsequent_indent=hanging, break_on_hyphens=False)
