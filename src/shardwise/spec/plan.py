"""Defines plans, which hold decisions and their inputs, but no learning rate, paths or predictions."""

from typing import Any

from msgspec import structs

from shardwise.spec.documents import SCHEMA, Document
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.model import Model
from shardwise.spec.prediction import Fix, ModelId, Prediction
from shardwise.spec.record import Record
from shardwise.spec.workload import Workload


class TrainingPlan(Layout, frozen=True, kw_only=True, tag_field="kind", tag="training-plan"):
    schema: int = SCHEMA
    model: ModelId
    workload: Workload
    cluster: Cluster

    @property
    def layout(self) -> Layout:
        return Layout(**{field.name: getattr(self, field.name) for field in structs.fields(Layout)})


class GenerationPlan(Placement, frozen=True, kw_only=True, tag_field="kind", tag="generation-plan"):
    schema: int = SCHEMA
    model: ModelId
    workload: Workload
    cluster: Cluster

    @property
    def placement(self) -> Placement:
        return Placement(**{field.name: getattr(self, field.name) for field in structs.fields(Placement)})


Plan = TrainingPlan | GenerationPlan


class Alternative(Record, frozen=True, kw_only=True):
    """An alternative is a training layout that the search tried and did not choose."""

    summary: str  # "dp 8, ZeRO-3, batch 2"
    flags: str  # holds `plan` to this layout
    dp: int
    dp_replicate: int = 1
    tp: int
    pp: int
    cp: int = 1
    ep: int = 1
    batch: int
    grad_accum: int
    fits: bool
    tight: bool = False
    peak_bytes: int
    tokens_per_second: float | None
    reason: str  # why it lost


class Reason(Record, frozen=True, kw_only=True):
    """A reason says what the same plan would lose without one of its choices."""

    choice: str  # "tp 8"
    without: str  # "needs 31.0 GiB more"


class PlanResult(Document, frozen=True, kw_only=True, tag="plan-result"):
    """This document is the answer of `plan`. When nothing fits, its `plan` is the set-up that comes closest."""

    fits: bool
    stack: str = ""  # the prediction's
    plan: Plan
    prediction: Prediction
    alternatives: tuple[Alternative, ...] = ()  # those that fit safely first, fastest first
    fixes: tuple[Fix, ...] = ()
    reasons: tuple[Reason, ...] = ()
    unedited: Prediction | None = None  # of a job file as it is, where `fixes` holds the edits that give this plan

    def __post_init__(self) -> None:
        structs.force_setattr(self, "stack", self.prediction.stack)


class PreparedRun(Record, frozen=True, kw_only=True):
    """What a running command starts from: a plan that was checked against the model and this machine."""

    model: Model
    plan: Plan
    prediction: Prediction


def plan_of(prediction: Prediction) -> Plan:
    """Return the plan that holds the decisions behind a prediction."""
    inputs: dict[str, Any] = {name: getattr(prediction, name) for name in ("model", "workload", "cluster")}
    if prediction.layout:
        return TrainingPlan(**structs.asdict(prediction.layout), **inputs)
    assert prediction.placement
    return GenerationPlan(**structs.asdict(prediction.placement), **inputs)
