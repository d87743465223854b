"""Reads data by version 1 of the rules, so that a run which began under them resumes on the same tokens.

They drop blank lines, know no splits and only `text` and `messages`, and find an answer by replacing its content.
A change to the readers that they share with the later rules must not change what they yield.
"""

# ruff: noqa: RUF071 (`commonprefix` is used on text, not on paths)

import glob
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path
from typing import Any

from shardwise.spec.errors import InputError
from shardwise.spec.units import MiB
from shardwise.training.data import text_files
from shardwise.training.data.chat import Rendered
from shardwise.training.data.encoder import Encoder
from shardwise.training.data.finder import FoundData, find_data
from shardwise.training.data.formats import Item
from shardwise.training.data.items import Conversation, Message, Passage
from shardwise.training.data.sources import (
    SUFFIXES,
    DataSource,
    Split,
    is_saved_data_set,
    suffix_of,
)
from shardwise.training.data.tables import json_rows, typed_rows
from shardwise.training.data.template import with_fixed_date

_PLACEHOLDER = "\ue000\ue001"


def find_version_1_data(names: Sequence[str], *, split: Split = "train") -> FoundData:
    sources: list[DataSource] = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir() and not is_saved_data_set(path):
            files = [file for file in sorted(path.rglob("*")) if _is_data(file.relative_to(path)) and file.is_file()]
        else:
            matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
            files = [Path(match) for match in matches if not Path(match).is_dir()]
        sources += map(_source, files) if files else find_data([name], split=split).sources
    return FoundData(tuple(sources))


def _source(path: Path) -> DataSource:
    return DataSource(kind=SUFFIXES.get(suffix_of(path), "text"), name=str(path))


def _is_data(path: Path) -> bool:
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return (
        SUFFIXES.get(suffix_of(path), "csv") != "csv"
        and not is_hidden
        and path.stem.lower() not in ("readme", "license")
    )


class Version1Encoder(Encoder):
    """This encoder follows version 1 of the rules."""

    def _read(self, source: DataSource) -> Iterator[Item]:
        path = Path(source.name)
        if source.kind == "text" and not _starts_with_row(path):
            for passage in text_files.passages(path, _filled_lines(path, text_files.PASSAGE_CHARS)):
                is_unended = passage.closes and not passage.text.endswith("\n")
                yield passage.replace(text=passage.text + "\n") if is_unended else passage
            return
        for place, row in json_rows(path) if source.kind in ("text", "json") else typed_rows(source):
            try:
                fields = {str(key).strip().lower(): value for key, value in row.items()}
                if fields.get("messages") is not None:
                    messages = [_message(item) for item in fields["messages"]]
                    learnt = frozenset(turn for turn, each in enumerate(messages) if each["role"] == "assistant")
                    tools = fields.get("tools")
                    yield Conversation(
                        messages=messages, learnt=learnt, place=place, format="OpenAI messages", tools=tools
                    )
                elif fields["text"].strip():
                    yield Passage(text=fields["text"], place=place)
            except (AttributeError, KeyError, TypeError) as error:
                raise _changed(place) from error

    def _has_special_tokens(self, passage: Passage, ids: list[int]) -> tuple[bool, bool]:
        return False, False

    def _overlapping(self, ids: list[int], offsets: list[tuple[int, int]], start: int, end: int) -> tuple[int, int]:
        inside = [index for index, (first, last) in enumerate(offsets) if last > start and first < end]
        return (inside[0], inside[-1] + 1) if inside else (0, 0)

    def _rendered(self, conversation: Conversation) -> Iterator[Rendered]:
        text = self._text(conversation, conversation.messages)
        yield Rendered(text, [self._span(conversation, turn, text) for turn in conversation.learnt], conversation.place)

    def _span(self, conversation: Conversation, turn: int, text: str) -> tuple[int, int]:
        earlier, later = conversation.messages[:turn], conversation.messages[turn + 1 :]
        marked = [*earlier, {"role": "assistant", "content": _PLACEHOLDER}]
        before, _, after = self._text(conversation, marked + later).partition(_PLACEHOLDER)
        start = len(commonprefix([before, text]))
        end = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))
        as_last = self._text(conversation, marked).partition(_PLACEHOLDER)[2] if later else after
        closing = commonprefix([as_last, text[end:]])
        ends = [closing.index(token) + len(token) for token in self.tokenizer.all_special_tokens if token in closing]
        return start, end + min(ends, default=len(closing))

    def _text(self, conversation: Conversation, messages: list[Message]) -> str:
        tools = conversation.tools
        try:
            source = with_fixed_date(self.tokenizer.get_chat_template(tools=tools))
            return str(self.tokenizer.apply_chat_template(messages, tools=tools, chat_template=source, tokenize=False))
        except Exception as error:  # a template is a program, and may raise anything
            raise _changed(conversation.place) from error


def _changed(place: str) -> InputError:
    return InputError(f"{place}: the run did not begin with this row", "resume it with its own data and tokenizer")


def _filled_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    is_line_start = True
    for number, piece in text_files.numbered_lines(path, limit):
        if piece.strip() or not is_line_start:
            yield number, piece
        is_line_start = piece.endswith("\n")


def _starts_with_row(path: Path) -> bool:
    with suppress(ValueError, RecursionError):
        row = json.loads(next(_filled_lines(path, MiB), (0, ""))[1])
        return isinstance(row, dict) and ("text" in row or "messages" in row)
    return False


def _message(item: dict[str, Any]) -> Message:
    content = item.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    present = {key: value for key, value in item.items() if value is not None}
    return {**present, "role": item["role"].strip().lower(), "content": content}
