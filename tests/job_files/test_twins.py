"""A model that the Hub does not give is answered on a preset only if that has its shape."""

import json

import pytest

from shardwise import InputError, estimate
from shardwise.job_files.twins import twin_preset
from shardwise.models.read import model_from_config, read_model

TWINS = {
    "NousResearch/Llama-2-7b-hf": "llama-2-7b",
    "NousResearch/Meta-Llama-3-8B-Instruct": "llama-3-8b",
    "unsloth/llama-3-8b": "llama-3-8b",
    "unsloth/Qwen2.5-3B": "qwen2.5-3b",
    "Qwen/Qwen3-8B-Base": "qwen3-8b",
    "Qwen/Qwen3-30B-A3B-Instruct-2507": "qwen3-30b-a3b",
}
OTHERS = (
    "unsloth/Meta-Llama-3.1-8B-bnb-4bit",
    "unsloth/phi-4",  # rebuilt as a Llama
    "NousResearch/Hermes-2-Pro-Llama-3-8B",  # has more tokens
    "mistralai/Mistral-7B-Instruct-v0.2",  # has no sliding window
    "Qwen/Qwen3-32B-FP8",
    "Qwen/Qwen2.5-1.5B",
    "Qwen/Qwen2.5-Math-RM-72B",
    "models/Qwen2.5-7B",
)


def test_copies_and_tunes_have_twins_and_nothing_else_has():
    assert {name: twin_preset(name) for name in (*TWINS, *OTHERS)} == TWINS | dict.fromkeys(OTHERS)


def test_twins_have_the_sizes_of_the_published_configs(reference_data):
    lines = (line for path in (reference_data / "gpu-runs").glob("*.jsonl") for line in path.read_text().splitlines())
    configs = {f"Qwen/{run['model']}": run["config"] for run in map(json.loads, lines) if "Qwen" in run["model"]}
    twins = {name: twin for name in configs if (twin := twin_preset(name))}
    assert {"Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen2.5-Coder-7B"} <= twins.keys()
    for name, twin in twins.items():
        ours, theirs = read_model(twin).shape, model_from_config(configs[name]).shape
        assert (ours.blocks, ours.parameters) == (theirs.blocks, theirs.parameters), name


def test_offline_a_job_is_answered_on_the_twin_and_says_so(save, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    answer = estimate(save({"base_model": "NousResearch/Llama-2-7b-hf"}), on="a100")
    assert (answer.model.name, answer.parameters) == ("NousResearch/Llama-2-7b-hf", 6_738_415_616)
    assert any("preset llama-2-7b" in text for text in answer.assumptions)
    with pytest.raises(InputError, match="cannot read the model"):
        estimate(save({"base_model": OTHERS[0]}), on="a100")


def test_a_job_on_its_twin_has_a_page(save, cli, monkeypatch):
    pytest.importorskip("plotly")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = cli("estimate", save({"base_model": "NousResearch/Llama-2-7b-hf"}), "--on", "a100", "--html", "job.html")
    assert (result.status, "Wrote job.html" in result.err) == (0, True)
