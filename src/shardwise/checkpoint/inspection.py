"""Implements `inspect` and `verify`, which say what a checkpoint holds and whether it is whole."""

import math
from pathlib import Path
from typing import Literal

from shardwise.checkpoint.contents import Weights, split_aliases
from shardwise.checkpoint.errors import noting
from shardwise.checkpoint.formats.allamo.files import allamo_file, recorded_md5
from shardwise.checkpoint.formats.allamo.llama import as_transformers
from shardwise.checkpoint.store import manifest
from shardwise.checkpoint.store.atomic import leftovers
from shardwise.checkpoint.store.saved_step import SavedStep
from shardwise.checkpoint.tensors import dtype_name
from shardwise.checkpoint.weights import check_archives, existing, survey
from shardwise.modeling.names import natural
from shardwise.spec.commands.checkpoint import Checksum, FileInfo, Inspection, StepInfo, TensorInfo, Verification
from shardwise.spec.errors import InputError, unknown
from shardwise.spec.files import PathLike

_DIGESTS = ("md5", "sha256")


def inspect(path: PathLike) -> Inspection:
    """Describe a checkpoint from its headers. In a folder with several, take the newest that looks whole."""
    place = existing(path)
    found = survey(place, checksums=False)
    notes = _check_structures(found, place)
    shown = next((one for one in reversed(found) if not one.faults), found[-1])
    tensors, aliases = split_aliases(shown.tensors)
    config = shown.config or {}
    model_type = (
        config.get("model_args", config).get("model_type") if shown.format == "allamo" else config.get("model_type")
    )
    return Inspection(
        path=str(shown.path),
        format=shown.format,
        ok=not any(one.faults for one in found),
        step=shown.step,
        model_type=model_type if isinstance(model_type, str) else None,
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        bytes=sum(tensor.nbytes for tensor in tensors.values()),
        optimizer_bytes=shown.optimizer_bytes,
        tensors=tuple(
            TensorInfo(name=name, dtype=dtype_name(one.dtype), shape=one.shape, bytes=one.nbytes)
            for name, one in sorted(tensors.items(), key=lambda item: natural(item[0]))
        ),
        files=tuple(FileInfo(path=str(file), bytes=file.stat().st_size) for file in shown.files if file.is_file()),
        steps=_steps(found),
        problems=tuple(fault for one in found for fault in one.faults),
        notes=(*(f"{alias} is tied to {name}." for alias, name in aliases.items()), *notes),
    )


def verify(path: PathLike, *, digest: Literal["md5", "sha256"] | None = None) -> Verification:
    """Check every checkpoint at `path` as far as its format allows. With `digest`, also give each file's."""
    algorithm = digest and str(digest).lower().replace("-", "")
    if algorithm is not None and algorithm not in _DIGESTS:
        raise unknown("digest", digest, _DIGESTS)
    place = existing(path)
    found = survey(place, checksums=True)
    files = [info for weights in found for info in _checked_files(weights, algorithm)]
    notes = _check_structures(found, place)
    if any(info.checked == "structure" and ".json" not in Path(info.path).suffixes for info in files):
        notes.append("Where no checksum is recorded, a changed value inside a tensor cannot be found.")
    return Verification(
        path=str(place),
        format=found[0].format,
        ok=not any(one.faults for one in found),
        files=tuple(files),
        steps=_steps(found),
        problems=tuple(fault for one in found for fault in one.faults),
        notes=tuple(notes),
    )


def _checked_files(weights: Weights, algorithm: str | None) -> list[FileInfo]:
    checks: dict[Path, Checksum] = dict.fromkeys(check_archives(weights), "crc32")
    if weights.format == "shardwise" or (
        weights.step is not None and (weights.path / manifest.EXPORT_MANIFEST).exists()
    ):
        checks = dict.fromkeys(weights.files, "sha256")
    elif weights.format == "allamo" and (files := allamo_file(weights.path)) and recorded_md5(files, weights):
        checks[files.model] = "md5"
    infos = []
    for file in filter(Path.is_file, weights.files):
        with noting(weights.faults, file):
            digest = manifest.digest(file, algorithm) if algorithm else None
            infos.append(
                FileInfo(
                    path=str(file), bytes=file.stat().st_size, checked=checks.get(file, "structure"), digest=digest
                )
            )
    return infos


def _check_structures(found: list[Weights], place: Path) -> list[str]:
    """Compare tensors with configs, adding to each one's faults. Returns notes."""
    notes = [note for weights in found if not weights.faults and (note := _check_structure(weights))]
    notes += [warning for weights in found for warning in weights.warnings]
    if any(weights.lacks_index for weights in found):
        notes.append("The shards have no index, which from_pretrained needs; `convert` writes one.")
    if place.is_dir() and (drafts := leftovers(place)):
        saves = "saves" if len(drafts) > 1 else "save"
        notes.append(f"Ignored what {len(drafts)} unfinished {saves} left.")
    return list(dict.fromkeys(notes))


def _check_structure(weights: Weights) -> str | None:
    if weights.format == "shardwise" or weights.adapter is not None:
        return None  # a step holds what its loop gave it, which need not be a whole transformers model
    if weights.config is None:
        return "There is no config.json to compare the tensors with."
    from shardwise.checkpoint.expected_model import own_model, unchecked_because
    from shardwise.checkpoint.matching import match_weights  # transformers takes seconds to import

    try:
        compared = as_transformers(weights) if weights.format == "allamo" else weights
    except InputError as error:
        return f"The tensors were not compared with the config: {error.message}."
    if reason := unchecked_because(compared):
        return f"The tensors were not compared with the config: {reason}."
    with noting(weights.faults, weights.path):
        match_weights(compared, own_model(compared))
    return None


def _steps(found: list[Weights]) -> tuple[StepInfo, ...]:
    return tuple(
        StepInfo(
            path=str(one.path),
            step=one.step,
            ok=not one.faults,
            validation_loss=SavedStep(one.path).validation_loss
            if one.format == "shardwise" and not one.faults
            else None,
        )
        for one in found
        if len(found) > 1 or one.format == "shardwise"
    )
