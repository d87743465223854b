"""An edited file, estimated again, gives the figure that its fix promised."""

import copy
import shlex
from itertools import product
from pathlib import Path

import pytest

from shardwise import Settings, estimate, plan

MODEL = "meta-llama/Llama-3.2-3B"
AXOLOTL = {"base_model": MODEL, "sequence_len": 2048, "micro_batch_size": 8, "gradient_accumulation_steps": 1}
QLORA = AXOLOTL | {"adapter": "qlora", "load_in_4bit": True, "lora_r": 16, "lora_target_linear": True}
FACTORY = {"model_name_or_path": MODEL, "finetuning_type": "full", "bf16": True, "optim": "adamw_torch"}
ZERO1 = {"train_micro_batch_size_per_gpu": 8, "bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}
LAUNCH = {"distributed_type": "MULTI_GPU", "num_processes": 2, "mixed_precision": "bf16"}
FSDP1 = {"fsdp": ["full_shard"], "fsdp_config": {"fsdp_sharding_strategy": "SHARD_GRAD_OP"}}
LEAN_QLORA = QLORA | {"gradient_checkpointing": True, "sequence_len": 256, "micro_batch_size": 1}
JOBS = {
    "axolotl qlora": ({"job.yml": QLORA}, "--on 4090"),
    "axolotl at its loading": ({"job.yml": LEAN_QLORA}, "--on gpu:4.25GiB"),
    "axolotl fsdp": ({"job.yml": AXOLOTL | FSDP1}, "--on 2xa100:40GiB"),
    "axolotl with a flag": ({"job.yml": QLORA | {"gradient_checkpointing": True}}, "--on 4090 --batch 16"),
    "axolotl deepspeed": ({"job.yml": AXOLOTL | {"deepspeed": "ds.json"}, "ds.json": ZERO1}, "--on 2xa100:40GiB"),
    "llama-factory": ({"job.yml": FACTORY}, "--on 4090"),
    "trl": ({"job.yml": {"model_name_or_path": MODEL}, "launch.yml": LAUNCH}, "--job launch.yml --on 2x4090"),
    "deepspeed alone": ({"ds.json": ZERO1}, "--job ds.json --on 2xa100:40GiB"),
}


def edited_by_hand(files, diff):
    files = copy.deepcopy(files)
    for edit in diff:
        *sections, key = edit["key"].split(".")
        holder = files[edit["file"]]
        for section in sections:
            holder = holder[section]
        assert holder.get(key) == edit["old"]
        holder[key] = edit["new"]
    return files


@pytest.mark.parametrize("command", ["estimate", "plan"])
@pytest.mark.parametrize("case", JOBS)
def test_each_fix_keeps_its_promise_and_no_file_is_changed(save, cli, case, command):
    files, flags = JOBS[case]
    asked = ["job.yml" if "job.yml" in files else MODEL, *shlex.split(flags), "--json"]
    saved = {name: Path(save(values, name)).read_bytes() for name, values in files.items()}
    result = cli(command, *asked)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == saved
    assert result.status == (0 if result.json["fits"] else 1)
    assert any(fix["edits"] for fix in result.json["fixes"])
    for fix in result.json["fixes"]:
        for name, values in edited_by_hand(files, fix["diff"]).items():
            save(values, name)
        again = cli("estimate", *asked, *shlex.split(fix["other_flags"]))
        assert (again.status, again.json["peak_bytes"]) == (0, fix["peak_bytes"]), fix
        assert again.json["tokens_per_second"] == fix["tokens_per_second"]


@pytest.mark.parametrize("job", [QLORA, AXOLOTL | {"deepspeed": "ds.json"}])
def test_edits_alone_and_flags_alone_each_say_the_whole_fix(save, cli, job):
    save(ZERO1, "ds.json")
    fix = estimate(save(job), on="2xa100:40GiB").fixes[0]
    by_flags = cli("estimate", "job.yml", "--on", "2xa100:40GiB", *shlex.split(fix.flags), "--json").json
    assert by_flags["peak_bytes"] == fix.peak_bytes
    assert estimate(save(job | fix.edits), on="2xa100:40GiB").peak_bytes == fix.peak_bytes


def test_plan_is_as_fast_as_any_file_that_keeps_the_result(save):
    speeds = []
    for batch, checkpointing, cut in product((1, 2, 4, 8), (False, True), (False, True)):
        keys = {"micro_batch_size": batch, "gradient_accumulation_steps": 8 // batch}
        keys |= {"gradient_checkpointing": checkpointing, "plugins": ["CutCrossEntropyPlugin"] * cut}
        answer = estimate(save(QLORA | keys), on="a100:40GiB")
        speeds += [answer.tokens_per_second] if answer.fits and not answer.tight else []
    found = plan(save(QLORA), on="a100:40GiB")
    assert found.prediction.tokens_per_second >= 0.99 * max(speeds) > min(speeds)
    assert (found.plan.global_batch, found.plan.workload) == (8, found.unedited.workload)
    assert plan(save(QLORA | found.fixes[0].edits), on="a100:40GiB").fixes == ()


def test_plan_holds_flags_fixed_and_can_hand_the_job_to_our_engine(save):
    assert plan(save(QLORA), Settings(recompute="full"), "a100").plan.recompute == "full"
    ours = plan("job.yml", Settings(stack="shardwise"), "a100").plan
    assert (ours.workload.stack, ours.global_batch, ours.workload.lora.rank) == ("shardwise", 8, 16)


def test_a_fix_is_shown_as_a_diff(save, cli):
    result = cli("estimate", save(QLORA | {"gradient_checkpointing": True}), "--on", "4090")
    lines = [line.strip() for line in result.out.splitlines()]
    assert result.status == 1
    assert {"in job.yml", "- micro_batch_size: 8", "+ micro_batch_size: 4", "+ gradient_accumulation_steps: 2"} <= {
        *lines
    }


def test_no_fix_asks_a_trainer_to_split_its_model(save):
    arguments = save({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "bf16": True}, "args.json")
    fixes = estimate("qwen3-8b", on="a100", job=arguments).fixes
    assert any("--on" in fix.other_flags for fix in fixes)
    assert not {"--pp", "--tp", "--cp"} & {word for fix in fixes for word in fix.flags.split()}


def test_context_parallelism_that_fits_at_no_length_is_still_answered(save):
    assert not estimate(save(QLORA | {"context_parallel_size": 2}), on="2xgpu:2GiB").fits


def test_plan_on_any_card_counts_on_its_edits(save):
    smallest = plan(save(QLORA), on="any")
    assert smallest.fits and not smallest.unedited.fits
    assert any(text.startswith("From the job, as edited") for text in smallest.prediction.assumptions)
    assert smallest.prediction.options[0].peak_bytes == smallest.prediction.peak_bytes


def test_a_job_that_fails_while_it_loads_is_given_the_key_for_that(save):
    answer = estimate(save(LEAN_QLORA), on="gpu:4.25GiB")
    assert (answer.fits, answer.tightest.peak_phase) == (False, "loading")
    assert any(fix.edits.get("embeddings_skip_upcast") for fix in answer.fixes)
