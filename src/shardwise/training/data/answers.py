"""Finds the spans of a rendered conversation that are learnt.

A token is learnt exactly when the model would have to generate it: from the end of the generation prompt through the
token that stops it. Nothing that the template, a user or a tool supplies is learnt, wherever the template prints it.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from shardwise.training.data.items import Conversation
from shardwise.training.data.marks import Located, TextSlot
from shardwise.training.data.template import ChatTemplate, PromptContext, TemplateError, pieces, shared_length


class LearntAnswer(NamedTuple):
    """This record says where the model's part of a turn lies."""

    start: int
    end: int
    stop: str | None  # the token that ends it; empty if the tokenizer has none, and None if the template prints none
    unprinted: str  # the end of the generation prompt that the text lacks


class TextRun(NamedTuple):
    """A run is the stretch of output from one message's first text to its last, with no other message's between."""

    turn: int
    start: int
    end: int
    ends_in_call: bool


def text_runs(located: Located) -> list[TextRun]:
    seen: set[TextSlot] = set()
    printed = []
    for each in located.printed:
        # A template may repeat a function's name in the header of its result.
        if each.slot.field != "tool_calls" or each.slot not in seen:
            seen.add(each.slot)
            printed.append(each)
    groups = ((turn, list(group)) for turn, group in groupby(printed, key=lambda each: each.slot.turn))
    return [
        TextRun(turn, texts[0].start, texts[-1].end, texts[-1].slot.field == "tool_calls") for turn, texts in groups
    ]


class AnswerFinder:
    """An answer finder goes through one conversation. `text` gains a stop if the template prints none at its end."""

    def __init__(self, conversation: Conversation, located: Located, template: ChatTemplate) -> None:
        self.text = located.text
        self._conversation, self._template, self._runs = conversation, template, text_runs(located)
        first = conversation.messages[0]
        self._context = PromptContext(
            system=first["content"] if first["role"] == "system" else None,
            has_tools=bool(conversation.tools),
            variables=json.dumps(conversation.variables, default=str),
        )
        self._keeps_history = True  # until a prompt proves not to be the start of the whole

    def answers(self) -> Iterator[LearntAnswer]:
        runs, endings = self._runs, self._template.endings
        for index, run in enumerate(runs):
            if run.turn not in self._conversation.learnt:
                continue
            is_last = index + 1 == len(runs)
            start, unprinted = self._start(runs[index - 1], run) if index else (run.start, "")
            # A probe misses a prompt that depends on the turn's number, or on what the user wrote.
            is_doubtful = unprinted or (is_last and self.text[start : run.start].strip())
            if is_doubtful and (length := self._prompt_length(run, is_last)):
                start, unprinted = length, ""
            end, stop = self._end(run, len(self.text) if is_last else runs[index + 1].start)
            if stop is None and is_last:
                stop = endings.after_call if run.ends_in_call else endings.after_text
                self.text += stop
                end = len(self.text)
            yield LearntAnswer(start, end, stop, unprinted)

    def _prompt_length(self, run: TextRun, is_last: bool) -> int:
        """Return the length of the turn's real prompt if the text begins with it, and otherwise 0."""
        conversation = self._conversation
        if not (self._template.has_generation_prompt and (self._keeps_history or is_last)):
            return 0
        try:
            earlier = conversation.messages[: run.turn]
            prompt = self._template.render(earlier, conversation.tools, conversation.variables, prompt=True)
        except TemplateError:
            return 0
        self._keeps_history = self.text.startswith(prompt)
        return len(prompt) if self._keeps_history else 0

    def _start(self, before: TextRun, run: TextRun) -> tuple[int, str]:
        """Return where the generation prompt ends, and the part of it that the text lacks."""
        supplied, text, stops = self._supplied(before, run), self.text, self._template.stop_pattern
        if not supplied:
            return run.start, ""
        start, longest, first = run.start, 0, next(pieces(supplied))
        position = text.find(first, before.end, run.start + len(first))
        while position >= 0:
            length = shared_length(supplied, text, position)
            # Past a stop lies another turn: this was the header of one with no text.
            if length > longest and not stops.search(text, position + length, max(position + length, run.start)):
                start, longest = position + length, length
            position = text.find(first, position + 1, run.start)
        return start, supplied[longest:]

    def _supplied(self, before: TextRun, run: TextRun) -> str:
        """Return what the template supplies ahead of an answer, from where that can be relied on."""
        messages, template = self._conversation.messages, self._template
        previous = messages[run.turn - 1]
        is_unmarked = previous["role"] != "assistant" and not previous["content"].strip()
        role = (previous if is_unmarked else messages[before.turn])["role"]
        supplied = template.prompt_after(role, self._context) or ""
        if token := template.tokens.search(supplied):  # what precedes it may quote a call's id
            supplied = supplied[token.start() :]
        if role == "assistant" and (stop := template.stop_pattern.match(supplied)) and supplied[stop.end() :].strip():
            supplied = supplied[stop.end() :]  # that answer may have ended with another
        return supplied.lstrip()

    def _end(self, run: TextRun, bound: int) -> tuple[int, str | None]:
        """Return where an answer ends, and the token that stops it if there is one."""
        text, endings = self.text, self._template.endings
        if stop := self._template.stop_pattern.search(text, run.end, bound):
            return stop.end(), stop[0]
        if not run.ends_in_call:
            return min(run.end + shared_length(endings.closing, text, run.end), bound), None
        opening = text.rfind(next(pieces(endings.tool_opening.strip() or "\n")), run.end, bound)
        return bound if opening < 0 else opening, None
