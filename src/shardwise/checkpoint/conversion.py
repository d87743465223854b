"""Converts any checkpoint to a Hugging Face folder or to allamo's files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.expected_model import unchecked_because
from shardwise.checkpoint.formats.allamo import writer
from shardwise.checkpoint.formats.allamo.files import PREV, AllamoFiles, allamo_file
from shardwise.checkpoint.formats.allamo.llama import as_transformers
from shardwise.checkpoint.formats.hf_reader import CONFIG
from shardwise.checkpoint.formats.hf_writer import DEFAULT_SHARD_BYTES, ENTRY_POINTS, hf_folder, with_dtype
from shardwise.checkpoint.store.atomic import filling, flush, leftovers, move_in
from shardwise.checkpoint.tensors import Cast, StoredTensor
from shardwise.checkpoint.weights import check_archives, merged, newest
from shardwise.console import progress, warn
from shardwise.spec.commands.checkpoint import Conversion, ConvertOptions
from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.files import PathLike, read_json
from shardwise.spec.limits import MAX_CONFIG_BYTES
from shardwise.spec.units import parse_bytes

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES |= {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHOWN_FROM_BYTES = 2**28  # less is written before a progress line could be read


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: Literal["hf", "allamo"] = "hf",
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    dtype: str | torch.dtype | None = None,
    options: ConvertOptions | None = None,
) -> Conversion:
    """Write the model at `source` to the folder `destination`. The source is never changed.

    For `hf` the folder must be new or empty. For `allamo`, files of the same name are kept as `.prev`.
    """
    options = options or ConvertOptions()
    if to not in ("hf", "allamo"):
        raise unknown("target", to, ("hf", "allamo"))
    shard_bytes = parse_bytes(max_shard_size, "--max-shard-size")
    cast = _dtype(dtype)
    folder = Path(destination).expanduser()
    _check_destination(folder, str(destination), empty=to == "hf")
    weights = _source(source, options)
    if cast is not None and (weights.config or {}).get("quantization_config"):
        raise InputError(f"{weights.path} is quantized, and a cast would spoil it", "leave out --dtype")
    notes, merges = [], options.merge or to == "allamo"
    if options.base is not None and not merges:
        raise InputError(
            "--base names the model to merge into, and --no-merge keeps the adapter apart", "leave one out"
        )
    if weights.adapter is not None and merges:
        weights = merged(weights, options.base)
        notes.append("The adapter is merged into its base.")
    if to == "hf":
        result = _to_hf(weights, folder, shard_bytes, cast, durable=options.flush)
    else:  # it may replace files, so it always flushes
        result = _to_allamo(weights, folder, options.name, cast)
    for warning in weights.warnings:
        warn(warning)
    return result.replace(notes=(*notes, *result.notes), warnings=weights.warnings)


def _dtype(value: str | torch.dtype | None) -> torch.dtype | None:
    name = str(value).lower().removeprefix("torch.")
    if value is not None and name not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    return _DTYPES.get(name)


def _check_destination(folder: Path, given: str, *, empty: bool) -> None:
    if not given or ((folder.exists() or folder.is_symlink()) and not folder.is_dir()):
        raise InputError(f"the destination {shown(given)} is not a folder", "give a new or empty folder")
    if empty and folder.is_dir() and set(folder.iterdir()) - set(leftovers(folder)):
        raise InputError(f"{folder} is not empty", "give a new or empty folder: nothing is ever overwritten")


def _source(source: PathLike, options: ConvertOptions) -> Weights:
    weights = newest(source, checksums=True)
    check_archives(weights)
    if not weights.whole().tensors:
        raise InputError(f"{weights.path} holds no model weights", "give a checkpoint that has them")
    if options.base is not None and weights.adapter is None:
        raise InputError(f"--base is for adapters, and {weights.path} is not one", "leave it out")
    if options.config is None:
        return weights
    if weights.format == "allamo" or weights.adapter is not None:
        raise InputError(f"--config is for bare weights, and {weights.path} has a config of its own", "leave it out")
    path = Path(options.config).expanduser()
    config = read_json(path / CONFIG if path.is_dir() else path, "config", limit_bytes=MAX_CONFIG_BYTES)
    return replace(
        weights, config=with_dtype(config, weights.tensors), assets=path if path.is_dir() else weights.assets
    )


def _cast(tensors: Mapping[str, StoredTensor], dtype: torch.dtype | None) -> dict[str, StoredTensor]:
    return {name: Cast(tensor, dtype) if dtype else tensor for name, tensor in tensors.items()}


def _to_hf(weights: Weights, folder: Path, shard_bytes: int, dtype: torch.dtype | None, *, durable: bool) -> Conversion:
    if weights.format == "allamo":
        weights = as_transformers(weights)
    output = hf_folder(weights)
    output.shard_bytes, output.tensors = shard_bytes, _cast(output.tensors, dtype)
    if dtype is not None and output.config is not None:
        output.config = with_dtype(output.config, output.tensors)
    with filling(folder, output.nbytes) as draft:
        with progress("Writing", output.nbytes, unit="bytes", enabled=output.nbytes > _SHOWN_FROM_BYTES) as bar:
            output.write(draft, bar.advance, will_flush=durable)
        files = tuple(sorted(path.name for path in draft.iterdir()))
        move_in(draft, folder, last=ENTRY_POINTS, durable=durable)
    notes = []
    if weights.config is None and weights.adapter is None:
        notes.append("There is no config.json, which from_pretrained needs: give one with --config.")
    elif weights.adapter is None and (reason := unchecked_because(weights)):
        notes.append(f"The tensors were not compared with the config: {reason}.")
    return Conversion(
        source=str(weights.path),
        destination=str(folder),
        format="hf" if weights.adapter is None else "peft",
        tensors=len(output.tensors),
        bytes=output.nbytes,
        files=files,
        notes=tuple(notes),
    )


def _to_allamo(weights: Weights, folder: Path, name: str | None, dtype: torch.dtype | None) -> Conversion:
    source = allamo_file(weights.path) if weights.format == "allamo" else None
    target = AllamoFiles(folder, name if name is not None else source.name if source else "ckpt")
    _check_allamo_target(target, weights)
    output = writer.from_allamo(weights, source) if source else writer.from_transformers(weights)
    output.tensors = _cast(output.tensors, dtype)
    with filling(folder, output.nbytes) as draft:
        with progress("Writing", output.nbytes, unit="bytes", enabled=output.nbytes > _SHOWN_FROM_BYTES) as bar:
            output.write(AllamoFiles(draft, target.name), bar.advance)
        files = tuple(sorted(path.name for path in draft.iterdir()))
        for path in draft.iterdir():
            flush(path)
        kept = writer.keep_previous(target)
        move_in(draft, folder, last=[f"config_{target.name}.json"])
    notes = [f"What was there is kept as {', '.join(kept)}."] if kept else []
    if weights.optimizer_bytes and output.optimizer is None:
        notes.append("The optimizer's state is not carried over.")
    if (weights.config or {}).get("tie_word_embeddings"):
        notes.append("allamo does not tie weights: the head is a copy of the embedding.")
    return Conversion(
        source=str(weights.path),
        destination=str(folder),
        format="allamo",
        tensors=len(output.tensors),
        bytes=output.nbytes,
        files=files,
        notes=tuple(notes),
    )


def _check_allamo_target(target: AllamoFiles, weights: Weights) -> None:
    if not re.fullmatch(r"[\w.-]+", target.name):
        raise InputError(f"{shown(target.name)} cannot be part of a file's name", "give a --name such as ckpt")
    replaced = [target.model, target.config, target.optimizer]
    own = {path.resolve() for path in (weights.path, *weights.files)}
    if any(path.with_name(path.name + copy).resolve() in own for path in replaced for copy in ("", PREV)):
        raise InputError(f"writing {target.model} would change the source", "give another folder, or another --name")
    if weights.format != "allamo" and target.folder.resolve() == weights.path.resolve():
        raise InputError(f"writing into {target.folder} would change the source", "give another folder")
    if target.model.is_dir() or target.optimizer.is_dir():
        raise InputError(f"{target.folder} holds {target.name} as a distributed checkpoint", "give another --name")
