"""Saved documents: JSON with a `kind` and a `schema` number.

A new field needs a default, so that older files still open. Any other change raises `SCHEMA` and needs a migration
in `decode_document`.
"""

from typing import Any

import msgspec

from shardwise.spec.errors import InputError, shown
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


def read_document(path: PathLike, kind: Any, what: str) -> Any:
    """The document at `path` as a `kind`, which may be a union of records."""
    return decode_document(read_json(path, what, limit_bytes=MAX_DOCUMENT_BYTES), kind, f"the {what} {path}")


def decode_document(data: dict[str, Any], kind: Any, origin: str) -> Any:
    schema = data.get("schema", SCHEMA)
    if type(schema) is not int or schema < 1:
        raise InputError(f"{origin} has the schema {shown(schema)}", f"it must be a whole number, such as {SCHEMA}")
    if schema > SCHEMA:
        raise InputError(
            f"{origin} has schema {schema}, and this shardwise reads up to schema {SCHEMA}",
            "upgrade shardwise, or make the file again with this version",
        )
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{origin} is not one that shardwise wrote: {error}", "make the file again") from error
