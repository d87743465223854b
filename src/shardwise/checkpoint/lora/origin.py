"""Holds an adapter that `train` made to what its run recorded: the base's weights, and changes to the config."""

import hashlib
from contextlib import suppress
from dataclasses import replace

import torch

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import STATE_FILE
from shardwise.models.config import with_values
from shardwise.spec.commands.training import RunState
from shardwise.spec.documents import read_document
from shardwise.spec.errors import InputError


def weights_digest(weights: Weights) -> str:
    """Hash the first row of every tensor, which tells one model's weights from another's without reading the rest."""
    digest = hashlib.sha256()
    for _, tensor in sorted(weights.tensors.items()):
        digest.update(tensor.read([slice(0, 1)] if tensor.shape else []).to(torch.float32).numpy().tobytes())
    return digest.hexdigest()


def as_trained_on(base: Weights, adapter: Weights) -> Weights:
    """Return the base under the run's `--set` values, with a warning if its weights are not those of the run."""
    state = _run_state(adapter)
    if state is None:
        return base
    if state.base_digest not in (None, weights_digest(base)):
        text = f"{adapter.path} was trained on other weights than those that {base.path} holds now."
        base = replace(base, warnings=(*base.warnings, text))
    if not (state.overrides and base.config):
        return base
    changes = dict(state.overrides)
    nested = base.config.get("text_config", {})
    changes |= {key: value for key, value in changes.pop("text_config", {}).items() if nested.get(key) != value}
    return replace(base, config=with_values(base.config, changes), config_changes=base.config_changes | changes)


def _run_state(adapter: Weights) -> RunState | None:
    """Read the record in the adapter's step, or in the newest step beside it."""
    steps = RunFolder(adapter.path).steps() if adapter.path.is_dir() else []
    with suppress(InputError):  # an adapter from elsewhere has none
        state: RunState = read_document((steps[-1].path if steps else adapter.path) / STATE_FILE, RunState, "record")
        return state
    return None
