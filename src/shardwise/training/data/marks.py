"""Finds where a chat template prints each text of a conversation.

Searching the output would mistake a user's words for the template's own. So the conversation is rendered a second time
with an invisible mark at both ends of each text, and the marks are then taken out again.
"""

# ruff: noqa: RUF071 (`commonprefix` is used on text, not on paths)

import re
from collections.abc import Callable
from contextlib import suppress
from os.path import commonprefix
from typing import Literal, NamedTuple

from shardwise.training.data.items import Message

Field = Literal["content", "reasoning_content", "tool_calls"]

# Unicode reserves these two for a program's own use. JSON and Python's `repr` may escape them.
_MARK = re.compile(r"(?:\ufdd0|\\ufdd0)(\d+)(?:\ufdd1|\\ufdd1)")
# Marks go inside white space and tags, which templates trim and test for.
_LEADING = re.compile(r"(?:\s|</?\w+>)*")
_TRAILING_REVERSED = re.compile(r"(?:\s|>\w+/?<)*")
_MARKED_IF_BLANK = ("user", "tool")


class TextSlot(NamedTuple):
    """A slot is one text of a message: its content, its reasoning, or the name of a function that it calls."""

    number: int
    turn: int
    field: Field
    before: str  # the tags that precede its first mark
    core: str
    after: str


class Printed(NamedTuple):
    """This record says where a slot's text lies in the output."""

    start: int
    end: int
    slot: TextSlot
    is_whole: bool  # otherwise the template cut off one of its ends


class Located(NamedTuple):
    """This record holds a template's output, what it printed in the order of the text, and what it left out."""

    text: str
    printed: list[Printed]
    dropped: list[TextSlot]


class DisturbedError(Exception):
    """The template reacts to the marks, so its output cannot be followed."""


def locate(messages: list[Message], render: Callable[[list[Message]], str]) -> Located:
    text = render(messages)
    if any(message["role"] in _MARKED_IF_BLANK and not message["content"].strip() for message in messages):
        with suppress(DisturbedError):  # a mark makes a blank text true in a template's `if`
            return _located(messages, render, text, _MARKED_IF_BLANK)
    return _located(messages, render, text, ())


def _located(
    messages: list[Message], render: Callable[[list[Message]], str], text: str, even_blank: tuple[str, ...]
) -> Located:
    slots: list[TextSlot] = []
    marked = [_marked(each, turn, slots, even_blank=each["role"] in even_blank) for turn, each in enumerate(messages)]
    pieces = _MARK.split(render(marked))
    position, marks = 0, []
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(piece)
        marks.append((position, int(number)))
    if any(number >= 2 * len(slots) for _, number in marks):
        raise DisturbedError
    seen = {number // 2 for _, number in marks}
    if (unmarked := "".join(pieces[::2])) != text:
        marks = _realigned(marks, unmarked, text, lambda number: messages[slots[number // 2].turn]["role"] == "system")
    dropped = [slot for index, slot in enumerate(slots) if index not in seen]
    return Located(text, _paired(marks, slots, text), dropped)


def _marked(message: Message, turn: int, slots: list[TextSlot], *, even_blank: bool) -> Message:
    def mark(text: str, field: Field) -> str:
        if not (text.strip() or even_blank):
            return text
        start = _LEADING.match(text).end()  # type: ignore[union-attr]
        end = len(text) - _TRAILING_REVERSED.match(text[::-1]).end()  # type: ignore[union-attr]
        if start >= end:
            start = len(text) - len(text.lstrip())
            end = start + len(text.strip())
        number = 2 * len(slots)
        slots.append(TextSlot(len(slots), turn, field, text[:start].lstrip(), text[start:end], text[end:].rstrip()))
        return f"{text[:start]}\ufdd0{number}\ufdd1{text[start:end]}\ufdd0{number + 1}\ufdd1{text[end:]}"

    marked = {**message, "content": mark(message["content"], "content")}
    if "reasoning_content" in message:
        marked["reasoning_content"] = mark(message["reasoning_content"], "reasoning_content")
    if "tool_calls" in message:
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": mark(call["function"]["name"], "tool_calls")}}
            for call in message["tool_calls"]
        ]
    return marked


def _realigned(
    marks: list[tuple[int, int]], unmarked: str, text: str, is_spare: Callable[[int], bool]
) -> list[tuple[int, int]]:
    """Carry marks past the one stretch that came out otherwise, as when a template edits the system prompt."""
    head = len(commonprefix([unmarked, text]))
    tail = len(unmarked) - len(commonprefix([unmarked[head:][::-1], text[head:][::-1]]))
    if any(head < position < tail and not is_spare(number) for position, number in marks):
        raise DisturbedError
    shift = len(text) - len(unmarked)
    return [(min(position, head) if position < tail else position + shift, number) for position, number in marks]


def _paired(marks: list[tuple[int, int]], slots: list[TextSlot], text: str) -> list[Printed]:
    printed, index = [], 0
    while index < len(marks):
        start, number = marks[index]
        is_whole = number % 2 == 0 and index + 1 < len(marks) and marks[index + 1][1] == number + 1
        index += 2 if is_whole else 1
        end, slot = marks[index - 1][0], slots[number // 2]
        if text.endswith(slot.before, 0, start):
            start -= len(slot.before)
        if text.startswith(slot.after, end):
            end += len(slot.after)
        printed.append(Printed(start, end, slot, is_whole))
    return printed
