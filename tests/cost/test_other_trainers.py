"""Megatron, torchtitan and Liger: against counts by hand, and against published runs."""

import json
import runpy
import statistics
from pathlib import Path

import pytest

from shardwise import Hardware, Settings, estimate
from shardwise.cost.profile import training_profile
from shardwise.cost.spans import INDEX
from shardwise.models.read import read_model
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload

LLAMA = read_model("llama-3.1-8b").shape


def block(stack, layout, seq=8192, shape=LLAMA, **values):
    workload = Workload(task="train", seq=seq, precision="bf16-true", stack=stack, **values)
    return training_profile(shape, workload, layout, "hopper").blocks[-1]


def total(segment, field, kind, axis="tp"):
    kernels = (*segment.forward_kernels, *segment.backward_kernels)
    return sum(getattr(kernel, field) for kernel in kernels if (kernel.kind, kernel.axis) == (kind, axis))


def test_a_selective_checkpoint_keeps_every_other_product_and_attention():
    selective, none = (block("torchtitan", Layout(recompute=what)) for what in ("selective", "none"))
    kept = 4096 + 4096 + 1024 + 4096 + 14336 + 4096  # its input, wq, wv, attention, w1 and w2
    made_again = 4096 * (1024 + 4096 + 14336)  # wk, wo and w3

    assert selective.forward.net[INDEX["activations"]] == 8192 * (2 * kept + 4 * 32)
    assert total(selective, "flops", "matmul") - total(none, "flops", "matmul") == 2 * 8192 * made_again
    assert total(selective, "flops", "attention") == total(none, "flops", "attention")


@pytest.mark.parametrize("stack", ["megatron", "shardwise"])
@pytest.mark.parametrize("cp", [2, 16])
def test_context_parallel_ranks_share_the_causal_work_evenly(stack, cp):
    whole, part = (block(stack, Layout(cp=ranks), seq=65536) for ranks in (1, cp))
    for kind in ("attention", "matmul"):
        assert cp * total(part, "flops", kind) == pytest.approx(total(whole, "flops", kind))


def test_the_traffic_of_each_way_to_divide_a_sequence():
    rows, kv, hidden = 65536 // 4, 2 * 1024, 4096
    ring, swapped = (block(stack, Layout(cp=4), seq=65536) for stack in ("megatron", "shardwise"))
    assert total(ring, "moved_bytes", "send", "cp") == 3 * 3 * rows * kv * 2  # back with their gradients
    assert total(swapped, "moved_bytes", "all_to_all", "cp") == 2 * rows * (2 * hidden + kv) * 2


def test_experts_take_their_own_mesh():
    shape = read_model("qwen3-30b-a3b").shape
    segment = block("megatron", Layout(dp=4, tp=2, ep=8, sequence_parallel=True), 4096, shape)
    assert sum(weight.count for weight in segment.weights if weight.routed) == 16 * 3 * 2048 * 768
    assert total(segment, "moved_bytes", "all_to_all", "ep") == 4 * (4096 // 2) * 8 * 2048 * 2

    state = estimate("qwen3-30b-a3b", Settings(stack="megatron", task="train", ep=8, shard="optimizer"), "16xh100")
    routed = 48 * 128 * 3 * 2048 * 768
    assert state.devices[0].state["optimizer"] == pytest.approx(
        12 * (routed / 8 / 2 + (state.parameters - routed) / 16)
    )


def test_an_all_to_all_is_far_cheaper_within_a_rack():
    settings = Settings(stack="megatron", task="train", seq=4096, batch=8, ep=32, shard="optimizer")  # waits aside
    apart, racked = (
        estimate("qwen3-30b-a3b", settings, Hardware(on="64xgb200", gpus_per_node=size)).timing.parts["expert-parallel"]
        for size in (8, 72)
    )
    assert apart > 3 * racked


def test_megatron_counts_the_embedding_and_the_loss_in_its_stages():
    settings = Settings(stack="megatron", task="train", tp=8, pp=16, virtual_stages=8, grad_accum=32)
    answer = estimate("llama-3.1-405b", settings, "128xh100")
    assert answer.layout.stages == (0, *[1] * 126, 0)


@pytest.fixture(scope="module")
def published(reference_data):
    predicted = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/published_runs.py"))["predicted"]
    found = []
    for row in map(json.loads, (reference_data / "gpu-runs/trainers.jsonl").read_text().splitlines()):
        if row.get("caveat") or not (row.get("peak_bytes") or row.get("out_of_memory") or row.get("tokens_per_second")):
            continue
        found.append((row, predicted(row)))
    return found


def test_published_peaks_and_speeds(published):
    def median_error(key, rows):
        return statistics.median(abs(getattr(answer, key) / row[key] - 1) for row, answer in rows if row.get(key))

    experts = [pair for pair in published if pair[1].active_parameters < pair[1].parameters]
    assert median_error("peak_bytes", published) < 0.05
    assert median_error("tokens_per_second", [pair for pair in published if pair not in experts]) < 0.1
    assert median_error("tokens_per_second", experts) < 0.2


def test_published_runs_that_ran_out_of_memory_are_refused_but_for_one_with_real_routing(published):
    missed = [row["set"] for row, answer in published if row.get("out_of_memory") and answer.fits]
    assert missed == ["memory-torchtitan-moe"]
