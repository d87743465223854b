"""Strips from tensors' names what wrappers, such as torch.compile and peft, add to them."""

import re
from collections.abc import Mapping
from typing import TypeVar

from shardwise.spec.errors import InputError

T = TypeVar("T")

# DistributedDataParallel, torch.compile, activation checkpointing and FSDP1.
WRAPPERS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def clean_name(name: str) -> str:
    """Drop wrappers' whole segments from a name, wherever they stand. `submodule` and a tensor's own name stay."""
    *path, own = name.split(".")
    return ".".join([*(segment for segment in path if segment not in WRAPPERS), own])


def cleaned(values: Mapping[str, T]) -> dict[str, T]:
    """Return the same values under clean names. Two names that become one are an error."""
    originals: dict[str, str] = {}
    for name in values:
        first = originals.setdefault(clean_name(name), name)
        if first != name:
            raise InputError(
                f"the names {first} and {name} collide: without wrappers, both are {clean_name(name)}",
                "keep one of the two, or rename the other",
            )
    return {clean: values[name] for clean, name in originals.items()}


def natural(name: str) -> list[str | int]:
    """Return a natural sort key, under which layer 2 comes before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def without_base_layers(name: str) -> str:
    """Return a weight's name without peft's wrappers. Fused experts have one around each of their matrices, nested."""
    return ".".join(part for part in name.split(".") if part != "base_layer")
