"""Turns the arguments of a public function into a request."""

import json
import os
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from shardwise.hardware.cluster import resolve_cluster, unused_gpu_note
from shardwise.models.job_names import names_job
from shardwise.models.read import model_from_config, read_model
from shardwise.search.defaults import least_devices, with_default_stack, with_model_defaults
from shardwise.search.request import Request, cluster_for
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike
from shardwise.spec.hardware import Cluster
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption
from shardwise.spec.settings import Hardware, ModelRef, Settings
from shardwise.spec.stack import SHARDWISE, TRANSFORMERS, Task


@runtime_checkable
class TransformersConfig(Protocol):
    model_type: str

    def to_json_string(self, use_diff: bool = True) -> str: ...


ModelLike = PathLike | ModelRef | Model | Mapping[str, Any] | TransformersConfig


def model_of(model: ModelLike) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, Mapping):
        return model_from_config(model)
    if isinstance(model, TransformersConfig):
        return model_from_config(json.loads(model.to_json_string(use_diff=False)))
    return read_model(model)


def job_named(model: ModelLike) -> str | None:
    """Return the path of the job file that stands in a model's place, if one does."""
    name = model.name if isinstance(model, ModelRef) else model
    return os.fspath(name) if isinstance(name, str | os.PathLike) and names_job(os.fspath(name)) else None


def model_behind(model: ModelLike, *, or_twin: bool = False) -> Model:
    """Read the model that a job file names, and any other as it is. `or_twin` allows a job the preset of its shape."""
    if job_named(model) is None:
        return model_of(model)
    from shardwise.api.job_files import model_or_twin, opened

    files, named = opened(model, (), follow=False)
    return model_or_twin(files, named) if or_twin else model_of(named)


def settings_of(settings: Settings | None, *, may_serve: bool = False) -> Settings:
    if settings is None:
        return Settings()
    if not isinstance(settings, Settings):
        raise InputError(
            f"`settings` must be a Settings, not a {type(settings).__name__}",
            'write it like Settings(task="train", seq=4096), and give devices as on="8xh100"',
        )
    if isinstance(settings.price, tuple) and not may_serve:
        raise InputError("a --price for each card goes with --task serve", "give one price, such as --price 2.50")
    if settings.price is not None and settings.tokens is None and not may_serve:
        raise InputError("--price needs to know how many tokens to pay for", "add --tokens, such as --tokens 1B")
    return settings


def hardware_of(on: str | Hardware | None) -> Hardware:
    return on if isinstance(on, Hardware) else Hardware(on=on)


def wants_any(hardware: Hardware) -> bool:
    return isinstance(hardware.on, str) and hardware.on.strip().lower() == "any"


def listed_cluster(hardware: Hardware, task: Task) -> Cluster:
    """Resolve the devices. Under `--on any`, a nameless card stands in until one is chosen."""
    return resolve_cluster(hardware.replace(on="gpu:1GiB") if wants_any(hardware) else hardware, task)


def make_request(
    model: Model, settings: Settings, hardware: Hardware, task: Task, *, searches: bool, to_run: bool = False
) -> Request:
    notes: tuple[Note, ...] = ()
    merged = with_default_stack(with_model_defaults(model, settings), SHARDWISE if searches else TRANSFORMERS)
    if wants_any(hardware) and not to_run:
        cluster = listed_cluster(hardware, task)
    else:
        if hardware.on is None and hardware.num_gpus is None:
            runs = to_run or merged.stack == SHARDWISE.name
            changes, notes = _this_machine(settings, task, searches, runs)
            if runs and (unused := unused_gpu_note()):
                changes, notes = changes or {"num_gpus": 0}, (*notes, unused)
            hardware = hardware.replace(**changes)
        cluster = cluster_for(model, hardware, task, to_run=to_run)
    return Request(
        planned=searches,
        model=model,
        asked=settings,
        settings=merged,
        task=task,
        hardware=hardware,
        cluster=cluster,
        notes=notes,
    ).with_own_allocator()


def _this_machine(
    settings: Settings, task: Task, searches: bool, runs: bool
) -> tuple[dict[str, Any], tuple[Note, ...]]:
    """Choose how much of this machine to use from the parallel degrees, when no devices are listed."""
    training = task == "train"
    ranks = least_devices(settings, task)
    if training and settings.dp_replicate and not settings.dp and settings.shard != "none":
        ranks *= 2  # each group needs two ranks to shard anything
    whole = training and settings.dp and (not searches or (settings.tp and settings.pp))
    if ranks == 1 and not whole:
        return {}, ()
    gpus = resolve_cluster(None, task, to_run=runs).count("gpu")
    if not gpus and ranks > 1:
        text = f"{ranks:,} CPU processes on this machine, as no --on lists devices"
        return {"on": f"{ranks}xcpu"}, (assumption("default-devices", text),)
    if whole and ranks < gpus:
        text = f"The first {ranks} of this machine's {gpus} GPUs, as no --on lists devices"
        return {"num_gpus": ranks}, (assumption("default-devices", text),)
    return {}, ()
