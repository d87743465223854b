"""Every format, in every container, gives the tokens of the same `messages` in JSON Lines."""

import csv
import json

import pytest

from shardwise import InputError
from tests.training.chats import WITH_TOOLS, answer, byte_tokenizer, call, corpus_of, spelt_out, user, write_rows

datasets = pytest.importorskip("datasets")

TOKENIZER = byte_tokenizer("{{ tools | tojson if tools }}" + WITH_TOOLS)
PAIRS = [('Say "hi", twice;\n\nthen stop.', "hi, hi"), ("NA", "007"), ("[1, 2] + é?", '{"sum": null}')]
FORMATS = {
    "messages": lambda asked, said: {"messages": [user(asked), answer(said)]},
    "parts": lambda asked, said: {
        "messages": [user([{"type": "text", "text": asked}]), answer([{"type": "text", "text": said}])]
    },
    "sharegpt": lambda asked, said: {
        "conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]
    },
    "alpaca": lambda asked, said: {"instruction": asked, "input": "", "output": said},
    "prompt": lambda asked, said: {"prompt": asked, "completion": said},
    "conversational prompt": lambda asked, said: {"prompt": [user(asked)], "completion": [answer(said)]},
}


def write_csv(path, rows, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(rows[0])
        writer.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)


def containers(folder, rows):
    """The same rows, as each tool saves them."""
    import pandas
    import pyarrow
    import pyarrow.parquet

    write_rows(folder / "a.jsonl", *rows)
    (folder / "array.json").write_text(json.dumps(rows, indent=2))
    (folder / "line.json").write_text(json.dumps(rows))
    write_csv(folder / "a.csv", rows)
    write_csv(folder / "excel.csv", rows, ";", "utf-8-sig")
    write_csv(folder / "a.tsv", rows, "\t", "utf-16")
    pandas.DataFrame(rows).to_csv(folder / "pandas.csv")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "arrow.parquet")
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(folder / "datasets.parquet")
    table.to_csv(folder / "datasets.csv")
    table.save_to_disk(folder / "saved")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_trains_as_the_same_messages_do(tmp_path, name):
    expected = [f"<|open|>user\n{asked}<|close|><|open|>assistant\n⟦{said}<|close|>⟧" for asked, said in PAIRS]
    for path in containers(tmp_path, [FORMATS[name](*pair) for pair in PAIRS]):
        assert spelt_out(corpus_of(path, TOKENIZER), TOKENIZER) == expected, path.name


def test_a_table_adds_no_keys_to_arguments_or_tools(tmp_path):
    def row(name, arguments):
        schema = {"type": "function", "function": {"name": name, "parameters": dict.fromkeys(arguments, "any")}}
        return {"messages": [user("Go"), answer("", tool_calls=[call(name, arguments)])], "tools": [schema]}

    rows = [row("walk", {"km": 3}), row("say", {"word": "hi"}), row("walk", {"km": 0.5})]
    expected = spelt_out(corpus_of(write_rows(tmp_path / "a.jsonl", *rows), TOKENIZER), TOKENIZER)
    assert expected[0].endswith('⟦walk {"km": 3}<|close|>⟧') and expected[1].endswith('⟦say {"word": "hi"}<|close|>⟧')
    for path in containers(tmp_path, rows):
        assert spelt_out(corpus_of(path, TOKENIZER), TOKENIZER) == expected, path.name


