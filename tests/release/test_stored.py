"""What users stored with a release opens whole, and goes on as it would have."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import shardwise
from shardwise.hardware.calibration import calibration_path
from shardwise.hardware.host import processor_name
from tests.release.record import MEASUREMENTS, own_loop_step
from tests.release.surface import run


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("text-run", "--data text.txt"),
        ("text-run", "--data text.txt --on cpu:1GiB"),
        ("text-run", "--data text.txt --plan training-plan.json --kernels stock"),
        ("lora-run", "--data chats.jsonl"),
        ("text-run", "--data text.txt --on 2xcpu:1GiB --cp 2 --offload optimizer"),
        ("lora-run", "--data chats.jsonl --on 2xcpu:1GiB --dp 2 --shard full"),
    ],
)
def test_runs_resume_to_the_same_losses(recorded, name, flags):
    status, rest = run(f"train model --out {name} --resume {flags}")
    assert (status, rest["first_step"]) == (0, 3)
    assert rest["losses"] == pytest.approx(recorded("losses.json")[name][2:], abs=1e-5)


def test_a_loop_of_ones_own_resumes_to_the_same_losses(recorded):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    optimizer = torch.optim.AdamW(model.parameters())
    assert shardwise.checkpoint.load("own-loop", model, optimizer).step == 2
    losses = [own_loop_step(model, optimizer) for _ in range(3)]
    assert losses == pytest.approx(recorded("losses.json")["own-loop"][2:], abs=1e-5)


@pytest.mark.parametrize("source", ["text-run", "own-loop", "lora-run --base model"])
def test_checkpoints_verify_and_convert(recorded, source):
    assert run(f"checkpoint verify {source.split()[0]}")[0] == 0
    assert run(f"checkpoint convert {source} converted")[0] == 0
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("model", "converted"))
    assert not torch.equal(*(model.model.layers[0].self_attn.v_proj.weight for model in (before, after)))


def test_the_training_plan_runs(recorded):
    status, result = run("train model --plan training-plan.json --data text.txt --lr 0.01 --steps 1 --out new")
    assert (status, len(result["runs"][0]["peak_bytes"])) == (0, 2)
    assert result["prediction"]["layout"]["shard"] == "full"


def test_the_generation_plan_gives_the_same_tokens(recorded):
    assert run(MEASUREMENTS["generate.json"])[1]["outputs"] == recorded("generate.json")["outputs"]


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_golden_measurement_is_comparable_with_a_new_one(recorded, name):
    rules = shardwise.GateRules(any_device=True, only="speed")
    result = shardwise.gate(name, run(MEASUREMENTS[name])[1], rules)
    assert (result.differences, result.verdict != "not-comparable") == ((), True)


def test_the_calibration_is_used(recorded):
    path = calibration_path(processor_name())
    path.parent.mkdir(parents=True)
    shutil.copy(Path("calibration.json"), path)
    _, answer = run("estimate model --task train --on cpu:1GiB")
    assert answer["timing"]["basis"] == "calibration"
    assert answer["cluster"]["groups"][0]["device"]["calibrated"] == recorded("calibration.json")["measured_at"]
