"""Finds and reads allamo's checkpoints: `model_X.pt`, `config_X.json` and `optimizer_X.pt`.

allamo is at github.com/chrisociepa/allamo.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, file_size, noting
from shardwise.checkpoint.formats.dcp_reader import read_dcp
from shardwise.checkpoint.formats.hf_reader import flat_tensors
from shardwise.checkpoint.formats.torch_save import check_crcs, leaves, load_values, read_torch_file
from shardwise.checkpoint.store.manifest import digest
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.modeling.names import cleaned
from shardwise.spec.commands.checkpoint import Fault
from shardwise.spec.errors import InputError
from shardwise.spec.files import read_json
from shardwise.spec.limits import MAX_CONFIG_BYTES

PREV = ".prev"
MD5_KEY = "checkpoint_md5sum"
_FILE = re.compile(r"(?:model|config|optimizer)_(?P<name>.+?)(?:\.pt|\.json)?(?P<copy>\.prev|-prev|\.optim)?")
_OWN_NAMES = re.compile(r"ckpt|last_eval_ckpt|final_ckpt|epoch_\d+|ds_reload_[\d-]+")


@dataclass(frozen=True)
class AllamoFiles:
    folder: Path
    name: str
    copy: str = ""  # `.prev` or `.optim` for those copies

    def _part(self, part: str) -> Path:
        """Return a part's file, or the folder that `distributed_checkpoint` writes in its place."""
        file = self.folder / f"{part}_{self.name}.pt{self.copy}"
        folder = self.folder / f"{part}_{self.name}{self.copy.replace('.', '-')}"
        return folder if folder.is_dir() and not file.exists() else file

    @property
    def model(self) -> Path:
        return self._part("model")

    @property
    def optimizer(self) -> Path:
        return self._part("optimizer")

    @property
    def config(self) -> Path:
        path = self.folder / f"config_{self.name}.json{self.copy}"
        pickled = self._part("config")  # until March 2024
        if not path.exists() and self.copy and not pickled.exists():
            return AllamoFiles(self.folder, self.name).config
        return pickled if pickled.is_file() and not path.exists() else path

    def read_config(self) -> dict[str, Any]:
        path = self.config
        if ".json" in path.suffixes:
            config = read_json(path, "allamo config", limit_bytes=MAX_CONFIG_BYTES)
        else:
            config = load_values(path, (0, file_size(path)))
        if not isinstance(config, dict) or not isinstance(config.get("model_args"), dict):
            raise BadFileError(path, f"{path} has no `model_args`", "give the config that allamo saved with the model")
        return config

    def looks_right(self) -> bool:
        """Say whether the files are allamo's, since other programs name files `model_X.pt` too."""
        try:
            self.read_config()
        except InputError:
            kin = (
                self.config.exists() or self.optimizer.exists() or (self.folder / f"{self.config.name}{PREV}").exists()
            )
            return bool(_OWN_NAMES.fullmatch(self.name)) and kin
        return True


def allamo_file(path: Path) -> AllamoFiles | None:
    """Return the allamo checkpoint that the file at `path` belongs to, or None."""
    match = _FILE.fullmatch(path.name)
    files = match and AllamoFiles(path.parent, match["name"], (match["copy"] or "").replace("-", "."))
    return files if files and files.looks_right() else None


def allamo_checkpoints(folder: Path) -> list[AllamoFiles]:
    names = {match["name"] for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))}
    return [files for name in sorted(names) if (files := AllamoFiles(folder, name)).looks_right()]


def read_allamo(files: AllamoFiles, *, checksums: bool) -> Weights:
    """Read a checkpoint under allamo's own names, and with its own config."""
    found = _read(files, checksums=checksums)
    return offering_prev(found, files) if found.faults else found


def _read(files: AllamoFiles, *, checksums: bool) -> Weights:
    found = Weights(path=files.model, format="allamo", assets=files.folder, files=(files.config,))
    with noting(found.faults, files.config):
        found.config = files.read_config()
        step = found.config.get("iter_num")
        found.step = step if type(step) is int else None
    with noting(found.faults, files.model):
        found.tensors = cleaned(flat_tensors(_saved(files.model, "model", found), files.model))
        recorded = recorded_md5(files, found)
        if checksums and recorded and (actual := digest(files.model, "md5")) != recorded:
            message = f"{files.model} is damaged: its MD5 is {actual}, and {files.config.name} records {recorded}"
            raise BadFileError(files.model, message)
    if files.optimizer.exists():
        with noting(found.faults, files.optimizer):
            saved = _saved(files.optimizer, "optimizer", found)
            found.optimizer_bytes = sum(tensor.nbytes for tensor in leaves(saved, StoredTensor))
    return found


def recorded_md5(files: AllamoFiles, found: Weights) -> str | None:
    recorded = (found.config or {}).get(MD5_KEY)
    its_own = files.config.name.endswith(files.copy) and files.model.is_file()
    return str(recorded).lower() if recorded and its_own else None


def _saved(path: Path, top: str, found: Weights) -> Any:
    if not path.is_dir():
        found.files += (path,)
        return read_torch_file(path)
    stored = read_dcp(path)
    found.files += tuple(stored.ends)
    for file in stored.ends:
        stored.check_file(file)
    return stored.under(top)


def offering_prev(found: Weights, files: AllamoFiles) -> Weights:
    """Point each fault to the `.prev` files, if they are whole."""
    previous = AllamoFiles(files.folder, files.name, PREV)
    if files.copy or not previous.model.exists():
        return found
    earlier = _read(previous, checksums=True)
    with noting(earlier.faults, previous.model):
        check_crcs(previous.model)
    if not earlier.faults:
        step = f" (step {earlier.step:,})" if earlier.step is not None and previous.config != files.config else ""
        hint = f"the copy before it{step} is whole: use {previous.model}"
        found.faults = [Fault(file=fault.file, message=fault.message, hint=hint) for fault in found.faults]
    return found
