"""The rule for chats, on the real templates that the `trl` package ships.

The reference is what happens at inference: transformers renders the prompt, and the model writes on until an end id.
"""

import json
import re
from collections import Counter
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest

from shardwise import InputError
from shardwise.training.data.template import TEMPLATE_DATE
from tests.training.chats import answer, byte_tokenizer, call, corpus_of, spelt_out, user, write_rows

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates" if find_spec("trl") else None
# Those named `_training` are trl's own rewrites, which no model is published with.
TEMPLATES = [path for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.name] if FOLDER else []
# Where the models of these templates stop. A base model knows only the first, and the rest must be found.
END_MARKS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>"),
    *("<|call|>", "<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|eot|>", "</assistant>", "<end_of_utterance>"),
    "<|content_model_end_sampling|>",
)
OWN_END_MARKS = {"glm": ("<|user|>", "<|observation|>"), "phi": ("<|end|>",)}

SCHEMA = {"type": "object", "properties": {"km": {"type": "integer", "description": "How far"}}, "required": ["km"]}
TOOLS = [{"type": "function", "function": {"name": "walk", "description": "Qtool", "parameters": SCHEMA}}]
CALLING = answer("", tool_calls=[call("walk", {"km": 4711})])
RESULT = {"role": "tool", "content": "Qresult", "tool_call_id": "call00001", "name": "walk"}
# Words that begin with Q are supplied, and those that begin with A or R are the model's.
CHATS = {
    "one turn": [user("Qone"), answer("Aone")],
    "several turns": [user("Qone"), answer("Aone"), user("Qtwo"), answer("Atwo"), user("Qthree"), answer("Athree")],
    "system prompt": [
        {"role": "system", "content": "Qsys"},
        user("Qone"),
        answer("Aone"),
        user("Qtwo"),
        answer("Atwo"),
    ],
    "reasoning": [
        *(user("Qone"), answer("Aone", reasoning_content="Rone")),
        *(user("Qtwo"), answer("Atwo", reasoning_content="Rtwo")),
    ],
    "inline reasoning": [user("Qone"), answer("<think>\nRone\n</think>\n\nAone")],
    "blank tool result": [user("Qone"), CALLING, {**RESULT, "content": ""}, answer("Aone")],
    "blank question": [user("Qone"), answer("Aone"), user(""), answer("Atwo")],
    "tool call": [user("Qone"), CALLING],
    "tool result": [user("Qone"), CALLING, RESULT, answer("Aone"), user("Qtwo"), answer("Atwo")],
}
WORD = re.compile(r"Q(?:one|two|three|sys|result|tool)|[AR](?:one|two|three)|4711")


class FixedDay(datetime):
    @classmethod
    def now(cls):
        return TEMPLATE_DATE


class Inference:
    """transformers' own rendering, in the first form of the messages that the template prints."""

    def __init__(self, path):
        source = path.read_text(encoding="utf-8")
        tags = re.findall(r"</?[|｜]?[\w▁|]+[|｜]?>|\[/?[A-Z_]{4,}\]", source)
        self.tokenizer = byte_tokenizer(source, dict.fromkeys(tags))
        own = next((marks for family, marks in OWN_END_MARKS.items() if path.name.startswith(family)), ())
        self.ends = [mark for mark in (*END_MARKS, *own) if mark in self.tokenizer.get_added_vocab()]
        self.stop = re.compile("|".join(map(re.escape, self.ends)))
        self.parts = self.as_json = False
        self.parts = "Aone" not in (self.render(CHATS["one turn"]) or "")
        self.as_json = '"km": 4711' not in (plain := self.render(CHATS["tool call"]) or "{'km'") and "{'km'" in plain

    def render(self, messages, tools=None, prompt=False):
        messages = json.loads(json.dumps(messages))
        for message in messages:
            if self.parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            if self.as_json and "tool_calls" in message:
                message["tool_calls"][0]["function"]["arguments"] = '{"km": 4711}'
        try:
            return self.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=prompt, tokenize=False)
        except Exception:
            return None


