"""Finds the data that a user names, and reads it as passages and conversations that know their place."""

import bz2
import glob
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Literal

from shardwise.spec.errors import InputError, MissingExtraError, nearest, shown
from shardwise.spec.files import PathLike, refuse_lfs_pointer
from shardwise.spec.record import Record
from shardwise.spec.units import MiB, format_bytes

DataFormat = Literal["text", "jsonl", "npy", "parquet", "saved", "hub"]

PASSAGE_CHARS = 2**16  # a text file reaches the tokenizer in pieces of about this size
MAX_ROW_CHARS = 256 * MiB  # one JSON line, or a whole JSON array: these have to be parsed in one piece
PARQUET_ROWS = 256

FORMATS = "give text, JSON Lines with `text` or `messages`, a .npy of token ids, Parquet, or a Hub data set"
_KINDS: dict[str, DataFormat] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".npy": "npy",
    ".parquet": "parquet",
}
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# These would often decode as text, and train the model on nonsense.
_REFUSED = {".csv", ".tsv", ".xlsx", ".bin", ".npz", ".pt", ".arrow", ".pdf", ".docx", ".zip", ".tar", ".zst"}
_HUB = re.compile(r"(?P<id>\w[\w.-]*(?:/[\w.-]+)?)(?::(?P<config>[^:]*))?(?::(?P<split>[^:]+))?")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes arrive as surrogates


class DataSource(Record, frozen=True, kw_only=True):
    kind: DataFormat
    name: str  # a path, or `id[:config[:split]]` on the Hub
    split: str = "train"  # taken from a data set that has several, unless the name says which

    @property
    def lasting_name(self) -> str:
        """A name that finds it again from any working folder."""
        return f"hf:{self.name}" if self.kind == "hub" else str(Path(self.name).absolute())


class Passage(Record, frozen=True, kw_only=True):
    """A document, or a piece of a long one."""

    text: str
    place: str
    opens: bool = True
    closes: bool = True


class Conversation(Record, frozen=True, kw_only=True):
    messages: Any  # as the user wrote them; `chat` checks them
    place: str
    tools: Any = None


def find_sources(names: Sequence[PathLike], *, split: str = "train") -> list[DataSource]:
    """Files, folders, patterns and Hub data sets, in the order given and then by name."""
    return [source for name in names for source in _expand(str(name), split)]


def _expand(name: str, split: str) -> list[DataSource]:
    if not name.strip():
        raise InputError("the path of the data is empty", FORMATS)
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / "dataset_dict.json").is_file() or any(path.glob("data-*.arrow")):
            return [DataSource(kind="saved", name=str(path), split=split)]
        files = [file for file in sorted(path.rglob("*")) if _is_data(file.relative_to(path)) and file.is_file()]
        if not files:
            raise InputError(f"the folder {name} holds no data files", f"they end in {', '.join(_KINDS)}")
        return [_file(file) for file in files]
    if path.exists():
        return [_file(path)]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
        return [_file(Path(match)) for match in matches if not Path(match).is_dir()]
    if _names_hub(name):
        return [DataSource(kind="hub", name=name.removeprefix("hf:"), split=split)]
    close = nearest(path.name, (file.name for file in path.parent.iterdir())) if path.parent.is_dir() else []
    raise InputError(f"the data {name} does not exist", f"did you mean {path.parent / close[0]}?" if close else FORMATS)


