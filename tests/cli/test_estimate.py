import json
import subprocess
import sys

import pytest

from tests.tiny import write_config

KEYS = {
    *("schema", "parameters", "active_parameters", "flops_per_token", "fits", "peak_bytes", "kv_cache_bytes"),
    *("step_seconds", "tokens_per_second", "mfu", "devices", "assumptions"),
}
DEVICE_KEYS = {"name", "blocks", "peak_bytes", "parts", "state", "reserve_bytes", "capacity_bytes"}


@pytest.fixture
def estimate(cli):
    return lambda flags, *more: cli("estimate", *flags.split(), *more)


def test_without_a_task_both_are_answered(estimate):
    result = estimate("llama-3.1-8b --on rtx-4090 --json")

    assert set(result.json) == {"generate", "train"}
    assert (result.json["generate"]["fits"], result.json["train"]["fits"], result.status) == (True, False, 1)
    for task, answer in result.json.items():
        assert answer == estimate(f"llama-3.1-8b --on rtx-4090 --json --task {task}").json
        assert answer.keys() >= KEYS
        assert answer["devices"][0].keys() >= DEVICE_KEYS


def test_flags_for_one_half_leave_the_other_alone(estimate):
    result = estimate("tiny-llama --on 2xa100 --quantize nf4 --shard none --seq 64 --new-tokens 9 --json")
    assert (result.status, result.err) == (0, "")
    assert (result.json["train"]["workload"]["lora"]["rank"], result.json["generate"]["workload"]["lora"]) == (16, None)


@pytest.mark.parametrize(
    "flags",
    [
        "--task train --on a100 --lora 8 --seq 1k",
        "--task train --on 8xh100 --pp 4 --grad-accum 8 --attention eager",
        "--task generate --on rtx-4090",
        "--task generate --on 2xrtx-3060",
        "--task forward --on rtx-4090",
    ],
)
def test_the_limits_are_safe_and_one_more_is_not(estimate, flags):
    def is_safe(answer):
        return answer["fits"] and not answer["tight"]

    flags = f"llama-3.1-8b {flags} --json"
    answer = estimate(flags).json
    for flag, limit in (("--batch", answer["max_batch"]), ("--seq", answer["max_seq"])):
        assert limit == 0 or is_safe(estimate(flags, flag, limit).json)
        assert not is_safe(estimate(flags, flag, limit + 1).json)


def test_one_listed_device_offloads_nothing(estimate):
    answer = estimate("llama-3.1-70b --task generate --on rtx-4090 --json").json
    (device,) = answer["devices"]
    assert (answer["fits"], device["blocks"], device["parts"]["weights"] // 10**9) == (False, 80, 141)


def test_tokens_and_price_give_days_hours_and_cost(estimate):
    flags = "llama-3.1-8b --task train --on 64xh100 --tokens 1T --price 2.50"
    answer = estimate(flags, "--json").json
    hours = 1e12 / answer["tokens_per_second"] / 3600
    assert answer["bill"] == pytest.approx(
        {"tokens": 10**12, "days": hours / 24, "gpu_hours": 64 * hours, "cost": 160 * hours}
    )
    assert f"{160 * hours:,.0f}" in estimate(flags).out


def test_the_smallest_of_unequal_gpus_decides(estimate):
    result = estimate("llama-3.2-1b --task train --on a100,rtx-3060 --seq 4k")
    assert result.out.startswith("Does not fit")
    assert "the smallest of 2 devices" in result.out.splitlines()[0]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("gpt2 --task train --on a100 --seq 2k", "past the model's limit of 1,024"),
        ("gpt2 --task generate --on a100 --recompute full", "--recompute: no effect"),
        ("gpt2 --task train --on gpu:80GiB --tokens 1B", "--tokens needs a speed"),
        ("tiny-llama --task train --on 16xa100 --tp 4 --pp 4 --grad-accum 2 --gpus-per-node 2", ""),
        ("gpt2 --task train --on 10xa100 --tp 2 --pp 5 --kernels fused", ""),
    ],
)
def test_odd_set_ups_are_answered(estimate, flags, warning):
    result = estimate(flags, "--json")
    assert (result.status, bool(result.err)) == (0, bool(warning))
    assert warning in result.err
    assert warning in "".join(result.json["warnings"])


