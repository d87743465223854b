"""Writes allamo's three files: model, config and optimizer."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.expected_model import own_model, unchecked_because
from shardwise.checkpoint.formats.allamo.files import MD5_KEY, PREV, AllamoFiles
from shardwise.checkpoint.formats.allamo.llama import allamo_args, as_allamo
from shardwise.checkpoint.formats.torch_save import leaves, read_torch_file, write_torch_file
from shardwise.checkpoint.matching import match_weights
from shardwise.checkpoint.store.atomic import flush
from shardwise.checkpoint.store.manifest import digest
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.modeling.names import clean_name, cleaned
from shardwise.modeling.skeleton import config_from_dict
from shardwise.spec.errors import InputError


@dataclass(kw_only=True)
class AllamoOutput:
    tensors: dict[str, StoredTensor]
    config: dict[str, Any]
    optimizer: Any = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in leaves([self.tensors, self.optimizer], StoredTensor))

    def write(self, files: AllamoFiles, advance: Callable[[int], None] | None = None) -> None:
        write_torch_file(files.model, self.tensors, advance=advance)
        if self.optimizer is not None:
            write_torch_file(files.optimizer, self.optimizer, advance=advance)
        config = {**self.config, MD5_KEY: digest(files.model, "md5")}
        files.config.write_text(json.dumps(config, indent=4, default=str) + "\n", encoding="utf-8")


def from_allamo(weights: Weights, files: AllamoFiles) -> AllamoOutput:
    """Prepare an allamo checkpoint to be written again, without wrappers in its names."""
    assert weights.config is not None
    optimizer = _clean_optimizer(read_torch_file(files.optimizer)) if files.optimizer.is_file() else None
    return AllamoOutput(tensors=weights.tensors, config=weights.config, optimizer=optimizer)


def from_transformers(weights: Weights) -> AllamoOutput:
    if weights.config is None:
        raise InputError(
            f"{weights.path} has no config.json, which allamo's config is made from", "give one with --config"
        )
    config = config_from_dict(weights.config)
    allamo_args(config)  # refusals by name come first
    model = own_model(replace(weights, config={**weights.config, "architectures": None}))
    if model is None:
        raise InputError(
            f"allamo cannot express {weights.path}: {unchecked_because(weights)}", "keep it in its own format"
        )
    tensors, args = as_allamo(match_weights(weights, model), config)
    return AllamoOutput(tensors=tensors, config={"model_args": args})


def _clean_optimizer(saved: Any) -> Any:
    """Strip wrappers from an optimizer's names. allamo's FSDP trainer names parameters; its simple one numbers them."""
    if not isinstance(saved, dict):
        return saved
    state = saved.get("state", {})
    groups = [
        {
            key: [clean_name(name) if isinstance(name, str) else name for name in value]
            if key in ("params", "param_names")
            else value
            for key, value in group.items()
        }
        for group in saved.get("param_groups", ())
    ]
    return {
        **saved,
        "state": cleaned(state) if all(isinstance(key, str) for key in state) else state,
        "param_groups": groups,
    }


def keep_previous(files: AllamoFiles) -> list[str]:
    """Rename what is about to be replaced, as allamo does. An old optimizer goes too: it belongs to the old model."""
    kept = []
    for path in (files.config, files.model, files.optimizer):
        if path.exists():
            previous = path.with_name(path.name + PREV)
            if previous.exists():  # allamo would replace it, but it may be the only copy of someone's work
                names = (previous.with_name(f"{previous.name}.{number}") for number in count(1))
                kept.append(previous.replace(next(name for name in names if not name.exists())).name)
            kept.append(path.replace(previous).name)
    if kept:
        flush(files.folder)
    return kept
