"""Decides which characters of a rendered conversation are learnt.

A token is learnt exactly when the model would have to generate it: from the end of the generation prompt through the
token that stops it. Nothing that the template, a user or a tool supplies is learnt, wherever the template prints it.
"""

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from shardwise.spec.errors import InputError, shown
from shardwise.training.data.formats import PROMPT_COMPLETION
from shardwise.training.data.items import Conversation, Findings, Message, check_characters
from shardwise.training.data.marks import DisturbedError, Located, Printed, TextSlot, locate
from shardwise.training.data.messages import SHAPE
from shardwise.training.data.template import (
    ChatTemplate,
    PromptContext,
    TemplateError,
    pieces,
    shared_length,
    token_pattern,
)

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_OTHER_TEMPLATE = "--tokenizer takes the template from another folder or Hub id"
_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|(\w+)")


class Rendered(NamedTuple):
    """This record holds the text of a conversation, and the spans of it that are learnt."""

    text: str
    spans: list[tuple[int, int]]
    place: str


class ChatRenderer:
    """A chat renderer applies the rule. It adds to `stops` each token that has ended a learnt answer."""

    def __init__(
        self, tokenizer: Any, end_ids: Collection[int], findings: Findings, stops: set[str], *, adds_bos: bool
    ) -> None:
        self._findings, self._stops, self._adds_bos = findings, stops, adds_bos
        self._template = ChatTemplate(tokenizer, end_ids) if tokenizer.chat_template else None
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._stop_tokens = tuple(self._template.endings.stops if self._template else filter(None, [self._eos]))
        self._stop_pattern = token_pattern(self._stop_tokens)

    def render(self, conversation: Conversation) -> Rendered | None:
        """Return None for a conversation with nothing to learn, which is then among the findings."""
        conversation = self._prepared(conversation)
        if not conversation.learnt:
            return None
        if self._is_formatted(conversation):
            rendered = self._continued(conversation)
        elif self._template is None:
            raise InputError(
                f"{conversation.place}: {conversation.format} rows need a chat template, and the tokenizer has none",
                f"{_OTHER_TEMPLATE}, such as the model's instruct variant",
            )
        else:
            rendered = self._templated(conversation, self._template)
        check_characters(rendered.text, conversation.place)
        return rendered

    def _prepared(self, conversation: Conversation) -> Conversation:
        """Take out the special tokens that the template is about to add, and pass over empty answers."""
        messages: list[Message] = []
        place = conversation.place
        for message in conversation.messages:
            role, content = message["role"], message["content"]
            if role not in _USUAL_ROLES and self._template and not self._template.knows_role(role):
                if role not in ("developer", "ipython"):
                    raise InputError(f"{place}: the chat template knows no role {shown(role)}", SHAPE)
                role = "system" if role == "developer" else "tool"
            while role == "assistant" and content.rstrip().endswith(self._stop_tokens):
                content = content.rstrip()
                content = content.removesuffix(max(filter(content.endswith, self._stop_tokens), key=len))
            content = content if messages else content.removeprefix(self._bos)
            messages.append({**message, "role": role, "content": content})
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            self._findings.add("empty-prompt", "a user's message is empty", place)
        learnt = frozenset(turn for turn in conversation.learnt if _says_something(messages[turn]))
        if learnt != conversation.learnt:
            self._findings.add("empty-answer", "an answer is empty, and is not learnt", place)
        elif not learnt:
            self._findings.add("no-answer", "left out, as it has no answer with a `weight` of 1", place)
        return conversation.replace(messages=messages, learnt=learnt)

    def _is_formatted(self, conversation: Conversation) -> bool:
        """Say whether a prompt goes to the model as it is: there is no template, or one has been applied already."""
        if conversation.format != PROMPT_COMPLETION or len(conversation.messages) != 2:
            return False
        if self._template is None:
            return True
        prompt = conversation.messages[0]["content"]
        first = self._template.tokens.match(prompt)
        supplied = (self._template.prompt_after("user", PromptContext()) or "").strip()
        is_opened = first and first[0] in self._template.first_prompt.partition("Question")[0]
        return bool(is_opened or (supplied and prompt.rstrip().endswith(supplied)))

    def _continued(self, conversation: Conversation) -> Rendered:
        prompt, completion = (message["content"] for message in conversation.messages)
        template = self._template
        if template.first_prompt.startswith(self._bos) if template else self._adds_bos:
            prompt = self._bos + prompt
        stop = template.endings.after_text if template else self._eos
        self._note_stop(stop, conversation.place)
        text = prompt + completion + stop
        return Rendered(text, [(len(prompt), len(text))], conversation.place)

    def _templated(self, conversation: Conversation, template: ChatTemplate) -> Rendered:
        messages, place = conversation.messages, conversation.place
        try:
            located = locate(
                messages, partial(template.render, tools=conversation.tools, variables=conversation.variables)
            )
        except TemplateError as error:
            raise InputError(
                f"{place}: the chat template refuses it: {error}", f"mend the row; or {_OTHER_TEMPLATE}"
            ) from error
        except DisturbedError as error:
            message = f"{place}: the chat template rewrites its text in a way that hides where the answers are"
            raise InputError(message, _OTHER_TEMPLATE) from error
        self._report_dropped(conversation, located, template)
        text, spans = located.text, []
        context = PromptContext(
            messages[0]["content"] if messages[0]["role"] == "system" else None,
            bool(conversation.tools),
            json.dumps(conversation.variables),
        )
        runs = list(_runs(located, messages))
        for index, run in enumerate(runs):
            if run.turn not in conversation.learnt:
                continue
            start, missing = run.start, ""
            if index:
                before = runs[index - 1]
                start, missing = self._start(
                    text, before, run, template.prompt_after(messages[before.turn]["role"], context)
                )
            is_last = index + 1 == len(runs)
            end, stop = self._end(text, run, len(text) if is_last else runs[index + 1].start, template)
            if stop is None and is_last:
                stop = template.endings.after_call if run.ends_in_call else template.endings.after_text
                text, end = text + stop, len(text) + len(stop)
            if stop is not None:
                self._note_stop(stop, place)
            if missing.strip() and is_last:
                fault = f"the generation prompt ends with {shown(missing)}, and the template leaves that out"
                self._findings.add("prompt-not-trained", f"{fault} before this answer, so it is not trained on", place)
            spans.append((start, end))
        return Rendered(text, spans, place)

    def _start(self, text: str, before: "_TextRun", run: "_TextRun", supplied: str | None) -> tuple[int, str]:
        """Return where the generation prompt ends, and the part of it that the text lacks."""
        assert self._template
        if supplied is None:
            return run.start, ""
        # What precedes the first special token may quote an id, and an answer has been closed already.
        token = self._template.tokens.search(supplied)
        supplied = supplied[token.start() :] if token else supplied.lstrip()
        if before.is_answer and (stop := self._stop_pattern.match(supplied)) and supplied[stop.end() :].strip():
            supplied = supplied[stop.end() :].lstrip()
        if not supplied:
            return run.start, ""
        best, first = (0, run.start), next(pieces(supplied))
        position = text.find(first, before.end, run.start + len(first))
        while position >= 0:
            end = position + shared_length(supplied, text, position)
            # Past a stop lies another turn: this was the header of one with no text.
            if end - position > best[0] and not self._stop_pattern.search(text, end, max(end, run.start)):
                best = end - position, end
            position = text.find(first, position + 1, run.start)
        return best[1], supplied[best[0] :]

    def _end(self, text: str, run: "_TextRun", bound: int, template: ChatTemplate) -> tuple[int, str | None]:
        """Return where an answer ends, and the token that stops it if there is one."""
        if stop := self._stop_pattern.search(text, run.end, bound):
            return stop.end(), stop[0]
        endings = template.endings
        if not run.ends_in_call:
            return min(run.end + shared_length(endings.closing, text, run.end), bound), None
        opening = text.rfind(next(pieces(endings.tool_opening.strip() or "\n")), run.end, bound)
        return bound if opening < 0 else opening, None

    def _note_stop(self, stop: str, place: str) -> None:
        if stop:
            self._stops.add(stop)
        else:
            self._findings.add("no-stop", "the tokenizer has no end token, so the model cannot learn to stop", place)

    def _report_dropped(self, conversation: Conversation, located: Located, template: ChatTemplate) -> None:
        place = conversation.place
        if conversation.tools and not template.prints_tools:
            self._findings.add("dropped-tools", f"the chat template drops `tools`; {_OTHER_TEMPLATE}", place)
        printed = {each.slot.turn for each in located.printed}
        last = max(conversation.learnt)
        for slot in (*located.dropped, *(each.slot for each in located.printed if _is_cut(each, located.text))):
            message = conversation.messages[slot.turn]
            if message["role"] != "assistant":
                if slot.turn not in printed:
                    self._findings.add(
                        "dropped-message", f"the chat template drops `{message['role']}` messages", place
                    )
            elif slot.turn in conversation.learnt:
                part = _part_name(slot, message)
                if slot.turn not in printed:
                    raise InputError(
                        f"{place}, message {slot.turn + 1}: the chat template drops {part}, and so the whole answer",
                        f"remove such rows, or give the answer a `weight` of 0; or {_OTHER_TEMPLATE}",
                    )
                if "reasoning" in part and slot.turn < last and template.prints_last_reasoning:
                    text = f"the chat template drops {part} of earlier answers; --split-turns learns it too"
                else:
                    text = f"the chat template drops {part}, so that is not learnt; {_OTHER_TEMPLATE}"
                self._findings.add(f"dropped-{slot.field.replace('_', '-')}", text, place)


