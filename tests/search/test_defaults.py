import pytest

from shardwise import InputError, Settings
from shardwise.hardware.cluster import resolve_cluster
from shardwise.models.read import model_from_config
from shardwise.search.defaults import resolve_layout, resolve_workload
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload
from tests.tiny import TINY_LLAMA

MODEL = model_from_config({**TINY_LLAMA, "max_position_embeddings": 4096})


def workload(on, task, model=MODEL, planned=False, **settings):
    return resolve_workload(model, Settings(**settings), resolve_cluster(on, task), task, planned=planned)


def layout(on, model=MODEL, **settings):
    return resolve_layout(model, Settings(**settings), resolve_cluster(on, "train"))


def test_the_defaults():
    assert workload("h100", "generate") == Workload(task="generate", seq=2048, new_tokens=256, precision="bf16-true")
    assert workload("h100", "train") == Workload(
        task="train", seq=2048, precision="bf16-mixed", optimizer="adamw", optimizer_impl="fused", attention="sdpa"
    )
    assert layout("8xh100") == Layout(dp=8, shard="full", schedule="1f1b", recompute="none", loss="plain")


def test_the_default_length_stops_at_the_models_limit():
    assert workload("h100", "train", model_from_config({**TINY_LLAMA, "max_position_embeddings": 512})).seq == 512


@pytest.mark.parametrize(
    ("positions", "settings", "lengths"),
    [(1024, {}, (768, 256)), (1024, {"new_tokens": 24}, (1000, 24)), (128, {}, (64, 64)), (4096, {}, (2048, 256))],
)
def test_default_lengths_go_into_a_table_of_positions(positions, settings, lengths):
    found = workload(
        "h100", "generate", model_from_config({"model_type": "gpt2", "n_positions": positions}), True, **settings
    )
    assert (found.seq, found.new_tokens) == lengths


@pytest.mark.parametrize(
    ("on", "task", "settings", "precision"),
    [
        ("cpu", "train", {}, "fp32"),
        ("cpu", "generate", {}, "fp32"),
        ("h100", "train", {"lora": 8}, "bf16-true"),
        ("h100", "forward", {}, "bf16-true"),
        ("t4", "train", {}, "fp16-mixed"),
        ("rtx-4090,t4,cpu", "generate", {}, "fp16-true"),
        ("h100", "train", {"precision": "bf16", "lora": 8}, "bf16-mixed"),
        ("cpu", "generate", {"precision": "float16"}, "fp16-true"),
        ("h100", "train", {"precision": "bfloat16-true"}, "bf16-true"),
    ],
)
def test_precision_follows_device_and_task(on, task, settings, precision):
    assert workload(on, task, **settings).precision == precision


def test_a_configs_own_run_sits_between_flags_and_defaults():
    model = MODEL.replace(defaults={"batch": 4, "grad_accum": 8, "seq": 96, "precision": "fp16-mixed"})

    assert workload("h100", "train", model, seq=32).seq == 32
    assert workload("h100", "train", model).precision == "fp16-mixed"
    assert layout("h100", model, grad_accum=2) == Layout(batch=4, grad_accum=2)
    assert layout("h100", model, global_batch=6).global_batch == 6


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (1, 12)), ({"batch": 4}, (4, 3)), ({"grad_accum": 2}, (6, 2)), ({"batch": 3, "grad_accum": 4}, (3, 4))],
)
def test_the_global_batch_gives_the_missing_factor(settings, expected):
    found = layout("4xh100", tp=2, global_batch=24, **settings)
    assert (found.dp, found.batch, found.grad_accum) == (2, *expected)


def test_a_global_batch_that_does_not_divide_names_those_that_do():
    with pytest.raises(InputError, match=r"(?s)10 does not divide by batch 2 × dp 2.*-batch 8 or --global-batch 12"):
        layout("2xh100", global_batch=10, batch=2)
    with pytest.raises(InputError, match="which is 12"):
        layout("2xh100", global_batch=24, batch=2, grad_accum=3)


def test_interleaving_follows_from_either_of_its_flags():
    assert layout("2xh100", pp=2, schedule="interleaved") == layout("2xh100", pp=2, virtual_stages=2)


def test_lora_options_without_a_rank_are_refused():
    with pytest.raises(InputError, match="--lora 16"):
        workload("h100", "train", lora_targets="q_proj")


def test_only_a_plan_shortens_the_default_prompt(cli):
    flags = ("gpt2", "--task", "generate", "--on", "a100", "--json")
    assert cli("estimate", *flags).json["workload"]["seq"] == 1024
    assert cli("plan", *flags).json["prediction"]["workload"]["seq"] == 768
