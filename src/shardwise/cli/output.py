"""Sends a command's result to the terminal, to JSON or to an HTML page."""

import shlex
from typing import Any

import click

from shardwise.cli.flags import Decorator, flag, gathered
from shardwise.spec.documents import to_json
from shardwise.spec.errors import require_extra
from shardwise.spec.files import check_writable
from shardwise.spec.record import Record


class Output(Record, frozen=True, kw_only=True):
    as_json: bool = False
    html: str | None = None

    def emit(self, result: Any) -> None:
        emit(result, as_json=self.as_json)
        if self.html:
            _write_page(self.html, result)


def emit(result: Any, *, as_json: bool) -> None:
    """Print a result to stdout: as one JSON document, or through its renderer."""
    if as_json:
        click.echo(to_json(result))
    else:
        from shardwise.report.terminal import show

        show(result)


def _write_page(path: str, result: Any) -> None:
    from shardwise.api.pages import write_html
    from shardwise.console import say

    context = click.get_current_context()
    write_html(path, result, model=context.meta.get("model"), command=shlex.join(["shardwise", *context.obj]))
    say(f"Wrote {path}")


def _output(as_json: bool, html: str | None = None) -> Output:
    if html:  # checked before the work, so that none is lost
        require_extra("report", "--html")
        check_writable(html)
    return Output(as_json=as_json, html=html)


def output_flags(*, html: bool = False) -> Decorator:
    """Add `--json`, `--debug` and optionally `--html`, and pass their record as `output`."""
    flags = [
        flag("--json", "as_json", group="Output", is_flag=True, help="Print one JSON document and nothing else."),
        flag("--debug", group="Output", is_flag=True, expose_value=False, help="Show a traceback on errors."),
    ]
    if html:
        flags.insert(1, flag("--html", group="Output", metavar="FILE", help="Also write a page with charts."))
    return gathered("output", _output, ("as_json", "html") if html else ("as_json",), flags)
