import csv
import json

import pytest

from shardwise.cost.timing.throughput import bill, mfu, mfu_warnings, tokens_per_step
from shardwise.hardware.cluster import resolve_cluster
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload
from tests.tiny import write_config


@pytest.mark.parametrize(("name", "percent"), [("H100 80GB HBM3", 40.4), ("H100 PCIe", 52.9), ("H100 NVL", 47.9)])
def test_hopper_peaks_are_all_dense(name, percent):
    peak = resolve_cluster(f"NVIDIA {name}", "train").peak_flops("bfloat16")
    assert round(100 * mfu(1, 400e12, 1, peak), 1) == percent


def test_the_peak_is_printed_and_can_be_replaced(cli):
    ask = ("estimate", "llama-3.1-8b", "--task", "train", "--on", "8xh100")
    assert "dense bf16 peak, 989 TFLOP/s" in " ".join(cli(*ask).out.split())
    usual, low = cli(*ask, "--json").json, cli(*ask, "--peak-tflops", 98.9, "--json").json
    assert low["step_seconds"] == usual["step_seconds"]
    assert low["mfu"] == pytest.approx(10 * usual["mfu"])
    assert any("over 100%" in warning for warning in low["warnings"])
    assert not any(mfu_warnings(usual["mfu"]))


def test_no_peak_gives_no_mfu():
    assert mfu(1, 400e12, 1, resolve_cluster("gpu:80GiB", "train").peak_flops("bfloat16")) is None


def test_tokens_count_accumulation_and_replicas_only():
    workload = Workload(task="train", seq=32, precision="fp32")
    assert tokens_per_step(workload, Layout(batch=2, grad_accum=8, dp=2, tp=4, pp=3)) == 1024


def test_a_bill_on_paper():
    result = bill(864_000_000, 1000, devices=8, price=2.5)
    assert (result.days, result.gpu_hours, result.cost) == pytest.approx((10, 1920, 4800))


def test_published_mfu_follows_from_our_flops(reference_data, cli, tmp_path):
    with (reference_data / "mfu_worked.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["quantity"].startswith("MFU")]
    assert len(rows) == 11
    for row in rows:
        given = json.loads(row["inputs"])
        flops = given.get("flops_per_token") or 6 * given.get("N", 0)
        if "L" in given:
            config = {"model_type": "gpt2", "n_layer": given["L"], "n_embd": given["h"], "n_head": 4}
            folder = write_config(tmp_path, config, n_positions=given["s"], vocab_size=given.get("V", 50368))
            flops = cli("estimate", folder, "--task", "train", "--seq", given["s"], "--on", "a100", "--json").json[
                "flops_per_token"
            ]
            if "N" in given:  # their N holds a table of positions, which is looked up and not multiplied
                flops += 6 * given["s"] * given["h"]
        speed = given.get("tokens_per_s") or given["batch"] * given["s"] / given["step_s"]
        assert 100 * mfu(speed, flops, given.get("chips", 1), given["peak"]) == pytest.approx(
            float(row["published"]), rel=0.01
        ), row["case"]
