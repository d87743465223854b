"""Checks that a run will replace none of the user's files in `--out`, and says when the model there is out of date."""

from collections.abc import Mapping
from pathlib import Path

from shardwise.checkpoint.formats.hf_reader import ADAPTER_CONFIG, CONFIG
from shardwise.checkpoint.store.run_export import MOVE_AWAY, RunExport
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.spec.errors import InputError
from shardwise.training.metrics import LOG_FILE, is_run_log

# Even where a run does not write one of these, `from_pretrained` would read it as part of the run's model.
_READ_BY_LOADERS = (
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


def check_fixed_names(out: Path, *, adapters: bool, is_known: bool) -> None:
    """Check the names that are known before the tokenizer is loaded and the data is read.

    With `is_known`, the run is resumed or takes its tokenizer from `out`, so files of those names belong there.
    """
    if (log := out / LOG_FILE).is_file() and not is_run_log(log):
        raise InputError(f"{log} would be replaced, and it is not the log of a run of shardwise", MOVE_AWAY)
    export = RunExport(out)
    if not is_known and (taken := export.users_files(_READ_BY_LOADERS)):
        raise InputError(f"{', '.join(taken)} would be replaced by the model's files, or mixed with them", MOVE_AWAY)
    export.check_model_files(adapters=adapters)


def check_run_names(out: Path, assets: Mapping[str, bytes], steps: range) -> None:
    """Check the files that this tokenizer saves, and every step that the run may save: a signal can end it at any."""
    RunFolder(out).require_free(steps)
    RunExport(out).check_assets(assets)


def earlier_model(out: Path) -> str | None:
    """Describe the model that an earlier end of the run left in `out`, if there is one."""
    manifest = RunExport(out).manifest()
    if manifest is None:
        return None
    return f"the exported model, {out / max(manifest.files)}, is still that of step {manifest.step}"
