import json

import pytest

from shardwise import DoesNotFitError, Hardware, InputError, ModelRef, Settings, plan, read_plan, write_plan
from shardwise.api.planning import prepare
from tests.tiny import write_config

TRAIN = Settings(task="train", seq=32, global_batch=4, pp=2, precision="fp32")


@pytest.fixture(scope="module")
def result():
    return plan("tiny-llama", TRAIN, "2xcpu:256MiB")


@pytest.fixture
def saved(result, tmp_path):
    write_plan(result, tmp_path / "plan.json")
    return tmp_path / "plan.json"


def test_a_saved_plan_runs_as_it_was_planned_on_any_copy_of_the_model(result, saved, tmp_path):
    job = prepare(write_config(tmp_path / "copy"), None, None, saved, task="train")
    assert job.plan.layout == result.plan.layout
    assert job.prediction.peak_bytes == result.prediction.peak_bytes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_whole_json_answer_is_a_plan_too_as_a_shell_saves_it(result, tmp_path, encoding):
    (tmp_path / "answer.json").write_text(json.dumps(result.to_dict(), indent=1), encoding=encoding, newline="\r\n")
    assert read_plan(tmp_path / "answer.json") == result.plan


def test_flags_may_repeat_a_plan(result, saved):
    agreeing = TRAIN.replace(precision="float32", dp=1, shard="full")
    assert prepare("tiny-llama", agreeing, "2xcpu", saved, task=None).plan.layout == result.plan.layout


@pytest.mark.parametrize(
    ("settings", "on", "message"),
    [
        (Settings(seq=64), None, "--seq 64 contradicts the plan, which has --seq 32"),
        (Settings(lora=4), None, "has no --lora"),
        (Settings(global_batch=8), None, "--global-batch 4"),
        (Settings(precision="bf16"), None, "--precision bf16-mixed contradicts"),
        (None, "4xcpu", "which has --on 2xcpu:256MiB"),
        (None, "2xcpu:1GiB", "--on 2xcpu:1GiB contradicts"),
        (None, Hardware(reserve=0), "--reserve 0 contradicts"),
    ],
)
def test_flags_may_not_contradict_a_plan(saved, settings, on, message):
    with pytest.raises(InputError, match=message):
        prepare("tiny-llama", settings, on, saved, task="train")


def test_a_plan_for_another_model_or_task_is_refused(saved):
    with pytest.raises(InputError, match=r"another model.*4 blocks.*6 blocks"):
        prepare(ModelRef(name="tiny-llama", overrides={"num_hidden_layers": 6}), None, None, saved, task="train")
    with pytest.raises(InputError, match="the plan is for --task train"):
        prepare("tiny-llama", None, None, saved, task="generate")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"schema": 99, "kind": "newer-plan"}, "schema 99"),
        ({"schema": 2}, "upgrade shardwise"),
        ({"kind": "measurement"}, "holds a measurement, not a plan"),
        ({"batch": 0}, "--batch must be at least 1"),
        ({"dp": "two"}, r"\$\.dp"),
        ({"dp": 3}, "takes 6 devices"),
        ({"stages": [1, 1]}, "not a cut of 4 blocks"),
        ({"cluster": {"groups": []}}, "no usable devices"),
    ],
)
def test_an_edited_plan_is_checked(saved, edit, message):
    saved.write_text(json.dumps(json.loads(saved.read_text()) | edit))
    with pytest.raises(InputError, match=message):
        prepare("tiny-llama", None, None, saved, task="train")


@pytest.mark.parametrize("rate", [-1.0, 0.0, float("nan"), 1e300])
def test_a_plan_with_an_impossible_rate_is_refused(saved, rate):
    document = json.loads(saved.read_text())
    document["cluster"]["groups"][0]["device"]["link_bytes_per_s"] = rate
    saved.write_text(json.dumps(document))
    with pytest.raises(InputError, match="link_bytes_per_s"):
        prepare("tiny-llama", None, None, saved, task="train")


@pytest.mark.parametrize("place", [-1, 1, 10**30])
def test_a_map_that_names_an_absent_gpu_is_refused(place):
    edited = plan("tiny-llama", Settings(task="generate"), "a100").plan.replace(device_map={"": place})
    with pytest.raises(InputError, match=f"GPU {place}, which is not"):
        prepare("tiny-llama", None, None, edited, task="generate")


def test_the_real_prompt_replaces_the_planned_one():
    made = plan("tiny-llama", Settings(task="generate", seq=64), "cpu:64MiB")
    job = prepare("tiny-llama", None, None, made, task="generate", actual=Settings(seq=5, batch=3))
    assert (job.plan.workload.seq, job.plan.batch, job.plan.device_map) == (5, 3, made.plan.device_map)
    with pytest.raises(DoesNotFitError):
        prepare("tiny-llama", None, None, made, task="generate", actual=Settings(seq=2000, batch=64))


def test_a_run_that_would_not_fit_stops_with_the_fixes_unless_forced():
    settings = Settings(seq=512, batch=8, recompute="none")
    with pytest.raises(DoesNotFitError, match="--force") as stop:
        prepare("tiny-llama", settings, "cpu:32MiB", task="train")
    assert stop.value.answer.fixes[0].flags in stop.value.hint
    assert not prepare("tiny-llama", settings, "cpu:32MiB", task="train", force=True).prediction.fits


def test_what_is_only_described_does_not_start():
    with pytest.raises(InputError, match="another trainer"):
        prepare("tiny-llama", Settings(kernels="fused"), "cpu", task="train")
    with pytest.raises(InputError, match="does not run under --tp"):
        prepare("tiny-llama", Settings(tp=2), "2xcpu", task="generate")


def test_under_torchrun_the_ranks_are_the_devices(monkeypatch):
    launched = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    first, second = (prepare("tiny-llama", Settings(seq=32), task="train").plan for _ in range(2))
    assert first.ranks == 4
    assert first == second
