"""Finds the exporter of a stack, and what it leaves open to the search."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Protocol, cast

from shardwise.search.defaults import named_stack
from shardwise.search.request import LayoutRules
from shardwise.search.validity.problem import Problem
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.options import flag_of
from shardwise.spec.plan import Plan
from shardwise.spec.settings import Settings
from shardwise.spec.stack import STACKS, TRANSFORMERS, Task
from shardwise.spec.workload import Workload


class Exporter(Protocol):
    """An exporter is a module of this package that writes plans for one tool."""

    def held(self, settings: Settings) -> Settings:
        """Return the settings of a training search, with the tool's own values where they give none."""

    def problems(self, model: Model, workload: Workload, layout: Layout) -> Iterator[Problem]:
        """Yield what the tool cannot do. The search calls this for every candidate, so it must be quick."""

    def differences(self, workload: Workload, layout: Layout) -> dict[str, str]:
        """Return a warning for each setting that the tool only comes near. The search keeps clear of such values."""

    def files(self, plan: Plan, read_model: Callable[[], Model]) -> dict[str, str]:
        """Return the text of each file by its name. It warns of `differences`, and refuses `problems`."""


def exporter_of(stack: str, task: Task) -> Exporter:
    """Return the stack's own exporter for training, or else transformers'."""
    name = (task == "train" and STACKS[stack].exporter) or TRANSFORMERS.exporter
    return cast(Exporter, import_module(f"shardwise.export.{name}"))


def search_limits(settings: Settings) -> tuple[Settings, LayoutRules]:
    """Return the settings and the rules that keep a training search to what can be exported."""
    exporter = exporter_of(named_stack(settings).name, "train")
    given = settings.given()

    def rules(model: Model, workload: Workload, layout: Layout) -> Iterator[Problem]:
        yield from exporter.problems(model, workload, layout)
        for name, warning in exporter.differences(workload, layout).items():
            if name not in given and name not in model.defaults:
                yield Problem(message=warning, hint=f"give {flag_of(name)} yourself to accept that")

    return exporter.held(settings), rules
