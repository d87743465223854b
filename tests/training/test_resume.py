import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers

from shardwise.checkpoint.store.saved_step import SavedStep
from tests import tiny
from tests.training.runs import COMMAND, SEQ, log_of, same_weights, saved_steps, train_args

ROOT = Path(__file__).parents[2]
SMALL = f"--on cpu --seq {SEQ} --global-batch 4 --lr 1e-3"


@pytest.fixture(scope="module")
def stopped(train, tmp_path_factory):
    """A run of four steps with a checkpoint at every second, and a function that copies it."""
    out = tmp_path_factory.mktemp("stopped") / "run"
    train(out, f"{SMALL} --steps 4 --save-every 2")
    return lambda folder: shutil.copytree(out, folder / "run")


@pytest.fixture(scope="module")
def six_losses(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("six"), f"{SMALL} --steps 6").json["losses"]


@pytest.mark.parametrize(
    "layout",
    [
        "--on cpu",
        "--on 2xcpu --dp 2 --shard full",
        "--on 2xcpu --pp 2",
        "--on 2xcpu --dp 2 --shard optimizer --lora 4 --lora-dropout 0.1",
    ],
)
def test_a_resumed_run_is_bit_identical_with_dropout(train, tmp_path, layout):
    """50 samples in steps of 8 or 16: step 8 or 4 lies inside the second epoch."""
    flags = f"{layout} --seq {SEQ} --batch 4 --grad-accum 2 --set attention_dropout=0.1 --lr 1e-3 --warmup 2"
    stop = 4 if "--dp" in layout else 8
    whole = train(tmp_path / "whole", f"{flags} --decay cosine --steps {stop + 2} --save-every {stop}").json
    shutil.copytree(tmp_path / "whole" / f"step-{stop}", tmp_path / "cut" / f"step-{stop}")
    torch.manual_seed(123)
    rest = train(tmp_path / "cut", "--resume").json  # every option is the run's own
    assert rest["first_step"] == stop + 1
    for figure in ("losses", "grad_norms", "learning_rates"):
        assert rest[figure] == whole[figure][stop:]
    name = "adapter_model.safetensors" if "--lora" in layout else "model.safetensors"
    assert same_weights(tmp_path / "whole", tmp_path / "cut", name)


def test_a_sharded_run_resumes_on_any_number_of_ranks(train, tmp_path):
    flags = f"--on 2xcpu --dp 2 --shard full --seq {SEQ} --global-batch 12 --optimizer adam --lr 1e-3"
    whole = train(tmp_path / "whole", f"{flags} --steps 6 --save-every 3").json
    for index, layout in enumerate(["--on cpu", "--on 3xcpu --dp 3", "--pp 2 --on 2xcpu", "--tp 2 --on 2xcpu"]):
        out = tmp_path / str(index)
        shutil.copytree(tmp_path / "whole" / "step-3", out / "step-3")
        rest = train(out, f"{layout} --resume")
        assert rest.json["losses"] == pytest.approx(whole["losses"][3:], abs=1e-5)
        assert "warning" not in rest.err
        expected, found = (SavedStep(folder / "step-6").tensors for folder in (tmp_path / "whole", out))
        assert found.keys() == expected.keys()
        for name in (name for name in found if name.startswith("optimizer")):
            torch.testing.assert_close(found[name].read(), expected[name].read(), atol=1e-6, rtol=1e-3)


def test_a_longer_run_is_the_same_run(train, stopped, six_losses, tmp_path):
    out = stopped(tmp_path)
    rest = train(out, f"{SMALL} --steps 6 --resume")
    assert (rest.json["losses"], rest.json["notes"]) == (six_losses[4:], [])
    assert [line["loss"] for line in log_of(out)] == six_losses
    again = train(out, "--resume").json
    assert (again["first_step"], again["losses"], again["finished"]) == (7, [], True)
    assert "--steps 9" in train(out, "--resume --steps 3", status=2).err


