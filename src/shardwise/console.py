"""Shows progress and warnings on stderr: a live line on a terminal, and plain lines now and then when piped."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardwise.spec.streams import GuardedStream
from shardwise.spec.units import format_bytes

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

WIDTH = 80
LINE_EVERY_SECONDS = 5.0  # often enough to show life in a log, and seldom enough not to fill it


def rich_console(*, stderr: bool = False) -> "Console":
    """Make a rich console with markup off, so that names from users stay text. Style with `rich.text.Text`."""
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    made.width = min(made.width, WIDTH) if made.is_terminal else WIDTH
    return made


def say(text: str) -> None:
    """Print a lasting line to stderr. It appears above a live bar, which stands in for `sys.stderr` while shown."""
    if sys.stderr is not None:
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), file=GuardedStream(sys.stderr), flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


class Bar:
    """A bar counts the work that is done. This base class shows nothing."""

    def __init__(self, label: str, total: float | None, unit: str) -> None:
        self.label = label
        self.total = total
        self.unit = unit
        self.done = 0.0
        self.note = ""

    def advance(self, amount: float = 1, *, note: str | None = None) -> None:
        self.update(self.done + amount, note=note)

    def update(self, done: float, *, note: str | None = None) -> None:
        self.done = done
        self.note = self.note if note is None else note
        self._show()

    def print(self, text: str) -> None:
        """Print a lasting line above the bar."""

    def _show(self) -> None:
        pass

    def _status(self) -> str:
        figures = [self.done, self.total] if self.total is not None else [self.done] if self.done else []
        if self.unit == "bytes":
            count = " of ".join(map(format_bytes, figures))
        else:
            count = "/".join(f"{figure:,.0f}" for figure in figures) + (f" {self.unit}" if figures else "")
        return "  ".join(filter(None, (count.strip(), self.note)))


class _Lines(Bar):
    def __init__(self, label: str, total: float | None, unit: str) -> None:
        super().__init__(label, total, unit)
        self._shown_at = time.monotonic()
        say(f"{label}...")

    def print(self, text: str) -> None:
        self._shown_at = time.monotonic()
        say(text)

    def _show(self) -> None:
        if time.monotonic() - self._shown_at >= LINE_EVERY_SECONDS:
            self.print(f"{self.label}: {self._status()}")


class _Live(Bar):
    def __init__(self, label: str, total: float | None, unit: str, display: "Progress") -> None:
        super().__init__(label, total, unit)
        self._display = display
        self._task = display.add_task(label, total=total, status=self._status())

    def print(self, text: str) -> None:
        self._display.console.print(text, soft_wrap=True)

    def _show(self) -> None:
        self._display.update(self._task, completed=self.done, status=self._status())


@contextmanager
def progress(label: str, total: float | None = None, *, unit: str = "", enabled: bool = True) -> Iterator[Bar]:
    """Show long work. With no `total` only the time runs; the unit `bytes` prints sizes."""
    if not enabled or sys.stderr is None:
        yield Bar(label, total, unit)
    elif not sys.stderr.isatty():
        yield _Lines(label, total, unit)
    else:
        with _display(counted=total is not None) as display:
            yield _Live(label, total, unit, display)


def _display(*, counted: bool) -> "Progress":
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=16),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(compact=True) if counted else TimeElapsedColumn(),
        console=rich_console(stderr=True),
        transient=True,
        redirect_stdout=False,  # stdout is for results alone
        refresh_per_second=4,
    )
