"""`plan` and the fixes choose only what the stack's own trainer can be told to do."""

import json

import pytest

from shardwise import Hardware, InputError, Settings, estimate, export_plan, plan

DEEPSPEED = Settings(task="train", stack="deepspeed")
WITH_RAM = "4090,cpu:128GiB"


@pytest.mark.parametrize(("shard", "stage"), [(None, 2), ("optimizer", 1), ("gradients", 2), ("full", 3)])
def test_deepspeed_runs_the_plans_stage_on_one_gpu(tmp_path, shard, stage):
    result = plan("llama-3.2-3b", DEEPSPEED.replace(shard=shard), WITH_RAM)
    export_plan(result, tmp_path)
    assert result.fits and "optimizer" in result.plan.offload
    assert result.plan.shard == ("none", "optimizer", "gradients", "full")[stage]
    assert json.loads((tmp_path / "deepspeed.json").read_text())["zero_optimization"]["stage"] == stage


def test_no_offload_is_chosen_that_would_raise_a_given_stage():
    result = plan("llama-3.2-3b", DEEPSPEED.replace(shard="none"), WITH_RAM)
    assert not result.fits and result.fixes[0].flags == "--offload optimizer --shard gradients"


def test_an_answer_names_the_stage_on_one_gpu(cli):
    flags = ("--task", "train", "--stack", "deepspeed", "--shard", "full", "--on", "h100")
    assert "ZeRO-3, batch 1" in cli("estimate", "llama-3.2-1b", *flags).out


def test_deepspeed_gets_no_hsdp_on_a_slow_network():
    result = plan("llama-3.2-1b", DEEPSPEED.replace(shard="full"), Hardware(on="16xa100", network="25Gbit/s"))
    assert {each.dp_replicate for each in (result.plan, *result.alternatives)} == {1}


@pytest.mark.parametrize(
    ("model", "on", "settings"),
    [
        ("llama-3.1-70b", "16xh100", Settings(stack="megatron", pp=2)),
        ("llama-3.1-8b", "8xh100", Settings(stack="torchtitan", tp=1, pp=1, cp=1, batch=5)),
        ("qwen3-0.6b", "4x4090", Settings(stack="torchtitan", pp=1)),
    ],
)
def test_a_plan_that_was_not_made_for_export_can_be_exported(tmp_path, model, on, settings):
    assert export_plan(plan(model, settings, on), tmp_path, model=model)


def test_the_trainer_under_deepspeed_checkpoints_all_blocks_or_none():
    assert plan("llama-3.2-1b", DEEPSPEED, "16x4090").plan.recompute in ("none", "full")


def test_no_fix_puts_megatron_fsdp_in_a_pipeline():
    settings = Settings(task="train", stack="megatron", tp=4, pp=2, shard="optimizer")
    fixes = estimate("llama-3.1-70b", settings, "16xh100").fixes
    assert any("--on" in fix.flags for fix in fixes) and not any("--shard full" in fix.flags for fix in fixes)


def test_a_plan_for_another_trainer_says_so_once():
    warnings = plan("llama-3.2-1b", DEEPSPEED.replace(attention="flash"), "cpu:200GiB").prediction.warnings
    assert " ".join(warnings).count("another trainer") == 1


@pytest.mark.parametrize(
    "flag", [{"fp8": True}, {"compile": True}, {"recompute": 1}, {"gpu_layers": 0}, {"cpu_moe": 1}]
)
def test_a_server_refuses_a_flag_that_it_lacks_even_at_a_value_of_one(flag):
    with pytest.raises(InputError, match="does not go with vllm"):
        estimate("llama-3.2-1b", Settings(task="serve", stack="vllm", **flag), "h100")


def test_a_switch_of_another_task_is_warned_of_and_a_degree_of_one_is_not():
    settings = Settings(task="generate", fp8=True, pp=1, offload="none")
    assert estimate("llama-3.2-1b", settings, "a100").warnings == ("--fp8: no effect on --task generate",)


def test_the_hosts_of_a_rack_are_its_trays(tmp_path):
    export_plan(plan("tiny-llama", Settings(task="train", shard="full"), "16xgb200", exportable=True), tmp_path)
    assert "num_machines: 4\n" in (tmp_path / "accelerate.yaml").read_text()
    served = plan("llama-3.2-1b", Settings(task="serve", tp=1, pp=1, concurrency=16), "16xgb200")
    assert served.plan.dp == 16 and "--data-parallel-size" not in served.command
