"""Builds a model with random weights, placed as a plan says."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.formats.safetensors import write_safetensors
from shardwise.checkpoint.tensors import Computed
from shardwise.cost.memory.offload import offloads
from shardwise.inference.loading import load_model
from shardwise.measuring import random_model
from shardwise.meter.tensors import held_bytes
from shardwise.modeling.skeleton import distinct_tensors
from shardwise.spec.drafts import scratch_folder
from shardwise.spec.errors import InputError
from shardwise.spec.paths import cache_folder
from shardwise.spec.plan import GenerationPlan, PreparedRun
from shardwise.spec.units import format_bytes


@contextlib.contextmanager
def placed_model(prepared: PreparedRun, devices: list[torch.device]) -> Iterator[tuple[Any, int]]:
    """Yield the placed model, and how many bytes of its tensors are only views of a mapped file.

    On one device it is made in place. Otherwise it is written to a file, and loaded as `generate` would load it.
    """
    plan = prepared.plan
    assert isinstance(plan, GenerationPlan)
    module = random_model.skeleton(prepared.model, plan.workload)
    if len(devices) == 1 and not offloads(plan.device_map, plan.cluster):
        random_model.fill(module, plan.workload, devices[0])
        yield module, 0
        return
    if plan.workload.lora:
        raise InputError("adapters are measured on one device only, with nothing offloaded", "leave out --lora")
    cache_folder().mkdir(parents=True, exist_ok=True)  # on a disk, where the system's temporary folder may be RAM
    with scratch_folder("measure-", cache_folder()) as folder:
        _write_random_weights(module, folder)
        loaded = load_model(prepared, folder, {}, quiet=True)
        loaded.model.config.get_text_config().use_cache = plan.workload.task == "generate"
        yield loaded.model, held_bytes(loaded.model, device="cpu") - loaded.ram_bytes()


def _write_random_weights(module: Any, folder: Path) -> None:
    file = folder / "model.safetensors"
    tensors = distinct_tensors(module)
    needed, free = sum(tensor.nbytes for tensor in tensors.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"measuring this placement needs {format_bytes(needed)} for random weights in {folder.parent}, "
            f"and {format_bytes(free)} is free",
            "make room there, or set SHARDWISE_HOME to a folder on a larger disk",
        )

    def drawn(like: torch.Tensor) -> Computed:
        def compute() -> torch.Tensor:
            return random_model.randomize(torch.empty_like(like, device="cpu")) if like.is_meta else like.detach()

        return Computed(shape=tuple(like.shape), dtype=like.dtype, file=file, compute=compute)

    write_safetensors(file, {name: drawn(tensor) for name, tensor in tensors.items()})
    module.config.save_pretrained(folder)
