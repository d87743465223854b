"""Renders conversations with a chat template, and learns its habits from small probes.

A probe shows in which form the template wants its messages, what it supplies before an answer, and what ends one.
"""

import json
import re
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

from shardwise.training.data.items import Message
from shardwise.training.data.marks import DisturbedError, Located, locate
from shardwise.training.data.messages import REASONING_KEYS
from shardwise.training.data.tables import parsed_cell

# Some templates print today's date. The same file must give the same tokens on the day that a run resumes.
TEMPLATE_DATE = datetime(2025, 1, 1)

_USER: Message = {"role": "user", "content": "Question"}
_ANSWER: Message = {"role": "assistant", "content": "Answer"}
_THOUGHTFUL = {**_ANSWER, "reasoning_content": "Thought"}
_ARGUMENT = "Argument1"
_FUNCTION = {"name": "probe", "arguments": {"key": _ARGUMENT}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT: Message = {"role": "tool", "content": "Result", "tool_call_id": "call00001", "name": "probe"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Probe", "parameters": _SCHEMA}}]


class TemplateError(Exception):
    """The template raised an error of its own."""


class MessageForm(NamedTuple):
    """Templates disagree on the form of a message."""

    parts: bool = False  # content is a list of parts
    json_arguments: bool = False  # a call's arguments are JSON text, not an object
    no_empty_content: bool = False  # a call without text has no content at all


class PromptContext(NamedTuple):
    """Beside the last role, these may change a generation prompt."""

    system: str | None = None
    has_tools: bool = False
    variables: str = "{}"  # as JSON


class Endings(NamedTuple):
    """Endings say how the template closes an answer."""

    stops: frozenset[str]  # the tokens at which generation must stop
    closing: str  # what follows the text of a last answer
    after_text: str  # the stop to add to a last answer, if the template leaves that to the next turn
    after_call: str
    tool_opening: str  # what comes between a call and its result


class ChatTemplate:
    """A chat template is a tokenizer's own, with a fixed date. `end_ids` are those at which the model stops already."""

    def __init__(self, tokenizer: Any, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        added = {text: number for text, number in tokenizer.get_added_vocab().items() if text.strip()}
        self.tokens = token_pattern(added)
        self._known_stops = {text for text, number in added.items() if number in end_ids}
        self._sources = {
            has_tools: with_fixed_date(tokenizer.get_chat_template(tools=_TOOLS if has_tools else None))
            for has_tools in (False, True)
        }
        self.prompt_after = lru_cache(maxsize=64)(self._prompt_after)

    def mentions(self, name: str, *, quoted: bool = True) -> bool:
        spellings = (f"'{name}'", f'"{name}"') if quoted else (name,)
        return any(spelling in source for source in self._sources.values() for spelling in spellings)

    def is_applied_to(self, text: str) -> bool:
        """Say whether a text is a prompt that has been through this template already."""
        return bool(self.tokens.match(text.lstrip()) and self._user_header and self._user_header in text)

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
        *,
        prompt: bool = False,
        form: MessageForm | None = None,
    ) -> str:
        shaped = [_shaped(message, self.form if form is None else form) for message in messages]
        options = {"chat_template": self._sources[bool(tools)], "add_generation_prompt": prompt, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(shaped, **{**(variables or {}), **options, "tools": tools}))
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(error) from error

    def _probe(self, messages: list[Message], tools: list[Any] | None = None, **options: Any) -> Located | None:
        """Locate the texts of a probe. Return None if the template refuses it, or leaves out its last message."""
        try:
            located = locate(messages, partial(self.render, tools=tools, **options))
        except (TemplateError, DisturbedError):
            return None
        return located if any(each.slot.turn == len(messages) - 1 for each in located.printed) else None

    @cached_property
    def form(self) -> MessageForm:
        """Find the plainest form in which the template prints both texts and calls."""
        parts = not self._probe([_USER, _ANSWER], form=MessageForm())
        if parts:
            located = self._probe([_USER, _ANSWER], form=MessageForm(parts=True))
            parts = located is not None and "'type'" not in located.text
        for no_empty_content, json_arguments in product((False, True), repeat=2):
            form = MessageForm(parts, json_arguments, no_empty_content)
            located = self._probe([_USER, _CALL], _TOOLS, form=form)
            if located and str(_FUNCTION["arguments"]) not in located.text:  # which is Python's spelling, not JSON
                return form
        return MessageForm(parts)

    @cached_property
    def prints_tools(self) -> bool:
        located = self._probe([_USER], _TOOLS, prompt=True)
        return located is None or "probe" in located.text

    @cached_property
    def prints_arguments(self) -> bool:
        located = self._probe([_USER, _CALL], _TOOLS)
        return located is None or _ARGUMENT in located.text

    @cached_property
    def _user_header(self) -> str:
        """Return what opens a user's turn, if it holds a special token."""
        located = self._probe([_USER, _ANSWER, _USER])
        header = self._past_stop(_between_last_two(located)).strip() if located else ""
        return header if self.tokens.search(header) else ""

    @cached_property
    def answer_header(self) -> str:
        return self._past_stop(self.prompt_after("user", PromptContext()) or "").lstrip()

    def _past_stop(self, gap: str) -> str:
        rest = self.stop_pattern.split(gap)[-1]
        return rest if rest.strip() else gap

    @cached_property
    def result_tags(self) -> tuple[str, str] | None:
        """Return the pair of tags that the template puts around a tool's result, if it does."""
        located = self._probe([_USER, _CALL, _RESULT], _TOOLS)
        tags = re.search(rf"(<(\w+)>)\s*{_RESULT['content']}\s*(</\2>)", located.text) if located else None
        return (tags[1], tags[3]) if tags else None

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        return token_pattern(self.endings.stops)

    @cached_property
    def prints_last_reasoning(self) -> bool:
        inline = {**_ANSWER, "content": "<think>Thought</think>Answer"}
        return all(
            "Thought" in each.text for each in filter(None, map(self._probe, ([_USER, _THOUGHTFUL], [_USER, inline])))
        )

    @cached_property
    def first_prompt(self) -> str:
        located = self._probe([_USER], prompt=True)
        return located.text if located else ""

    @cached_property
    def has_generation_prompt(self) -> bool:
        unprompted = self._probe([_USER])
        return unprompted is None or unprompted.text != self.first_prompt

    def _prompt_after(self, role: str, context: PromptContext) -> str | None:
        """Return what the template supplies between the text of a message with this role and the answer to it."""
        earlier = {"assistant": [_USER, _ANSWER], "tool": [_USER, _CALL, _RESULT]}.get(role, [{**_USER, "role": role}])
        if context.system and role != "system":
            earlier = [{"role": "system", "content": context.system}, *earlier]
        probe = partial(
            self._probe, tools=_TOOLS if context.has_tools else None, variables=json.loads(context.variables)
        )
        if not (prompted := probe(earlier, prompt=True)):
            return None
        start = max(each.end for each in prompted.printed)
        answered = None if self.has_generation_prompt else probe([*earlier, _ANSWER])
        if answered and answered.text.startswith(prompted.text[:start]):
            # All that precedes an answer is then the template's own. A space goes with the next word.
            return answered.text[start : answered.printed[-1].start].rstrip(" ")
        return prompted.text[start:]

    @cached_property
    def endings(self) -> Endings:
        last, earlier = self._probe([_USER, _ANSWER]), self._probe([_USER, _ANSWER, _USER])
        closing = last.text[last.printed[-1].end :] if last else ""
        after_last = self._stop_in(closing)
        after_earlier = self._stop_in(_between_last_two(earlier)) if earlier else None
        stops = self._known_stops | set(filter(None, (after_last, after_earlier)))
        after_call, tool_opening = self._call_ending(stops)
        after_text = after_last or after_earlier or self._tokenizer.eos_token or ""
        stops |= set(filter(None, (after_text, after_call)))
        return Endings(frozenset(stops), closing, after_text, after_call or after_text, tool_opening)

    def _stop_in(self, gap: str) -> str | None:
        """Pick the token that ends an answer, among those that follow its text."""
        tokens: list[str] = self.tokens.findall(gap)
        unprompted = self._probe([_USER])
        after_user = unprompted.text[unprompted.printed[-1].end :] if unprompted else ""
        outer = [token for token in tokens if token not in self._inner_tokens]
        known = [token for token in tokens if token in self._known_stops]
        ends_any_turn = [token for token in outer if token in after_user]
        return next(iter((*known, *ends_any_turn, *outer)), None)

    @cached_property
    def _inner_tokens(self) -> set[str]:
        """Return the tokens between reasoning and answer. Stopping at one of them would cut every answer off."""
        located = self._probe([_USER, _THOUGHTFUL])
        is_printed = located and [each.slot.turn for each in located.printed].count(1) == 2
        return set(self.tokens.findall(_between_last_two(located))) if located and is_printed else set()

    def _call_ending(self, stops: set[str]) -> tuple[str | None, str]:
        """Return the token that ends a call, and what opens the result after it."""
        called, answered = self._probe([_USER, _CALL], _TOOLS), self._probe([_USER, _CALL, _RESULT], _TOOLS)
        if not (called and answered):
            return None, ""
        start = min(each.start for each in called.printed if each.slot.turn == 1)
        call, gap = called.text[start:], answered.text[start : answered.printed[-1].start]
        opening = gap[shared_length(call, gap) :]
        if known := next((token for token in self.tokens.findall(gap) if token in stops), None):
            return known, opening
        following = self.tokens.match(opening.lstrip())
        if following and following[0] not in self._inner_tokens:
            return following[0], opening
        # A call's closing tag is no stop, as another call may follow it.
        twice = {**_CALL, "tool_calls": [*_CALL["tool_calls"]] * 2}
        both = self._probe([_USER, twice], _TOOLS)
        last = next(reversed(self.tokens.findall(call)), None)
        is_repeated = both and last and both.text[start:].count(last) > call.count(last)
        return None if is_repeated else last, opening


def _between_last_two(located: Located) -> str:
    *_, last = located.printed
    before = [each for each in located.printed[:-1] if each.slot != last.slot]
    return located.text[before[-1].end : last.start] if before else ""


def token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern for any of the tokens, the longest first, as a tokenizer matches them."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


_PIECE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)


def pieces(text: str) -> Iterator[str]:
    """Yield the tags, words and other characters of a text."""
    return (match[0] for match in _PIECE.finditer(text))


def shared_length(supplied: str, text: str, start: int = 0) -> int:
    """Count how much of `supplied` the text has at `start`, in whole tags: `<think>` shares none of `</think>`."""
    if text.startswith(supplied, start):
        return len(supplied)
    length = 0
    for piece in pieces(supplied):
        if not text.startswith(piece, start + length):
            break
        length += len(piece)
    return length


def _shaped(message: Message, form: MessageForm) -> Message:
    shaped = dict(message)
    if "reasoning_content" in message:
        shaped |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
    if form.parts:
        shaped["content"] = [{"type": "text", "text": message["content"]}]
    if "tool_calls" in message:
        shaped["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _arguments(call["function"]["arguments"], form)}}
            for call in message["tool_calls"]
        ]
        if form.no_empty_content and not message["content"]:
            shaped["content"] = None
    return shaped


def _arguments(given: Any, form: MessageForm) -> Any:
    if form.json_arguments:
        return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return parsed_cell(given)


def with_fixed_date(source: str) -> str:
    """Put a `strftime_now` of our own before a template that calls it. transformers passes templates no functions."""
    if "strftime_now" not in source:
        return source
    filters = ""
    for directive in dict.fromkeys(re.findall(r"%-?[aAbBcdDefFGhHIjmMpRsSTuUVwWxXyYzZ]", source)):
        text = "0" if directive.endswith("s") else TEMPLATE_DATE.strftime(directive.replace("-", ""))
        filters += f" | replace({directive!r}, {(text.lstrip('0 ') or '0' if '-' in directive else text)!r})"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
