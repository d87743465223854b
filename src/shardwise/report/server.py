"""Lays out what the answers for inference servers share. The terminal and the page show the same words."""

import shlex
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from rich.console import RenderableType

from shardwise.report import phrases
from shardwise.report.answer import add_assumptions, add_fix_rows, add_options
from shardwise.report.sheet import Cell, Page, Sheet
from shardwise.spec.prediction import Speed
from shardwise.spec.server_plan import ServerPlanResult, ServerPrediction
from shardwise.spec.stack import STACKS

MOST_CAUSES = 3
RUNNERS_UP = 3


class ServerWords(NamedTuple):
    """These are the words and tables of one server's answer."""

    verdict: str
    task: str
    facts: dict[str, str]  # by label; empty ones are left out
    fixes_heading: str
    memory: Sequence[Sequence[Cell]]  # under a row of headings
    choices: Sequence[Sequence[Cell]] = ()  # what else was weighed, likewise


def words_of(prediction: ServerPrediction, width: int) -> ServerWords:
    words: ServerWords = import_module(f"shardwise.report.{STACKS[prediction.stack].server}").words(prediction, width)
    return words


def server_view(result: ServerPrediction | ServerPlanResult) -> RenderableType:
    planned = result if isinstance(result, ServerPlanResult) else None
    prediction = result.prediction if isinstance(result, ServerPlanResult) else result

    def fill(sheet: Sheet) -> None:
        words = words_of(prediction, sheet.width)
        sheet.line(words.verdict, f"bold {'red' if not prediction.fits else 'yellow' if prediction.tight else 'green'}")
        sheet.line(f"{phrases.model_words(prediction)}: {words.task}")
        sheet.line(f"Stack: {phrases.stack_words(prediction)}", "dim")
        if planned and planned.fits:
            sheet.gap()
            sheet.verbatim(shlex.join(planned.command))
        for table in filter(None, (words.choices, words.memory)):
            sheet.gap()
            sheet.columns(table, right=range(1, len(table[0]) - 1), heading=True)
        if prediction.options:
            sheet.gap()
            add_options(sheet, prediction)
        sheet.gap()
        for label, text in words.facts.items():
            sheet.labelled(label, *text.split("\n"))
        if planned:
            add_fix_rows(sheet, "Runners-up", planned.alternatives[:RUNNERS_UP], prediction)
        add_fix_rows(sheet, words.fixes_heading, prediction.fixes, prediction)
        if planned and planned.fits:
            sheet.gap()
            sheet.line("To measure it, for `shardwise gate`:", "dim")
            sheet.verbatim(shlex.join(planned.bench_command), "dim")
        add_assumptions(sheet, prediction.assumptions)

    return Page(fill)


def cause_words(speed: Speed) -> str:
    shares = [f"{cause} {share:.0%}" for cause, share in speed.causes.items() if share >= phrases.LEAST_SHARE]
    return f"bound by {', '.join(shares[:MOST_CAUSES])}"
