"""Defines a request, which is a question about one model on some devices, and the interface of its two solvers."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, cast

from shardwise.hardware.cluster import resolve_cluster
from shardwise.hardware.reserve import can_expand_segments, configured_allocator, with_allocator
from shardwise.search.defaults import resolve_workload
from shardwise.search.host_reserve import with_host_reserve
from shardwise.search.validity.problem import Problem
from shardwise.spec.allowance import Allocator
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.notes import Note
from shardwise.spec.prediction import Edit, Fix, Prediction
from shardwise.spec.record import Record
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.shape import Shape
from shardwise.spec.stack import Task
from shardwise.spec.workload import Workload

LayoutRules = Callable[[Model, Workload, Layout], Iterable[Problem]]


class Request(Record, frozen=True, kw_only=True):
    model: Model
    asked: Settings  # the user's own
    settings: Settings  # with those that the model's config implies
    task: Task
    hardware: Hardware  # as it was asked for
    cluster: Cluster
    planned: bool = False  # it is for `plan`, or for a run
    offload: bool = True
    export_rules: LayoutRules | None = None  # what the tool that the plan is exported to cannot do
    notes: tuple[Note, ...] = ()  # what was assumed in reading the question
    origin: str = "the model's config"  # of the settings that are not the user's own
    editor: "Editor | None" = None  # where they come from job files

    @property
    def workload(self) -> Workload:
        return resolve_workload(self.model, self.settings, self.cluster, self.task, planned=self.planned)

    @property
    def shape(self) -> Shape:
        assert self.model.shape, "only a described model is searched"
        return self.model.shape

    @property
    def devices(self) -> int:
        """Count the devices that compute."""
        return self.cluster.count(self.cluster.compute_kind)

    def changed(self, *, on: str | None = None, allocator: Allocator | None = None, **settings: Any) -> "Request":
        """Return the same request with more flags."""
        request = self.replace(settings=self.settings.replace(**settings)) if settings else self
        if allocator:
            request = request.replace(hardware=request.hardware.replace(allocator=allocator))
        if on is not None:
            hardware = request.hardware.replace(on=on, num_gpus=None)
            request = request.replace(hardware=hardware, cluster=cluster_for(self.model, hardware, self.task))
        return request.with_own_allocator() if on or allocator or "stack" in settings else request

    def with_own_allocator(self, *, to_run: bool = False) -> "Request":
        """Return the request with the allocator that its run will have."""
        if self.cluster.compute_kind != "gpu":
            return self
        asked, by_stack = self.hardware.allocator, self.workload.facts.expandable_segments
        here: Allocator = "expandable" if can_expand_segments() else "default"
        if to_run and asked not in (None, here):
            raise InputError(
                f"--allocator {asked} describes a run, and this one has the {here} allocator",
                "leave out --allocator; PYTORCH_CUDA_ALLOC_CONF sets it, and only Linux has expandable segments",
            )
        if to_run:
            allocator = here
        elif chosen := asked or configured_allocator():
            allocator = cast(Allocator, chosen)
        else:  # listed cards are taken to run under Linux
            allocator = "default" if not by_stack else here if self.hardware.on is None else "expandable"
        return self.replace(cluster=with_allocator(self.cluster, allocator))


class Edited(NamedTuple):
    """This is the request that a job's files give after some edits."""

    request: Request
    flags: str  # that ask for the same without editing
    other_flags: str
    edits: dict[str, Any]
    diff: tuple[Edit, ...]
    changes_result: bool

    def onto(self, fix: Fix) -> Fix:
        values = {name: getattr(self, name) for name in ("flags", "other_flags", "edits", "diff")}
        return fix.replace(**values, changes_result=fix.changes_result or self.changes_result)


class Editor(Protocol):
    def edited(self, request: Request, values: dict[str, Any]) -> Edited | None:
        """Say changed settings in the keys of the job's files, or return None if their tool has no way to."""


def cluster_for(model: Model, hardware: Hardware, task: Task, *, to_run: bool = False) -> Cluster:
    cluster = resolve_cluster(hardware, task, to_run=to_run)
    return with_host_reserve(cluster, model) if task == "generate" and hardware.reserve is None else cluster


class Solver(Protocol):
    """A solver turns a request into a set-up: `estimate` by defaults, and `plan` by search.

    Bad input raises `InputError`.
    """

    searches: bool
    safe: bool  # `fits` and `spare_bytes` keep each device's margin free

    def tolerant(self) -> "Solver":
        """Return the solver for which a tight fit will do."""

    def fits(self, request: Request) -> bool:
        """Say whether the request fits. This is much quicker than `predict`."""

    def spare_bytes(self, request: Request) -> int:
        """Return the memory left on the tightest device, which is below zero if the request does not fit."""

    def predict(self, request: Request) -> Prediction: ...