@pytest.mark.parametrize(
    ("flags", "message", "hint"),
    [
        ("--on 3xa100 --tp 3", "32 attention heads cannot be shared evenly by 3", "--tp 2"),
        ("--on 8xa100 --pp 3", "takes 6 devices, and 8 devices are listed", "--dp 4 --tp 1 --pp 2"),
        ("--on a100 --tp 2", "1 device is listed", "--on 2xa100-sxm-80gb"),
        ("--on 8xa100 --global-batch 12", "does not divide by dp 8", "--global-batch 16"),
        ("--on a100 --quantize nf4", "cannot be trained", "--lora 16"),
        ("--on a100 --price 2", "--price", "--tokens"),
    ],
)
def test_a_split_that_cannot_work_names_one_that_would(estimate, flags, message, hint):
    result = estimate(f"llama-3.1-8b --task train {flags} --json")
    error, _, advice = result.err.partition("hint:")
    assert (result.status, result.out) == (2, "")
    assert message in error
    assert hint in advice


def test_degrees_without_a_list_take_cpu_processes(estimate, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    answer = estimate("tiny-llama --task train --dp 2 --pp 2 --json").json
    assert [(group["device"]["id"], group["count"]) for group in answer["cluster"]["groups"]] == [("cpu", 4)]


def test_a_saved_plan_is_estimated_as_it_was_planned(cli, tmp_path):
    path = tmp_path / "a plan.json"
    planned = cli("plan", "llama-3.2-1b", "--on", "4xa100", "--pp", 4, "-o", path, "--json")
    again = cli("estimate", "llama-3.2-1b", "--plan", path, "--json").json

    assert json.loads(path.read_text()) == planned.json["plan"]
    assert planned.json.keys() >= {"fits", "plan", "prediction", "alternatives", "fixes"}
    assert again["devices"] == planned.json["prediction"]["devices"]


def test_no_plan_is_saved_when_nothing_fits(cli, tmp_path):
    result = cli("plan", "llama-3.1-8b", "--on", "t4:4GiB", "-o", tmp_path / "plan.json", "--json")
    assert (result.status, result.json["fits"], list(tmp_path.iterdir())) == (1, False, [])
    assert "no plan was written" in result.err


def test_answers_import_no_torch_and_a_traced_model_says_what_to_install(tmp_path):
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "numpy", "huggingface_hub"]))
        from shardwise.cli.main import main
        statuses = [main([name, "gpt2", "--on", "2xa100", "--global-batch", "2"]) for name in ("estimate", "plan")]
        print(*statuses, main(["estimate", sys.argv[1]]))
    """
    folder = write_config(tmp_path, {"model_type": "t5"})
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "0 0 2"
    assert "'t5' has to be traced" in done.stderr
    assert "shardwise[run]" in done.stderr


def test_a_model_that_is_not_described_is_traced_and_planned(cli, tmp_path):
    pytest.importorskip("torch")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    folder = write_config(tmp_path, {"model_type": "bert", "vocab_size": 99, **sizes})
    overview = cli("estimate", folder, "--on", "cpu:1GiB", "--seq", 16, "--json").json
    planned = cli("plan", folder, "--on", "cpu:1GiB", "--seq", 16, "--global-batch", 1, "--json").json

    assert (overview["generate"]["workload"]["task"], overview["train"]["method"]) == ("forward", "trace")
    assert (planned["fits"], planned["prediction"]["peak_bytes"]) == (True, overview["train"]["peak_bytes"])
