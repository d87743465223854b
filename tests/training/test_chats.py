"""Which tokens of a conversation are learnt, spelt out."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError
from tests.training.chats import PLAIN, WITH_TOOLS, answer, byte_tokenizer, call, corpus_of, spelt_out, user, write_rows

PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
NEXT_ROLE_ENDS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
THINKING = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|close|>{% endfor %}"
) + PROMPT
CUTS_REASONING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
ASKED = "<|open|>user\nQ<|close|><|open|>assistant\n"


@pytest.fixture
def learn(tmp_path):
    """Returns the samples of one row, and keeps the warnings and the tokens that stop."""

    def run(messages, template=PLAIN, *, special=("<|open|>", "<|close|>"), row=None, **options):
        tokenizer = byte_tokenizer(template, special)
        corpus = corpus_of(
            write_rows(tmp_path / "a.jsonl", {"messages": messages, **(row or {})}), tokenizer, **options
        )
        run.warnings = " ".join(note.text for note in corpus.notes)
        run.stops = tokenizer.convert_ids_to_tokens(list(corpus.entry.stop_ids))
        return spelt_out(corpus, tokenizer)

    return run


def test_answers_and_the_token_that_stops_them_are_learnt(learn):
    assert learn([user("Q"), answer("A"), user("Q"), answer("B")]) == [f"{ASKED}⟦A<|close|>⟧{ASKED}⟦B<|close|>⟧"]
    assert (learn.stops, learn.warnings) == (["<|close|>"], "")


TRICKY = st.lists(
    st.sampled_from(["a", " ", "\n", "é", "assistant\n", "<|open|>", "<think>", "</b>", "漢"]), max_size=6
)


@given(st.lists(st.tuples(TRICKY, TRICKY, st.booleans()), min_size=1, max_size=3))
def test_no_text_is_mistaken_for_the_templates_own(tmp_path_factory, turns):
    messages, expected = [], ""
    for asked, said, is_learnt in turns:
        asked, said, is_learnt = "".join(asked) + "<|close|>?", "".join(said) + "!", is_learnt or not messages
        messages += [user(asked), answer(said, weight=int(is_learnt))]
        expected += f"<|open|>user\n{asked}<|close|><|open|>assistant\n"
        expected += f"⟦{said}<|close|>⟧" if is_learnt else f"{said}<|close|>"
    path, tokenizer = write_rows(tmp_path_factory.mktemp("row") / "a.jsonl", {"messages": messages}), byte_tokenizer()
    assert spelt_out(corpus_of(path, tokenizer), tokenizer) == [expected[: expected.rindex("⟧") + 1]]


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(learn):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %-d.%-m. %H:%M') }}{% endif %}" + PLAIN
    assert learn([user("Q"), answer("A")], template) == [f"01 Jan 2025, 1.1. 00:00{ASKED}⟦A<|close|>⟧"]


@pytest.mark.parametrize("ends", [["<|user|>"], []])
def test_where_the_next_role_ends_an_answer_its_token_is_learnt_after_the_last_too(learn, ends):
    messages = [user("Q"), answer("A"), user("R"), answer("B")]
    samples = learn(messages, NEXT_ROLE_ENDS, special=("<|user|>", "<|assistant|>"), ends=ends)
    assert samples == ["<|user|>Q<|assistant|>⟦A<|user|>⟧R<|assistant|>⟦B<|user|>⟧"]


def test_a_template_without_special_tokens_gets_the_tokenizers_end(learn):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    samples = learn([user("Q"), answer("A"), user("R"), answer("B")], template)
    assert samples == ["user: Q\n\nassistant:⟦ A\n\n⟧user: R\n\nassistant:⟦ B\n\n</s>⟧"]


def test_a_template_without_a_generation_prompt_supplies_its_header(learn):
    assert learn([user("Q"), answer("A")], PLAIN.removesuffix(PROMPT)) == [f"{ASKED}⟦A<|close|>⟧"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_all_that_follows_the_generation_prompt_is_learnt(learn, key):
    messages = [user("Q"), answer("Teal.", **{key: "Sky"})]
    assert learn(messages, THINKING) == [f"{ASKED}⟦<think>Sky</think>Teal.<|close|>⟧"]
    opened = THINKING.removesuffix("{% endif %}") + "<think>{% endif %}"
    assert learn(messages, opened) == [f"{ASKED}<think>⟦Sky</think>Teal.<|close|>⟧"]


def test_a_rows_own_switch_for_thinking_reaches_the_template(learn):
    template = THINKING.removesuffix("{% endif %}") + "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
    samples = learn([user("Q"), answer("A")], template, row={"chat_template_kwargs": {"enable_thinking": False}})
    assert samples == [f"{ASKED}<think></think>⟦A<|close|>⟧"]


def test_dropped_reasoning_is_named_and_split_turns_keeps_that_of_earlier_answers(learn):
    assert learn([user("Q"), answer("<think>Sky</think>Teal.")], CUTS_REASONING) == [f"{ASKED}⟦Teal.<|close|>⟧"]
    assert "line 1: the chat template drops the reasoning" in learn.warnings

    messages = [user("Q"), answer("A", reasoning_content="R"), user("Q"), answer("B", reasoning_content="S")]
    assert learn(messages, THINKING) == [f"{ASKED}⟦A<|close|>⟧{ASKED}⟦<think>S</think>B<|close|>⟧"]
    assert "of earlier answers; --split-turns" in learn.warnings
    assert learn(messages, THINKING, split_turns=True) == [
        f"{ASKED}⟦<think>R</think>A<|close|>⟧",
        f"{ASKED}A<|close|>{ASKED}⟦<think>S</think>B<|close|>⟧",
    ]
    assert learn.warnings == ""


def test_tool_calls_that_the_template_drops_are_refused_or_named(learn):
    calls = [call("walk", '{"km": 3}')]
    with pytest.raises(InputError, match=r"line 1, message 2: the chat template drops tool calls \(`tool_calls`\)"):
        learn([user("Q"), answer(None, tool_calls=calls)])
    learn([user("Q"), answer("I walk.", tool_calls=calls)], row={"tools": [{"name": "walk"}]})
    assert "drops tool calls" in learn.warnings and "drops `tools`" in learn.warnings


@pytest.mark.parametrize("arguments", ['{"km":3}', {"km": 3}])
def test_arguments_are_learnt_as_json_however_they_come_and_are_printed(learn, arguments):
    messages = [
        user("Q"),
        answer(None, tool_calls=[call("walk", arguments)]),
        {"role": "tool", "content": "ok"},
        answer("A"),
    ]
    expected = f'{ASKED}⟦walk {{"km": 3}}<|close|>⟧<|open|>tool\nok<|close|><|open|>assistant\n⟦A<|close|>⟧'
    assert learn(messages, WITH_TOOLS) == [expected]
    [raw] = learn(messages, WITH_TOOLS.replace(" | tojson", ""))
    assert raw.replace('"km":3', '"km": 3') == expected


def test_a_result_that_is_printed_inside_the_models_turn_is_not_learnt(learn):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}<|result|>{{ m.content }}<|done|>{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<|open|>{{ m.role }}\n{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}(){% else %}<|close|>{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|open|>assistant\n{% endif %}"
    )
    messages = [user("Q"), answer("", tool_calls=[call("walk", {})]), {"role": "tool", "content": "far"}, answer("A")]
    samples = learn(messages, template, special=("<|open|>", "<|close|>", "<|result|>", "<|done|>"))
    assert samples == [f"{ASKED}⟦walk()<|result|>⟧far<|done|>⟦A<|close|>⟧"]
    assert learn.stops == ["<|close|>", "<|result|>"]


def test_an_answer_of_weight_0_is_only_read(learn):
    messages = [user("Q"), answer("Wrong", weight=0), user("Q"), answer("Right", weight=1)]
    assert learn(messages) == [f"{ASKED}Wrong<|close|>{ASKED}⟦Right<|close|>⟧"]


def test_an_empty_answer_is_named_and_not_learnt(learn):
    assert learn([user("Q"), answer(""), answer("A")]) == [f"{ASKED}<|close|><|open|>assistant\n⟦A<|close|>⟧"]
    assert "line 1: an answer is empty" in learn.warnings


@pytest.mark.parametrize("inside", [answer("a<|close|>b"), answer("", tool_calls=[call("f", {"html": "<|close|>"})])])
def test_an_answer_that_holds_a_stop_is_named_and_not_learnt(learn, inside):
    assert learn([user("Q"), answer("A"), user("Q"), inside], WITH_TOOLS) == [f"{ASKED}⟦A<|close|>⟧"]
    assert "an answer holds '<|close|>'" in learn.warnings


def test_a_header_that_depends_on_the_turn_or_the_question_is_supplied(learn):
    numbered = (
        "{% for m in messages %}<|open|>{{ loop.index }} {{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"
        "{% if add_generation_prompt %}<|open|>{{ messages | length + 1 }} assistant\n{% endif %}"
    )
    [sample] = learn([user("Q"), answer("A"), user("Q"), answer("B")], numbered)
    assert sample.endswith("<|open|>4 assistant\n⟦B<|close|>⟧") and learn.warnings == ""
    switched = (
        THINKING.removesuffix("{% endif %}") + "{{ '<think></think>' if '!' in messages[-1].content }}{% endif %}"
    )
    assert learn([user("!"), answer("A")], switched)[0].endswith("<think></think>⟦A<|close|>⟧")


def test_a_result_is_not_wrapped_twice(learn):
    template = WITH_TOOLS.replace("m.content", "'<r>' + m.content + '</r>' if m.role == 'tool' else m.content")
    messages = [
        user("Q"),
        answer("", tool_calls=[call("f", {})]),
        {"role": "tool", "content": "<r>\nok\n</r>"},
        answer("A"),
    ]
    assert "<|open|>tool\n<r>ok</r><|close|>" in learn(messages, template)[0]


def test_a_template_may_edit_the_system_prompt(learn):
    template = PLAIN.replace("m.content", "m.content.replace('/no_think', '').rstrip()")
    samples = learn([{"role": "system", "content": "Be brief. /no_think"}, user("Q"), answer("A")], template)
    assert samples == [f"<|open|>system\nBe brief.<|close|>{ASKED}⟦A<|close|>⟧"]


def test_no_special_token_is_doubled(tmp_path):
    tokenizer = byte_tokenizer("<s>" + PLAIN, eos="<|close|>", adds_bos=True)
    chats = [
        {"messages": [user("<s>Q"), answer("A<|close|>\n")]},
        {"prompt": f"<s>{ASKED}", "completion": "A<|close|>"},
        {"instruction": ASKED, "output": "A"},
        {"prompt": "<|open|>user\nQ<|close|>", "completion": "<|open|>assistant\nA<|close|>"},
    ]
    assert (
        spelt_out(corpus_of(write_rows(tmp_path / "a.jsonl", *chats), tokenizer), tokenizer)
        == [f"<s>{ASKED}⟦A<|close|>⟧"] * 4
    )
    texts = write_rows(tmp_path / "b.jsonl", {"text": f"<s>{ASKED}A<|close|>\n"}, {"text": "Plain."})
    assert spelt_out(corpus_of(texts, tokenizer), tokenizer) == [f"⟦<s>{ASKED}A<|close|>\n<s>Plain.<|close|>⟧"]


def test_without_a_template_a_completion_follows_its_prompt_and_chats_are_refused(tmp_path):
    tokenizer = byte_tokenizer(None, adds_bos=True)
    rows = write_rows(tmp_path / "a.jsonl", {"prompt": "2 + 2 =", "completion": " 4"})
    assert spelt_out(corpus_of(rows, tokenizer), tokenizer) == ["<s>2 + 2 =⟦ 4</s>⟧"]
    both = write_rows(tmp_path / "b.jsonl", {"instruction": "Q", "output": "A", "text": "Q: A"})
    assert spelt_out(corpus_of(both, tokenizer), tokenizer) == ["⟦<s>Q: A</s>⟧"]
    with pytest.raises(InputError, match=r"(?s)line 1: OpenAI messages rows need a chat template.*--tokenizer"):
        corpus_of(write_rows(tmp_path / "c.jsonl", {"messages": [user("Q"), answer("A")]}), tokenizer)


def test_a_token_that_spans_the_prompts_end_is_learnt(tmp_path):
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    merging = ByteLevelBPETokenizer(trim_offsets=True)
    merging.train_from_iterator(["user: Hello assistant: World"] * 3, special_tokens=["</s>"], show_progress=False)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=merging._tokenizer, eos_token="</s>", chat_template=template
    )
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"messages": [user("Hello"), answer("World")]}, indent=2))
    assert spelt_out(corpus_of(path, tokenizer), tokenizer) == ["user: Hello</s>assistant:⟦ World</s>⟧"]
