"""Describes a checkpoint by what its headers say, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.checkpoint.errors import BadFileError
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.spec.commands.checkpoint import Fault, Format


@dataclass(kw_only=True)
class Weights:
    path: Path  # the step, folder or file that was read
    format: Format
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # under clean names; tied names share an object
    config: dict[str, Any] | None = None  # in transformers' form
    adapter: dict[str, Any] | None = None  # peft's config, when `tensors` are adapters
    assets: Path | None = None  # the folder that may hold its tokenizer
    # Of a merged adapter: its own folder and then its base's, which may hold other small files.
    lineage: tuple[Path, ...] = ()
    merged_adapter: dict[str, Any] | None = None  # peft's config, when `tensors` have an adapter merged in
    config_changes: dict[str, Any] = field(default_factory=dict)  # what a merged adapter made of its base's config
    files: tuple[Path, ...] = ()
    step: int | None = None
    optimizer_bytes: int = 0
    fused: bool = False  # experts are stacked as the model holds them, though its files hold them one by one
    lacks_index: bool = False
    faults: list[Fault] = field(default_factory=list)
    warnings: tuple[str, ...] = ()

    def whole(self) -> "Weights":
        """Return these weights, or raise their first fault."""
        if self.faults:
            first, rest = self.faults[0], len(self.faults) - 1
            more = f" ({rest:,} more: see `shardwise checkpoint verify`)" if rest else ""
            raise BadFileError(Path(first.file), first.message + more, first.hint)
        return self

    def asset(self, name: str) -> Path | None:
        """Return the small file of this name. An adapter's goes before its base's."""
        folders = self.lineage or filter(None, [self.assets])
        return next((folder / name for folder in folders if (folder / name).is_file()), None)


def split_aliases(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return each tensor under its first name, and a map from its other (tied) names to that one."""
    first: dict[int, str] = {}
    aliases = {name: kept for name, tensor in tensors.items() if (kept := first.setdefault(id(tensor), name)) != name}
    return {name: tensor for name, tensor in tensors.items() if name not in aliases}, aliases
