"""Defines a request, which is a question about one model on some devices, and the interface of its two solvers."""

from typing import Any, Protocol

from shardwise.hardware.cluster import resolve_cluster
from shardwise.search.defaults import resolve_workload
from shardwise.search.host_reserve import with_host_reserve
from shardwise.spec.hardware import Cluster
from shardwise.spec.model import Model
from shardwise.spec.notes import Note
from shardwise.spec.prediction import Prediction
from shardwise.spec.record import Record
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.shape import Shape
from shardwise.spec.stack import Task
from shardwise.spec.workload import Workload


class Request(Record, frozen=True, kw_only=True):
    model: Model
    asked: Settings  # the user's own
    settings: Settings  # with those that the model's config implies
    task: Task
    hardware: Hardware  # as it was asked for
    cluster: Cluster
    offload: bool = True
    notes: tuple[Note, ...] = ()  # what was assumed in reading the question

    @property
    def workload(self) -> Workload:
        return resolve_workload(self.model, self.settings, self.cluster, self.task)

    @property
    def shape(self) -> Shape:
        assert self.model.shape, "only a described model is searched"
        return self.model.shape

    @property
    def devices(self) -> int:
        """Count the devices that compute."""
        return self.cluster.count(self.cluster.compute_kind)

    def changed(self, *, on: str | None = None, **settings: Any) -> "Request":
        """Return the same request with more flags."""
        request = self.replace(settings=self.settings.replace(**settings)) if settings else self
        if on is None:
            return request
        hardware = self.hardware.replace(on=on, num_gpus=None)
        return request.replace(hardware=hardware, cluster=cluster_for(self.model, hardware, self.task))


def cluster_for(model: Model, hardware: Hardware, task: Task, *, to_run: bool = False) -> Cluster:
    cluster = resolve_cluster(hardware, task, to_run=to_run)
    return with_host_reserve(cluster, model) if task == "generate" and hardware.reserve is None else cluster


class Solver(Protocol):
    """A solver turns a request into a set-up: `estimate` by defaults, and `plan` by search.

    Bad input raises `InputError`.
    """

    searches: bool

    def fits(self, request: Request) -> bool:
        """Say whether the request fits. This is much quicker than `predict`."""

    def spare_bytes(self, request: Request) -> int:
        """Return the memory left on the tightest device, which is below zero if the request does not fit."""

    def predict(self, request: Request) -> Prediction: ...
