"""Keeps the finished model at the top of a run's folder, among files that may be the user's."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise.checkpoint.errors import BadFileError
from shardwise.checkpoint.formats.hf_reader import ADAPTER_CONFIG, CONFIG, weight_sets
from shardwise.checkpoint.formats.hf_writer import ADAPTER, ENTRY_POINTS, SINGLE, hf_folder, write_export
from shardwise.checkpoint.store.atomic import filling, move_in
from shardwise.checkpoint.store.manifest import EXPORT_MANIFEST, Manifest, read_manifest
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import PLAN_FILE, STATE_FILE, SavedStep
from shardwise.spec.ledger import Ledger, file_sha256

LEDGER = ".model-files.json"
_NOT_COPIED = {CONFIG, ADAPTER_CONFIG, PLAN_FILE, STATE_FILE}  # from a step to its export
MOVE_AWAY = "move what you want to keep out of that folder, and the run writes its own; or start in another --out"


class RunExport:
    """A run's export is its model for `from_pretrained` or peft. It replaces only files of an earlier export."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ledger = Ledger(folder / LEDGER, _recognise)

    def manifest(self) -> Manifest | None:
        """Return the step and the weight files of the model that is there, if one is."""
        return _manifest(self.folder)

    def users_files(self, names: Iterable[str]) -> list[str]:
        return self._ledger.users_files(names)

    def check_model_files(self, *, adapters: bool) -> None:
        """Raise if a file of the user's has the place of the config or the weights."""
        config, weights = (ADAPTER_CONFIG, ADAPTER) if adapters else (CONFIG, SINGLE)
        shards = [path.name for path in weight_sets(self.folder).get(weights, ())]
        self._ledger.require_free([EXPORT_MANIFEST, config, weights, *shards], MOVE_AWAY)
        self._ledger.save()  # the steps that vouch for an older export may be rotated away before the next one

    def check_assets(self, assets: Mapping[str, bytes]) -> None:
        """Raise if a file of the user's has the name of one of a step's small files, and other contents."""
        coming = {
            name: hashlib.sha256(content).hexdigest() for name, content in assets.items() if name not in _NOT_COPIED
        }
        self._ledger.require_free(coming, MOVE_AWAY, coming=coming)

    def write(self, step: SavedStep) -> None:
        """Put the step's model in place of an earlier one. The two are never mixed."""
        output = hf_folder(step.weights(checksums=False).whole())
        with filling(self.folder, output.nbytes) as draft:
            write_export(output, step.number, draft)
            weights = read_manifest(draft / EXPORT_MANIFEST).files
            names = [path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()]
            coming = {name: weights[name].sha256 if name in weights else file_sha256(draft / name) for name in names}
            hint = f"{step.path} is saved: move what you want to keep out of the way, and --resume writes the model"
            self._ledger.require_free(coming, hint, coming=coming)
            with self._ledger.replacing(coming) as earlier:
                for path in sorted(earlier, key=lambda path: path.name != EXPORT_MANIFEST):
                    path.unlink()
                move_in(draft, self.folder, last=(*ENTRY_POINTS, EXPORT_MANIFEST))


def _manifest(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder / EXPORT_MANIFEST)
    except BadFileError:
        return None


def _recognise(folder: Path) -> dict[str, list[str]]:
    """Find an export that has no ledger: its manifest lists the weights, and the rest came from a step."""
    known = defaultdict(list)
    if manifest := _manifest(folder):
        known[EXPORT_MANIFEST].append(file_sha256(folder / EXPORT_MANIFEST))
        for name, entry in manifest.files.items():
            known[name].append(entry.sha256)
    for step in RunFolder(folder).steps():
        with suppress(BadFileError):
            saved = step.manifest.files
            config = ADAPTER_CONFIG if ADAPTER_CONFIG in saved else CONFIG
            if _same_config(folder / config, step.path / config):
                known[config].append(file_sha256(folder / config))
            for name in saved.keys() - _NOT_COPIED:
                if (folder / name).is_file():
                    known[name].append(saved[name].sha256)
    return dict(known)


def _same_config(exported: Path, saved: Path) -> bool:
    """Say whether two configs differ at most in their dtypes, which an export sets to those of the weights."""

    def without_dtypes(part: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if key not in ("dtype", "torch_dtype")}

    try:
        first, second = (json.loads(path.read_bytes(), object_hook=without_dtypes) for path in (exported, saved))
    except (OSError, ValueError, RecursionError):
        return False
    return bool(first == second)
