import json
from pathlib import Path

import pytest

from shardwise.hardware.calibration import calibration_path, save_calibration
from shardwise.hardware.host import processor_name
from shardwise.spec.calibration import Calibration, Curve, Rates
from tests.tiny import write_config


def calibration(device, kind, *, flops=1e11, bytes_per_s=1e10, launch=1e-5):
    rates = Rates(
        matmul_flops={"float32": Curve(sizes=(1,), rates=(flops,))},
        attention_flops={"float32": flops},
        memory_bytes_per_s=Curve(sizes=(1,), rates=(bytes_per_s,)),
        update_bytes_per_s=bytes_per_s,
        launch_seconds=launch,
    )
    return Calibration(device=device, device_kind=kind, measured_at=f"2030-01-02T{flops}", rates=(rates,))


def test_curves_interpolate_on_log_scales():
    curve = Curve(sizes=(1, 100), rates=(2, 200))
    assert [curve.at(size) for size in (0.1, 1, 10, 100, 1000)] == pytest.approx([2, 2, 20, 200, 200])


def test_calibrate_measures_and_later_predictions_say_so(home, cli, driver, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").version, "cuda", None)
    driver(("Tesla T4", 15, 14))  # which this torch cannot use, and which must not cost the CPU its calibration
    ask = ("estimate", write_config(home / "model"), "--task", "train", "--on", "2xcpu", "--json")
    before = cli(*ask).json
    assert "generic CPU rates" in " ".join(before["assumptions"])

    result = cli("hardware", "calibrate", "--seconds", 0, "--disk", home)
    assert result.status == 0, result.err
    assert max(map(len, result.out.splitlines())) <= 80
    assert "No GPU was measured" in result.out + result.err
    saved = json.loads(calibration_path(processor_name()).read_text())
    matmul = saved["rates"][0]["matmul_flops"]["float32"]["rates"]
    assert 1e7 < matmul[0] < max(matmul) < 1e13  # a single row cannot keep a core busy
    assert saved["collectives"]["ranks"] == 2
    assert saved["disk_bytes_per_s"] > 0
    assert not list(home.glob(".calibration*"))

    after = cli(*ask).json
    assert (before["timing"]["basis"], after["timing"]["basis"]) == ("datasheet", "calibration")
    assert "calibration" in " ".join(after["assumptions"])
    assert "calibrated on" in cli("hardware", "detect").out


def test_a_calibrated_gpu_runs_at_its_measured_rate(home, cli):
    ask = ("estimate", "llama-3.1-8b", "--task", "train", "--precision", "fp32", "--attention", "eager", "--json")
    save_calibration(calibration("RTX 4090", "gpu", flops=1e12, bytes_per_s=1e20, launch=1e-9))
    answer = cli(*ask, "--on", "4090").json
    assert answer["tokens_per_second"] * answer["flops_per_token"] == pytest.approx(1e12, rel=0.01)
    assert cli(*ask, "--on", "3090").json["timing"]["basis"] == "datasheet"


def test_this_machines_disk_does_not_time_another_machine(home, cli):
    ask = ("estimate", "llama-3.1-70b", "--task", "generate", "--on", "4090,cpu:16GiB,disk", "--json")
    before = cli(*ask).json["step_seconds"]
    save_calibration(calibration(processor_name(), "cpu").replace(disk_bytes_per_s=1e6))
    assert cli(*ask).json["step_seconds"] == before


@pytest.mark.parametrize(
    "damage", [("[\n", "[-"), ('"rates"', '"other"'), ("1e-05", "0"), ('"schema": 1', '"schema": 9')]
)
def test_a_damaged_calibration_is_named(home, cli, damage):
    path = save_calibration(calibration(processor_name(), "cpu"))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1).replace(*damage))
    result = cli("estimate", "tiny-llama", "--on", "cpu")
    assert result.status == 2
    assert path.name in result.err
    assert "calibrate" in result.err


def test_bad_flags_are_refused_before_any_work(home, cli):
    pytest.importorskip("torch")
    assert cli("hardware", "calibrate", "--disk", home / "absent").status == 2
    assert cli("hardware", "calibrate", "--seconds", -1).status == 2


@pytest.mark.gpu
def test_a_gpu_is_calibrated_below_its_peak(home, cli):
    result = cli("hardware", "calibrate", "--seconds", 1, "--json").json
    assert all(Path(file).is_file() for file in result["files"])
    measured = next(made for made in result["calibrations"] if made["device_kind"] == "gpu")
    answer = cli("estimate", "llama-3.1-8b", "--task", "train", "--precision", "fp16-true", "--json").json
    assert answer["timing"]["basis"] == "calibration"
    if peak := answer["peak_flops"]:
        assert 0.2 * peak < max(measured["rates"][0]["matmul_flops"]["float16"]["rates"]) < 1.2 * peak
