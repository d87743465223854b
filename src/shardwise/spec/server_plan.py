"""Defines what `plan` answers for an inference server: a set-up, and the line that starts it."""

from typing import Any

from shardwise.spec.documents import Document
from shardwise.spec.gguf import QUANTS
from shardwise.spec.llama_cpp import LlamaCppPlan, LlamaCppPrediction
from shardwise.spec.prediction import Fix
from shardwise.spec.record import Record
from shardwise.spec.settings import Settings
from shardwise.spec.vllm import VllmPlan, VllmPrediction

ServerPlan = LlamaCppPlan | VllmPlan
ServerPrediction = LlamaCppPrediction | VllmPrediction


class ServerPlanResult(Document, frozen=True, kw_only=True, tag="server-plan-result"):
    """This document is the answer of `plan` for a server. When nothing fits, it is the set-up that comes closest."""

    fits: bool
    stack: str
    command: tuple[str, ...]  # the words of the line that starts the server
    bench_command: tuple[str, ...]  # and of the one that measures it, for `gate`
    plan: ServerPlan
    prediction: ServerPrediction
    alternatives: tuple[Fix, ...] = ()  # other set-ups that fit, fastest first
    fixes: tuple[Fix, ...] = ()


def setting_values(setup: Record) -> dict[str, Any]:
    """Return the fields of a server's set-up or plan that are settings."""
    values = {name: getattr(setup, name) for name in setup.__struct_fields__ if name in Settings.__struct_fields__}
    if isinstance(setup, LlamaCppPlan) and setup.quantize not in QUANTS:  # a publisher's own mix goes by its file
        del values["quantize"]
    return values