WALK = {"name": "walk", "arguments": '{"km": 3}'}
TOOL_TALK = '⟦walk {"km": 3}<|close|>⟧<|open|>tool\n{"ok": true}<|close|><|open|>assistant\n⟦Done<|close|>⟧'
ASKED = "<|open|>user\nQ<|close|><|open|>assistant\n"
SYSTEM = "<|open|>system\nS<|close|>"
ROWS = {
    "functions": (
        {
            "messages": [
                user("Q"),
                answer(None, function_call=WALK),
                {"role": "function", "content": {"ok": True}},
                answer("Done"),
            ]
        },
        ASKED + TOOL_TALK,
    ),
    "sharegpt with tools": (
        {
            "conversations": [
                {"from": speaker, "value": value}
                for speaker, value in zip(
                    ("human", "function_call", "observation", "gpt"),
                    ("Q", json.dumps(WALK), '{"ok": true}', "Done"),
                    strict=True,
                )
            ],
            "tools": '[{"name": "walk"}]',
            "system": "S",
        },
        '[{"type": "function", "function": {"name": "walk"}}]' + SYSTEM + ASKED + TOOL_TALK,
    ),
    "developer and refusal": (
        {"messages": [{"role": "developer", "content": "S"}, user("Q"), answer(None, refusal="No")]},
        f"{SYSTEM}{ASKED}⟦No<|close|>⟧",
    ),
    "alpaca in full": (
        {"Instruction": "Add", "input": "2 2", "output": 4, "system": "S", "history": [["Q", "A"]], "text": "unused"},
        f"{SYSTEM}{ASKED}⟦A<|close|>⟧<|open|>user\nAdd\n\n2 2<|close|><|open|>assistant\n⟦4<|close|>⟧",
    ),
    "cells that pandas left empty": (
        {"instruction": "Q", "input": float("nan"), "system": float("nan"), "output": "A"},
        f"{ASKED}⟦A<|close|>⟧",
    ),
    "a completion that spells JSON": (
        {"prompt": "Q", "completion": '[{"role": "user"}]'},
        ASKED + '⟦[{"role": "user"}]<|close|>⟧',
    ),
    "rows under one key": ({"version": 1, "data": [{"prompt": "Q", "completion": "A"}]}, f"{ASKED}⟦A<|close|>⟧"),
    "answers within a prompt": (
        {"prompt": [user("Q"), answer("A"), user("Q")], "completion": [answer("B")]},
        f"{ASKED}A<|close|>{ASKED}⟦B<|close|>⟧",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_rest_of_each_format(tmp_path, name):
    row, expected = ROWS[name]
    assert spelt_out(corpus_of(write_rows(tmp_path / "a.jsonl", row), TOKENIZER), TOKENIZER) == [expected]


def test_a_space_after_the_separator_is_text_unless_the_header_has_it_too(tmp_path):
    for header, said in (("prompt, completion", "A"), ("prompt,completion", " A")):
        (tmp_path / "a.csv").write_text(f"{header}\nQ, A\n")
        assert spelt_out(corpus_of(tmp_path / "a.csv", TOKENIZER), TOKENIZER) == [f"{ASKED}⟦{said}<|close|>⟧"]


def test_other_column_names_are_mapped_and_the_error_says_how(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"id": "1", "Question": "Q", "text": "unused", "answer": "A"})
    columns = {"prompt": "question", "completion": "answer"}
    assert spelt_out(corpus_of(path, TOKENIZER, columns=columns), TOKENIZER) == [f"{ASKED}⟦A<|close|>⟧"]
    with pytest.raises(InputError, match="--columns names 'reply'"):
        corpus_of(path, TOKENIZER, columns={**columns, "completion": "reply"})
    with pytest.raises(InputError, match="--columns prompt=q,completion=a;"):
        corpus_of(write_rows(tmp_path / "b.jsonl", {"id": "1", "q": "Q", "a": "A"}), TOKENIZER)


def test_no_mapping_loses_a_column_without_a_word(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"instruction": "Q", "context": "C", "response": "A", "category": "qa"})
    for columns, message in (
        ({}, "--columns input=context,output=response;"),
        ({"input": "contxt", "output": "response"}, "--columns names 'contxt'"),
        ({"prompt": "instruction", "input": "context", "completion": "response"}, "--columns maps `input`"),
    ):
        with pytest.raises(InputError, match=message):
            corpus_of(path, TOKENIZER, columns=columns)


def test_a_hub_id_is_loaded_by_datasets_with_its_validation_split(tmp_path, monkeypatch):
    """`load_dataset` takes a folder that is laid out as a repository is, which spares the network."""
    from shardwise.training.data.finder import find_data

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split in ("train", "validation"):
        write_rows(tmp_path / "owner/chats" / f"{split}.jsonl", FORMATS["sharegpt"]("Q", split))
    assert [(source.kind, source.split) for source in find_data(["hf:owner/chats"]).validation] == [
        ("hub", "validation")
    ]
    for name, said in (("hf:owner/chats", "train"), ("hf:owner/chats::validation", "validation")):
        assert spelt_out(corpus_of(name, TOKENIZER), TOKENIZER) == [f"{ASKED}⟦{said}<|close|>⟧"]


IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}
BAD = [
    ("a.jsonl", {"messages": [user("Q")]}, "line 1: no message has the role `assistant`"),
    ("a.jsonl", {"messages": [user("Q"), answer(4)]}, "line 1, message 2: `content` is 4"),
    ("a.jsonl", {"messages": [{"content": "Q"}]}, "message 1: {'content': 'Q'} has no `role`"),
    ("a.jsonl", {"messages": [user("Q"), {"role": "asistant", "content": "A"}, answer("B")]}, "no role 'asistant'"),
    ("a.jsonl", {"messages": [user([IMAGE]), answer("A")]}, "message 1: it has a part of the type 'image_url'"),
    ("a.jsonl", {"messages": [user("Q"), answer("A", weight=0.5)]}, "message 2: `weight` is 0.5"),
    ("a.jsonl", {"messages": [user("Q"), answer("", tool_calls=[call("f", "{km")])]}, "arguments of 'f' are not"),
    ("a.jsonl", {"prompt": "Q", "chosen": "A", "rejected": "B"}, "only ['prompt', 'chosen', 'rejected']"),
    ("a.jsonl", {"instruction": "<image>", "output": "A", "images": ["a.png"]}, "line 1: it has `images`"),
    ("a.jsonl", {"instruction": "Q", "output": None}, "line 1: `output` is None"),
    ("a.json", '[\n{"text": "a"},\n{"text": 1e}\n]', "a.json, line 3: not valid JSON"),
    ("a.json", '[\n{"text": "a"},\n', "is cut short"),
    ("a.json", '[\n{"text": "a"},\n{"txt": "b"}]', "a.json, line 3, item 2: there is no"),
    ("a.csv", 'prompt,completion\n"Q\n",A\nQ,A, and more\n', "a.csv, line 4: 3 cells stand under the 2 columns"),
    ("a.csv", 'prompt,completion\nQ,A\n"Q,A\n', "a.csv, line 3: not valid CSV"),
    ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
    ("a.csv", "prompt,completion\n", "a.csv is empty"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_row_that_cannot_be_used_is_named_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError) as caught:
        corpus_of(tmp_path / name, TOKENIZER)
    assert message in caught.value.message
