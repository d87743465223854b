"""Finds the files and data sets that a user names, and sorts those of a folder into splits."""

import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from shardwise.checkpoint.errors import listed
from shardwise.spec.errors import InputError, nearest
from shardwise.spec.files import PathLike
from shardwise.spec.notes import Note, warning
from shardwise.training.data.formats import RowReader
from shardwise.training.data.items import Findings
from shardwise.training.data.sources import (
    CONTAINERS,
    SPLIT_WORDS,
    SUFFIXES,
    DataSource,
    Split,
    file_source,
    is_saved_data_set,
    names_hub,
    suffix_of,
)
from shardwise.training.data.tables import has_validation_split

_SEPARATORS = re.compile(r"[-._ 0-9]+")  # as in `datasets`
_ABOUT_THE_DATA = ("readme", "license", "dataset_info", "dataset_infos")
_NAMED_IN_A_NOTE = 5


class FoundData(NamedTuple):
    """Found data is what some names stand for."""

    sources: tuple[DataSource, ...]
    validation: tuple[DataSource, ...] = ()  # the validation splits beside them
    notes: tuple[Note, ...] = ()


def find_data(
    names: Sequence[PathLike],
    *,
    split: Split = "train",
    out: Path | None = None,
    columns: Mapping[str, str] | None = None,
) -> FoundData:
    """Find files, folders, patterns and Hub data sets, in the order given and then by name. `out` is never data."""
    finder = _Finder(split, out.resolve() if out else None, RowReader(columns or {}, Findings(), has_template=True))
    for name in names:
        finder.add(str(name))
    notes = tuple(warning(code, f"{_named(files)}: {text}") for (code, text), files in finder.remarks.items())
    return FoundData(tuple(finder.sources), tuple(finder.validation), notes)


def split_of(path: Path) -> Split | None:
    """Return the split that a path names. As in `datasets`, a folder outranks a file, and Markdown has none."""
    for part in path.parent.parts if suffix_of(path) == ".md" else path.parts:
        words = _SEPARATORS.split(part.lower())
        if split := next((name for name, known in SPLIT_WORDS.items() if not set(known).isdisjoint(words)), None):
            return split
    return None


