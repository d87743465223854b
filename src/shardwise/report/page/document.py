"""Puts the page together. The verdict comes first."""

import shlex
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from shardwise import __version__
from shardwise.console import WIDTH
from shardwise.report import phrases
from shardwise.report.answer import speed_change
from shardwise.report.edits import edit_words
from shardwise.report.page.charts import Chart
from shardwise.report.page.measured import measured_charts, mode_charts
from shardwise.report.page.memory import memory_charts
from shardwise.report.page.speed import layouts_chart, schedule_chart, time_chart
from shardwise.report.plans import edit_condition, edit_facts, edit_groups
from shardwise.report.server import words_of
from shardwise.report.sheet import NO_BREAK, Sheet
from shardwise.report.terminal import plain_text
from shardwise.spec.commands.bench import TpResult
from shardwise.spec.commands.charts import ChartData
from shardwise.spec.errors import InputError
from shardwise.spec.measurement import Measurement
from shardwise.spec.plan import PlanResult
from shardwise.spec.prediction import BasePrediction, Fix, Overview, Prediction
from shardwise.spec.record import Record
from shardwise.spec.server_plan import ServerPlanResult, ServerPrediction
from shardwise.spec.stack import STACKS
from shardwise.spec.units import format_bytes

FixRows = list[tuple[str, str, str]]


class Section(NamedTuple):
    headline: str
    tone: str = "plain"  # or "good", "bad"
    subtitle: str = ""
    facts: Sequence[tuple[str, str]] = ()
    fixes: Sequence[tuple[str, FixRows]] = ()  # each table under its heading
    figures: str = ""  # as the terminal shows them
    charts: Sequence[Chart] = ()
    assumptions: Sequence[str] = ()


def predictions_in(result: Record) -> list[Prediction]:
    if isinstance(result, Overview):
        return [result.generate, result.train]
    if isinstance(result, PlanResult | Measurement):
        return [result.prediction] if result.prediction else []
    if isinstance(result, Prediction | TpResult):
        return [result] if isinstance(result, Prediction) else []
    raise InputError(f"there is no page for a {type(result).__name__}", "give an estimate, a plan or a measurement")


def page(result: Record, chart_data: Sequence[ChartData], command: str) -> str:
    """Render a result as an HTML page. `chart_data` has one entry for each of `predictions_in(result)`."""
    sections = [
        _predicted(prediction, drawn, result)
        for prediction, drawn in zip(predictions_in(result), chart_data, strict=True)
    ]
    if isinstance(result, Measurement | TpResult):
        headline, _, figures = plain_text(result).partition("\n\n")
        charts = mode_charts(result) if isinstance(result, TpResult) else measured_charts(result)
        sections.insert(0, Section(" ".join(headline.split()), figures=figures, charts=list(charts)))
    return _rendered(sections, len(sections) if isinstance(result, Overview) else 1, command)


def server_page(result: ServerPrediction | ServerPlanResult, command: str) -> str:
    prediction = result.prediction if isinstance(result, ServerPlanResult) else result
    words, table = words_of(prediction, WIDTH), Sheet(WIDTH)
    lines = [shlex.join(result.command), ""] if isinstance(result, ServerPlanResult) and result.fits else []
    for rows in filter(None, (words.choices, words.memory)):
        table.gap()
        table.columns([row[:-1] for row in rows], right=range(1, len(rows[0])), heading=True)
    facts = {"Stack": phrases.stack_words(prediction), **words.facts, "Warning": " ".join(prediction.warnings)}
    section = Section(
        headline=words.verdict,
        tone="good" if prediction.fits else "bad",
        subtitle=f"{phrases.model_words(prediction)}: {words.task}",
        facts=[(name, text.replace("\n", "; ")) for name, text in facts.items() if text],
        fixes=[(words.fixes_heading, _fix_rows(prediction.fixes, prediction))],
        figures="\n".join([*lines, *(line.plain for line in table.lines)]).replace(NO_BREAK, " "),
        charts=list(import_module(f"shardwise.report.page.{STACKS[prediction.stack].server}").charts(prediction)),
        assumptions=prediction.assumptions,
    )
    return _rendered([section], 1, command)


def _rendered(sections: list[Section], leading: int, command: str) -> str:
    template = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    ).from_string(Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8"))
    return template.render(
        sections=sections,
        lead=sections[:leading],
        figures=[chart.figure for section in sections for chart in section.charts],
        command=command,
        version=__version__,
        plotly=get_plotlyjs(),
    )


def _predicted(prediction: Prediction, chart_data: ChartData, result: Record) -> Section:
    charts = list(memory_charts(prediction, chart_data))
    if isinstance(result, PlanResult) and (layouts := layouts_chart(result)):
        charts.append(layouts)
    if prediction.layout and chart_data.schedule:
        charts.append(schedule_chart(prediction.layout, chart_data.schedule))
    if prediction.timing:
        charts.append(time_chart(prediction.timing))
    aside = " if it fitted" if prediction.timing and not prediction.fits else ""
    facts = {
        "Stack": phrases.stack_words(prediction),
        "Set-up": phrases.describe_setup(prediction),
        "Time": phrases.speed_words(prediction) + aside,
        "Cost": phrases.bill_words(prediction.bill, prediction) if prediction.bill else "",
        "Allowance": phrases.allowance_words(phrases.deciding_device(prediction)),
        "Tight": phrases.tight_words(prediction),
        "Allocator": phrases.allocator_words(prediction.fixes),
        "Room for": phrases.limit_words(prediction),
        "Smallest set-ups": ", ".join(option.on for option in prediction.options[:8]),
        "Warning": " ".join(prediction.warnings),
    }
    subject = {"train": "training", "generate": "generation"}.get(prediction.workload.task, "inference")
    headline = phrases.verdict(prediction, subject if isinstance(result, Overview) else "")
    fixes = [(phrases.fixes_heading(prediction), _fix_rows(prediction.fixes, prediction))]
    if isinstance(result, PlanResult) and result.unedited:
        headline += edit_condition(result)
        facts |= edit_facts(result)
        fixes += [(heading, _fix_rows(group, result.unedited)) for heading, group in edit_groups(result).items()]
    return Section(
        headline=headline,
        tone="good" if prediction.fits and not prediction.cannot_load else "bad",
        subtitle=f"{phrases.model_words(prediction)}: {phrases.task_words(prediction)}",
        facts=[(name, words) for name, words in facts.items() if words],
        fixes=fixes,
        charts=charts,
        assumptions=prediction.assumptions,
    )


def _fix_rows(fixes: Sequence[Fix], prediction: BasePrediction) -> FixRows:
    effects = (filter(None, (speed_change(fix, prediction), phrases.fix_caveats(fix))) for fix in fixes)
    return [
        (edit_words(fix), format_bytes(fix.peak_bytes), ", ".join(each))
        for fix, each in zip(fixes, effects, strict=True)
    ]