def spans_of(marked):
    """The plain text, and the learnt spans in it."""
    matches = enumerate(re.finditer("⟦.*?⟧", marked, re.DOTALL))
    return re.sub("[⟦⟧]", "", marked), [(m.start() - 2 * index, m.end() - 2 * index - 2) for index, m in matches]


def check_sample(model, messages, tools, marked, codes, turns):
    text, spans = spans_of(marked)
    rendered = model.render(messages, tools)
    assert text == rendered or (text.startswith(rendered) and text[len(rendered) :] in model.ends)
    learnt = "".join(text[start:end] for start, end in spans)
    assert len(spans) == len(turns)
    assert [word for word in WORD.findall(learnt) if word[0] == "Q"] == []
    for turn, (start, end) in zip(turns, spans, strict=True):
        own = {word for word in WORD.findall(json.dumps(messages[turn])) if word in text}
        assert own <= set(WORD.findall(text[start:end]))
        prompt = model.render(messages[:turn], tools, prompt=True)
        if text.startswith(prompt):
            assert start == len(prompt)
        else:  # the template rewrites what went before, or opens the answer otherwise
            header = prompt[list(WORD.finditer(prompt))[-1].end() :]
            printed = text[list(WORD.finditer(text, 0, start))[-1].end() : start]
            assert header.startswith(printed)
            if turn == len(messages) - 1 and header[len(printed) :].strip():
                assert "prompt-not-trained" in codes
        stop = model.stop.search(text, start)
        if text[end:].startswith("<|end|><|start|>"):  # gpt-oss's history has this in place of its stop
            assert stop.start() > end
        else:
            assert end == stop.end()
    return text


def check_chat(model, name, folder, *, split_turns, knows_ends):
    """Returns the outcome, having checked that the rule holds or that the refusal or each warning is true."""
    messages, tools = CHATS[name], TOOLS if "tool" in name else None
    path = write_rows(folder / "chat.jsonl", {"messages": messages, "tools": tools})
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        corpus = corpus_of(path, model.tokenizer, ends=model.ends if knows_ends else (), split_turns=split_turns)
    except InputError as error:
        rendered = model.render(messages, tools)
        if "refuses it" in error.message:
            assert rendered is None
        else:
            assert "drops tool calls" in error.message and "4711" not in (rendered or "")
        return "refused"
    codes = {note.code for note in corpus.notes}
    parts = [(messages[: turn + 1], [turn]) for turn in turns] if split_turns else [(messages, turns)]
    missing = set()
    for (part, learnt), marked in zip(parts, spelt_out(corpus, model.tokenizer), strict=True):
        text = check_sample(model, part, tools, marked, codes, learnt)
        relevant = [message for turn, message in enumerate(part) if turn in learnt or message["role"] != "assistant"]
        missing |= set(WORD.findall(json.dumps([relevant, tools]))) - set(WORD.findall(text))
    reasons = {"Qtool": "dropped-tools", "Qsys": "dropped-message", "Qresult": "dropped-message"}
    reasoning = "dropped-content" if name == "inline reasoning" else "dropped-reasoning-content"
    assert codes - {"prompt-not-trained", "empty-prompt"} == {
        reasoning if word[0] == "R" else reasons[word] for word in missing
    }
    assert set(model.tokenizer.convert_ids_to_tokens(list(corpus.entry.stop_ids))) <= set(model.ends)
    return "warned" if codes - {"empty-prompt"} else "holds"


@pytest.fixture(scope="module")
def outcomes():
    counts = Counter()
    yield counts
    print(f"\n{len(TEMPLATES)} templates:", dict(sorted(counts.items())))


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_rule_holds_or_the_user_is_told(path, tmp_path, monkeypatch, outcomes):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FixedDay)
    model = Inference(path)
    for name in CHATS:
        outcomes[name, check_chat(model, name, tmp_path, split_turns=False, knows_ends=True)] += 1
    for name in ("reasoning", "tool result"):
        check_chat(model, name, tmp_path, split_turns=True, knows_ends=True)
    for name in ("several turns", "tool result"):
        check_chat(model, name, tmp_path, split_turns=False, knows_ends=False)
