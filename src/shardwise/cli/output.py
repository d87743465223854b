"""Sends a command's result to the terminal, to JSON or to an HTML page."""

import shlex
from pathlib import Path
from typing import Any

import click

from shardwise.cli.flags import Decorator, flag, gathered
from shardwise.spec.documents import to_json
from shardwise.spec.errors import InputError, require_extra
from shardwise.spec.files import descriptor_of
from shardwise.spec.outputs import MEASUREMENT, PAGE, OutputKind, check_output, write_output
from shardwise.spec.record import Record

# The parameters that name a file or folder, apart from MODEL, each as users know it.
_PATH_PARAMETERS = {
    "plan_file": "--plan",
    "data": "--data",
    "eval_data": "--eval-data",
    "golden": "GOLDEN.json",
    "run": "RUN.json",
    "out": "--out",
    "folder": "--export",
    "file": "-o",
    "html": "--html",
    "markdown": "--markdown",
}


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


def check_output_flag(parameter: str, kind: OutputKind) -> None:
    """Fail before the work if the running command's flag names a file that is in other use, or of another kind."""
    given = click.get_current_context().params
    path = given[parameter]
    if path is None:
        return
    check_output(path, kind)
    target = Path(path).expanduser().resolve()
    if descriptor_of(path) is not None or (target.exists() and not target.is_file()):
        return
    for other, label in _PATH_PARAMETERS.items():
        values = given.get(other) or ()
        names = [values] if isinstance(values, str) else values
        if other != parameter and target in (Path(name).expanduser().resolve() for name in names):
            own = _PATH_PARAMETERS[parameter]
            raise InputError(f"{own} and {label} both name {path}", f"give {own} another name")


def save_measurement(path: str | None, result: Any) -> None:
    if path is not None:
        write_output(path, MEASUREMENT, to_json(result) + "\n")


def _write_page(path: str, result: Any) -> None:
    from shardwise.api.pages import write_html
    from shardwise.console import say

    context = click.get_current_context()
    write_html(path, result, model=context.meta.get("model"), command=shlex.join(["shardwise", *context.obj]))
    say(f"Wrote {path}")


def _output(as_json: bool, html: str | None = None) -> Output:
    if html:  # checked before the work, so that none is lost
        require_extra("report", "--html")
        check_output_flag("html", PAGE)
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
