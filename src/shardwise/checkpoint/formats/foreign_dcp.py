"""Reads the distributed checkpoints of other programs: a bare one, or those that Trainer saves under FSDP."""

from dataclasses import replace
from pathlib import Path

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import noting
from shardwise.checkpoint.formats.dcp_reader import METADATA, read_dcp
from shardwise.checkpoint.formats.hf_reader import TRAINER_STATE, read_configs
from shardwise.checkpoint.lora.keys import is_adapter
from shardwise.checkpoint.store.saved_step import MODEL, OPTIMIZER
from shardwise.modeling.names import cleaned
from shardwise.spec.files import read_json
from shardwise.spec.limits import MAX_DOCUMENT_BYTES

TRAINER_MODEL, _TRAINER_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"  # accelerate's names


def read_foreign_dcp(folder: Path, assets: Path) -> Weights:
    """Read the distributed checkpoint in `folder`, with the configs and tokenizer in `assets`."""
    found = Weights(path=folder, format="dcp", assets=assets)
    with noting(found.faults, folder):
        stored = read_dcp(folder)
        found.files = (folder / METADATA, *stored.ends)
        for file in stored.ends:
            with noting(found.faults, file):
                stored.check_file(file)
        flat = any(key.startswith("lm_head.") for key in stored.tensors) or not stored.under(MODEL)
        found.tensors = cleaned(stored.tensors if flat else stored.under(MODEL))
        found.optimizer_bytes = sum(one.nbytes for top in (OPTIMIZER, "optim") for one in stored.under(top).values())
        found.config, adapter = read_configs(assets)
        if any(map(is_adapter, found.tensors)):
            found.adapter = adapter
    return found


def read_trainer_step(folder: Path) -> Weights:
    """Read a `checkpoint-N`, in which the model and the optimizer are a distributed checkpoint each."""
    found = replace(read_foreign_dcp(folder / TRAINER_MODEL, folder), path=folder)
    if (folder / _TRAINER_OPTIMIZER).is_dir():
        optimizer = read_foreign_dcp(folder / _TRAINER_OPTIMIZER, folder / _TRAINER_OPTIMIZER)
        found.optimizer_bytes = optimizer.optimizer_bytes
        # The weights are of use without it, so its damage must not lock them away.
        found.warnings = tuple(f"The optimizer's state is damaged: {fault.message}." for fault in optimizer.faults)
    if (folder / TRAINER_STATE).is_file():
        with noting(found.faults, folder / TRAINER_STATE):
            step = read_json(folder / TRAINER_STATE, "state", limit_bytes=MAX_DOCUMENT_BYTES).get("global_step")
            found.step = step if type(step) is int else None
    return found
