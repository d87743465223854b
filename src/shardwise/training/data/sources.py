"""Finds the files and data sets that a user names, and sorts those of a folder into splits."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from shardwise.spec.errors import InputError, nearest
from shardwise.spec.files import PathLike
from shardwise.spec.notes import Note, warning
from shardwise.spec.record import Record

Container = Literal["text", "json", "csv", "npy", "parquet", "saved", "hub"]
Split = Literal["train", "validation", "test"]

CONTAINERS = "give text, JSON Lines, JSON, CSV, TSV, Parquet, a .npy of token ids, a folder of them, or a Hub data set"
SUFFIXES: dict[str, Container] = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".npy": "npy",
    ".parquet": "parquet",
}
COMPRESSED = (".gz", ".bz2", ".xz")
# The words by which `datasets` knows a split, between any of the separators below.
SPLIT_WORDS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
# These would often decode as text, and train the model on nonsense.
_REFUSED = {".xlsx", ".xls", ".bin", ".npz", ".pt", ".arrow", ".pdf", ".docx", ".zip", ".tar", ".zst"}
_ABOUT_THE_DATA = ("readme", "license", "dataset_info", "dataset_infos")
_HUB = re.compile(r"(?P<id>\w[\w.-]*(?:/[\w.-]+)?)(?::(?P<config>[^:]*))?(?::(?P<split>[^:]+))?")
_NAMED_IN_A_NOTE = 5


class DataSource(Record, frozen=True, kw_only=True):
    """A source is one file, or one split of a data set."""

    kind: Container
    name: str  # a path, or `id[:config[:split]]` on the Hub
    split: Split = "train"  # taken from a data set that has several, unless the name says which
    is_named: bool = True  # otherwise a folder or a pattern led to it, and it is passed over if it holds no data


class FoundData(NamedTuple):
    """Found data is what some names stand for."""

    sources: tuple[DataSource, ...]
    validation: tuple[DataSource, ...] = ()  # the validation splits beside them
    notes: tuple[Note, ...] = ()


def find_data(names: Sequence[PathLike], *, split: Split = "train", out: Path | None = None) -> FoundData:
    """Find files, folders, patterns and Hub data sets, in the order given and then by name. `out` is never data."""
    found = [_expand(str(name), split, out.resolve() if out else None) for name in names]
    return _joined(found)


def _joined(found: Sequence[FoundData]) -> FoundData:
    return FoundData(
        sources=tuple(source for each in found for source in each.sources),
        validation=tuple(source for each in found for source in each.validation),
        notes=tuple(note for each in found for note in each.notes),
    )


def _expand(name: str, split: Split, out: Path | None) -> FoundData:
    if not name.strip():
        raise InputError("the path of the data is empty", CONTAINERS)
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder(path, split, out)
    if path.exists():
        return FoundData((file_source(path),))
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
        return _matched(name, [Path(match) for match in matches], split, out)
    if names_hub(name):
        return _data_set(DataSource(kind="hub", name=name.removeprefix("hf:"), split=split))
    close = nearest(path.name, (file.name for file in path.parent.iterdir())) if path.parent.is_dir() else []
    hint = f"did you mean {path.parent / close[0]}?" if close else CONTAINERS
    raise InputError(f"the data {name} does not exist", hint)


def names_hub(name: str) -> bool:
    """Say whether a name that is no path is a Hub id. A mistyped path must not become a download."""
    match = _HUB.fullmatch(name.removeprefix("hf:"))
    if match is None or name.startswith("hf:"):
        return match is not None
    path = Path(match["id"])
    return "/" in match["id"] and not path.parent.exists() and suffix_of(path) not in {*SUFFIXES, *_REFUSED}


def lasting_name(name: str) -> str:
    """Return a name that finds the same data from any working folder."""
    path = Path(name).expanduser()
    return f"hf:{name.removeprefix('hf:')}" if not path.exists() and names_hub(name) else str(path.absolute())


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def is_saved_data_set(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or any(folder.glob("data-*.arrow"))


def file_source(path: Path, *, is_named: bool = True) -> DataSource:
    if not path.is_file():
        raise InputError(f"the data {path} is not a regular file", "it is read more than once: save it to a file")
    if suffix_of(path) in _REFUSED:
        raise InputError(f"cannot train on {path}: {suffix_of(path)} files are not read", CONTAINERS)
    if is_named and path.stat().st_size == 0:
        raise InputError(f"the data file {path} is empty", "fill it, or leave it out")
    return DataSource(kind=SUFFIXES.get(suffix_of(path), "text"), name=str(path), is_named=is_named)


def _data_set(source: DataSource) -> FoundData:
    from shardwise.training.data.tables import has_validation_split

    if source.split == "train" and has_validation_split(source):
        return FoundData((source,), (source.replace(split="validation"),))
    return FoundData((source,))


def _matched(pattern: str, matches: list[Path], split: Split, out: Path | None) -> FoundData:
    """Take the files that a pattern matches, whatever their names, and the data in the folders that it matches."""
    root = Path(*_literal_parts(pattern))
    matches = [match for match in matches if not _is_in_run(match, root, out)]
    files = [match for match in matches if not match.is_dir()]
    entered = {parent for file in files for parent in file.parents}  # as by `**`, which matches a folder and its files
    folders = [match for match in matches if match.is_dir() and match not in entered]
    folders = [folder for folder in folders if not set(folder.parents).intersection(folders)]
    found = [FoundData(tuple(file_source(file, is_named=False) for file in files))]
    found += [_folder(folder, split, out, may_be_bare=True) for folder in folders]
    if not (joined := _joined(found)).sources:
        raise InputError(f"the pattern {pattern} matches no data files", f"they end in {', '.join(SUFFIXES)}")
    splits = {split_of(Path(source.name).relative_to(root)) for source in joined.sources}
    if split == "train" and "train" in splits and (others := sorted(filter(None, splits - {"train"}))):
        text = (
            f"{pattern} also matches the {' and '.join(others)} split, which is trained on; a folder is split by name"
        )
        return joined._replace(notes=(*joined.notes, warning("splits-mixed", text)))
    return joined


def _literal_parts(pattern: str) -> list[str]:
    parts = Path(pattern).expanduser().parts
    return list(parts[: next((index for index, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))])


def _folder(folder: Path, split: Split, out: Path | None, *, may_be_bare: bool = False) -> FoundData:
    if is_saved_data_set(folder):
        return _data_set(DataSource(kind="saved", name=str(folder), split=split))
    if out == folder.resolve():
        raise InputError(f"{folder} is both the data and --out", f"use --out {folder / 'run'}")
    files = [file for file in sorted(folder.rglob("*")) if _is_visible(file.relative_to(folder)) and file.is_file()]
    runs = {parent for parent in {parent for file in files for parent in file.parents} if _is_run(parent, folder, out)}
    files = [file for file in files if runs.isdisjoint(file.parents)]
    by_split: dict[Split | None, list[Path]] = {}
    for file in files:
        if suffix_of(file) in SUFFIXES:
            by_split.setdefault(split_of(file.relative_to(folder)), []).append(file)
    chosen = _chosen_split(by_split, split)
    if not (chosen or may_be_bare):
        raise InputError(
            f"the folder {folder} holds no data files",
            f"they end in {', '.join(SUFFIXES)}; a pattern takes other text, as in '{folder}/**/*.py'",
        )
    validation = by_split.get("validation", []) if split == "train" else []
    validation = [] if validation is chosen else validation
    notes = []
    if unread := [file for file in files if suffix_of(file) not in SUFFIXES]:
        why = f"by the suffix; a pattern such as '{folder}/**/*{unread[0].suffix}' reads any file as text"
        notes.append(_left_out("files-left-out", unread, why))
    others = [file for group in by_split.values() if group is not chosen and group is not validation for file in group]
    if others and split == "train":
        notes.append(_left_out("splits-left-out", others, "as not of the train split; name a file to train on it"))
    return FoundData(
        sources=tuple(file_source(file, is_named=False) for file in chosen),
        validation=tuple(file_source(file, is_named=False) for file in validation),
        notes=tuple(notes),
    )


def _chosen_split(by_split: dict[Split | None, list[Path]], split: Split) -> list[Path]:
    """Return the files of a split. Files that name no split stand in for one that is missing."""
    for name in (split, None):
        if name in by_split:
            return by_split[name]
    if split == "validation" and "test" in by_split:
        return by_split["test"]
    if len(by_split) > 1:
        raise InputError(f"the data has no {split} split, only {' and '.join(map(str, by_split))}", "name its files")
    return next(iter(by_split.values()), [])


def split_of(path: Path) -> Split | None:
    """Return the split that a path names. As in `datasets`, a folder's name outranks the file's."""
    for part in path.parts:
        words = _SEPARATORS.split(part.lower())
        if split := next((name for name, known in SPLIT_WORDS.items() if not set(known).isdisjoint(words)), None):
            return split
    return None


def _is_visible(path: Path) -> bool:
    is_hidden = any(part.startswith((".", "__")) for part in path.parts)
    return not is_hidden and path.stem.lower() not in _ABOUT_THE_DATA


def _is_run(folder: Path, root: Path, out: Path | None) -> bool:
    """Say whether a folder below `root` holds the output of this run or of an earlier one."""
    return root in folder.parents and (folder.resolve() == out or any(folder.glob("step-*/manifest.json")))


def _is_in_run(path: Path, root: Path, out: Path | None) -> bool:
    return any(_is_run(folder, root, out) for folder in (path, *path.parents))


def _left_out(code: str, files: Sequence[Path], why: str) -> Note:
    more = len(files) - _NAMED_IN_A_NOTE
    names = ", ".join(map(str, files[:_NAMED_IN_A_NOTE])) + (f" and {more:,} more" if more > 0 else "")
    return warning(code, f"{names}: left out, {why}")
