"""Writes a plan as files that transformers and accelerate load."""

import hashlib
from pathlib import Path

from shardwise.api.plan_files import PlanLike, any_plan_from
from shardwise.api.servers import server_named
from shardwise.console import warn
from shardwise.export.first_release import exported_files
from shardwise.export.registry import exporter_of
from shardwise.spec.files import PathLike, check_writable, write_whole
from shardwise.spec.ledger import Ledger
from shardwise.spec.server_plan import ServerPlan

LEDGER = ".plan-files.json"
_MOVE_AWAY = "move what you want to keep out of that folder, or export to another"


def export_plan(plan: PlanLike, folder: PathLike) -> list[Path]:
    """Write a plan into `folder` for other tools, and return the files.

    Generation gives `device_map.json` for `from_pretrained`. Data-parallel training gives `accelerate.yaml`, and
    `training_arguments.json` with keywords for `TrainingArguments`; under LoRA also `lora_config.json`. Both give
    `from_pretrained.json`, with the keywords that load the model as planned. Warns where those tools will differ.
    A server's plan gives the script that starts it, and llama.cpp's also a `Modelfile` for Ollama.

    The files of an earlier export go. Any other file stays, and one that is in the way raises `InputError`.
    """
    chosen = any_plan_from(plan)
    if isinstance(chosen, ServerPlan):
        files = server_named(chosen.stack).files(chosen)
    else:
        files = exporter_of(chosen.workload.stack).files(chosen)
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


def _ledger_of(folder: PathLike) -> Ledger:
    return Ledger(Path(folder).expanduser() / LEDGER, exported_files)
