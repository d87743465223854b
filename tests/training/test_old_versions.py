"""Each folder under `fixtures` was written by the version that it is named after. Never write one again: add one.

In a new folder with `model/config.json` and `ids.npy`:

    shardwise plan model --task train --on 2xcpu:1GiB --dp 2 --shard full --seq 8 --global-batch 4 -o plan.json
    shardwise train model --plan plan.json --data ids.npy --from-scratch --lr 0.01 --decay cosine --warmup 1 \
        --steps 5 --save-every 2 --out run --json

Keep `run/step-2`, and the result's `losses` as `losses.json`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import shardwise
from shardwise.training.data.shuffle import sample_at

FIXTURES = sorted(path for path in (Path(__file__).parent / "fixtures").iterdir() if path.is_dir())


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def old(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "old")


def test_an_old_plan_opens(old):
    plan = shardwise.read_plan(old / "plan.json")
    assert (plan.dp, plan.shard, plan.global_batch, plan.workload.seq) == (2, "full", 4, 8)


@pytest.mark.parametrize("layout", [[], ["--on", "cpu"], ["--plan", "plan.json"]], ids=["own", "other", "plan"])
def test_an_old_run_resumes(cli, old, layout, monkeypatch):
    monkeypatch.chdir(old)
    rest = cli("train", "model", "--data", "ids.npy", "--out", "run", "--resume", "--json", *layout)
    assert rest.status == 0, rest.err
    assert rest.json["losses"] == pytest.approx(json.loads((old / "losses.json").read_text())[2:], abs=1e-4)


def test_an_old_checkpoint_verifies_and_converts(cli, old):
    assert cli("checkpoint", "verify", old / "run").status == 0
    assert cli("checkpoint", "convert", old / "run", old / "hf").status == 0
    rows = torch.from_numpy(np.load(old / "ids.npy")).long().view(-1, 8)
    third_batch = rows[[sample_at(position, len(rows), 0) for position in range(8, 12)]]
    loss = transformers.AutoModelForCausalLM.from_pretrained(old / "hf")(third_batch, labels=third_batch).loss
    assert loss.item() == pytest.approx(json.loads((old / "losses.json").read_text())[2], abs=1e-4)