def _names_hub(name: str) -> bool:
    """A mistyped path must not become a download."""
    match = _HUB.fullmatch(name.removeprefix("hf:"))
    if match is None or name.startswith("hf:"):
        return match is not None
    path = Path(match["id"])
    return "/" in match["id"] and not path.parent.exists() and _suffix(path) not in {*_KINDS, *_REFUSED}


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def _is_data(path: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return _suffix(path) in _KINDS and not hidden and path.stem.lower() not in ("readme", "license")


def _file(path: Path) -> DataSource:
    if not path.is_file():
        raise InputError(f"the data {path} is not a regular file", "it is read more than once: save it to a file")
    if _suffix(path) in _REFUSED:
        raise InputError(f"cannot train on {path}: {_suffix(path)} files are not read", FORMATS)
    if path.stat().st_size == 0:
        raise InputError(f"the data file {path} is empty", "fill it, or leave it out")
    kind = _KINDS.get(_suffix(path), "text")
    return DataSource(kind="jsonl" if kind == "text" and _starts_with_row(path) else kind, name=str(path))


def _starts_with_row(path: Path) -> bool:
    """Whether this is JSON Lines under another name."""
    _, line = next(_lines(path, MiB), (0, ""))
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(row, dict) and ("text" in row or "messages" in row)


def stamp(source: DataSource) -> list[Any]:
    """What changes whenever the source's content may have, found without reading it."""
    if source.kind in ("hub", "saved"):
        return [source.kind, _dataset(source)._fingerprint]  # `datasets` has no public name for it
    path = Path(source.name).resolve()
    status = path.stat()
    return [source.kind, str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def read(source: DataSource) -> Iterator[Passage | Conversation]:
    """Everything in a source that is not token ids already."""
    if source.kind == "text":
        items: Iterator[Passage | Conversation] = _passages(Path(source.name))
    else:
        rows = _json_rows(Path(source.name)) if source.kind == "jsonl" else _table_rows(source)
        items = (item for place, row in rows if (item := _item(row, place)))
    first = next(items, None)
    if first is None:
        raise InputError(f"the data {source.name} is empty: it holds no text", "fill it, or leave it out")
    yield first
    yield from items


def _lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Numbered lines that are not blank, without BOM or CR. One longer than `limit` comes in several pieces."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    number, fresh = 1, True
    try:
        with opener(path, "rb") as raw:
            head = raw.read(64)
        refuse_lfs_pointer(path, head, "data")
        encoding = json.detect_encoding(head)
        file: IO[str]
        # Without a BOM, what looks like UTF-16 is as likely to be raw token ids.
        with opener(
            path, "rt", encoding="utf-8" if encoding.endswith("e") else encoding, errors="surrogateescape"
        ) as file:
            while line := file.readline(limit):
                if _NOT_TEXT.search(line):
                    raise UnicodeError
                line = line.lstrip("\ufeff")  # joined files have one at each seam
                if line.strip() or not fresh:
                    yield number, line
                fresh = line.endswith("\n")
                number += fresh
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {number}: this is not UTF-8 text", "save the file as UTF-8, with no NUL bytes"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the data {path}: {reason}", "check that it is whole and readable") from error


def _passages(path: Path) -> Iterator[Passage]:
    """A text file is one document."""
    text, start, opens = "", 1, True
    for number, line in _lines(path, PASSAGE_CHARS):
        if not text:
            start = number
        elif len(text) >= PASSAGE_CHARS:
            cut = _between_words(text)
            yield Passage(text=text[:cut], place=f"{path}, lines {start} to {number}", opens=opens, closes=False)
            text, start, opens = text[cut:], number, False
        text += line
    if text:
        ended = text if text.endswith("\n") else text + "\n"
        yield Passage(text=ended, place=f"{path}, from line {start}", opens=opens)


def _between_words(text: str) -> int:
    """Where a cut leaves the tokens as they would be without it: before the last space that stands alone."""
    match = re.search(r".*\S(?= \S)", text, re.DOTALL) if re.search(r"\S \S", text) else None
    return match.end() if match else len(text)


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    lines = _lines(path, MAX_ROW_CHARS)
    for index, (number, line) in enumerate(lines):
        if index == 0 and re.match(r"\s*\[\s*(\{|$)", line):  # one array, not a row to a line
            rows = _parse(_rest(path, line, lines), str(path))
            yield from ((f"{path}, item {item}", row) for item, row in enumerate(rows, 1))
        else:
            yield f"{path}, line {number}", _parse(line, f"{path}, line {number}")


def _rest(path: Path, first: str, lines: Iterator[tuple[int, str]]) -> str:
    pieces, size = [first], len(first)
    for _, line in lines:
        pieces.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARS:
            raise InputError(
                f"{path} is one JSON array of more than {format_bytes(MAX_ROW_CHARS)}",
                "save it as JSON Lines, which can be of any size",
            )
    return "".join(pieces)


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        fault = error
        if isinstance(error, json.JSONDecodeError):
            line = f"line {error.lineno}, " if error.lineno > 1 else ""
            fault = ValueError(f"{error.msg.lower().removesuffix(' at')} at {line}column {error.colno}")
        hint = 'each line must be one whole object, such as {"text": "..."}'
        raise InputError(f"{place}: not valid JSON: {fault}", hint) from error


def _table_rows(source: DataSource) -> Iterator[tuple[str, Any]]:
    rows = _parquet(source.name) if source.kind == "parquet" else _dataset(source)
    return ((f"{source.name}, row {number}", row) for number, row in enumerate(rows, 1))


def _require(module: str, name: str) -> None:
    if find_spec(module) is None:
        raise MissingExtraError(f"reading {name} needs the `datasets` package", "pip install datasets")


def _parquet(name: str) -> Iterator[Any]:
    _require("pyarrow", name)  # the reader of `datasets`, used directly so that no second copy is cached
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(name) as file:
            for rows in file.iter_batches(PARQUET_ROWS):
                yield from rows.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"cannot read {name} as Parquet: {error}", "fetch or save it again") from error


def _dataset(source: DataSource) -> Any:
    _require("datasets", source.name)
    import datasets

    try:
        if source.kind == "saved":
            loaded = datasets.load_from_disk(source.name)
            return loaded[source.split] if isinstance(loaded, datasets.DatasetDict) else loaded
        name, config, split = (*source.name.split(":"), "", "")[:3]
        return datasets.load_dataset(name, config or None, split=split or source.split)
    except Exception as error:  # `datasets` raises many unrelated types
        raise InputError(
            f"cannot load the data set {shown(source.name)} ({type(error).__name__}: {error})",
            "give the path of a file, or a Hub data set as OWNER/NAME[:CONFIG[:SPLIT]]",
        ) from error


def _item(row: Any, place: str) -> Passage | Conversation | None:
    if not isinstance(row, dict):
        raise InputError(f"{place}: {shown(row)} is not an object", 'write it like {"text": "..."}')
    fields = {str(key).strip().lower(): value for key, value in row.items()}
    if fields.get("messages") is not None:
        return Conversation(messages=fields["messages"], tools=fields.get("tools"), place=place)
    if "text" not in fields:
        raise InputError(
            f"{place}: there is no `text` or `messages`, only {shown(list(row))}",
            'write it like {"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}',
        )
    if not isinstance(text := fields["text"], str):
        raise InputError(f"{place}: `text` is {shown(text)}", "it must be a string")
    check_characters(text, place)
    return Passage(text=text, place=place) if text.strip() else None


def check_characters(text: str, place: str) -> None:
    """JSON can spell half of a character, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"{place}: the text holds half of a surrogate pair", "mend or remove it") from error
