"""Renders a conversation for training: as the model would see it at inference, with no special token doubled."""

import json
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from shardwise.spec.errors import InputError, shown
from shardwise.training.data.answers import AnswerFinder
from shardwise.training.data.dropped import OTHER_TEMPLATE, displaced_turns, report_dropped
from shardwise.training.data.formats import PROMPT_COMPLETION
from shardwise.training.data.items import Conversation, Findings, Message, check_characters
from shardwise.training.data.marks import DisturbedError, Located, locate
from shardwise.training.data.messages import SHAPE
from shardwise.training.data.template import ChatTemplate, TemplateError, token_pattern

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_STAND_INS = {"developer": "system", "ipython": "tool"}  # for a template that does not know the role


class Rendered(NamedTuple):
    """This record holds the text of a conversation, and the spans of it that are learnt."""

    text: str
    spans: list[tuple[int, int]]
    place: str
    is_plain: bool = False  # no template was applied, so it begins as any text does


class ChatRenderer:
    """A chat renderer serves one tokenizer. It adds to `stops` each token that has ended a learnt answer."""

    def __init__(self, tokenizer: Any, end_ids: Collection[int], findings: Findings, stops: set[str]) -> None:
        self._findings, self._stops = findings, stops
        self._template = ChatTemplate(tokenizer, end_ids) if tokenizer.chat_template else None
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._stop_tokens = tuple(self._template.endings.stops if self._template else filter(None, [self._eos]))
        self._stop_pattern = token_pattern(self._stop_tokens)

    def render(self, conversation: Conversation) -> Rendered | None:
        """Return None for a conversation with nothing to learn, which is then among the findings."""
        conversation, template = self._prepared(conversation), self._template
        if not conversation.learnt:
            return None
        if template is None:
            rendered = self._plain(conversation)
        elif not any(
            each["role"] == "user" and template.is_applied_to(each["content"]) for each in conversation.messages
        ):
            rendered = self._templated(conversation, template)
        elif _is_one_exchange(conversation):
            rendered = self._continued(conversation, template)
        else:
            text = "left out, as a message has been through the chat template already; give all of the row as `text`"
            self._findings.add("formatted-already", text, conversation.place)
            return None
        check_characters(rendered.text, conversation.place)
        return rendered

    def _prepared(self, conversation: Conversation) -> Conversation:
        """Pass over the answers that cannot be learnt, and drop what follows the last that can."""
        place = conversation.place
        messages = [self._cleaned(message, place) for message in conversation.messages]
        if not conversation.learnt:
            self._findings.add("no-answer", "left out, as it has no answer with a `weight` of 1", place)
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            self._findings.add("empty-prompt", "a user's message is empty", place)
        learnt = set()
        for turn in conversation.learnt:
            said = _all_text(messages[turn])
            if not said.strip():
                self._findings.add("empty-answer", "an answer is empty, and is not learnt", place)
            elif stop := self._stop_pattern.search(said):
                text = f"an answer holds {shown(stop[0])}, at which the model would stop, and is not learnt"
                self._findings.add("stop-in-answer", text, place)
            else:
                learnt.add(turn)
        return conversation.replace(messages=messages[: max(learnt, default=-1) + 1], learnt=frozenset(learnt))

    def _cleaned(self, message: Message, place: str) -> Message:
        """Give a message a role that the template knows, and take off the tokens that it is about to put on."""
        role, content, template = message["role"], message["content"], self._template
        if role not in _USUAL_ROLES and template and not template.mentions(role):
            if role not in _STAND_INS:
                raise InputError(f"{place}: the chat template knows no role {shown(role)}", SHAPE)
            role = _STAND_INS[role]
        while role == "assistant" and content.rstrip().endswith(self._stop_tokens):
            content = content.rstrip()
            content = content.removesuffix(max(filter(content.endswith, self._stop_tokens), key=len))
        if role == "tool" and template and (tags := template.result_tags):
            inner = content.strip().removeprefix(tags[0]).removesuffix(tags[1])
            if content.strip() == tags[0] + inner + tags[1]:
                content = inner.strip("\n")
        return {**message, "role": role, "content": content}

    def _plain(self, conversation: Conversation) -> Rendered:
        if conversation.format != PROMPT_COMPLETION or not _is_one_exchange(conversation):
            raise InputError(
                f"{conversation.place}: {conversation.format} rows need a chat template, and the tokenizer has none",
                f"{OTHER_TEMPLATE}, such as the model's instruct variant",
            )
        prompt, completion = (message["content"] for message in conversation.messages)
        return self._joined(prompt, completion, self._eos, conversation.place)._replace(is_plain=True)

    def _continued(self, conversation: Conversation, template: ChatTemplate) -> Rendered:
        """Join a prompt that has been through the template to its completion, with one header between them."""
        prompt, completion = (message["content"] for message in conversation.messages)
        if template.first_prompt.startswith(self._bos) and not prompt.startswith(self._bos):
            prompt = self._bos + prompt
        if header := template.answer_header:
            is_closed = prompt.rstrip().endswith(self._stop_tokens)
            if is_closed or completion.startswith(header):
                prompt, completion = prompt + header, completion.removeprefix(header)
        return self._joined(prompt, completion, template.endings.after_text, conversation.place)

    def _joined(self, prompt: str, completion: str, stop: str, place: str) -> Rendered:
        self._note_stop(stop, place)
        text = prompt + completion + stop
        return Rendered(text, [(len(prompt), len(text))], place)

    def _templated(self, conversation: Conversation, template: ChatTemplate) -> Rendered:
        first, *rest = conversation.messages
        conversation = conversation.replace(
            messages=[{**first, "content": first["content"].removeprefix(self._bos)}, *rest]
        )
        located, place = _located(conversation, template), conversation.place
        if displaced := displaced_turns(located, conversation):
            text = (
                "the chat template prints the text beside tool calls (`content`) after their results, so it is left out"
            )
            self._findings.add("displaced-content", text, place)
            messages = [
                {**each, "content": ""} if turn in displaced else each
                for turn, each in enumerate(conversation.messages)
            ]
            conversation = conversation.replace(messages=messages)
            located = _located(conversation, template)
        report_dropped(conversation, located, template, self._findings)
        finder = AnswerFinder(conversation, located, template)
        answers = list(finder.answers())
        for answer in answers:
            if answer.stop is not None:
                self._note_stop(answer.stop, place)
        if (unprinted := answers[-1].unprinted).strip():
            text = f"the generation prompt ends with {shown(unprinted)}, which the template leaves out before an answer"
            self._findings.add("prompt-not-trained", f"{text}, so the model is trained without it", place)
        return Rendered(finder.text, [(answer.start, answer.end) for answer in answers], place)

    def _note_stop(self, stop: str, place: str) -> None:
        if stop:
            self._stops.add(stop)
        else:
            self._findings.add("no-stop", "the tokenizer has no end token, so the model cannot learn to stop", place)


def _located(conversation: Conversation, template: ChatTemplate) -> Located:
    render = partial(template.render, tools=conversation.tools, variables=conversation.variables)
    try:
        return locate(conversation.messages, render)
    except TemplateError as error:
        message = f"{conversation.place}: the chat template refuses it: {error}"
        raise InputError(message, f"mend the row; or {OTHER_TEMPLATE}") from error
    except DisturbedError as error:
        message = f"{conversation.place}: the chat template rewrites its text in a way that hides where the answers are"
        raise InputError(message, OTHER_TEMPLATE) from error


def _is_one_exchange(conversation: Conversation) -> bool:
    """Say whether a conversation is no more than a prompt and a completion."""
    messages = conversation.messages
    is_bare = not conversation.tools and messages[-1].keys().isdisjoint(("tool_calls", "reasoning_content"))
    return is_bare and [message["role"] for message in messages] == ["user", "assistant"]


def _all_text(answer: Message) -> str:
    calls = json.dumps(answer["tool_calls"], ensure_ascii=False, default=str) if "tool_calls" in answer else ""
    return f"{answer.get('reasoning_content', '')} {answer['content']} {calls}"
