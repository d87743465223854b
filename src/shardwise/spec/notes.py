"""A note is an assumption or a warning. Code goes by its `code`, and people read its `text`."""

from typing import Literal

from shardwise.spec.record import Record


class Note(Record, frozen=True, kw_only=True):
    code: str  # stable between releases, as the text is not
    text: str
    level: Literal["assumption", "warning"] = "assumption"


def assumption(code: str, text: str) -> Note:
    return Note(code=code, text=text)


def warning(code: str, text: str) -> Note:
    return Note(code=code, text=text, level="warning")
