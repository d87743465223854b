import io
import json
import re
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import shardwise
from shardwise.cli.generate import command
from shardwise.cli.prompts import read_prompts
from shardwise.inference.decoding import Decoder, _Row
from shardwise.spec.errors import InputError
from tests.inference.folders import add_tokenizer, edit_json, greedy, reference, save
from tests.tiny import TINY_LLAMA

TIGHT = ("--on", "cpu:640KB,disk", "--reserve", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_tokenizer(save(tmp_path_factory.mktemp("chat"), TINY_LLAMA | {"eos_token_id": None}), chat=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def answer(folder, tokenizer):
    """What plain transformers gives for a text, one prompt at a time."""
    model = reference(folder)
    return lambda text, count=6: greedy(model, tokenizer(text)["input_ids"], count)


@pytest.fixture
def generate(cli, folder):
    return lambda *args: cli("generate", folder, "--new-tokens", 6, *args)


def ids_of(result):
    assert result.status == 0, result.err
    return [output["token_ids"] for output in result.json["outputs"]]


def stdin(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_text_goes_to_stdout_between_the_plan_and_the_figures(generate, answer, tokenizer):
    result = generate("--prompt", "Hi [b]", *TIGHT)
    assert (result.status, result.out) == (0, tokenizer.decode(answer("<user>Hi [b]\n<assistant>")) + "\n")
    assert re.search(r"24 prompt tokens.*disk.*Expect.*Loading.*predicted +measured.*First token", result.err, re.S)


def test_the_document_holds_outputs_runs_and_the_prediction_for_these_prompts(generate, answer):
    result = generate("--prompt", "one", "three", "--prompt", "-", "--raw", "--json", *TIGHT)
    assert ids_of(result) == [answer("one"), answer("three"), answer("-")]
    prediction, (run,) = result.json["prediction"], result.json["runs"]
    assert (prediction["workload"]["seq"], prediction["placement"]["batch"]) == (5, 3)
    assert run["tokens_per_second"] > 0
    assert len(run["peak_bytes"]) == 1


@pytest.mark.parametrize(
    "args", [["m", "--prompt", "a", "- b c"], ["--prompt", "a", "- b c", "m"], ["--prompt=a", "- b c", "--raw", "m"]]
)
def test_several_prompts_may_follow_one_flag_wherever_the_model_stands(args):
    params = command.make_context("generate", args).params
    assert (params["name"], params["texts"]) == ("m", ("a", "- b c"))


def test_a_file_of_prompts_runs_in_batches_and_keeps_its_order(generate, answer, tmp_path):
    texts = ["a", "four", "é b", "the longest", "cd"]
    (tmp_path / "p.txt").write_text("\r\n\r\n".join(texts), encoding="utf-16")
    assert ids_of(generate("--prompt-file", tmp_path / "p.txt", "--batch", 2, "--raw", "--json")) == list(
        map(answer, texts)
    )


def test_the_batch_shrinks_until_it_fits(generate):
    result = generate("--prompt", *["x" * 30] * 16, "--raw", "--json", "--on", "cpu:1MB", "--reserve", 0)
    assert len(ids_of(result)) == 16
    assert 1 < result.json["prediction"]["placement"]["batch"] < 16


def test_json_prompt_files_take_text_and_messages(tmp_path):
    messages = [{"role": "user", "content": "c"}]
    values = ["a\nb", {"prompt": "b"}, {"messages": messages}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, values)), encoding="utf-8-sig")
    (tmp_path / "p.json").write_text(json.dumps(values, indent=2))
    assert read_prompts(tmp_path / "p.jsonl") == read_prompts(tmp_path / "p.json") == ["a\nb", "b", messages]
    (tmp_path / "p.jsonl").write_text('"a"\n\n{"question": "b"}')
    with pytest.raises(InputError, match="line 3"):
        read_prompts(tmp_path / "p.jsonl")


def test_standard_input_is_one_prompt(generate, answer, monkeypatch):
    stdin(monkeypatch, b"two\r\nlines\n")
    assert ids_of(generate("--raw", "--json")) == [answer("two\nlines")]


def test_a_chat_remembers_until_cleared(generate, answer, tokenizer, monkeypatch):
    stdin(monkeypatch, b"b\n" + b"x" * 200 + b"\n/clear\nc\n")
    result = generate("--chat", "--prompt", "a", "--system", "s", "--seq", 100, "--json")
    first, second, third = ids_of(result)
    assert first == answer("<system>s\n<user>a\n<assistant>")
    assert second == answer(f"<system>s\n<user>a\n<assistant>{tokenizer.decode(first)}\n<user>b\n<assistant>")
    assert third == answer("<system>s\n<user>c\n<assistant>")
    assert "room for 100" in result.err


def test_chunks_and_prompt_lookup_keep_the_greedy_tokens(generate, answer, monkeypatch):
    lengths, forward = [], transformers.LlamaModel.forward
    monkeypatch.setattr(
        transformers.LlamaModel,
        "forward",
        lambda *a, **k: (lengths.append(k["input_ids"].shape[1]), forward(*a, **k))[1],
    )
    text = "abcabcabcabcabcabcab"
    args = ("--prompt", text, "--raw", "--json", "--new-tokens", 30, *TIGHT)
    expected = [answer(text, 30)]
    for flags in (("--prefill-chunk", 8), ("--prompt-lookup", 4)):
        lengths.clear()
        assert ids_of(generate(*args, *flags)) == expected
        assert (lengths[:2] == [8, 8]) == ("--prefill-chunk" in flags)
        assert (1 < max(lengths[3:]) <= 5) == ("--prompt-lookup" in flags)


def test_sampling_is_transformers_own_and_zero_overrules_the_models_config(cli, tmp_path):
    model = reference(add_tokenizer(save(tmp_path)))
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=3.0, num_beams=2)
    args = ("generate", tmp_path, "--prompt", "abc", "--new-tokens", 8, "--json", "--seed", 3)
    torch.manual_seed(3)
    options = {"do_sample": True, "temperature": 3.0, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3}
    sampled = model.generate(torch.tensor([[64, 65, 66]]), max_new_tokens=8, **options)[0, 3:].tolist()
    assert ids_of(cli(*args, "--top-p", 0.8, "--top-k", 20, "--repetition-penalty", 1.3)) == [sampled]
    assert ids_of(cli(*args, "--temperature", 0)) == [greedy(model, [64, 65, 66], 8)] != [sampled]


