"""Writes a plan as the files of the trainer or server that will run it."""

import hashlib
from functools import partial
from pathlib import Path

from shardwise.api.plan_files import PlanLike, any_plan_from, check_model
from shardwise.api.requests import ModelLike, model_behind, model_of
from shardwise.api.servers import server_named
from shardwise.console import warn
from shardwise.export.first_release import exported_files
from shardwise.export.registry import exporter_of
from shardwise.spec.errors import InputError, shown
from shardwise.spec.files import PathLike, check_writable, write_whole
from shardwise.spec.ledger import Ledger
from shardwise.spec.model import Model
from shardwise.spec.plan import Plan
from shardwise.spec.server_plan import ServerPlan

LEDGER = ".plan-files.json"
_MOVE_AWAY = "move what you want to keep out of that folder, or export to another"


def export_plan(plan: PlanLike, folder: PathLike, *, model: ModelLike | None = None) -> list[Path]:
    """Write a plan into `folder` for other tools, and return the files.

    Generation gives `device_map.json` for `from_pretrained`. Data-parallel training gives `accelerate.yaml`, and
    `training_arguments.json` with keywords for `TrainingArguments`; under LoRA also `lora_config.json`. Both give
    `from_pretrained.json`, with the keywords that load the model as planned. Warns where those tools will differ.
    A plan for DeepSpeed adds `deepspeed.json`.
    A server's plan gives the script that starts it, and llama.cpp's also a `Modelfile` for Ollama.

    A training plan for torchtitan or Megatron gives `launch.sh`, and torchtitan's also `torchtitan.toml`. These spell
    out the architecture, which a plan does not hold: pass `model` if the plan's name for it no longer finds it, or if
    it had overrides.

    The files of an earlier export go. Any other file stays, and one that is in the way raises `InputError`.
    """
    chosen = any_plan_from(plan)
    if isinstance(chosen, ServerPlan):
        files = server_named(chosen.stack).files(chosen)
    else:
        files = exporter_of(chosen.workload.stack, chosen.workload.task).files(
            chosen, partial(_model_for, chosen, model)
        )
    ledger = _ledger_of(folder)
    coming = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    ledger.require_free(coming, _MOVE_AWAY, coming=coming)
    edited = ledger.edited()
    paths = [ledger.folder / name for name in files]
    with ledger.replacing(coming) as earlier:
        for path in set(earlier) - set(paths):
            path.unlink()
        for path, text in zip(paths, files.values(), strict=True):
            write_whole(path, text.encode())
    for path in edited:
        if path not in paths:
            warn(f"{path} belongs to an earlier plan, and is kept because it was edited")
    return paths


def check_export_folder(folder: PathLike) -> None:
    """Fail before the search if no plan could be exported to `folder`."""
    check_writable(Path(folder, LEDGER))
    _ledger_of(folder).require_free(["from_pretrained.json"], _MOVE_AWAY)


def _model_for(plan: Plan, given: ModelLike | None) -> Model:
    try:
        model = model_of(plan.model.name) if given is None else model_behind(given)
        check_model(plan.model, model.id)
    except InputError as error:
        if given is not None:
            raise
        raise InputError(
            f"the export needs the config of {shown(plan.model.name)}: {error.message}",
            "pass the model that the plan was made for, as in export_plan(plan, folder, model=...)",
        ) from error
    return model


def _ledger_of(folder: PathLike) -> Ledger:
    return Ledger(Path(folder).expanduser() / LEDGER, exported_files)
