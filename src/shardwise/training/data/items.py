"""Defines what every format is read into: passages of text, and conversations. Each knows its place in the data."""

from collections import Counter
from typing import Any

from shardwise.spec.errors import InputError
from shardwise.spec.notes import Note, warning
from shardwise.spec.record import Record

Message = dict[str, Any]


class Passage(Record, frozen=True, kw_only=True):
    """A passage is a document, or a piece of a long one. All of it is learnt."""

    text: str
    place: str
    opens: bool = True
    closes: bool = True


class Conversation(Record, frozen=True, kw_only=True):
    """A conversation holds messages as chat templates take them, and says which answers are to be learnt."""

    messages: list[Message]
    learnt: frozenset[int]  # indices into `messages`
    place: str
    format: str
    tools: list[Any] | None = None
    variables: dict[str, Any] = {}  # for the template, such as `enable_thinking`


class Findings:
    """Findings count the rows that each warning concerns, and keep the place of the first."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}
        self._last: dict[tuple[str, str], str] = {}

    def add(self, code: str, text: str, place: str) -> None:
        key = code, text
        self._first.setdefault(key, place)
        if self._last.get(key) != place:
            self._counts[key] += 1
            self._last[key] = place

    def notes(self) -> tuple[Note, ...]:
        notes = []
        for (code, text), place in self._first.items():
            others = self._counts[code, text] - 1
            notes.append(warning(code, f"{place} and {others:,} more: {text}" if others else f"{place}: {text}"))
        return tuple(notes)


def check_characters(text: str, place: str) -> None:
    """Refuse half of a character, which JSON can spell and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"{place}: the text holds half of a surrogate pair", "mend or remove it") from error
