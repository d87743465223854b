"""Renders a conversation with the model's chat template, and finds which of its tokens are the answers."""

# ruff: noqa: RUF071 (`commonprefix` is used on text, not on paths)

from datetime import datetime
from os.path import commonprefix
from typing import Any

from shardwise.spec.errors import InputError, shown
from shardwise.training.data.sources import Conversation, check_characters

# Stands in for an answer, to show where the template puts it. Private-use characters match no real text.
_MARK = "\ue000\ue001"
# Some templates print today's date. The same file must give the same tokens on the day that a run resumes.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_SHAPE = 'write it like [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'

Message = dict[str, Any]


def encode_conversation(tokenizer: Any, conversation: Conversation) -> tuple[list[int], list[bool]]:
    """Token ids, and for each whether it is part of an answer or of the mark that ends one."""
    messages = _checked(conversation)
    text = _render(tokenizer, conversation, messages)
    check_characters(text, conversation.place)
    spans = [
        _answer_span(tokenizer, conversation, messages, turn, text)
        for turn, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    if tokenizer.is_fast:
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, extents = encoded["input_ids"], encoded["offset_mapping"]
    else:  # no character offsets: count in tokens
        ids = tokenizer.encode(text, add_special_tokens=False)
        extents = [(index, index + 1) for index in range(len(ids))]
        spans = [(_length(tokenizer, text[:start].rstrip(" ")), _length(tokenizer, text[:end])) for start, end in spans]
    return ids, [any(last > start and first < end for start, end in spans) for first, last in extents]


def _length(tokenizer: Any, text: str) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False))


def _answer_span(
    tokenizer: Any, conversation: Conversation, messages: list[Message], turn: int, text: str
) -> tuple[int, int]:
    """What changes in `text` when one answer does, and then the template's end of turn.

    Comparing with a render of the earlier turns alone would go wrong with templates that rewrite their history.
    """
    marked = [*messages[:turn], {"role": "assistant", "content": _MARK}]
    before, found, after = _render(tokenizer, conversation, marked + messages[turn + 1 :]).partition(_MARK)
    if not found:
        raise InputError(
            f"{conversation.place}: the chat template leaves out message {turn + 1}, an answer",
            "give the tokenizer a template that prints the assistant's messages, or use `text`",
        )
    start = len(commonprefix([before, text]))
    end = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))
    as_last = after if turn + 1 == len(messages) else _render(tokenizer, conversation, marked).partition(_MARK)[2]
    closing = commonprefix([as_last, text[end:]])
    # Generation stops at the first special token, so what follows it is not the model's to learn.
    ends = [closing.index(token) + len(token) for token in tokenizer.all_special_tokens if token in closing]
    return start, end + min(ends, default=len(closing))


def _render(tokenizer: Any, conversation: Conversation, messages: list[Message]) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{conversation.place}: `messages` need a chat template, and this model's tokenizer has none",
            "train the instruct variant of the model, or write the conversations out as `text`",
        )
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, tools=conversation.tools, tokenize=False, strftime_now=_TEMPLATE_DATE.strftime
            )
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{conversation.place}: the chat template refuses it: {error}", _SHAPE) from error


def _checked(conversation: Conversation) -> list[Message]:
    place = conversation.place
    if not isinstance(conversation.messages, list):
        raise InputError(f"{place}: `messages` is {shown(conversation.messages)}, not a list", _SHAPE)
    messages = [_message(item, f"{place}, message {number}") for number, item in enumerate(conversation.messages, 1)]
    if not any(message["role"] == "assistant" for message in messages):
        roles = sorted({message["role"] for message in messages})
        raise InputError(f"{place}: no message has the role `assistant`, only {shown(roles)}", _SHAPE)
    return messages


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise InputError(f"{place}: {shown(item)} has no `role`", _SHAPE)
    content = item.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and item.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise InputError(f"{place}: `content` is {shown(content)}, not text", _SHAPE)
    # A table gives every message every column, and templates test for presence.
    present = {key: value for key, value in item.items() if value is not None}
    return {**present, "role": item["role"].strip().lower(), "content": content}
