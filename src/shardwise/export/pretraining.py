"""Holds the refusals that torchtitan and Megatron-LM share: both train all of a model's weights, on GPUs."""

from collections.abc import Callable, Iterator

from shardwise.search.validity.layout import require_valid
from shardwise.search.validity.problem import Problem
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.plan import TrainingPlan
from shardwise.spec.workload import Workload


def checked_model(tool: str, plan: TrainingPlan, read_model: Callable[[], Model]) -> Model:
    """Return the plan's model. A plan may have been edited, so its layout is checked against it again."""
    if plan.cluster.compute_kind != "gpu":
        raise InputError(f"{tool} trains on GPUs, and this plan is for CPUs", "list the cards, as in --on 8xh100")
    model = read_model()
    require_valid(model, plan.workload, plan.layout, plan.cluster, to_run=False)
    return model


def lacks(tool: str, what: str, hint: str) -> Problem:
    return Problem(message=f"the export to {tool} has no {what}", hint=hint)


def shared_problems(tool: str, workload: Workload, layout: Layout) -> Iterator[Problem]:
    if workload.lora:
        yield lacks(tool, "--lora", "leave it out, or use --stack transformers or --stack liger")
    if layout.loss == "chunked":
        yield lacks(tool, "--loss chunked", "use --loss plain; --tp and --cp divide the logits")


def uneven_seq_problems(tool: str, seq: int, multiple: int, layout: Layout) -> Iterator[Problem]:
    if seq % multiple:
        yield Problem(
            message=f"under cp {layout.cp} × tp {layout.tp}, {tool} needs --seq {seq} to be a multiple of {multiple}",
            hint=f"use --seq {-(-seq // multiple) * multiple}",
        )