class _TextRun(NamedTuple):
    """A run is the stretch of output from one message's first text to its last, with no other message's between."""

    turn: int
    start: int
    end: int
    is_answer: bool
    ends_in_call: bool


def _runs(located: Located, messages: list[Message]) -> Iterator[_TextRun]:
    seen: set[int] = set()
    printed = []
    for each in located.printed:
        # A template may repeat a function's name in the header of its result.
        if each.slot.field != "tool_calls" or id(each.slot) not in seen:
            seen.add(id(each.slot))
            printed.append(each)
    for turn, group in groupby(printed, key=lambda each: each.slot.turn):
        texts = list(group)
        is_answer = messages[turn]["role"] == "assistant"
        yield _TextRun(turn, texts[0].start, texts[-1].end, is_answer, texts[-1].slot.field == "tool_calls")


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or message.get("reasoning_content", "").strip())


def _is_cut(printed: Printed, text: str) -> bool:
    """Say whether some words of a text are missing from where it is printed."""
    if not printed.is_whole:
        return True
    output = text[printed.start : printed.end]
    if printed.slot.core in output:
        return False
    return len(output) < len(printed.slot.core) and not set(_TAG_OR_WORD.findall(printed.slot.core)) <= {
        "",
        *_TAG_OR_WORD.findall(output),
    }


def _part_name(slot: TextSlot, message: Message) -> str:
    if slot.field == "tool_calls":
        return "tool calls (`tool_calls`)"
    if slot.field == "reasoning_content":
        return "the reasoning (`reasoning_content`)"
    if "think" in slot.before or "</think>" in slot.core or "<|channel>" in slot.core:
        return "the reasoning (`<think>`)"
    return "the text beside tool calls (`content`)" if "tool_calls" in message else "some of the text (`content`)"