class _Finder:
    def __init__(self, split: Split, out: Path | None, reader: RowReader) -> None:
        self._split, self._out, self._reader = split, out, reader
        self._is_run = cache(lambda folder: folder.resolve() == out or any(folder.glob("step-*/manifest.json")))
        self.sources: list[DataSource] = []
        self.validation: list[DataSource] = []
        self.remarks: dict[tuple[str, str], list[Path]] = {}  # by a note's code and text

    def add(self, name: str) -> None:
        if not name.strip():
            raise InputError("the path of the data is empty", CONTAINERS)
        path, count = Path(name).expanduser(), len(self.sources)
        if path.is_dir():
            self._add_folder(path)
        elif path.exists():
            if path.is_file() and not path.stat().st_size:
                raise InputError(f"the data file {path} is empty", "fill it, or leave it out")
            self.sources.append(file_source(path))
        elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
            self._add_matches(path, [Path(match) for match in matches])
        elif names_hub(name):
            self._add_data_set(DataSource(kind="hub", name=name.removeprefix("hf:"), split=self._split))
        else:
            close = nearest(path.name, (file.name for file in path.parent.iterdir())) if path.parent.is_dir() else []
            hint = f"did you mean {path.parent / close[0]}?" if close else CONTAINERS
            raise InputError(f"the data {name} does not exist", hint)
        if len(self.sources) == count:
            why = "".join(f"; {_named(files)}: {text}" for (_, text), files in self.remarks.items())
            raise InputError(f"{name} holds no data files{why}", f"they end in {', '.join(SUFFIXES)}")

    def _remark(self, code: str, text: str, files: Iterable[Path]) -> None:
        for file in files:
            self.remarks.setdefault((code, text), []).append(file)

    def _add_data_set(self, source: DataSource) -> None:
        self.sources.append(source)
        if source.split == "train" and has_validation_split(source):
            self.validation.append(source.replace(split="validation"))

    def _add_matches(self, pattern: Path, matches: list[Path]) -> None:
        """Add the files that a pattern matches, whatever their names, and the data in the folders that it matches."""
        literal = next((index for index, part in enumerate(pattern.parts) if re.search(r"[*?[]", part)), 0)
        root, count = Path(*pattern.parts[:literal]), len(self.sources)
        matches = [match for match in matches if not self._is_in_run(match, root)]
        files = [match for match in matches if not match.is_dir()]
        entered = {parent for file in files for parent in file.parents}  # `**` matches a folder and its files
        folders = dict.fromkeys(match for match in matches if match.is_dir() and match not in entered)
        self.sources += map(file_source, self._holding_data(files))
        for folder in folders:
            if folders.keys().isdisjoint(folder.parents):
                self._add_folder(folder)
        self._note_mixed({Path(each.name): Path(each.name).relative_to(root) for each in self.sources[count:]})

    def _add_folder(self, folder: Path) -> None:
        if is_saved_data_set(folder):
            self._add_data_set(DataSource(kind="saved", name=str(folder), split=self._split))
            return
        if self._out == folder.resolve():
            raise InputError(f"{folder} is both the data and --out", f"use --out {folder / 'run'}")
        paths = [path for path in sorted(folder.rglob("*")) if _is_visible(path.relative_to(folder))]
        paths = [path for path in paths if not self._is_in_run(path, folder)]
        links = (path for path in paths if path.is_symlink() and path.is_dir())
        self._remark("files-left-out", "left out, as links to folders are not followed; name it with --data", links)
        files = [path for path in paths if path.is_file()]
        why = f"left out by the suffix; a pattern such as '{folder}/**/*.py' reads any file as text"
        self._remark("files-left-out", why, (file for file in files if suffix_of(file) not in SUFFIXES))
        by_split: dict[Split | None, list[Path]] = {}
        for file in self._holding_data([file for file in files if suffix_of(file) in SUFFIXES]):
            by_split.setdefault(split_of(file.relative_to(folder)), []).append(file)
        is_named = self._split in by_split
        chosen = by_split.pop(self._chosen_split(by_split), [])
        self.sources += map(file_source, chosen)
        if self._split == "train":
            held_out = by_split.pop("validation", [])
            self.validation += map(file_source, held_out)
            if not is_named:
                self._remark("held-out", "validated on and not trained on, by its name", held_out)
            others = (file for group in by_split.values() for file in group)
            self._remark("splits-left-out", "left out, as not of the train split; name a file to train on it", others)
            self._note_mixed({file: Path(file.name) for file in chosen})

    def _chosen_split(self, by_split: dict[Split | None, list[Path]]) -> Split | None:
        """Return the split to read. Files that name none stand in for one that is missing."""
        wanted: tuple[Split | None, ...] = (
            (self._split, None, "test") if self._split == "validation" else (self._split, None)
        )
        for name in wanted:
            if name in by_split:
                return name
        if len(by_split) > 1:
            only = " and ".join(map(str, by_split))
            raise InputError(f"the data has no {self._split} split, only {only}", "name its files")
        return next(iter(by_split), None)

    def _note_mixed(self, names: dict[Path, Path]) -> None:
        """Warn where validation or test files are trained on beside the train split. `names` say which each is."""
        splits = {file: split_of(name) for file, name in names.items()}
        if self._split == "train" and "train" in splits.values():
            others = (file for file, split in splits.items() if split not in (None, "train"))
            self._remark("splits-mixed", "trained on, though named as another split; give only its own folder", others)

    def _holding_data(self, files: list[Path]) -> list[Path]:
        reasons = {file: self._reader.why_no_data(file_source(file)) for file in files}
        for file, reason in reasons.items():
            if reason:
                self._remark("no-data", f"left out, as {reason}", [file])
        return [file for file, reason in reasons.items() if reason is None]

    def _is_in_run(self, path: Path, root: Path) -> bool:
        """Say whether a path below `root` belongs to the output of this run or of an earlier one."""
        folders = [path, *path.parents][: len(path.parts) - len(root.parts)]
        return any(self._is_run(folder) for folder in folders if folder is not path or path.is_dir())


def _is_visible(path: Path) -> bool:
    is_hidden = any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in path.parts)
    return not is_hidden and path.stem.lower() not in _ABOUT_THE_DATA


def _named(files: Sequence[Path]) -> str:
    return listed(list(map(str, files)), _NAMED_IN_A_NOTE)
