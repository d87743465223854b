"""Recognises the format of a row by its keys, and reads it as a passage or a conversation."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise.spec.errors import InputError, shown
from shardwise.spec.units import MiB
from shardwise.training.data import text_files
from shardwise.training.data.items import Conversation, Findings, Message, Passage, check_characters
from shardwise.training.data.messages import SHAPE, read_messages, read_tools
from shardwise.training.data.sources import DataSource, suffix_of
from shardwise.training.data.tables import decoded, rows_of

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

Item = Passage | Conversation


class UnknownFormatError(InputError):
    """A row has the keys of no format."""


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
        """Yield all that a source holds. One that a folder led to is passed over if it holds no data."""
        items = self._items(source)
        try:
            first = next(items, None)
        except UnknownFormatError as error:
            if source.is_named or suffix_of(Path(source.name)) not in (".json", ".csv", ".tsv"):
                raise
            self._findings.add("no-format", f"left out, as it is of no known format; {error.hint}", source.name)
            return
        if first is not None:
            yield first
            yield from items
        elif source.is_named:
            raise InputError(f"the data {source.name} is empty: it holds no text", "fill it, or leave it out")
        else:
            self._findings.add("empty-file", "left out, as it is empty", source.name)

    def _items(self, source: DataSource) -> Iterator[Item]:
        path = Path(source.name)
        if source.kind == "text" and not self._starts_with_row(path):
            yield from text_files.passages(path, text_files.numbered_lines(path, text_files.PASSAGE_CHARS))
            return
        for place, row in rows_of(source):
            if item := self._item(row, place):
                yield item

    def _starts_with_row(self, path: Path) -> bool:
        """Say whether this is JSON Lines under another name."""
        line = next((line for _, line in text_files.numbered_lines(path, 16 * MiB) if line.strip()), "")
        try:
            self._recognised(json.loads(line), str(path))
        except (ValueError, RecursionError):
            return False
        return True

    def _recognised(self, row: Any, place: str) -> tuple[str, dict[str, Any]]:
        if not isinstance(row, dict):
            raise UnknownFormatError(f"{place}: {shown(row)} is not an object", 'write it like {"text": "..."}')
        given = {str(key).strip().lower(): value for key, value in row.items()}
        fields = {key: value for key, value in given.items() if key not in self._columns.values()}
        fields |= {key: given[name] for key, name in self._columns.items() if name in given}
        present = [name for name in self._formats if all(key in fields for key in FORMATS[name])]
        # A table that mixes formats leaves the cells of the others empty.
        filled = (name for name in present if any(fields[key] not in (None, "") for key in FORMATS[name]))
        name = next(filled, present[0] if present else None)
        absent = {key: column for key, column in self._columns.items() if column not in given}
        if needed := [column for key, column in absent.items() if any(key in keys for keys in FORMATS.values())]:
            raise UnknownFormatError(
                f"{place}: --columns names {shown(needed[0])}, and there are only {shown(list(row), 200)}",
                "write it as KEY=COLUMN, with the data's own name on the right",
            )
        if name is None:
            texts = [key for key, value in row.items() if isinstance(value, str) and key.lower() != "id"]
            example = f"prompt={texts[0]},completion={texts[-1]}" if len(texts) > 1 else f"text={(*texts, 'NAME')[0]}"
            raise UnknownFormatError(
                f"{place}: there is no {_KNOWN}, only {shown(list(row), 200)}",
                f"map the columns, as in --columns {shown(example, 200)}; a table's first row must name them",
            )
        return name, fields

    def _item(self, row: Any, place: str) -> Item | None:
        name, fields = self._recognised(row, place)
        if name == "text":
            check_characters(text := _text(fields, "text", place), place)
            return Passage(text=text, place=place) if text.strip() else None
        messages, learnt = _turns(name, fields, place)
        if not any(message["role"] == "assistant" for message in messages):
            roles = sorted({message["role"] for message in messages})
            raise InputError(f"{place}: no message has the role `assistant`, only {shown(roles)}", SHAPE)
        if fields.get("system") and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": _text(fields, "system", place)})
            learnt = {index + 1 for index in learnt}
        if not isinstance(variables := decoded(fields.get("chat_template_kwargs")) or {}, dict):
            raise InputError(f"{place}: `chat_template_kwargs` is {shown(variables)}", "it must be an object")
        if documents := decoded(fields.get("documents")):
            variables = {**variables, "documents": documents}
        return Conversation(
            messages=messages,
            learnt=frozenset(learnt),
            place=place,
            format=name,
            tools=read_tools(fields.get("tools") or fields.get("functions"), place),
            variables=variables,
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
    history = decoded(fields.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError(f"{place}: `history` is {shown(history)}", 'write it like [["question", "answer"], ...]')
    pairs = [*history, [question, _text(fields, "output", place)]]
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(_PAIR, pair, strict=True)]
    return read_messages(turns, "history", place)


_PAIR = ("user", "assistant")


def _side(fields: dict[str, Any], key: str, role: str, place: str) -> tuple[list[Message], set[int]]:
    """Read a prompt or a completion, which is either text or messages."""
    value = decoded(fields[key])
    items = [decoded(item) for item in value] if isinstance(value, list) else []
    if isinstance(fields[key], list) or (items and all(isinstance(item, dict) and "role" in item for item in items)):
        return read_messages(value, key, place)
    return [{"role": role, "content": _text(fields, key, place)}], {0}


def _text(fields: dict[str, Any], key: str, place: str) -> str:
    """Return a cell as text. A table may have typed the answer 42 as a number."""
    if isinstance(value := fields[key], bool) or not isinstance(value, str | int | float):
        raise InputError(f"{place}: `{key}` is {shown(value)}", "it must be text")
    return str(value)
