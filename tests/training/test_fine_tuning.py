"""`data` and `train` on chats, from the command."""

import json
import re

import pytest
import torch
import transformers

import shardwise
from tests import tiny
from tests.training.chats import PLAIN, answer, byte_tokenizer, user, write_rows
from tests.training.test_chats import NEXT_ROLE_ENDS

ROLES = ("<|open|>", "<|close|>", "<|user|>", "<|assistant|>")
CHAT = {"messages": [user("Colour?"), answer("Teal.")]}
SMALL = ("--on", "cpu", "--seq", 64, "--global-batch", 1)


def write_model(folder, template=PLAIN, ends=("</s>",)):
    tokenizer = byte_tokenizer(template, ROLES)
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(list(ends))
    tiny.build(vocab_size=264, num_hidden_layers=2, eos_token_id=ids).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def test_the_first_loss_is_that_of_transformers_on_the_learnt_tokens(cli, model, tmp_path):
    messages = [user("Q"), answer("Wrong", weight=0), user("Again"), answer("Right")]
    data = write_rows(tmp_path / "a.jsonl", {"messages": messages})
    result = cli("train", model, "--data", data, "--out", tmp_path / "run", *SMALL, "--json")

    ids = torch.tensor([byte_tokenizer(PLAIN, ROLES).apply_chat_template(messages)["input_ids"]])
    labels = ids.clone()
    labels[:, : -len("Right") - 1] = -100
    expected = transformers.AutoModelForCausalLM.from_pretrained(model)(ids, labels=labels).loss.item()
    assert result.json["losses"] == pytest.approx([expected], abs=1e-5)
    assert result.err.index("Data: OpenAI messages (1 row)") < result.err.index("⟦Right<|close|>⟧")


@pytest.mark.parametrize(
    ("template", "ends", "flags", "stop"),
    [
        (NEXT_ROLE_ENDS, ("</s>", "<|user|>"), "--lr 0.01", "<|user|>"),
        (PLAIN, ("</s>",), "--lr 0.01", "<|close|>"),
        (None, ("</s>",), "--lr 0.02 --lora 8 --tokenizer INSTRUCT", "<|close|>"),
    ],
    ids=["the next role ends it", "a base model", "another model's tokenizer"],
)
def test_a_chat_is_learnt_by_heart_and_the_model_stops(cli, model, tmp_path, template, ends, flags, stop):
    base, data = write_model(tmp_path / "base", template, ends), write_rows(tmp_path / "a.jsonl", CHAT)
    flags = [model if word == "INSTRUCT" else word for word in flags.split()]
    assert cli("train", base, "--data", data, "--out", tmp_path / "run", *SMALL, "--steps", 60, *flags).status == 0
    asking = ("--prompt", "Colour?", "--temperature", 0, "--new-tokens", 20, "--on", "cpu", "--json")
    [output] = cli("generate", tmp_path / "run", *asking).json["outputs"]
    tokenizer = byte_tokenizer(PLAIN, ROLES)
    assert (output["text"], tokenizer.decode(output["token_ids"])) == ("Teal.", f"Teal.{stop}")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "run").eos_token_id
    assert tokenizer.convert_ids_to_tokens(saved) == ["</s>", stop]


def test_a_run_inside_its_data_resumes_with_its_columns_and_validation_split(cli, model, tmp_path):
    for split in ("train", "validation", "test"):
        write_rows(tmp_path / "proj" / f"{split}.jsonl", {"q": "Q", "a": split})
    command = ("train", model, "--data", tmp_path / "proj", "--out", tmp_path / "proj/run", "--json")
    first = cli(*command, *SMALL, "--columns", "prompt=q,completion=a", "--steps", 1)
    assert "test.jsonl: left out" in first.err and len(first.json["validations"]) == 1
    rest = cli(*command, "--resume", "--steps", 2).json
    assert (rest["first_step"], len(rest["validations"])) == (2, 1)


@pytest.fixture
def lengths(tmp_path):
    """100 chats of 20 tokens and so many more: 97 short ones, two with long answers and one with a long question."""
    sizes = [(0, 10)] * 97 + [(0, 70), (0, 100), (200, 10)]
    rows = [{"prompt": "Q" + "q" * asked, "completion": "a" * said} for asked, said in sizes]
    return write_rows(tmp_path / "a.jsonl", *rows)


def test_data_counts_what_is_cut_and_names_a_length_that_keeps_nearly_all(cli, model, lengths):
    summary = cli("data", model, "--data", lengths, "--seq", 64, "--json").json
    assert summary["formats"] == {"prompt and completion": 100}
    assert (summary["samples"], summary["cut"], summary["left_out"]) == (99, 2, 1)
    assert (summary["median_tokens"], summary["longest_tokens"], summary["suggested_seq"]) == (30, 230, 120)
    assert (summary["learnt_tokens"], summary["lost_tokens"]) == (97 * 11 + 2 * 45, 26 + 56 + 11)
    assert [(each["most"], each["count"]) for each in summary["histogram"] if each["count"]] == [
        (32, 97),
        (96, 1),
        (128, 1),
        (256, 1),
    ]
    assert shardwise.preview_data(model, lengths, settings=shardwise.Settings(seq=120)).cut == 0


def test_data_reads_without_colour_and_keeps_text_as_text(cli, model, lengths, tmp_path):
    shown = cli("data", model, "--data", lengths, "--seq", 64).out
    assert "⟦aaaaaaaaaa<|close|>⟧" in shown and re.search(r"2 \(2.0%\) are cut and 1 \(1.0%\) left out", shown)
    assert max(map(len, shown.splitlines())) <= 80
    hostile = write_rows(tmp_path / "b.jsonl", {"text": "[red]a\x1b[2J"})
    assert "⟦[red]a?[2J</s>⟧" in cli("data", model, "--data", hostile).out


def test_data_needs_no_weights_and_names_a_bad_row(cli, tmp_path):
    byte_tokenizer().save_pretrained(tiny.write_config(tmp_path / "bare", vocab_size=264))
    data = write_rows(tmp_path / "a.jsonl", CHAT)
    assert cli("data", tmp_path / "bare", "--data", data).status == 0
    data.write_text(data.read_text() + json.dumps({"messages": [user("Q")]}))
    failed = cli("data", tmp_path / "bare", "--data", data)
    assert failed.status == 2 and "a.jsonl, line 2" in failed.err


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_on_from_an_adapter_keeps_its_bases_end_ids(cli, tmp_path):
    import peft

    base, data = write_model(tmp_path / "base", ends=("</s>", "<|user|>")), write_rows(tmp_path / "a.jsonl", CHAT)
    (base / "generation_config.json").write_text('{"eos_token_id": [257, 260, 7], "repetition_penalty": 1.1}')
    live = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig())
    live.save_pretrained(tmp_path / "adapter")
    assert cli("train", tmp_path / "adapter", "--data", data, "--out", tmp_path / "run", *SMALL).status == 0
    saved = json.loads((tmp_path / "run/generation_config.json").read_text())
    assert saved == {"eos_token_id": [257, 260, 7, 259], "repetition_penalty": 1.1}
