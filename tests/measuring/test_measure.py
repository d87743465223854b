"""`measure`, and the trace of split layouts against its real ranks."""

import json

import pytest

import shardwise
from shardwise import Settings
from shardwise.report.terminal import show
from tests.tiny import TINY_LLAMA, write_config
from tests.tracing import reference
from tests.tracing.zoo import ZOO

SMALL = {"batch": 2, "seq": 48, "recompute": "none", "loss": "plain"}


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (TINY_LLAMA, Settings(task="train", stack="transformers", **SMALL)),
        (ZOO["t5"], Settings(task="train", **SMALL)),
        (TINY_LLAMA, Settings(task="forward", batch=2, seq=48)),
        (TINY_LLAMA, Settings(task="generate", batch=2, seq=48, new_tokens=4, prefill_chunk=16)),
    ],
)
def test_the_peak_is_that_of_a_plain_loop(tmp_path, config, settings):
    measurement = shardwise.measure(write_config(tmp_path, config), settings, "cpu", steps=2)
    (run,) = measurement.runs
    assert run.peak_bytes[0] == pytest.approx(reference.true_peak(config, settings), rel=0.003)
    assert run.phases[0].keys() == measurement.prediction.devices[0].phases.keys()
    assert len(run.samples_seconds) == 2
    assert run.tokens_per_second * run.step_seconds == pytest.approx(2 * (settings.new_tokens or 48))


@pytest.mark.parametrize(
    "split",
    [
        {"dp": 2, "shard": "full", "precision": "bf16-mixed"},
        {"tp": 2, "sequence_parallel": True},
        {"pp": 2, "schedule": "1f1b", "grad_accum": 6},
    ],
)
def test_the_trace_of_a_split_is_close_to_each_real_rank(split):
    settings = Settings(**{"task": "train", "dp": 1, "tp": 1, "pp": 1, **SMALL, **split})
    plan = shardwise.plan("tiny-llama", settings, "2xcpu:1GiB")
    (run,) = shardwise.measure("tiny-llama", plan=plan, steps=1).runs
    traced = shardwise.estimate("tiny-llama", plan=plan, trace=True)
    devices = [device for device in traced.devices for _ in range(device.ranks)]
    assert [device.peak_bytes for device in devices] == pytest.approx(run.peak_bytes, rel=0.01)
    assert devices[0].state == pytest.approx(run.state[0], rel=0.001)


def test_runs_repeat_and_go_through_the_gate(cli, tmp_path, capsys):
    saved = tmp_path / "golden.json"
    result = cli("measure", "tiny-llama", "--on", "cpu", "--seq", 32, "--runs", 2, "--steps", 1, "-o", saved, "--json")
    first, second = result.json["runs"]
    assert (result.status, result.json) == (0, json.loads(saved.read_text()))
    assert (first["loss"], first["peak_bytes"]) == (second["loss"], second["peak_bytes"])
    assert first["loss"] == pytest.approx(5.55, abs=0.1)  # ln 256
    assert result.json["machine"]["versions"]["torch"]
    assert cli("gate", saved, saved, "--only", "memory").status == 0

    other = shardwise.measure("tiny-llama", Settings(seq=16), "cpu", steps=1)
    assert shardwise.gate(saved, other).verdict == "not-comparable"
    show(other)
    text = capsys.readouterr().out
    assert all(row in text for row in ("weights", "gradients", "optimizer state", "peak in forward", "Tokens/s"))
    assert max(map(len, text.splitlines())) <= 80


def test_a_plan_that_offloads_is_measured_through_the_loader(tmp_path):
    folder = write_config(tmp_path, num_hidden_layers=12, intermediate_size=512)
    on = shardwise.Hardware(on="cpu:3MiB,disk", reserve=0)
    measurement = shardwise.measure(folder, Settings(task="generate", seq=8, new_tokens=2), on, steps=1)
    assert "disk" in measurement.prediction.placement.device_map.values()
    (peak,) = measurement.runs[0].peak_bytes
    assert 0 < peak <= 3 * 2**20 < measurement.prediction.parameters * 4
    assert not list(shardwise.spec.paths.cache_folder().glob("measure-*"))


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--runs", "0"], 2, "--runs must be at least 1"),
        (["--steps", "many"], 2, "--steps must be a number"),
        (["-o", "."], 2, "cannot write"),
        (["--kernels", "fused"], 2, "another trainer"),
        (["--on", "cpu:1MiB"], 1, "would not fit"),
    ],
)
def test_nothing_starts_on_bad_input(cli, flags, status, words):
    result = cli("measure", "tiny-llama", "--seq", 32, "--on", "cpu", *flags)
    assert result.status == status
    assert words in result.err
    assert "Measuring" not in result.err
