"""Reads and writes saved documents, which are JSON with a `kind` and a `schema` number.

A new field needs a default, so that older files still open. Any other change raises `SCHEMA` and needs a migration
in `decode_document`.
"""

from typing import Any

import msgspec

from shardwise.spec.errors import InputError, nearest, shown
from shardwise.spec.files import PathLike, read_json, write_whole
from shardwise.spec.limits import MAX_DOCUMENT_BYTES
from shardwise.spec.record import Record

SCHEMA = 1


class Document(Record, frozen=True, kw_only=True, tag_field="kind"):
    schema: int = SCHEMA


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def write_document(path: PathLike, document: object) -> None:
    write_whole(path, (to_json(document) + "\n").encode())


def read_document(path: PathLike, kind: Any, what: str, *, strict: bool = False) -> Any:
    """Read the document at `path` as a `kind`, which may be a union of records."""
    data = read_json(path, what, limit_bytes=MAX_DOCUMENT_BYTES)
    return decode_document(data, kind, f"the {what} {path}", strict=strict)


def decode_document(data: dict[str, Any], kind: Any, origin: str, *, strict: bool = False) -> Any:
    """Convert JSON to a record. `strict` refuses unknown keys, for documents that say what to do."""
    schema = data.get("schema", SCHEMA)
    if type(schema) is not int or schema < 1:
        raise InputError(f"{origin} has the schema {shown(schema)}", f"it must be a whole number, such as {SCHEMA}")
    if schema > SCHEMA:
        raise InputError(
            f"{origin} has schema {schema}, and this shardwise reads up to schema {SCHEMA}",
            "upgrade shardwise, or make the file again with this version",
        )
    try:
        record = msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        if isinstance(cause := error.__cause__, InputError):  # a record's own check
            raise InputError(
                f"{origin} has a bad value: {cause.message}", "mend its `workload`, or plan again"
            ) from error
        raise InputError(f"{origin} is not one that shardwise wrote: {error}", "make the file again") from error
    if strict:
        _refuse_unknown_keys(data, record, origin)
    return record


def _refuse_unknown_keys(data: Any, value: Any, origin: str, path: str = "") -> None:
    if isinstance(value, tuple):
        for index, (raw, item) in enumerate(zip(data, value, strict=True)):
            _refuse_unknown_keys(raw, item, origin, f"{path.removesuffix('.')}[{index}].")
    elif isinstance(value, Record):
        for key in data:
            if key in value.__struct_fields__:
                _refuse_unknown_keys(data[key], getattr(value, key), origin, f"{path}{key}.")
            elif key != value.__struct_config__.tag_field:
                close = nearest(key, value.__struct_fields__)
                guess = f"did you mean `{close[0]}`? Otherwise " if close else ""
                raise InputError(
                    f"{origin} has the unknown key {shown(path + key)}",
                    f"{guess}remove it, or upgrade shardwise if a newer version wrote it",
                )
