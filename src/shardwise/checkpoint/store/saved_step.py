"""Reads one saved step: a distributed checkpoint, the model's small files, and a manifest."""

import re
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, listed, noting
from shardwise.checkpoint.formats.dcp_reader import DcpFolder, is_dcp, read_dcp
from shardwise.checkpoint.formats.hf_reader import read_configs
from shardwise.checkpoint.store.manifest import MANIFEST, Manifest, check_files, read_manifest
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.modeling.names import clean_name
from shardwise.spec.commands.checkpoint import Fault
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike

MODEL, OPTIMIZER = "model", "optimizer"
STATE_FILE = "training.json"
PLAN_FILE = "plan.json"  # in a step of `train`
EXTRA = "shardwise.extra"  # always saved, so it also marks a step that has lost its manifest
RANK_EXTRA = "shardwise.rank.{}"
STEP_NAME = re.compile(r"step-([0-9]{1,18})")


def is_step(folder: Path) -> bool:
    """Say whether a folder is a step that shardwise saved, even if a file is gone or damaged."""
    if not is_dcp(folder):
        return bool(STEP_NAME.fullmatch(folder.name)) and (folder / MANIFEST).exists()
    if (folder / MANIFEST).exists():
        return True
    try:
        return EXTRA in read_dcp(folder).values
    except BadFileError:
        return bool(STEP_NAME.fullmatch(folder.name))


def entries(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield for each leaf of nested mappings its dotted key, the mapping that holds it, and its key there."""
    for key, value in list(state.items()):
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", state, key


class SavedStep:
    """A saved step reads nothing from its folder until asked. Every rank can load from it on its own."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return SavedStep, (self.path,)

    @cached_property
    def manifest(self) -> Manifest:
        return read_manifest(self.path / MANIFEST)

    @cached_property
    def _stored(self) -> DcpFolder:
        stored = read_dcp(self.path)
        for alias, name in self.manifest.aliases.items():
            stored.tensors[f"{MODEL}.{alias}"] = stored.tensors[f"{MODEL}.{name}"]
        return stored

    @property
    def number(self) -> int:
        """Return the recorded step. The folder's name counts only when the manifest cannot be read."""
        try:
            return self.manifest.step
        except BadFileError:
            named = STEP_NAME.search(self.path.name)
            return int(named[1]) if named else 0

    @property
    def ranks(self) -> int:
        return self.manifest.ranks

    @property
    def validation_loss(self) -> float | None:
        return self.manifest.validation_loss

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self._stored.tensors

    @property
    def value_keys(self) -> list[str]:
        return list(self._stored.values)

    def value(self, key: str) -> Any:
        return self._stored.value(key)

    def extra(self) -> Any:
        return self.value(EXTRA)

    def rank_extra(self, rank: int) -> Any:
        key = RANK_EXTRA.format(rank)
        return self.value(key) if key in self._stored.values else None

    def faults(self, *, checksums: bool = True) -> list[Fault]:
        try:
            return check_files(self.path / MANIFEST, self.manifest, checksums=checksums)
        except BadFileError as error:
            return [Fault(file=str(error.file), message=error.message, hint=error.hint)]

    def load_into(self, state: MutableMapping[str, Any]) -> None:
        """Fill the tensors of `state` in place, and replace its other leaves. Nothing changes if any does not fit."""
        wanted = [(clean_name(key), holder, own) for key, holder, own in entries(state)]
        if missing := [key for key, _, _ in wanted if key not in self.tensors and key not in self._stored.values]:
            raise InputError(
                f"{self.path} lacks {listed(missing)}", "use the model and optimizer that it was saved from"
            )
        for key, holder, own in wanted:
            if key in self.tensors and torch.is_tensor(holder[own]) and holder[own].shape != self.tensors[key].shape:
                raise InputError(
                    f"{key} has the shape {list(self.tensors[key].shape)} in {self.path}, "
                    f"not {list(holder[own].shape)}",
                    "use the model and optimizer that it was saved from",
                )
        for key, holder, own in wanted:
            if key not in self.tensors:
                holder[own] = self.value(key)
            elif torch.is_tensor(holder[own]):
                self.tensors[key].fill(holder[own])
            else:
                holder[own] = self.tensors[key].read()

    def weights(self, *, checksums: bool) -> Weights:
        found = Weights(path=self.path, format="shardwise", assets=self.path, step=self.number)
        found.faults = self.faults(checksums=checksums)
        unread: list[Fault] = []
        with noting(unread, self.path):
            found.files = tuple(self.path / name for name in (MANIFEST, *self.manifest.files))
            found.tensors = self._stored.under(MODEL)
            found.optimizer_bytes = sum(tensor.nbytes for tensor in self._stored.under(OPTIMIZER).values())
            found.config, found.adapter = read_configs(self.path)
        found.faults = found.faults or unread
        return found
