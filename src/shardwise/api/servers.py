"""Hands a question about an inference server to the module that answers for it."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

from shardwise.api.plan_files import any_plan_from, check_model, refuse_clashes
from shardwise.api.requests import ModelLike
from shardwise.hardware.cluster import describe
from shardwise.models.gguf.names import names_gguf
from shardwise.spec.documents import decode_document
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster
from shardwise.spec.plan_options import servers_with
from shardwise.spec.server_plan import ServerPlan, ServerPlanResult, ServerPrediction, setting_values
from shardwise.spec.settings import Hardware, ModelRef, Settings
from shardwise.spec.stack import LLAMA_CPP, STACKS, Stack

if TYPE_CHECKING:
    from shardwise.regression.reading import Recording
    from shardwise.spec.commands.gate import GateResult, GateRules


class Server(Protocol):
    """A server is a module of this package. Its stack names it."""

    def estimate(
        self, model: ModelLike, settings: Settings, hardware: Hardware, cluster: Cluster | None = None
    ) -> ServerPrediction:
        """Predict the set-up that the settings describe. A `cluster` replaces the one that `hardware` lists."""

    def plan(self, model: ModelLike, settings: Settings, hardware: Hardware, *, offload: bool) -> ServerPlanResult: ...

    def files(self, plan: Any) -> dict[str, str]:
        """Return the text of each exported file by its name."""

    def beside(self, plan: Any, run: "Recording", rules: "GateRules") -> "GateResult":
        """Hold what the server's own benchmark measured to what is predicted for it."""


def server_named(stack: str) -> Server:
    return cast(Server, import_module(f"shardwise.api.{STACKS[stack].server}"))


def server_stack(model: ModelLike, settings: Settings) -> Stack | None:
    """Return the server that the question names, or that its task, its model or one of its flags implies."""
    if settings.stack:
        stack = STACKS[settings.stack]
        if stack.server and settings.task not in (None, *stack.tasks):
            raise InputError(
                f"the {stack.name} stack has no --task {settings.task}",
                f"use --task {stack.tasks[0]}, or another --stack",
            )
        return stack if stack.server else None
    if settings.kernels:
        return None
    able = [stack for stack in STACKS.values() if stack.server and settings.task in (None, *stack.tasks)]
    implied = [LLAMA_CPP.name] if gguf_name(model) else []
    flagged = [servers_with(name, value) for name, value in settings.given().items()]
    implied += [servers[0] for servers in sorted(filter(None, flagged), key=len) if len(servers) == 1]
    by_flags = next((stack for name in implied for stack in able if stack.name == name), None)
    return by_flags or (able[0] if settings.task == "serve" and able else None)


def planned_estimate(model: ModelLike, plan: ServerPlan, settings: Settings, hardware: Hardware) -> ServerPrediction:
    """Predict a server's plan. Raise if the model or a flag contradicts it."""
    planned: dict[str, Any] = setting_values(plan) | {"task": STACKS[plan.stack].tasks[0]}
    given = settings.replace(price=None).given().items()
    refuse_clashes(
        [(name, value, planned.get(name)) for name, value in given if value != planned.get(name)],
        plan.cluster,
        hardware,
    )
    hardware = hardware.replace(on=describe(plan.cluster), num_gpus=None)
    held = Settings(**planned, price=settings.price)
    prediction = server_named(plan.stack).estimate(model, held, hardware, plan.cluster)
    check_model(plan.model, prediction.model)
    return prediction


def beside(document: dict[str, Any], origin: str, run: "Recording", rules: "GateRules") -> "GateResult":
    """Hold a recording to a server's saved plan or prediction."""
    saved = decode_document(document, ServerPlan | ServerPlanResult | ServerPrediction, origin)
    plan = any_plan_from(saved if isinstance(saved, ServerPlan) else saved.plan)
    assert isinstance(plan, ServerPlan)
    return server_named(plan.stack).beside(plan, run, rules)


def gguf_name(model: ModelLike) -> str | None:
    name = model.name if isinstance(model, ModelRef) else model
    return os.fspath(name) if isinstance(name, str | os.PathLike) and names_gguf(os.fspath(name)) else None
