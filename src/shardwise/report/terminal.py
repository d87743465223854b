"""Finds the view of a record, and prints it."""

import io
from importlib import import_module
from typing import Any

from rich.console import Console, RenderableType

from shardwise.console import WIDTH, rich_console

# Record class -> "module:function" under `shardwise.report`. A view takes the record and returns a rich renderable.
# Names, not imports, so that a command loads only the view that it uses.
VIEWS = {
    "DataSummary": "data:data_view",
    "Listing": "listing:listing_view",
    "Conversion": "checkpoint:conversion_view",
    "Inspection": "checkpoint:inspection_view",
    "Verification": "checkpoint:verification_view",
    "TrainResult": "training:training_view",
    "Calibrations": "hardware:calibrations_view",
    "Catalogue": "hardware:catalogue_view",
    "Detection": "hardware:detection_view",
    "GateResult": "gate:gate_view",
    "Generation": "generation:generation_view",
    "Placing": "generation:placing_view",
    "LlamaCppPrediction": "server:server_view",
    "ServerPlanResult": "server:server_view",
    "VllmPrediction": "server:server_view",
    "LmResult": "bench:lm_view",
    "TpResult": "bench:tp_view",
    "Measurement": "measured:measurement_view",
    "Overview": "answer:overview_view",
    "PlanResult": "plans:plan_view",
    "Prediction": "answer:prediction_view",
}


def view(record: Any) -> RenderableType:
    module, _, function = next(VIEWS[cls.__name__] for cls in type(record).__mro__ if cls.__name__ in VIEWS).partition(
        ":"
    )
    rendered: RenderableType = getattr(import_module(f"shardwise.report.{module}"), function)(record)
    return rendered


def has_view(record: Any) -> bool:
    return any(cls.__name__ in VIEWS for cls in type(record).__mro__)


def _recorded(record: Any) -> Console:
    made = Console(
        file=io.StringIO(), record=True, width=WIDTH, markup=False, highlight=False, emoji=False, force_jupyter=False
    )
    made.print(view(record), crop=False)
    return made


def plain_text(record: Any) -> str:
    return "\n".join(line.rstrip() for line in _recorded(record).export_text().splitlines())


def notebook_html(record: Any) -> str:
    frame = '<pre style="font-family:ui-monospace,monospace;line-height:1.25;white-space:pre">{code}</pre>'
    return _recorded(record).export_html(inline_styles=True, code_format=frame)


def mime_bundle(record: Any) -> dict[str, str]:
    """Render a record for a notebook. One that has no view gives nothing, and is shown by its repr."""
    return {"text/plain": plain_text(record), "text/html": notebook_html(record)} if has_view(record) else {}


def show(record: Any, *, stderr: bool = False) -> None:
    out = rich_console(stderr=stderr)
    with out.capture() as captured:
        out.print(view(record), crop=False)
    text = "".join(line.rstrip() + "\n" for line in captured.get().splitlines())
    encoding = out.encoding or "utf-8"
    out.file.write(text.encode(encoding, "replace").decode(encoding))
    out.file.flush()
