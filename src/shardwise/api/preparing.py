"""Starts every running command with a plan that suits the model, the flags and this machine."""

import os
from collections.abc import Mapping
from typing import Any, cast

from shardwise.api.answers import plan_result, planned_prediction, planned_request
from shardwise.api.plan_files import PlanLike, plan_from
from shardwise.api.requests import ModelLike, hardware_of, make_request, model_of, settings_of
from shardwise.cost.memory.offload import offloads
from shardwise.hardware.cluster import check_runnable
from shardwise.models.hub import fetch
from shardwise.models.read import with_config_changes
from shardwise.search.advice.notes import LORA_SCALE
from shardwise.search.request import Request
from shardwise.search.validity.problem import raise_first
from shardwise.search.validity.runnable import length_problems, missing_packages, unsupported_workload
from shardwise.spec.errors import DoesNotFitError, InputError
from shardwise.spec.model import Model
from shardwise.spec.notes import warning
from shardwise.spec.plan import GenerationPlan, Plan, PlanResult, PreparedRun, plan_of
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.stack import SHARDWISE, Task


def prepare(
    model: ModelLike,
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    plan: PlanLike | None = None,
    *,
    task: Task | None,
    force: bool = False,
    offload: bool = True,
    actual: Settings | None = None,
) -> PreparedRun:
    """Check `plan`, or make one around the settings. Raises `DoesNotFitError` unless it fits or is forced.

    With no `task`, it is the plan's, or the settings', or training. `actual` holds facts of this run, such as the
    real prompt's length: they replace the values of the plan and the settings, and never contradict them.
    """
    from shardwise.console import say, warn
    from shardwise.launcher.rank import is_main, torchrun_world

    settings, hardware, read = settings_of(settings), hardware_of(on), model_of(model)
    if task == "train":
        read = as_adapted(read, {})
    facts = actual.given() if actual else {}
    if task and settings.task not in (None, task):
        raise InputError(f"--task {settings.task} does not go with a command that runs {task}", "leave out --task")
    world = torchrun_world() if (task or settings.task or "train") == "train" else None
    if plan is None:
        task = cast(Task, task or settings.task or "train")
        request = own_request(read, settings.replace(**facts), hardware, task)
        result = plan_result(request.replace(offload=offload), limits=False)
    else:
        chosen = plan_from(plan)
        if task not in (None, chosen.workload.task):
            raise InputError(
                f"the plan is for --task {chosen.workload.task}, and this command runs {task}",
                f"make one with `shardwise plan MODEL --task {task} -o plan.json`",
            )
        if not offload and isinstance(chosen, GenerationPlan) and offloads(chosen.device_map, chosen.cluster):
            raise InputError("--no-offload contradicts the plan, which offloads", "plan again with --no-offload")
        request = planned_request(chosen, read, settings.replace(**dict.fromkeys(facts)), hardware).changed(**facts)
        if not world:
            request = request.replace(cluster=check_runnable(request.cluster))
        result = _checked(request, chosen)
    if is_main():
        for note in result.prediction.notes:
            if note.code == LORA_SCALE and task == "train":
                say(note.text)
        for text in result.prediction.warnings:
            warn(text)
        if result.prediction.tight:
            safer = f"; {result.fixes[0].flags} would make it safe" if result.fixes else ""
            warn(f"this fits, but is tight, so it may run out of memory{safer}")
    if not (result.fits or force):
        way = f"try {result.fixes[0].flags}" if result.fixes else "see `shardwise plan MODEL --on any`"
        raise DoesNotFitError("this would not fit, so nothing was started", f"{way}; --force runs it anyway", result)
    return PreparedRun(model=read, plan=result.plan, prediction=result.prediction)


def own_request(model: Model, settings: Settings, hardware: Hardware, task: Task) -> Request:
    """Return the request of a command that plans for itself. Raise if it cannot run here."""
    from shardwise.launcher.rank import torchrun_world

    world = torchrun_world() if task == "train" else None
    hardware = _launched_devices(hardware, world[1]) if world else hardware
    return _runnable(make_request(model, settings, hardware, task, searches=True, to_run=not world))


def as_adapted(model: Model, hub: Mapping[str, Any]) -> Model:
    """Return the model that will run. An adapter's tensors may resize its base's vocabulary, or untie its head."""
    from shardwise.checkpoint.formats.hf_reader import ADAPTER_CONFIG
    from shardwise.checkpoint.weights import open_weights

    folder = fetch(model, weights=False, **hub) if model.location else None
    if folder is None or not any(any(folder.glob(f"{step}{ADAPTER_CONFIG}")) for step in ("", "step-*/")):
        return model
    changes = open_weights(fetch(model, weights=True, **hub), verify=False).config_changes
    return with_config_changes(model, changes) if changes else model


def _checked(request: Request, plan: Plan) -> PlanResult:
    prediction = planned_prediction(_runnable(request), plan, to_run=True)
    return PlanResult(fits=prediction.fits, plan=plan_of(prediction), prediction=prediction, fixes=prediction.fixes)


def _runnable(request: Request) -> Request:
    """Refuse what cannot run here, and return the request as it will run."""
    request = request.with_own_allocator(to_run=True)
    model, workload = request.model, request.workload
    raise_first(unsupported_workload(model, workload, request.cluster, tp=request.settings.tp or 1))
    raise_first((*length_problems(model, workload), *missing_packages(workload, model.shape)))
    if (
        request.task == "train"
        and model.shape
        and model.shape.router_loss
        and not workload.facts.whole_batch_router_loss
    ):
        text = f"a run takes the router loss over the whole batch, so its stack is {SHARDWISE.name}"
        notes = (*request.notes, warning("stack-replaced", text))
        return request.replace(settings=request.settings.replace(stack=SHARDWISE.name), notes=notes)
    return request


def _launched_devices(hardware: Hardware, world: int) -> Hardware:
    """Describe the devices under torchrun by their total memory, not by what is free.

    Every process plans for itself there, so all must see the same memory.
    """
    from shardwise.hardware.device_list import parse_listing
    from shardwise.hardware.gpus import find_gpus
    from shardwise.hardware.host import find_host

    if hardware.on is None and (gpus := find_gpus()) and hardware.num_gpus != 0:
        gpu = min(gpus, key=lambda gpu: gpu.total_bytes)
        return hardware.replace(on=f"{world}x{gpu.id}:{gpu.total_bytes}B", num_gpus=None)
    listed = parse_listing(f"{world}xcpu" if hardware.on is None else hardware.on)
    if all(item.kind == "cpu" and item.cap_bytes is None for item in listed):
        here = os.environ.get("LOCAL_WORLD_SIZE", "")
        share = find_host().total_bytes // (int(here) or world if here.isdecimal() else world)
        return hardware.replace(on=f"{sum(item.copies for item in listed)}xcpu:{share}B", num_gpus=None)
    return hardware
