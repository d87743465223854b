"""Writes a Hugging Face or peft folder, a few megabytes at a time."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.checkpoint.contents import Weights, split_aliases
from shardwise.checkpoint.expected_model import own_model
from shardwise.checkpoint.formats.hf_reader import ADAPTER_CONFIG, CONFIG
from shardwise.checkpoint.formats.safetensors import write_safetensors
from shardwise.checkpoint.lora import keys
from shardwise.checkpoint.matching import as_published, match_weights
from shardwise.checkpoint.store.manifest import EXPORT_MANIFEST, Manifest, entry_of, write_manifest
from shardwise.checkpoint.tensors import StoredTensor, dtype_name
from shardwise.modeling.names import natural

DEFAULT_SHARD_BYTES = 2 * 10**9
SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
ENTRY_POINTS = (CONFIG, ADAPTER_CONFIG, SINGLE, ADAPTER, INDEX)  # loaders see a model once these are there
_HEADER_BYTES_EACH = 160  # a tensor's share of a header, beside its name, at the most
_MODEL_FILES = ("generation_config.json", "*processor_config.json", "README.md", "LICENSE*", "NOTICE*")
_TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template*", "additional_chat_templates/*", "tokenization*.py"),
)


@dataclass(kw_only=True)
class HfFolder:
    """An HF folder describes what a Hugging Face or peft folder will hold, and writes it."""

    tensors: dict[str, StoredTensor]
    aliases: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    adapter: dict[str, Any] | None = None
    assets: Path | None = None
    lineage: tuple[Path, ...] = ()
    shard_bytes: int = DEFAULT_SHARD_BYTES
    indexed: bool = False  # write an index even for one file

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def write(self, draft: Path, advance: Callable[[int], None] | None = None, *, will_flush: bool = True) -> list[str]:
        """Write everything into `draft`, and return the names of the files that hold or list weights."""
        shards = {ADAPTER: self.tensors} if self.adapter is not None else _named(split(self.tensors, self.shard_bytes))
        for file, tensors in shards.items():
            aliases = {alias: name for alias, name in self.aliases.items() if name in tensors}
            write_safetensors(draft / file, tensors, aliases, advance=advance, will_flush=will_flush)
        index = None
        if self.adapter is None and (len(shards) > 1 or self.indexed):
            places = {name: file for file, tensors in shards.items() for name in tensors}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
        for name, value in ((INDEX, index), (CONFIG, self.config), (ADAPTER_CONFIG, self.adapter)):
            if value is not None:
                (draft / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
        self._copy_assets(draft)
        return [*shards, *([INDEX] if index else [])]

    def _copy_assets(self, draft: Path) -> None:
        """Copy the small files, an adapter's over its base's. The tokenizer's all come from one folder."""
        code = ("*.py",) if (self.config or {}).get("auto_map") else ()
        for folder in reversed(self.lineage or (self.assets,)):
            _copy(folder, (*_MODEL_FILES, *code), draft)
        _copy(self.assets, _TOKENIZER_FILES, draft)


def hf_folder(weights: Weights) -> HfFolder:
    """Check `weights` against the model that their config describes, and return the folder to write."""
    if weights.adapter is not None:
        return HfFolder(tensors=keys.as_peft_saves(weights), adapter=weights.adapter, assets=weights.assets)
    tensors, aliases = split_aliases(weights.tensors)
    config = weights.config
    if (model := own_model(weights)) is not None:
        assert config is not None
        match_weights(weights, model)
        own = model.state_dict(keep_vars=True)
        apart = [alias for alias, name in aliases.items() if alias not in own or own[alias] is not own.get(name)]
        tensors |= {alias: tensors[aliases.pop(alias)] for alias in apart}  # the config does not tie these
        config = {**config, "architectures": config.get("architectures") or [type(model).__name__]}
        if weights.fused or weights.format in ("shardwise", "dcp"):
            tensors = as_published(tensors, model)
    if config is not None and weights.format != "hf":
        config = with_dtype(config, tensors)
    return HfFolder(
        tensors=tensors,
        aliases=aliases,
        config=config,
        indexed=weights.lacks_index,
        assets=weights.assets,
        lineage=weights.lineage,
    )


def with_dtype(config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """Return the config with the dtype that most weights have, since transformers casts to the config's as it loads."""
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            counts[dtype_name(tensor.dtype)] += tensor.nbytes // tensor.dtype.itemsize
    if not counts:
        return dict(config)
    dtype = counts.most_common(1)[0][0]

    def changed(part: Mapping[str, Any]) -> dict[str, Any]:
        inner = {
            key: changed(value) for key, value in part.items() if key.endswith("_config") and isinstance(value, dict)
        }
        return {**part, **inner, **{key: dtype for key in ("dtype", "torch_dtype") if key in part}}

    return changed(config) | {"dtype": dtype}


def split(tensors: Mapping[str, StoredTensor], most_bytes: int) -> list[dict[str, StoredTensor]]:
    """Split tensors, in layer order, into files of at most `most_bytes` with headers. A larger tensor gets its own."""
    shards: list[dict[str, StoredTensor]] = [{}]
    used = 0
    for name in sorted(tensors, key=natural):
        size = tensors[name].nbytes + len(name) + _HEADER_BYTES_EACH
        if shards[-1] and used + size > most_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensors[name]
        used += size
    return shards


def _named(shards: list[dict[str, StoredTensor]]) -> dict[str, dict[str, StoredTensor]]:
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _copy(source: Path | None, patterns: tuple[str, ...], draft: Path) -> None:
    if source is None:
        return
    for pattern in patterns:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = draft / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def write_export(output: HfFolder, step: int, folder: Path) -> None:
    """Write a step's model into `folder`, with a manifest of its weights."""
    files = {name: entry_of(folder / name) for name in output.write(folder)}
    write_manifest(folder / EXPORT_MANIFEST, Manifest(step=step, files=files))