def test_a_damaged_checkpoint_is_named_passed_over_and_replaced(train, cli, stopped, six_losses, tmp_path):
    out = stopped(tmp_path)
    victim = max((out / "step-4").iterdir(), key=lambda file: file.stat().st_size)
    data = bytearray(victim.read_bytes())
    data[len(data) // 2] ^= 1
    victim.write_bytes(data)
    rest = train(out, "--resume --steps 6 --keep 2")
    assert victim.name in rest.err
    assert (rest.json["first_step"], rest.json["losses"]) == (3, six_losses[2:])
    assert [line["step"] for line in log_of(out)] == [1, 2, 3, 4, 5, 6]
    assert saved_steps(out) == [4, 6]
    assert cli("checkpoint", "verify", out).status == 0


def test_resume_never_starts_afresh(cli, inputs, train, stopped, tmp_path):
    assert "no checkpoint to resume" in train(tmp_path / "new", f"{SMALL} --resume", status=2).err
    out = stopped(tmp_path)
    for file in out.glob("step-*/training.json"):
        file.unlink()
    assert "training.json" in train(out, "--resume --steps 6", status=1).err
    assert saved_steps(out) == [2, 4]


def test_a_change_to_what_is_learnt_is_refused_or_announced(train, inputs, stopped, tmp_path):
    out = stopped(tmp_path)
    assert "--resume" in train(out, SMALL, status=2).err
    for flags, fault in [
        ("--global-batch 8", "--global-batch was 4 and is now 8"),
        ("--seq 8", "--seq was 16 and is now 8"),
        ("--seed 1", "--seed was 0 and is now 1"),
        ("--optimizer sgd", "--optimizer was adamw and is now sgd"),
        ("--lora 4", "--lora was not set and is now 4"),
        ("--set num_hidden_layers=2", "another architecture"),
        ("--batch 3", "keeps the run's global batch of 4"),
    ]:
        assert fault in train(out, f"--resume --steps 6 {flags}", status=2).err
    assert "are not those that it trained on" in train(out, "--resume --steps 6", data="valid.npy", status=2).err
    assert saved_steps(out) == [2, 4]

    np.save(tmp_path / "moved.npy", np.load(inputs / "ids.npy").astype("uint8"))
    changed = train(out, "--resume --steps 5 --lr 0.5 --set attention_dropout=0.2", data=tmp_path / "moved.npy")
    assert "--lr was 0.001 and is now 0.5: this changes what is learnt from step 5 on" in changed.err
    assert "attention_dropout was 0.0 and is now 0.2" in changed.err
    assert changed.json["learning_rates"] == [0.5]


def test_adapters_do_not_resume_on_other_weights(train, tmp_path):
    train(tmp_path / "run", f"{SMALL} --lora 2 --steps 1")
    tiny.build(seed=1).save_pretrained(tmp_path / "other")
    assert "other weights" in train(tmp_path / "run", "--resume --steps 2", model=tmp_path / "other", status=2).err


def test_keep_spares_the_best_across_a_resume(train, tmp_path):
    np.save(tmp_path / "unseen.npy", np.arange(128, 256))  # the more the model learns, the less it expects these
    first = train(
        tmp_path / "run", f"{SMALL} --steps 3 --save-every 1 --keep 2", "--eval-data", tmp_path / "unseen.npy"
    )
    validations = first.json["validations"] + train(tmp_path / "run", "--resume --steps 8").json["validations"]
    best = min(validations, key=lambda validation: validation["loss"])["step"]
    assert len(validations) == 8 and best < 4
    assert saved_steps(tmp_path / "run") == [best, 7, 8]


@pytest.mark.parametrize("background", ["--background-save", "--no-background-save"])
def test_a_full_disk_is_named_and_harms_no_checkpoint(
    train, cli, stopped, six_losses, tmp_path, monkeypatch, background
):
    def no_space(descriptor):
        raise OSError(28, os.strerror(28))

    out = stopped(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        failed = train(out, f"--resume --steps 6 --keep 1 {background}", status=4)
    assert "full" in failed.err and "Traceback" not in failed.err
    assert saved_steps(out) == [2, 4]
    assert train(out, "--resume --steps 6").json["losses"] == six_losses[4:]


def survivors(processes, patience_seconds=60):
    """Those that go on running. An orphan that has ended stays a zombie where nothing reaps it."""

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience_seconds
    while (processes := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes


@pytest.mark.parametrize(
    ("on", "stop"),
    [("2xcpu", lambda pid: os.killpg(pid, signal.SIGINT)), ("cpu", lambda pid: os.kill(pid, signal.SIGTERM))],
    ids=["ctrl-c", "sigterm"],
)
def test_a_signal_saves_and_exits_and_a_live_run_is_locked(train, inputs, tmp_path, on, stop):
    out, flags = tmp_path / "run", f"--on {on} --seq {SEQ} --global-batch 4 --batch 2 --lr 1e-3"
    command = [*COMMAND, *train_args(inputs, out, f"{flags} --steps 100000 --save-every 0")]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        try:
            assert any(line.startswith("step 1/") for line in job.stderr)
            helpers = psutil.Process(job.pid).children(recursive=True)
            assert "another run is writing" in train(out, "--resume", status=2).err
            stop(job.pid)
            shown, errors = job.communicate(timeout=60)
        finally:
            job.kill()
    [step] = saved_steps(out)
    assert (job.returncode, "Traceback" in errors) == (130, False)
    assert f"Stopped after step {step} of 100000" in shown
    assert survivors(helpers) == []
    train(out, f"--resume --steps {step + 2}")
    train(tmp_path / "whole", f"{flags} --steps {step + 2}")
    assert same_weights(out, tmp_path / "whole")


def test_two_torchrun_nodes_resume_a_run_of_one_rank(inputs, stopped, six_losses, tmp_path):
    out = stopped(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    args = train_args(inputs, out, "--resume --steps 6 --json")
    nodes = [
        subprocess.Popen(
            [sys.executable, *torchrun.split(), "--node-rank", str(node), "-m", "shardwise", *args],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "SHARDWISE_HOME": str(tmp_path / f"home-{node}")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        (first, errors), (second, more_errors) = (node.communicate(timeout=200) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], errors + more_errors
    result = json.loads(first)
    assert second == ""
    assert result["losses"] == pytest.approx(six_losses[4:], abs=1e-5)
    assert len(result["runs"][0]["peak_bytes"]) == 2
    assert transformers.AutoModelForCausalLM.from_pretrained(out).num_parameters() == 180_800


def test_runs_killed_at_random_moments_end_on_the_same_weights():
    command = [sys.executable, ROOT / "benchmarks" / "kill_soak.py", "--kills", "4", "--seed", "1"]
    soak = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert "4 kills over" in soak.stdout
