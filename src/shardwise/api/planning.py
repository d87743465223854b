"""`estimate` describes the set-up that it is given; `plan` finds the best one."""

import os
from collections.abc import Sequence
from typing import cast

from shardwise.api.answers import estimate_of, plan_result, planned_prediction, planned_request
from shardwise.api.plan_files import PlanLike, any_plan_from
from shardwise.api.predictors import generates
from shardwise.api.preparing import prepare
from shardwise.api.requests import ModelLike, hardware_of, job_named, make_request, model_of, settings_of
from shardwise.api.servers import planned_estimate, server_named, server_stack
from shardwise.search.advice.changes import LORA_RANK
from shardwise.search.defaults import with_default_stack
from shardwise.search.request import Request
from shardwise.search.validity.problem import raise_first
from shardwise.search.validity.runnable import length_problems
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike
from shardwise.spec.model import Model
from shardwise.spec.notes import assumption
from shardwise.spec.plan import PlanResult
from shardwise.spec.plan_options import ADAPTER_OPTIONS, UNUSED
from shardwise.spec.prediction import Overview, Prediction
from shardwise.spec.server_plan import ServerPlan, ServerPlanResult, ServerPrediction
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.stack import STACKS, TRANSFORMERS, Task

__all__ = ["estimate", "plan", "prepare"]

JobPaths = PathLike | Sequence[PathLike]


def estimate(
    model: ModelLike,
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    *,
    plan: PlanLike | None = None,
    trace: bool = False,
    job: JobPaths = (),
) -> Prediction | Overview | ServerPrediction:
    """Predict the memory, FLOPs and time of the set-up that `settings` and the defaults describe, or of a `plan`.

    With neither a task nor a plan, the answer is an `Overview` of generation and training. `trace` runs the real model
    on hollow tensors in place of the cost model, and needs the `run` extra. An inference server's answer is a
    `LlamaCppPrediction` or a `VllmPrediction`.

    `model` may be a job file of Axolotl, LLaMA-Factory or TRL, and `job` adds those of DeepSpeed, accelerate or
    `TrainingArguments`. `settings` override them, and each fix has the `edits` of their keys.

    >>> estimate("llama-3.1-8b", Settings(task="generate", seq="8k"), on="rtx-4090").fits
    True
    """
    settings, hardware = settings_of(settings, may_serve=True), hardware_of(on)
    if job and plan is not None:
        raise InputError("--job and --plan each describe the whole set-up", "give one of them")
    model, own = _own_job(model, job, settings, hardware, trains=plan is None)
    if own:
        return estimate_of(own, trace=trace)
    chosen = None if plan is None else any_plan_from(plan)
    stack = (
        STACKS[chosen.stack] if isinstance(chosen, ServerPlan) else None if chosen else server_stack(model, settings)
    )
    if stack and trace:
        raise InputError(f"--trace runs transformers' code, and this answer is for {stack.name}", "leave it out")
    if isinstance(chosen, ServerPlan):
        return planned_estimate(model, chosen, settings, hardware)
    if stack:
        return server_named(stack.name).estimate(model, settings.replace(stack=stack.name), hardware)
    settings, read = settings_of(settings), model_of(model)
    if chosen is not None:
        return planned_prediction(planned_request(chosen, read, settings, hardware), chosen, trace=trace)
    if settings.task is None:
        return _overview(read, settings, hardware, trace)
    request = make_request(read, settings, hardware, cast(Task, settings.task), searches=False)
    return estimate_of(request, trace=trace)


def plan(
    model: ModelLike,
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    *,
    offload: bool = True,
    exportable: bool = False,
    job: JobPaths = (),
) -> PlanResult | ServerPlanResult:
    """Find the fastest set-up that fits, with whatever `settings` gives held fixed.

    If none fits, `fits` is false and `fixes` lists the changes that would. With `offload=False`, a plan
    keeps everything on the devices that compute. With `exportable`, a training plan keeps to what `export_plan` can
    hand to its stack, which is then the Trainer by default. For llama.cpp or vLLM the answer is a `ServerPlanResult`,
    with the `command` that starts it.

    For job files, as `estimate` takes them, the first fix holds the fastest `edits` that keep the result.

    >>> plan("llama-3.1-8b", Settings(task="train", global_batch=64), on="8xh100").plan.global_batch
    64
    """
    settings = settings_of(settings, may_serve=True)
    model, own = _own_job(model, job, settings, hardware_of(on))
    if own:
        from shardwise.api.job_files import open_to_search, plan_job

        if own.editor and not exportable:
            return plan_job(own.replace(offload=offload))
        model, settings = own.model, open_to_search(own)
    if stack := server_stack(model, settings):
        return server_named(stack.name).plan(
            model, settings.replace(stack=stack.name), hardware_of(on), offload=offload
        )
    settings, read = settings_of(settings), model_of(model)
    trains = settings.given().keys() & {*UNUSED["generate"], *ADAPTER_OPTIONS, "tokens"}
    only_trains = settings.stack is not None and STACKS[settings.stack].tasks == ("train",)
    task = cast(Task, settings.task or ("train" if trains or only_trains else _inference_task(read)))
    rules = None
    if exportable:
        from shardwise.export.registry import search_limits

        settings = with_default_stack(settings, TRANSFORMERS)
        if task == "train":
            settings, rules = search_limits(settings)
    request = make_request(read, settings, hardware_of(on), task, searches=True)
    request = request.replace(offload=offload, export_rules=rules, notes=own.notes if own else request.notes)
    if settings.task is None:
        note = assumption("default-task", f"The task is {task}, as no --task names one")
        request = request.replace(notes=(note, *request.notes))
    if request.workload.facts.runs_here:
        raise_first(length_problems(read, request.workload, exact=bool(settings.seq and settings.new_tokens)))
    return plan_result(request)


def _own_job(
    model: ModelLike, job: JobPaths, settings: Settings, hardware: Hardware, *, trains: bool = True
) -> tuple[ModelLike, Request | None]:
    """Return the model, and the request that job files describe. A question on inference takes only their model."""
    paths = [job] if isinstance(job, str | os.PathLike) else list(job)
    if not (paths or job_named(model)):
        return model, None
    from shardwise.api.job_files import job_request, opened

    trains = trains and settings.task in (None, "train") and not server_stack("", settings)
    if paths and not trains:
        raise InputError("--job describes training, and this question is about inference", "leave it out")
    files, model = opened(model, paths, follow=trains)
    return model, job_request(files, model, settings_of(settings), hardware) if trains else None


def _overview(model: Model, settings: Settings, hardware: Hardware, trace: bool) -> Overview:
    def half(task: Task, left_out: tuple[str, ...], **added: int) -> Prediction:
        own = settings.replace(**dict.fromkeys(left_out) | added)
        return estimate_of(make_request(model, own, hardware, task, searches=False), trace=trace)

    # Quantized weights can only be trained through adapters.
    adapters = {"lora": LORA_RANK} if settings.quantize and not settings.lora else {}
    train = half("train", UNUSED["train"], **adapters)
    task = _inference_task(model)
    left_out = (*UNUSED[task], *ADAPTER_OPTIONS, "tokens", "price")
    if settings.stack and task not in STACKS[settings.stack].tasks:
        left_out += ("stack",)
    return Overview(generate=half(task, left_out), train=train)


def _inference_task(model: Model) -> Task:
    """Return the model's inference task: generation, or a forward pass for an encoder, which cannot generate."""
    return "generate" if generates(model) else "forward"