def test_each_answer_ends_at_its_own_end_token(tmp_path):
    model = reference(save(tmp_path))
    first, second = (greedy(model, prompt, 6) for prompt in ([7, 8], [9]))
    end = next(token for token in first[1:] if token not in second)
    edit_json(tmp_path / "generation_config.json", eos_token_id=end)
    outputs = shardwise.generate(tmp_path, [[7, 8], [9]], shardwise.Settings(new_tokens=6), "cpu").outputs
    assert [(list(each.token_ids), each.finish_reason) for each in outputs] == [
        (first[: first.index(end) + 1], "end"),
        (second, "length"),
    ]


@given(text=st.text("ab é→\n", max_size=12), stops=st.lists(st.text("ab→", min_size=1, max_size=3), max_size=1))
def test_streamed_text_adds_up_to_the_answer_and_never_shows_a_stop_text(tokenizer, text, stops):
    row, sent = _Row(Decoder(None, tokenizer, shardwise.Decoding(stop=stops), 99), set()), ""
    for token in tokenizer(text)["input_ids"]:
        row.add(token)
        sent += row.unsent(final=False)
    assert sent + row.unsent(final=True) == row.text() == (text.partition(stops[0])[0] if stops else text)


def test_a_streamed_model_works_in_a_pipeline(folder, tokenizer, answer):
    on = shardwise.Hardware(on="cpu:500KB,disk", reserve=0)
    model, own = shardwise.load(folder, shardwise.Settings(seq=8, new_tokens=6), on)
    assert model.hf_device_map["model.embed_tokens"] == "disk"
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=own)
    (result,) = pipe("ab", max_new_tokens=6, do_sample=False, return_full_text=False)
    assert result["generated_text"] == tokenizer.decode(answer("ab"))


def test_a_saved_plan_runs(cli, generate, folder, answer, tmp_path):
    assert (
        cli("plan", folder, "--task", "generate", "--seq", 16, "--new-tokens", 8, *TIGHT, "-o", tmp_path / "p").status
        == 0
    )
    result = generate("--plan", tmp_path / "p", "--prompt", "ab", "cd", "--raw", "--json")
    assert ids_of(result) == [answer("ab"), answer("cd")]
    assert (
        result.json["prediction"]["placement"]["device_map"] == json.loads((tmp_path / "p").read_text())["device_map"]
    )


def test_too_small_a_budget_is_refused_with_one_that_works(generate, answer):
    refused = generate("--prompt", "ab", "--raw", "--on", "cpu:1KB,disk")
    assert refused.status == 1
    budget = re.search(r"--on (cpu:\S+,disk)", refused.err.partition("hint:")[2])[1]
    assert ids_of(generate("--prompt", "ab", "--raw", "--json", "--on", budget)) == [answer("ab")]
    kept = generate("--prompt", "ab", "--no-offload", "--json", *TIGHT)
    assert (kept.status, kept.json["fits"]) == (1, False)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (("--prompt", "", "--raw"), "no tokens"),
        (("--prompt", "a", "--temperature", "-1"), "--temperature"),
        (("--prompt", "a", "--top-p", "2"), "--top-p"),
        (("--prompt", "a", "--raw", "--system", "s"), "--raw"),
        (("--prompt", "a", "b", "--batch", 2, "--prompt-lookup", 3), "--prompt-lookup"),
        (("--prompt", "a", "--prefill-chunk", 8, "--prompt-lookup", 3), "--prefill-chunk 0"),
        (("--prompt-file", "absent.txt"), "absent.txt"),
        (("--chat", "--raw"), "chat template"),
    ],
)
def test_bad_input_is_named(generate, args, named):
    result = generate(*args)
    assert (result.status, result.out) == (2, "")
    assert named in result.err


def test_text_needs_a_tokenizer_and_ids_a_vocabulary(cli, tmp_path):
    assert "no tokenizer" in cli("generate", save(tmp_path), "--prompt", "a").err
    with pytest.raises(InputError, match="256"):
        shardwise.generate(tmp_path, [1, 256])
