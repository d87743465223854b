"""Renders the inspection, verification and conversion of checkpoints for the terminal."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from shardwise.report.sheet import counted
from shardwise.spec.commands.checkpoint import Conversion, Inspection, TensorInfo, Verification
from shardwise.spec.units import format_bytes, format_count

_FORMATS = {
    "shardwise": "shardwise step",
    "hf": "Hugging Face model",
    "peft": "peft adapter",
    "allamo": "allamo checkpoint",
    "torch": "PyTorch state dict",
    "dcp": "PyTorch distributed checkpoint",
}
_CHECKS = {"sha256": "by SHA-256", "md5": "by MD5", "crc32": "by CRC-32", "structure": "by structure only"}
_MOST_ROWS = 40  # of tensors or problems; --json has them all


def _plain(text: str, style: str = "") -> Text:
    """Escape control characters, since names come from files and must not drive the terminal."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text), style, overflow="fold")


def _short(text: str, found: Inspection | Verification) -> str:
    """Strip the checkpoint's folder, which the first line gives, from paths, so that wrapping breaks no name."""
    paths = [one.path for one in found.files] + [one.path for one in found.steps if one.path != found.path]
    folder = os.path.commonpath([Path(path).parent for path in paths]) if paths else found.path
    return re.sub(rf"(?<!\S){re.escape(folder + os.sep)}", "", text) if folder else text


def _table(*columns: str, rows: Iterable[tuple[str, ...]], right: tuple[str, ...] = ()) -> RenderableType:
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for name in columns:
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    return Padding(table, (1, 0, 0, 0), expand=False)


def inspection_view(found: Inspection) -> RenderableType:
    facts = [_FORMATS[found.format], found.model_type, None if found.step is None else f"step {found.step:,}"]
    sizes = f"{format_count(found.parameters)} parameters in {counted(len(found.tensors), 'tensor')}"
    sizes += f", {format_bytes(found.bytes)}"
    if found.optimizer_bytes:
        sizes += f"; optimizer state {format_bytes(found.optimizer_bytes)}"
    parts: list[RenderableType] = [_plain(f"{found.path}: {', '.join(filter(None, facts))}", "bold")]
    if found.tensors:
        parts += [_plain(sizes), _tensors(found.tensors)]
    parts += [*_steps(found), *_remarks(found)]
    if found.ok:
        parts.append(Text("\nNo problems in the headers. `verify` also checks checksums.", "green"))
    return Group(*parts)


def _tensors(tensors: tuple[TensorInfo, ...]) -> RenderableType:
    """Tabulate the tensors, with one row for those that differ only in a layer's or expert's number."""
    groups: dict[tuple[object, ...], list[TensorInfo]] = {}
    for tensor in tensors:
        groups.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", tensor.name), tensor.dtype, tensor.shape), []).append(
            tensor
        )
    rows = [
        (
            f"{pattern} ×{len(same)}" if len(same) > 1 else same[0].name,
            same[0].dtype.replace("bfloat", "bf").replace("float", "fp"),
            "×".join(map(str, same[0].shape)) or "scalar",
            format_bytes(sum(tensor.bytes for tensor in same)),
        )
        for (pattern, *_), same in groups.items()
    ]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [(f"and {len(rows) - _MOST_ROWS:,} more: see --json", "", "", "")]
    return _table("Tensor", "Type", "Shape", "Size", rows=rows, right=("Shape", "Size"))


def _steps(found: Inspection | Verification) -> list[RenderableType]:
    rows = [
        (
            _short(step.path, found),
            "" if step.step is None else f"{step.step:,}",
            "" if step.validation_loss is None else f"{step.validation_loss:.4f}",
            "ok" if step.ok else "damaged",
        )
        for step in found.steps
    ]
    columns = ("Checkpoint", "Step", "Validation loss" if any(row[2] for row in rows) else "", "State")
    return [_table(*columns, rows=rows, right=columns[1:3])] if len(rows) > 1 else []


def _remarks(found: Inspection | Verification) -> list[RenderableType]:
    parts: list[RenderableType] = [Text()] if found.problems else []
    shown = found.problems[:_MOST_ROWS]
    for problem, following in zip(shown, [*shown[1:], None], strict=False):
        parts.append(Text.assemble(("problem: ", "bold red"), _plain(_short(problem.message, found))))
        if problem.hint and (following is None or following.hint != problem.hint):
            parts.append(Text.assemble(("hint: ", "bold cyan"), _plain(_short(problem.hint, found))))
    if len(found.problems) > len(shown):
        parts.append(Text(f"and {len(found.problems) - len(shown):,} more: see --json"))
    return [*parts, *_notes(found.notes)]


def _notes(notes: tuple[str, ...]) -> list[RenderableType]:
    return [Text(), *map(_plain, notes)] if notes else []


def verification_view(found: Verification) -> RenderableType:
    if found.ok:
        checks = ", ".join(
            f"{count:,} {_CHECKS[kind]}" for kind, count in Counter(one.checked for one in found.files).items()
        )
        size = format_bytes(sum(file.bytes for file in found.files))
        head = [
            _plain(f"Whole: {found.path}", "bold green"),
            Text(f"Checked {counted(len(found.files), 'file')}, {size}: {checks}"),
        ]
    else:
        head = [_plain(f"Damaged: {found.path} has {counted(len(found.problems), 'problem')}", "bold red")]
    digests = [_plain(f"{file.digest}  {_short(file.path, found)}") for file in found.files if file.digest]
    gap = [Text()] if digests else []
    return Group(*head, *_steps(found), *gap, *digests, *_remarks(found))


def conversion_view(done: Conversion) -> RenderableType:
    shards = [name for name in done.files if re.search(r"-\d+-of-\d+", name)]
    names = [name for name in done.files if name not in shards]
    if shards:
        names.insert(0, counted(len(shards), "shard"))
    return Group(
        _plain(f"Wrote {done.destination}: {_FORMATS[done.format]}", "bold green"),
        _plain(f"{counted(done.tensors, 'tensor')}, {format_bytes(done.bytes)}, from {done.source}"),
        _plain(f"Files: {', '.join(names)}"),
        *_notes(done.notes),
    )
