"""Starts every running command with a plan that suits the model, the flags and this machine."""

import os
from collections.abc import Mapping
from typing import Any, cast

from shardwise.api.answers import plan_result
from shardwise.api.plan_files import PlanLike, check_flags, check_model, plan_from, settings_in
from shardwise.api.predictors import predictor_for
from shardwise.api.requests import ModelLike, hardware_of, make_request, model_of, settings_of
from shardwise.cost.memory.offload import offloads
from shardwise.cost.predictor import predict
from shardwise.hardware.cluster import check_runnable, describe
from shardwise.hardware.rates import with_known_rates
from shardwise.models.hub import fetch
from shardwise.models.read import with_config_changes
from shardwise.search.advice.fixes import find_fixes
from shardwise.search.advice.notes import LORA_SCALE, annotated
from shardwise.search.estimator import Estimator
from shardwise.search.request import Request
from shardwise.search.validity.layout import placement_problems, require_valid
from shardwise.search.validity.problem import raise_first
from shardwise.search.validity.runnable import length_problems, missing_packages, unsupported_workload
from shardwise.spec.errors import DoesNotFitError, InputError
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.notes import warning
from shardwise.spec.plan import GenerationPlan, Job, Plan, PlanResult, TrainingPlan, plan_of
from shardwise.spec.prediction import Fix, Prediction
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.stack import SHARDWISE, Task
from shardwise.spec.units import MiB

LEANER_BY = 0.2  # of the transient bytes: the prediction was wrong, so a small step would likely fail again
MOST_LEANER = 5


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
) -> Job:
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
    return Job(model=read, plan=result.plan, prediction=result.prediction)


def own_request(model: Model, settings: Settings, hardware: Hardware, task: Task) -> Request:
    """Return the request of a command that plans for itself. Raise if it cannot run here."""
    from shardwise.launcher.rank import torchrun_world

    world = torchrun_world() if task == "train" else None
    hardware = _launched_devices(hardware, world[1]) if world else hardware
    return _runnable(make_request(model, settings, hardware, task, searches=True, to_run=not world))


def larger_reserve(job: Job, least_bytes: int = 0) -> int:
    """Return the reserve, in whole MiB, under which a job that ran out of memory is planned with a lower peak."""
    device = min(job.prediction.computing, key=lambda each: each.spare_bytes)
    transient = device.peak_bytes - device.parts["weights"] - device.parts.get("optimizer", 0)
    saved = max(int(LEANER_BY * transient), 1)
    reserve = max(device.capacity_bytes - min(device.peak_bytes, device.usable_bytes) + saved, least_bytes)
    return -(-reserve // MiB) * MiB


def leaner_fixes(job: Job, reserve: int) -> list[Fix]:
    """List the changes, best first, with which a job fits its own devices beside a larger reserve."""
    if job.model.shape is None:
        return []
    request = planned_request(job.plan, job.model, Settings(), Hardware())
    groups = (
        group.replace(device=group.device.replace(reserve_bytes=reserve, allowance=None))
        if group.device.kind == request.cluster.compute_kind
        else group
        for group in request.cluster.groups
    )
    request = request.replace(cluster=request.cluster.replace(groups=tuple(groups)), offload=False)
    fixes = find_fixes(request, job.prediction, Estimator(), same_devices=True)
    has_prompts = request.task == "generate"  # whose length no flag changes
    return [fix for fix in fixes if not (has_prompts and "--seq" in fix.flags.split())][:MOST_LEANER]


def as_adapted(model: Model, hub: Mapping[str, Any]) -> Model:
    """Return the model that will run. An adapter's tensors may resize its base's vocabulary, or untie its head."""
    from shardwise.checkpoint.formats.hf_reader import ADAPTER_CONFIG
    from shardwise.checkpoint.weights import open_weights

    folder = fetch(model, weights=False, **hub) if model.location else None
    if folder is None or not any(any(folder.glob(f"{step}{ADAPTER_CONFIG}")) for step in ("", "step-*/")):
        return model
    changes = open_weights(fetch(model, weights=True, **hub), verify=False).config_changes
    return with_config_changes(model, changes) if changes else model


def planned_request(plan: Plan, model: Model, settings: Settings, hardware: Hardware) -> Request:
    """Rebuild the request that a plan answers. Raise if the model or a flag contradicts the plan."""
    check_model(plan.model, model.id)
    check_flags(plan, model, settings, hardware)
    held = settings_in(plan).replace(tokens=settings.tokens, price=settings.price)
    return Request(
        model=model.replace(defaults={}),
        asked=held,
        settings=held,
        task=plan.workload.task,
        hardware=hardware.replace(on=describe(plan.cluster), num_gpus=None),
        cluster=with_known_rates(plan.cluster),
    )


def planned_prediction(request: Request, plan: Plan, *, trace: bool = False, to_run: bool = False) -> Prediction:
    """Predict the plan's layout or placement under the request's workload and devices."""
    model, workload, cluster = request.model, request.workload, request.cluster
    split = plan.layout if isinstance(plan, TrainingPlan) else plan.placement.replace(batch=request.settings.batch)
    if isinstance(split, Layout):
        require_valid(model, workload, split, cluster, to_run=to_run)
    else:
        raise_first(placement_problems(model, workload, split.tp, cluster))
    with predictor_for(model, trace=trace) as predictor:
        prediction = predict(predictor, model, workload, split, cluster)
    if predictor.QUICK and (prediction.tight or not prediction.fits):
        prediction = prediction.replace(fixes=find_fixes(request, prediction, Estimator()))
    return annotated(request, prediction, searched=False)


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
