"""Implements `train`, which trains or fine-tunes under any plan."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.api.preparing import prepare
from shardwise.api.real_lengths import for_real_lengths
from shardwise.api.requests import hardware_of, settings_of
from shardwise.api.running import guarded_run
from shardwise.console import warn
from shardwise.hardware.cluster import describe
from shardwise.launcher.rank import torchrun_world
from shardwise.models.read import read_model
from shardwise.spec.commands.training import Data, TrainOptions, TrainResult, as_names
from shardwise.spec.errors import InputError, require_extra
from shardwise.spec.files import PathLike
from shardwise.spec.layout import MESH_AXES
from shardwise.spec.model import Model
from shardwise.spec.plan import Plan, PlanResult, PreparedRun
from shardwise.spec.settings import Hardware, ModelRef, Settings

if TYPE_CHECKING:
    from shardwise.training.resume import Resumed


def train(
    model: PathLike | ModelRef,
    data: Data,
    out: PathLike,
    options: TrainOptions | None = None,
    *,
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    plan: Plan | PlanResult | PathLike | None = None,
) -> TrainResult:
    """Train `model` on `data`, and leave the result in the folder `out` with its checkpoints and logs.

    `data` is one or more files of text, chats or token ids, folders of them, or Hub data sets. Without a `plan`,
    one is made around `settings` for the devices in `on`, and for the lengths that the data really has. Ranks are
    started here, unless torchrun has started them. SIGTERM or Ctrl-C saves and returns a result that is not
    `finished`.

    Raises `InputError` for bad input, `DoesNotFitError` before loading if the run is predicted not to fit, and
    `RunError` if a rank fails or the loss is no longer finite.
    """
    require_extra("run", "training")
    from shardwise.checkpoint.store.run_folder import RunFolder
    from shardwise.launcher.rank_zero import on_rank_zero
    from shardwise.training.datasets import DataRequest
    from shardwise.training.resume import find_resumed
    from shardwise.training.run import TrainingRequest, run_training

    options, folder = options or TrainOptions(), Path(out).expanduser()
    if not str(out).strip():
        raise InputError("--out is empty", "name a folder for the run")
    names = as_names(data)
    read = None
    if not options.resume:  # a mistyped name is refused before the folder is made
        wanted = DataRequest(names, options, folder)
        wanted.find(names, "train")
        if plan is None:
            settings, read = for_real_lengths(model, settings_of(settings), hardware_of(on), wanted)
    held = ExitStack()

    def begin() -> tuple[PreparedRun, "Resumed | None"]:
        if not options.resume:
            prepared = prepare(model, settings, on, plan, task="train", force=options.force)
            held.enter_context(RunFolder(folder).claim(resume=False))
            return prepared, None
        if folder.is_dir():
            held.enter_context(RunFolder(folder).claim(resume=True))
        resumed = find_resumed(folder)
        for warning in resumed.warnings:
            warn(warning)
        known = _resumed_model(model, resumed)
        given = settings_of(settings)
        if given.seq == resumed.state.seq_limit:  # the flag that began the run, which planned for shorter samples
            given = given.replace(seq=None)
        if plan is not None:
            return prepare(known, given, on, plan, task="train", force=options.force), resumed
        return _prepare_resumed(known, given, on, resumed, force=options.force), resumed

    with held:
        prepared, resumed = on_rank_zero(begin)
        held.enter_context(guarded_run(prepared))
        return run_training(
            TrainingRequest(prepared=prepared, data=names, out=folder, options=options, resumed=resumed, read=read)
        )


def _resumed_model(model: PathLike | ModelRef, resumed: "Resumed") -> Model:
    from shardwise.training.resume import require_same_model

    named = model if isinstance(model, ModelRef) else ModelRef(name=model)
    known = read_model(named.replace(overrides=resumed.state.overrides | named.overrides))
    require_same_model(resumed, known)
    return known


def _prepare_resumed(
    model: Model, settings: Settings, on: str | Hardware | None, resumed: "Resumed", *, force: bool
) -> PreparedRun:
    """Prepare a resumed run with its own plan, or with a new layout if the flags or this machine rule that out."""
    from shardwise.training.resume import kept_settings

    world = torchrun_world()
    same_ranks = world is None or world[1] == resumed.plan.ranks
    if same_ranks:
        with suppress(InputError):
            return prepare(model, settings, on, resumed.plan, task="train", force=force)
    kept = kept_settings(resumed.plan)
    wanted = (kept.replace(stack=None) if settings.kernels else kept).replace(**settings.given())
    hardware = hardware_of(on)
    if same_ranks and not (hardware.on or hardware.num_gpus or settings.given().keys() & {"dp", *MESH_AXES}):
        with suppress(InputError):
            same_devices = hardware.replace(on=describe(resumed.plan.cluster))
            return prepare(model, wanted, same_devices, task="train", force=force)
    try:
        return prepare(model, wanted, on, task="train", force=force)
    except InputError as error:
        why = f"--resume keeps the run's global batch of {resumed.plan.global_batch}"
        error.hint = f"{error.hint} ({why})" if error.hint else why
        raise
