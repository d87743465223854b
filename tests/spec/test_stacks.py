"""Stacks: every answer names one, and costs follow its facts alone."""

import pytest

from shardwise import InputError, ModelRef, Settings, estimate, plan
from shardwise.spec.stack import MEGATRON, STACKS, TRANSFORMERS

SPLIT = Settings(task="train", tp=2, pp=2, grad_accum=8, shard="gradients", precision="bf16-master")


def figures(settings, model="llama-3.1-8b", on="16xa100"):
    prediction = estimate(model, settings, on)
    return prediction.devices, prediction.timing


@pytest.mark.parametrize(
    ("words", "stack"),
    [
        ("estimate", "transformers"),
        ("estimate --kernels stock", "transformers"),
        ("estimate --kernels fused", "megatron"),
        ("estimate --stack Transformers@5.27", "transformers"),
        ("estimate --stack transformers@5", "transformers"),
        ("estimate --stack transformers@5.30.1", "transformers"),
        ("estimate --stack transformers@v5.17.0", "transformers@5.17"),
        ("plan --stack transformers@5.20", "transformers@5.17"),
        ("estimate --stack shardwise", "shardwise"),
        ("plan", "shardwise"),
        ("plan --stack megatron", "megatron"),
    ],
)
def test_an_answer_names_its_stack(cli, words, stack):
    command = [*words.split(), "llama-3.2-1b", "--task", "train", "--on", "a100"]
    assert cli(*command, "--json").json["stack"] == stack
    assert any(line.startswith(f"Stack: {stack} ") for line in cli(*command).out.splitlines()[:4])


@pytest.mark.parametrize(
    ("stack", "shown", "version"),
    [
        ("torchtitan@0.4", "torchtitan 0.2.2", "0.2.2"),
        ("transformers@5.20", "transformers@5.17", "5.17"),
        ("vllm@0.40", "vllm 0.35", "0.35"),
    ],
)
def test_an_answer_names_the_version_that_it_describes(cli, stack, shown, version):
    task = "serve" if "vllm" in stack else "train"
    command = ["estimate", "llama-3.2-1b", "--stack", stack, "--task", task, "--on", "a100"]
    assert f"Stack: {shown} (" in cli(*command).out
    assert cli(*command, "--json").json["stack_version"] == version


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stack megatron --kernels stock", "has fused kernels"),
        ("--stack transformers@4.57", "only transformers 5 is described"),
        ("--stack megatorn", "did you mean `megatron`"),
        ("--stack megatron --task generate", "generate"),
        ("--stack shardwise --task train --tp 2", "not tested on gpt2"),
    ],
)
def test_what_a_stack_lacks_is_refused(cli, flags, message):
    result = cli("estimate", "gpt2", "--on", "2xa100", *flags.split())
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("stack", [TRANSFORMERS, MEGATRON], ids=lambda stack: stack.name)
def test_a_new_trainer_is_one_record_whose_name_changes_no_figure(stack, monkeypatch):
    monkeypatch.setitem(STACKS, "another", stack.replace(name="another"))
    assert figures(SPLIT.replace(stack="another")) == figures(SPLIT.replace(stack=stack.name))
    assert plan("llama-3.2-1b", Settings(task="train", stack="another"), "2xa100").stack == "another"


def test_one_fact_can_change_alone(monkeypatch):
    mixed = TRANSFORMERS.replace(name="lean-loss", layers=TRANSFORMERS.layers._replace(in_place_loss=True))
    monkeypatch.setitem(STACKS, mixed.name, mixed)
    usual, lean = (figures(Settings(task="train", stack=name))[0][0] for name in ("transformers", mixed.name))
    assert lean.parts["logits"] < usual.parts["logits"] and lean.state == usual.state


def test_megatrons_zero_2_gathers_no_weights_in_memory_or_in_time():
    settings = Settings(task="train", stack="megatron", grad_accum=8, precision="bf16-mixed")
    (one, one_time), (two, two_time) = (figures(settings.replace(shard=stage)) for stage in ("optimizer", "gradients"))
    assert two[0].state["weights"] == one[0].state["weights"]
    assert two_time.parts["memory traffic"] <= one_time.parts["memory traffic"]


def test_the_router_loss_costs_one_more_forward_pass_where_the_batch_is_cut():
    def compute_seconds(router_loss, **settings):
        model = ModelRef(name="mixtral-8x7b", overrides={"output_router_logits": router_loss})
        prediction = estimate(model, Settings(task="train", stack="shardwise", **settings), "a100")
        assert ("router-loss" in [note.code for note in prediction.notes]) == (router_loss and bool(settings))
        return prediction.timing.parts["compute"]

    assert compute_seconds(True) == compute_seconds(False)
    assert compute_seconds(True, grad_accum=4) / compute_seconds(False, grad_accum=4) == pytest.approx(4 / 3, rel=0.1)


def test_the_python_api_refuses_a_contradiction_at_once():
    with pytest.raises(InputError, match="--stack shardwise has stock kernels"):
        Settings(stack="shardwise", kernels="fused")


def test_a_stack_that_only_trains_is_planned_for_training():
    assert plan("llama-3.2-1b", Settings(stack="megatron"), "a100").plan.workload.task == "train"


def test_a_run_names_its_stack(cli):
    assert "Stack: shardwise" in cli("measure", "tiny-llama", "--on", "cpu", "--seq", 8, "--steps", 1).out
