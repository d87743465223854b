"""Reads rows from JSON, CSV, Parquet and the data sets of `datasets`, each with its place."""

import ast
import csv
import datetime
import functools
import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from shardwise.spec.errors import InputError, MissingExtraError, shown
from shardwise.training.data.sources import SPLIT_WORDS, DataSource, suffix_of
from shardwise.training.data.text_files import numbered_lines

PARQUET_ROWS = 256
MAX_CELL_CHARS = 2**30

PlacedRows = Iterator[tuple[str, Any]]

_BETWEEN_VALUES = re.compile(r"[\s,]*")
# numpy prints no commas between items, and wraps inner lists in `array(...)`. Strings are matched to be left alone.
_NUMPY_PRINTING = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<item>\})(?=\s+\{)|array\(|(?<=\])(?:,\s*dtype=\w+)?\)"""
)
_JSON_HINT = 'give one whole object a line, such as {"text": "..."}, or one array of them'


def rows_of(source: DataSource) -> PlacedRows:
    if source.kind == "csv":
        return _csv_rows(Path(source.name))
    if source.kind in ("json", "text"):
        return json_rows(Path(source.name))
    rows = typed_rows(source, maps_as_pydicts="strict")
    return (
        (place, {key: unpadded(cell) if isinstance(cell, list | dict) else cell for key, cell in row.items()})
        for place, row in rows
    )


def json_rows(path: Path) -> PlacedRows:
    """Yield the rows of JSON Lines, of an array, or of objects that each span lines."""
    lines = ((number, line) for number, line in numbered_lines(path) if line.strip())
    for index, (number, line) in enumerate(lines):
        try:
            if index == 0 and line.lstrip().startswith("["):
                break
            yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            if index == 0:
                break
            raise _not_json(path, error, number) from error
    else:
        return
    del line
    yield from _json_values(path, "".join(line for _, line in numbered_lines(path)))


def _json_values(path: Path, text: str) -> PlacedRows:
    """Decode one row at a time, since a whole array as objects takes many times the memory of its text."""
    decoder, is_in_array = json.JSONDecoder(), False
    position = counted = item = 0
    line = 1
    while (position := _BETWEEN_VALUES.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        if text[position] == ("]" if is_in_array else "["):
            position, is_in_array = position + 1, not is_in_array
            continue
        line, counted, item = line + text.count("\n", counted, position), position, item + 1
        try:
            row, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _not_json(path, error, getattr(error, "lineno", line)) from error
        yield f"{path}, line {line}, item {item}", row
    if is_in_array:
        raise InputError(f"{path} is cut short: its array ends after item {item} with no `]`", "save it again")


def _not_json(path: Path, error: Exception, line: int) -> InputError:
    fault = str(error)
    if isinstance(error, json.JSONDecodeError):
        fault = f"{error.msg.lower().removesuffix(' at')} at column {error.colno}"
    return InputError(f"{path}, line {line}: not valid JSON: {fault}", _JSON_HINT)


def _csv_rows(path: Path) -> PlacedRows:
    lines = (line for _, line in numbered_lines(path))
    skipped = 0
    for header in lines:
        if header.strip(" \t\n,;") and not re.fullmatch(r"sep=.\n", header):  # Excel's hint
            break
        skipped += 1
    else:
        return
    usual = "\t" if suffix_of(path) == ".tsv" else ","
    csv.field_size_limit(MAX_CELL_CHARS)
    delimiter = max(usual + ",;\t|", key=header.count)
    is_spaced = f"{delimiter} " in header  # otherwise a cell's first space is part of its text
    reader = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    start = skipped + 1
    try:
        names = [name.strip() for name in next(reader)]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{path} has two columns named {shown(twice[0])}", "rename or remove one")
        start = skipped + reader.line_num + 1
        for cells in reader:
            place, start = f"{path}, line {start}", skipped + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == names:
                continue
            if any(cells[len(names) :]) or any(names[len(cells) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells stand under the {len(names)} columns {shown(names)}",
                    "the first row must name the columns, and text with commas or line breaks needs double quotes",
                )
            yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: not valid CSV: {error}", 'put the cell in double quotes, and write " in it as ""'
        ) from error


def parsed_cell(value: Any) -> Any:
    """Return the list or object that a table's cell spells, as JSON or as Python prints it. Return others as given."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        return unpadded(ast.literal_eval(_NUMPY_PRINTING.sub(_as_python, value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def _as_python(match: re.Match[str]) -> str:
    return "}," if match["item"] else match["string"] or ""


def unpadded(value: Any) -> Any:
    """Undo what a typed table does to nested values: it gives each object every key, and widens whole numbers."""
    if isinstance(value, dict):
        return {key: unpadded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [unpadded(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")
    return value


def typed_rows(source: DataSource, **conversion: str) -> PlacedRows:
    """Yield rows as Arrow holds them. `conversion` goes to its `to_pylist`."""
    rows = _parquet(source.name, conversion) if source.kind == "parquet" else data_set(source)
    return ((f"{source.name}, row {number}", row) for number, row in enumerate(rows, 1))


def _parquet(name: str, conversion: dict[str, str]) -> Iterator[Any]:
    import pyarrow  # the reader of `datasets`, used directly so that no second copy is cached
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(name) as file:
            for rows in file.iter_batches(PARQUET_ROWS):
                yield from rows.to_pylist(**conversion)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"cannot read {name} as Parquet: {error}", "fetch or save it again") from error


def has_validation_split(source: DataSource) -> bool:
    splits = _splits(source)
    return isinstance(splits, dict) and not splits.keys().isdisjoint(SPLIT_WORDS["validation"])


def data_set(source: DataSource) -> Any:
    splits = _splits(source)
    if not isinstance(splits, dict):
        return splits
    wanted = SPLIT_WORDS[source.split] + (SPLIT_WORDS["test"] if source.split == "validation" else ())
    if name := next((name for name in wanted if name in splits), None):
        return splits[name]
    first = next(iter(splits))
    way = f"{':'.join((*source.name.split(':'), '')[:2])}:{first}" if source.kind == "hub" else Path(source.name, first)
    raise InputError(f"{source.name} has no {source.split} split, only {', '.join(splits)}", f"name one, as in {way}")


def _splits(source: DataSource) -> Any:
    """Load a data set: one split if its name says which or it has no others, and otherwise a dict of them."""
    if find_spec("datasets") is None:
        raise MissingExtraError(f"reading {source.name} needs the `datasets` package", "pip install datasets")
    import datasets

    try:
        return datasets.load_from_disk(source.name) if source.kind == "saved" else _from_hub(source.name)
    except Exception as error:  # `datasets` raises many unrelated types
        raise InputError(
            f"cannot load the data set {shown(source.name)} ({type(error).__name__}: {error})",
            "give the path of a file, or a Hub data set as OWNER/NAME[:CONFIG[:SPLIT]]",
        ) from error


@functools.cache
def _from_hub(name: str) -> Any:
    import datasets

    repository, config, split = (*name.split(":"), "", "")[:3]
    return datasets.load_dataset(repository, config or None, split=split or None)
