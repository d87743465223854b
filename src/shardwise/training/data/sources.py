"""Says what a source of data is, and tells its container by its name."""

import re
from pathlib import Path
from typing import Literal

from shardwise.spec.errors import InputError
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
# The words by which `datasets` knows a split.
SPLIT_WORDS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
# These would often decode as text, and train the model on nonsense.
_REFUSED = {".xlsx", ".xls", ".bin", ".npz", ".pt", ".arrow", ".pdf", ".docx", ".zip", ".tar", ".zst"}
_HUB = re.compile(r"(?P<id>\w[\w.-]*(?:/[\w.-]+)?)(?::(?P<config>[^:]*))?(?::(?P<split>[^:]+))?")


class DataSource(Record, frozen=True, kw_only=True):
    """A source is one file, or one split of a data set."""

    kind: Container
    name: str  # a path, or `id[:config[:split]]` on the Hub
    split: Split = "train"  # taken from a data set that has several, unless the name says which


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


def file_source(path: Path) -> DataSource:
    if not path.is_file():
        raise InputError(f"the data {path} is not a regular file", "it is read more than once: save it to a file")
    if suffix_of(path) in _REFUSED:
        raise InputError(f"cannot train on {path}: {suffix_of(path)} files are not read", CONTAINERS)
    return DataSource(kind=SUFFIXES.get(suffix_of(path), "text"), name=str(path))
