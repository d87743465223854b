"""Renders the answer of `plan`: the verdict, the set-up, and the runners-up with why each lost."""

from rich.console import RenderableType

from shardwise.report.answer import add_assumptions, add_figures, add_fix_rows, add_fixes, add_options, add_verdict
from shardwise.report.memory import add_breakdown, add_devices
from shardwise.report.phrases import verdict
from shardwise.report.sheet import Cell, Page, Sheet, in_phrases
from shardwise.spec.plan import Alternative, PlanResult
from shardwise.spec.prediction import Fix
from shardwise.spec.units import format_bytes

RUNNERS_UP = 3


def plan_view(result: PlanResult) -> RenderableType:
    prediction = result.prediction

    def fill(sheet: Sheet) -> None:
        add_verdict(sheet, prediction, edit_condition(result))
        add_figures(sheet, prediction, "Plan" if result.fits else "Set-up" if prediction.is_of_job_file else "Closest")
        _add_edits(sheet, result)
        sheet.gap()
        if prediction.options:
            add_options(sheet, prediction)
        else:
            add_breakdown(sheet, prediction)
            add_devices(sheet, prediction)
            _add_reasons(sheet, result)
            _add_runners_up(sheet, result)
        add_fixes(sheet, prediction)
        add_assumptions(sheet, prediction.assumptions)

    return Page(fill)


def edit_condition(result: PlanResult) -> str:
    """Return what must follow the verdict, if that is not of the job file as it stands."""
    return " with the edits below" if _is_edited(result) else ""


def edit_facts(result: PlanResult) -> dict[str, str]:
    """Say, under a label, how the job file fares as it stands."""
    if result.unedited is None:
        return {}
    if _is_edited(result):
        return {"Unedited": verdict(result.unedited)}
    return {"Edits": "none: no edit that keeps the result makes the job faster"}


def edit_groups(result: PlanResult) -> dict[str, tuple[Fix, ...]]:
    """Return a job file's fixes by their heading. Their speeds are relative to `result.unedited`."""
    count = int(_is_edited(result))
    return {"Edits": result.fixes[:count], "To be safe, from the unedited job": result.fixes[count:]}


def _is_edited(result: PlanResult) -> bool:
    job, planned = result.unedited, result.prediction
    return job is not None and (job.layout, job.workload) != (planned.layout, planned.workload)


def _add_edits(sheet: Sheet, result: PlanResult) -> None:
    if result.unedited is None:
        return
    for label, words in edit_facts(result).items():
        sheet.labelled(label, words)
    for heading, fixes in edit_groups(result).items():
        add_fix_rows(sheet, heading, fixes, result.unedited)


def _add_reasons(sheet: Sheet, result: PlanResult) -> None:
    if result.reasons:
        sheet.gap()
        sheet.columns([["Why", "without it"], *([each.choice, each.without] for each in result.reasons)], heading=True)


def _add_runners_up(sheet: Sheet, result: PlanResult) -> None:
    if not (result.fits and result.alternatives):
        return
    rows: list[list[Cell]] = [[f"Runners-up, of {len(result.alternatives) + 1:,} tried", "peak", "why it lost"]]
    rows += [[in_phrases(each.summary), format_bytes(each.peak_bytes), each.reason] for each in _telling(result)]
    sheet.gap()
    sheet.columns(rows, right=(1,), heading=True)


def _telling(result: PlanResult) -> list[Alternative]:
    """Pick the runners-up to show: first the best of each mesh, then others, and the fastest that did not fit."""
    fitting = [each for each in result.alternatives if each.fits and not each.tight]
    by_split = {(each.dp, each.dp_replicate, each.tp, each.pp, each.cp, each.ep): each for each in reversed(fitting)}
    chosen = sorted(fitting, key=lambda each: each not in by_split.values())[:RUNNERS_UP]
    too_large = [each for each in result.alternatives if each not in fitting]
    fastest = sorted(too_large, key=lambda each: -(each.tokens_per_second or 0))[:1]
    return [*(each for each in fitting if each in chosen), *fastest]
