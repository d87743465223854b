"""Finds the exporter of a stack."""

from importlib import import_module
from typing import Any, Protocol, cast

from shardwise.spec.plan import Plan
from shardwise.spec.stack import STACKS, TRANSFORMERS


class Exporter(Protocol):
    """An exporter is a module of this package that writes plans for one tool."""

    HELD_SETTINGS: dict[str, Any]  # what the search must hold fixed, since the tool has nothing else

    def files(self, plan: Plan) -> dict[str, str]:
        """Return the text of each file by its name. It warns where the tool will differ, and refuses what it lacks."""


def exporter_of(stack: str | None) -> Exporter:
    """Return the stack's own exporter, or else transformers'."""
    name = STACKS[stack or TRANSFORMERS.name].exporter or TRANSFORMERS.exporter
    return cast(Exporter, import_module(f"shardwise.export.{name}"))
