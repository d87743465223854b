"""Answers `estimate` and `plan` for people's own job files."""

import os
from collections.abc import Sequence
from typing import Any

from shardwise.api.answers import estimate_of
from shardwise.api.requests import ModelLike, job_named, make_request, model_of, wants_any
from shardwise.hardware.cluster import describe, resolve_cluster
from shardwise.job_files.files import JobFiles, open_job
from shardwise.job_files.reading import Circumstances, Reading
from shardwise.job_files.twins import twin_preset
from shardwise.search.advice.any_gpu import option_of
from shardwise.search.advice.notes import annotated
from shardwise.search.defaults import resolve_layout
from shardwise.search.estimator import Estimator
from shardwise.search.job_edits import fastest_edits
from shardwise.search.request import Edited, Request
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike
from shardwise.spec.hardware import Cluster
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.options import as_flags
from shardwise.spec.plan import PlanResult, plan_of
from shardwise.spec.plan_options import OPTIONS
from shardwise.spec.prediction import JOB_FILE, HardwareOption
from shardwise.spec.settings import Hardware, ModelRef, Settings
from shardwise.spec.stack import DEEPSPEED, DEEPSPEED_LIGER, LIGER, TRANSFORMERS

_OWN_STACKS = (TRANSFORMERS.name, LIGER.name, DEEPSPEED.name, DEEPSPEED_LIGER.name)
_IN_NO_FILE = ("on", "allocator", "recurrence")  # the devices, the environment and what is installed
_MODEL_SPLITS = ("tp", "pp", "cp", "ep")  # a script cannot add these as it adds adapters
_BEAR_ON_RESULT = ("precision", "optimizer", "seq", "lora", "lora_targets", "quantize")


def opened(model: ModelLike, job: Sequence[PathLike], *, follow: bool = True) -> tuple[JobFiles, ModelLike]:
    """Return the job's files, and the model that they are about."""
    if (path := job_named(model)) is None:
        return open_job(job), model
    files = open_job([path, *job], follow=follow)
    if (named := files.model_named()) is None:
        raise InputError(
            f"{path} is read as {files.files[0].tool.TITLE}, and names no model",
            f"give the model first: `MODEL --job {path}`",
        )
    if isinstance(model, ModelRef):
        revision, overrides = model.revision or named.revision, named.overrides | model.overrides
        named = model.replace(name=named.name, revision=revision, overrides=overrides)
    return files, named


def job_request(files: JobFiles, model: ModelLike, flags: Settings, hardware: Hardware) -> Request:
    """Return the request that the files describe, under the flags."""
    read = model_or_twin(files, model)
    cluster = None if wants_any(hardware) else resolve_cluster(hardware, "train")
    reading = files.read(_circumstances(read, flags, cluster))
    request = make_request(read, reading.settings(), _with_allocator(hardware, reading), "train", searches=False)
    return request.replace(
        asked=flags,
        origin="the job",
        notes=(*_notes(files, reading, request), *request.notes),
        editor=_FileEditor(files, hardware) if _is_own_stack(request.settings) else None,
    )


def _is_own_stack(settings: Settings) -> bool:
    return (settings.stack or "").partition("@")[0] in _OWN_STACKS and settings.kernels != "fused"


def model_or_twin(files: JobFiles, model: ModelLike) -> Model:
    """Read a job's model, or else the preset of its shape. That will do for sizes, and not for an export."""
    try:
        return model_of(model)
    except InputError as error:
        named = files.model_named()
        if not (named and isinstance(model, ModelRef) and os.fspath(model.name) == named.name):
            raise
        if twin := twin_preset(named.name):
            read = model_of(model.replace(name=twin, revision=None))
            text = f"{named.name} could not be fetched, so its sizes are those of the preset {twin}"
            notes = (assumption("twin-preset", text), *read.notes)
            return read.replace(id=read.id.replace(name=named.name), location=named.name, notes=notes)
        file = files.files[0].name
        hint = f"{(error.hint or '').rstrip('.')}. Or name a preset or folder of the same shape: `MODEL --job {file}`"
        raise InputError(f"cannot read the model of {file}: {error.message}", hint) from error


