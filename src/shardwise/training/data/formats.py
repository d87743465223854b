"""Recognises the format of a row by its keys, and reads it as a passage or a conversation."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from math import isnan
from pathlib import Path
from typing import Any

from shardwise.spec.errors import InputError, shown
from shardwise.spec.units import MiB
from shardwise.training.data import text_files
from shardwise.training.data.items import Conversation, Findings, Message, Passage, check_characters
from shardwise.training.data.messages import SHAPE, not_text, read_messages, read_tools
from shardwise.training.data.sources import DataSource, suffix_of
from shardwise.training.data.tables import PlacedRows, parsed_cell, rows_of

PROMPT_COMPLETION = "prompt and completion"
# The keys that make a row one of a format, the first format that matches winning.
FORMATS = {
    "OpenAI messages": ("messages",),
    "ShareGPT": ("conversations",),
    PROMPT_COMPLETION: ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
    "text": ("text",),
}
_KNOWN = "`messages`, `conversations`, `prompt` and `completion`, `instruction` and `output`, or `text`"

_OPTIONAL_KEYS = ("input", "history", "system", "tools")
_OPTIONAL_KEYS_OF = {"Alpaca": _OPTIONAL_KEYS, "text": ()}
_MEDIA_KEYS = ("images", "videos", "audios")
_PAIR = ("user", "assistant")
_ROWS_TO_JUDGE = 100
# What people call each column. These only make a hint, since a wrong guess would train on the wrong thing.
_USUAL_NAMES = {
    "messages": ("conversation", "chat", "dialog", "dialogue", "turns"),
    "prompt": ("question", "query", "problem", "input", "q"),
    "input": ("context",),
    "completion": ("answer", "response", "output", "reply", "solution", "target", "chosen", "a"),
    "text": ("content", "body", "document", "article"),
}

Item = Passage | Conversation


class RowReader:
    """A row reader turns sources into items. `columns` maps a format's keys to the data's own column names."""

    def __init__(self, columns: Mapping[str, str], findings: Findings, *, has_template: bool) -> None:
        self._columns = {key: name.strip().lower() for key, name in columns.items()}
        self._findings = findings
        # A format that the user has named goes first, and so does text for a model that cannot render a chat.
        self._formats = sorted(
            FORMATS,
            key=lambda name: (self._columns.keys().isdisjoint(FORMATS[name]), has_template or name != "text"),
        )

    def read(self, source: DataSource) -> Iterator[Item]:
        """Yield all that a source holds."""
        items = self._items(source)
        if (first := next(items, None)) is None:
            raise InputError(f"the data {source.name} is empty: it holds no text", "fill it, or leave it out")
        yield first
        yield from items

    def why_no_data(self, source: DataSource) -> str | None:
        """Say why a file that a folder or a pattern led to is passed over, if it is. Errors wait for `read`."""
        path = Path(source.name)
        try:
            if not path.stat().st_size:
                return "it is empty"
            if source.kind == "text":
                return None if next(self._items(source), None) else "it is empty"
            if source.kind not in ("json", "csv"):
                return None
            if not (rows := list(islice(self._rows(source), _ROWS_TO_JUDGE))):
                return "it is empty"
            if suffix_of(path) in (".json", ".csv", ".tsv") and not any(self._format(row) for _, row in rows):
                return f"it has no {_KNOWN}, and no --columns maps them"
        except InputError:
            pass
        return None

    def _items(self, source: DataSource) -> Iterator[Item]:
        path = Path(source.name)
        if source.kind == "text" and not self._starts_with_row(path):
            yield from text_files.passages(path, text_files.numbered_lines(path, text_files.PASSAGE_CHARS))
            return
        unseen, row = set(self._columns.values()), None
        for place, row in self._rows(source):
            if item := self._item(row, place, spells_lists=source.kind == "csv"):
                yield item
            if unseen:
                unseen -= _lowered(row).keys()
        if unseen and row:
            raise _no_column(source.name, min(unseen), row)

    def _rows(self, source: DataSource) -> PlacedRows:
        """Yield a source's rows, also those of a list under one key, as in `{"data": [...]}`."""
        for place, row in rows_of(source):
            cells = row.values() if isinstance(row, dict) else ()
            lists = [each for each in cells if isinstance(each, list) and each and self._format(each[0])]
            if len(lists) == 1 and not self._format(row):
                yield from ((f"{place}, row {number}", each) for number, each in enumerate(lists[0], 1))
            else:
                yield place, row

    def _starts_with_row(self, path: Path) -> bool:
        """Say whether this is JSON Lines under another name."""
        line = next((line for _, line in text_files.numbered_lines(path, 16 * MiB) if line.strip()), "")
        try:
            return self._format(json.loads(line)) is not None
        except (ValueError, RecursionError):
            return False

    def _fields(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the cells of a lowered row under the keys of the formats."""
        if not self._columns:
            return given
        unmapped = {key: value for key, value in given.items() if key not in (*self._columns, *self._columns.values())}
        return unmapped | {key: given[name] for key, name in self._columns.items() if name in given}

    def _format(self, row: Any) -> str | None:
        return self._format_of(self._fields(_lowered(row))) if isinstance(row, dict) else None

    def _format_of(self, fields: dict[str, Any]) -> str | None:
        present = [name for name in self._formats if all(key in fields for key in FORMATS[name])]
        # A table that mixes formats leaves the cells of the others empty.
        filled = (name for name in present if any(fields[key] not in (None, "") for key in FORMATS[name]))
        return next(filled, present[0] if present else None)

    def _checked(self, row: Any, place: str) -> tuple[str, dict[str, Any]]:
        """Return a row's format and fields."""
        if not isinstance(row, dict):
            raise InputError(f"{place}: {shown(row)} is not an object", 'write it like {"text": "..."}')
        given = _lowered(row)
        for key, column in self._columns.items():
            if key not in _OPTIONAL_KEYS and column not in given:
                raise _no_column(place, column, row)
        fields = self._fields(given)
        if (name := self._format_of(fields)) is None:
            raise InputError(f"{place}: there is no {_KNOWN}, only {shown(list(row), 200)}", _columns_hint(row))
        used = {*FORMATS[name], *_OPTIONAL_KEYS_OF.get(name, ("system", "tools"))}
        if unused := sorted(self._columns.keys() - used):
            raise InputError(
                f"{place}: --columns maps `{unused[0]}`, which {name} rows do not have",
                "map `prompt` and `completion`; or `instruction`, `input` and `output`; or `messages`; or `text`",
            )
        return name, fields

    def _item(self, row: Any, place: str, *, spells_lists: bool) -> Item | None:
        name, fields = self._checked(row, place)
        if name == "text":
            check_characters(text := _text(fields, "text", place), place)
            return Passage(text=text, place=place) if text.strip() else None
        if media := next((key for key in _MEDIA_KEYS if parsed_cell(fields.get(key))), None):
            raise not_text(f"`{media}`", place)
        if spells_lists and name == PROMPT_COMPLETION:
            fields |= {key: cell for key in FORMATS[name] if _are_messages(cell := parsed_cell(fields[key]))}
        messages, learnt = _turns(name, fields, place)
        if not any(message["role"] == "assistant" for message in messages):
            roles = sorted({message["role"] for message in messages})
            raise InputError(f"{place}: no message has the role `assistant`, only {shown(roles)}", SHAPE)
        if fields.get("system") and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": _text(fields, "system", place)})
            learnt = {index + 1 for index in learnt}
        elif fields.get("system") and fields["system"] != messages[0]["content"]:
            self._findings.add("two-systems", "the `system` column is left out, as the messages have their own", place)
        if not isinstance(variables := parsed_cell(fields.get("chat_template_kwargs")) or {}, dict):
            raise InputError(f"{place}: `chat_template_kwargs` is {shown(variables)}", "it must be an object")
        if documents := parsed_cell(fields.get("documents")):
            variables = {**variables, "documents": documents}
        return Conversation(
            messages=messages,
            learnt=frozenset(learnt),
            place=place,
            format=name,
            tools=read_tools(fields.get("tools") or fields.get("functions"), place),
            variables=variables,
        )


def _lowered(row: dict[Any, Any]) -> dict[str, Any]:
    """Return a row with its keys in lower case. pandas writes NaN for a missing cell."""
    return {
        str(key).strip().lower(): None if isinstance(cell, float) and isnan(cell) else cell for key, cell in row.items()
    }


def _no_column(place: str, column: str, row: dict[Any, Any]) -> InputError:
    return InputError(
        f"{place}: --columns names {shown(column)}, and there are only {shown(list(row), 200)}",
        "write it as KEY=COLUMN, with the data's own name on the right",
    )


def _columns_hint(row: dict[Any, Any]) -> str:
    cells = _lowered(row)
    if "role" in cells or "from" in cells:
        return 'this is one message: put those of a conversation in one row, as {"messages": [...]}'
    guesses = {key: name for key, names in _USUAL_NAMES.items() for name in reversed(names) if name in cells}
    if isinstance(parsed_cell(cells.get(guesses.get("messages", ""))), list):
        pairs = {"messages": guesses["messages"]}
    elif "completion" in guesses and "instruction" in cells:
        pairs = {"input": guesses.get("input", ""), "output": guesses["completion"]}
    elif "completion" in guesses and ("prompt" in guesses or "prompt" in cells):
        pairs = {key: guesses[key] for key in ("prompt", "completion") if key in guesses}
    else:
        pairs = {"text": guesses["text"]} if "text" in guesses else {"prompt": "NAME", "completion": "NAME"}
    example = ",".join(f"{key}={name}" for key, name in pairs.items() if name)
    return f"map the columns, as in --columns {example}; a table's first row must name them"


def _are_messages(cell: Any) -> bool:
    roles = ("system", "developer", "user", "assistant", "tool")
    return (
        isinstance(cell, list)
        and bool(cell)
        and all(isinstance(each, dict) and each.get("role") in roles for each in cell)
    )


def _turns(name: str, fields: dict[str, Any], place: str) -> tuple[list[Message], set[int]]:
    if name == PROMPT_COMPLETION:
        prompt, _ = _side(fields, "prompt", "user", place)
        completion, learnt = _side(fields, "completion", "assistant", place)
        return prompt + completion, {len(prompt) + index for index in learnt}
    if name != "Alpaca":
        return read_messages(fields[FORMATS[name][0]], FORMATS[name][0], place)
    question = _text(fields, "instruction", place)
    if fields.get("input") not in (None, "") and (context := _text(fields, "input", place)).strip():
        question = f"{question}\n\n{context}"
    history = parsed_cell(fields.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError(f"{place}: `history` is {shown(history)}", 'write it like [["question", "answer"], ...]')
    pairs = [*history, [question, _text(fields, "output", place)]]
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(_PAIR, pair, strict=True)]
    return read_messages(turns, "history", place)


def _side(fields: dict[str, Any], key: str, role: str, place: str) -> tuple[list[Message], set[int]]:
    """Read a prompt or a completion, which is either text or messages."""
    if isinstance(fields[key], list):
        return read_messages(fields[key], key, place)
    return [{"role": role, "content": _text(fields, key, place)}], {0}


def _text(fields: dict[str, Any], key: str, place: str) -> str:
    """Return a cell as text. A table may have typed the answer 42 as a number."""
    if isinstance(value := fields[key], bool) or not isinstance(value, str | int | float):
        raise InputError(f"{place}: `{key}` is {shown(value)}", "it must be text")
    return str(value)
