"""Fixes, runners-up and refusals where a job has context or expert parallelism, or offloads."""

import pytest


@pytest.fixture
def ask(cli):
    return lambda line: cli(*line.split(), "--task", "train", "--json").json


def test_a_job_with_cp_that_fits_at_no_length_is_answered(ask):
    answer = ask("estimate llama-3.1-70b --on 8xh100 --seq 128k --cp 4 --stack torchtitan")
    assert not answer["fits"] and answer["max_seq"] == 0


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("llama-3.1-70b --on 64xh100 --seq 512k --stack torchtitan --tp 8", "--cp 4"),
        ("qwen3-235b-a22b --on 64xh100 --seq 4k --stack megatron --pp 8", "--ep 8"),
        ("llama-3.1-8b --on rtx-4090,cpu:256GiB --seq 8k", "--offload optimizer"),
        ("llama-3.1-8b --on 2xrtx-4090,cpu:64GiB --seq 8k --offload optimizer", "--on 2xrtx-4090,cpu:128GiB"),
        (
            "llama-3.1-8b --on rtx-4090,cpu:4GiB --seq 32k --lora 16 --quantize nf4 --stack shardwise "
            "--offload activations",
            "--offload none",
        ),
    ],
)
def test_a_fix_that_takes_a_new_axis_gives_what_it_promised(ask, line, flag):
    fix = next(fix for fix in ask(f"estimate {line}")["fixes"] if flag in fix["flags"])
    fixed = ask(f"estimate {line} {fix['flags']}")
    assert fixed["fits"] and fixed["peak_bytes"] == fix["peak_bytes"]


def test_a_runner_up_without_ep_says_so_in_its_flags(ask):
    line = "plan qwen3-30b-a3b --on 16xh100 --seq 8k --global-batch 16 --tp 1 --pp 1"
    other = next(other for other in ask(line)["alternatives"] if other["ep"] == 1)
    assert ask(f"{line} {other['flags']}")["plan"]["ep"] == 1


def test_a_plan_says_why_it_offloads_unless_it_was_told_to(ask):
    line = "plan llama-3.1-8b --on rtx-4090,cpu:256GiB --seq 8k"
    assert "offloading" in [reason["choice"] for reason in ask(line)["reasons"]]
    assert "offloading" not in [reason["choice"] for reason in ask(f"{line} --offload weights")["reasons"]]


def test_a_ring_is_planned_only_with_equal_chunks(ask):
    answer = ask("plan llama-3.1-8b --on 6xh100 --seq 64k --stack torchtitan --tp 1 --pp 1 --global-batch 6")
    assert {each["cp"] for each in (answer["plan"], *answer["alternatives"])} <= {1, 2}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--on m4-max:64GiB --offload optimizer", "saves nothing"),
        ("--on 8xh100 --stack torchtitan --offload activations", "has no --offload activations"),
        ("--on 8xh100 --stack megatron --cp 2 --attention eager", "only with fused attention"),
    ],
)
def test_a_saving_that_would_not_come_about_is_refused(cli, flags, words):
    result = cli("estimate", "llama-3.1-8b", "--task", "train", *flags.split())
    assert result.status == 2 and words in result.err


def test_megatron_gathers_a_row_for_each_pick_where_tp_divides_the_experts(ask):
    def traffic(stack, picks):
        line = f"estimate qwen3-30b-a3b --on 8xh100 --seq 32k --tp 8 --sequence-parallel --stack {stack}"
        return ask(f"{line} --set num_experts_per_tok={picks}")["timing"]["parts"]["tensor-parallel"]

    # Attention's share stays, and the experts' is eight times as large.
    assert 3 < traffic("megatron", 8) / traffic("megatron", 1) < 4.5
    assert traffic("transformers", 8) == pytest.approx(traffic("transformers", 1), rel=0.05)


def test_megatron_is_not_planned_with_fsdp_in_a_pipeline(ask):
    answer = ask("plan llama-3.1-8b --on 8xh100 --stack megatron --pp 2 --tp 1 --cp 1")
    assert answer["plan"]["shard"] in ("none", "optimizer")
    assert not any(f"--shard {s}" in each["flags"] for each in answer["alternatives"] for s in ("gradients", "full"))


def test_an_export_folder_that_is_named_as_a_stack_is_warned_of(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "add --stack megatron" in cli("plan", "llama-3.2-1b", "--on", "h100", "--export", "megatron").err