def _circumstances(model: Model, flags: Settings, cluster: Cluster | None) -> Circumstances:
    if cluster is None:
        return Circumstances(model, flags)
    devices = cluster.count(cluster.compute_kind)
    has_bf16 = cluster.compute_kind != "gpu" or all(device.has_bf16 for device in cluster.computing)
    return Circumstances(model, flags, devices, -(-devices // cluster.ranks_per_node), has_bf16)


def _with_allocator(hardware: Hardware, reading: Reading) -> Hardware:
    return hardware.replace(allocator=hardware.allocator or reading.allocator)


def _notes(files: JobFiles, reading: Reading, request: Request) -> list[Note]:
    notes = [assumption(JOB_FILE, f"Read {files.title}, with every sequence at its full length"), *reading.notes()]
    if request.hardware.on is None and request.cluster.compute_kind == "cpu":
        notes.append(warning("job-on-cpu", "this machine has no GPU: list the job's own, as in --on 4xa100"))
    return notes


def open_to_search(request: Request) -> Settings:
    """Return a job's settings with only its global batch held of what `plan` chooses, for another trainer to run."""
    settings = request.settings
    opened = {name: getattr(request.asked, name) for name, option in OPTIONS.items() if option.searched}
    return settings.replace(**opened, global_batch=_global_batch(request))


def _global_batch(request: Request) -> int:
    return resolve_layout(request.model, request.settings, request.cluster).global_batch


def plan_job(request: Request) -> PlanResult:
    """Find the fastest edits that keep the result, which are the answer's first fix. If none fit, estimate the job."""
    request, options = _on_smallest_cards(request) if wants_any(request.hardware) else (request, ())
    if request.model.shape is None or (best := fastest_edits(request)) is None:
        current = estimate_of(request)
        return PlanResult(fits=current.fits, plan=plan_of(current), prediction=current, fixes=current.fixes)
    if options:  # the first has now had its fastest edits
        options = (option_of(request, best.prediction), *options[1:])
    edited = best.edited.request.replace(origin="the job, as edited") if best.edited.diff else best.edited.request
    prediction = annotated(edited, best.prediction.replace(options=options), searched=False)
    fixes = [best.fix] if best.edited.diff or best.edited.other_flags else []
    if prediction.tight:
        fixes += (fix for fix in estimate_of(request).fixes if not fix.tight)
    unedited = Estimator().predict(request)
    return PlanResult(fits=True, plan=plan_of(prediction), prediction=prediction, fixes=tuple(fixes), unedited=unedited)


def _on_smallest_cards(request: Request) -> tuple[Request, tuple[HardwareOption, ...]]:
    """Resolve `--on any` for the job as its leanest edits would leave it."""
    editor, settings = request.editor, request.settings
    assert isinstance(editor, _FileEditor)
    lean: dict[str, Any] = {"recompute": "full", "loss": settings.loss if settings.loss == "tiled" else "chunked"}
    if not (request.asked.batch or request.asked.grad_accum or request.asked.global_batch):
        lean |= {"batch": 1, "grad_accum": (settings.batch or 1) * (settings.grad_accum or 1)}
    edited = editor.edited(request, {name: value for name, value in lean.items() if not getattr(request.asked, name)})
    leanest = estimate_of(edited.request if edited else request)
    hardware = editor.hardware.replace(on=describe(leanest.cluster))
    chosen = job_request(editor.files, request.model, request.asked, hardware)
    return chosen.replace(offload=request.offload), leanest.options


class _FileEditor:
    """This editor writes changes into copies of the files, and reads those again. So a fix is what its edits give."""

    def __init__(self, files: JobFiles, hardware: Hardware) -> None:
        self.files = files
        self.hardware = hardware

    def edited(self, request: Request, values: dict[str, Any]) -> Edited | None:
        settings, flags = request.settings, request.asked
        if not _is_own_stack(settings.replace(stack=values.get("stack", settings.stack))):
            return None
        changes = {name: value for name, value in values.items() if not _is_same(getattr(settings, name, None), value)}
        beside = {name: value for name, value in changes.items() if name in _IN_NO_FILE or name in flags.given()}
        wanted = {name: value for name, value in changes.items() if name not in beside}
        moved = request.changed(on=beside.get("on"))
        now, then = (_circumstances(request.model, flags, each.cluster) for each in (request, moved))
        if then.devices != now.devices:
            wanted |= {"devices": then.devices, "nodes": then.nodes}
        files = self.files.edited(self.files.read(now), wanted)
        reading = files.read(then._replace(flags=_with_flags(flags, beside)))
        said = reading.settings()
        if unsaid := {name: wanted[name] for name in changes if name in wanted and not _says(said, name, wanted[name])}:
            # A recipe is the whole job, so what it cannot say, its tool cannot run.
            if self.files.recipe or any(unsaid.get(name, 1) > 1 for name in _MODEL_SPLITS):
                return None
            beside |= unsaid
            reading = files.read(then._replace(flags=_with_flags(flags, beside)))
            said = reading.settings()
        hardware = moved.hardware.replace(allocator=beside.get("allocator", self.hardware.allocator))
        changed = moved.replace(settings=said, asked=reading.given.flags, hardware=_with_allocator(hardware, reading))
        differing = {
            name: value for name, value in said.given().items() if not _is_same(getattr(settings, name), value)
        }
        if settings.offload and not said.offload:
            differing["offload"] = ()
        return Edited(
            request=changed.with_own_allocator().replace(notes=tuple(_notes(files, reading, changed))),
            flags=as_flags({name: beside[name] for name in _IN_NO_FILE if name in beside} | differing),
            other_flags=as_flags(beside),
            edits=self.files.edits(files),
            diff=self.files.diff(files),
            changes_result=not differing.keys().isdisjoint(_BEAR_ON_RESULT)
            or _global_batch(changed) != _global_batch(request),
        )


def _with_flags(flags: Settings, values: dict[str, Any]) -> Settings:
    return flags.replace(**{name: value for name, value in values.items() if name in OPTIONS})


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other or not (one or other))


def _says(settings: Settings, name: str, value: Any) -> bool:
    own = getattr(settings, name)
    return set(own or ()) == set(value) if name == "offload" else _is_same(own, value)
