"""Brings the messages of OpenAI's format and of ShareGPT into the one form that chat templates take."""

import json
from typing import Any

from shardwise.spec.errors import InputError, shown
from shardwise.training.data.items import Message
from shardwise.training.data.tables import parsed_cell

SHAPE = 'write it like [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_READ_HERE = {"role", "from", "content", "value", "weight", "refusal", "function_call", "tool_calls", *REASONING_KEYS}
_WEIGHTS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def read_messages(value: Any, key: str, place: str) -> tuple[list[Message], set[int]]:
    """Return the messages, and the indices of the answers whose `weight` is not 0."""
    items = parsed_cell(value)
    if not isinstance(items, list):
        raise InputError(f"{place}: `{key}` is {shown(items)}, not a list of messages", SHAPE)
    messages, learnt = [], set()
    for index, item in enumerate(map(parsed_cell, items)):
        here = f"{place}, message {index + 1}"
        messages.append(message := _message(item, here))
        if message["role"] == "assistant" and _is_learnt(item.get("weight"), here):
            learnt.add(index)
    return messages, learnt


def read_tools(value: Any, place: str) -> list[Any] | None:
    """Return the tools as transformers takes them: each a `function` with its schema."""
    tools = parsed_cell(value)
    tools = [tools] if isinstance(tools, dict) else tools
    if not tools:
        return None
    if not (isinstance(tools, list) and all(isinstance(parsed_cell(tool), dict) for tool in tools)):
        raise InputError(f"{place}: `tools` is {shown(tools)}", "give a list of JSON schemas, one for each function")
    return [
        tool if "function" in tool or "type" in tool else {"type": "function", "function": tool}
        for tool in map(parsed_cell, tools)
    ]


def not_text(what: str, place: str) -> InputError:
    return InputError(f"{place}: it has {what}, and `train` reads only text", "remove such rows")


def _is_learnt(weight: Any, place: str) -> bool:
    if weight is not None and str(weight).lower() not in _WEIGHTS:
        raise InputError(f"{place}: `weight` is {shown(weight)}", "use 1 to learn an answer, and 0 not to")
    return weight is None or _WEIGHTS[str(weight).lower()]


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, dict) or not isinstance(speaker := item.get("role") or item.get("from"), str):
        raise InputError(f"{place}: {shown(item)} has no `role`", SHAPE)
    speaker = speaker.strip().lower()
    role = _ROLES.get(speaker, speaker)
    if item.get("audio"):
        raise not_text("`audio`", place)
    content = item["content"] if item.get("content") is not None else item.get("value")
    if item.get("refusal") and not content:
        content = item["refusal"]
    calls = parsed_cell(item.get("tool_calls") or item.get("function_call"))
    if speaker in ("function_call", "tool_call") and not calls:
        content, calls = None, parsed_cell(content)
    reasoning = next((item[key] for key in REASONING_KEYS if item.get(key)), "")
    if role == "tool" and content is not None and not (isinstance(content, str) or _are_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, thought = _joined_parts(content, place)
        reasoning = reasoning or thought
    elif content is None and (calls or reasoning):
        content = ""
    for key, text in (("content", content), ("reasoning_content", reasoning)):
        if not isinstance(text, str):
            raise InputError(f"{place}: `{key}` is {shown(text)}, not text", SHAPE)
    # A table gives every message every column, and templates test for presence.
    message = {key: value for key, value in item.items() if key not in _READ_HERE and value is not None}
    message |= {"role": role, "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _are_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _joined_parts(parts: list[Any], place: str) -> tuple[str, str]:
    """Return the text and the reasoning in a list of parts. Any other part is refused, as its answer needs it."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", "text")
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
            raise not_text(f"a part of the type {shown(kind)}", place)
        if not isinstance(text := fields.get(kind, fields.get("text")), str):
            raise InputError(
                f"{place}: the part {shown(part)} has no text", 'write it like {"type": "text", "text": "Hi"}'
            )
        (thoughts if kind in REASONING_KEYS else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _call(given: Any, place: str) -> dict[str, Any]:
    """Return a call in OpenAI's form. Its arguments stay an object or JSON text, as they came."""
    call = parsed_cell(given)
    function = parsed_cell(call.get("function", call)) if isinstance(call, dict) else None
    hint = 'write it like {"type": "function", "function": {"name": "walk", "arguments": "{\\"km\\": 3}"}}'
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
        raise InputError(f"{place}: the tool call {shown(given)} names no function", hint)
    arguments = function.get("arguments", function.get("parameters")) or {}
    if not isinstance(parsed_cell(arguments), dict):
        raise InputError(f"{place}: the arguments of {shown(name)} are not a JSON object: {shown(arguments)}", hint)
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}
