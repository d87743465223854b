"""Each cause of time shows up where it should, and can be checked on paper."""

import csv
import json
import runpy
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import Hardware
from shardwise.cost.profile import training_profile
from shardwise.cost.timing.constants import FILE, fitted
from shardwise.cost.timing.overlap import collective_seconds
from shardwise.cost.timing.training import step_parts, training_time
from shardwise.hardware.catalogue import catalogue
from shardwise.hardware.cluster import resolve_cluster
from shardwise.models.read import read_model
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload

SHAPE = read_model("llama-3.1-8b").shape
WORKLOAD = Workload(task="train", seq=4096, precision="bf16-true")
WEIGHT_BYTES = 2 * SHAPE.parameters


def step(on, workload=WORKLOAD, **layout):
    split = Layout(**layout)
    cluster = resolve_cluster(on, "train")
    return training_time(training_profile(SHAPE, workload, split, cluster.compute_kind), workload, split, cluster)


@given(
    st.sampled_from([card.id for card in catalogue()]),
    st.tuples(st.sampled_from([1, 3, 16]), st.sampled_from([1, 2]), st.sampled_from([1, 2, 5])),
    st.sampled_from(["none", "optimizer", "gradients", "full"]),
    st.integers(1, 9),
)
def test_no_step_beats_the_peak_and_only_used_splits_cost(card, degrees, shard, grad_accum):
    dp, tp, pp = degrees
    workload = WORKLOAD.replace(precision="fp16-true")
    timing = step(f"{dp * tp * pp}x{card}", workload, dp=dp, tp=tp, pp=pp, shard=shard, grad_accum=grad_accum)
    matmul_flops = 6 * (SHAPE.parameters - SHAPE.vocab * SHAPE.hidden) * workload.seq * grad_accum
    assert timing.total_seconds > matmul_flops / (tp * pp) / resolve_cluster(card, "train").main.fp16_flops
    assert [name in timing.parts for name in ("data-parallel", "tensor-parallel", "pipeline bubble")] == [
        n > 1 for n in degrees
    ]


def test_bottlenecks():
    assert step("h100", batch=4).bottleneck == "compute"
    assert step("b200", WORKLOAD.replace(seq=32), grad_accum=16).bottleneck == "host"
    assert step("h100", WORKLOAD.replace(seq=16384, attention="eager")).bottleneck == "memory traffic"
    assert step("8x4090", tp=8).bottleneck == "tensor-parallel"
    assert step("8xh100", pp=8).bottleneck == "pipeline bubble"
    assert step(Hardware(on="16xh100", network="10Gbit/s"), dp=16, shard="full").bottleneck == "data-parallel"


def test_a_slow_network_takes_at_least_the_wire_time():
    timing = step(Hardware(on="2xh100", gpus_per_node=1, network="100MB/s"), dp=2)
    assert timing.parts["data-parallel"] == pytest.approx(WEIGHT_BYTES / 100e6, rel=0.15)


def test_the_optimizer_is_shared_and_fused_is_fastest():
    fused, loop = (step("h100", WORKLOAD.replace(optimizer_impl=impl)).parts["optimizer"] for impl in ("fused", "loop"))
    assert 7 * WEIGHT_BYTES / 3.35e12 < fused < loop / 2
    assert step("4xh100", dp=4, shard="full").parts["optimizer"] == pytest.approx(fused / 4, rel=0.05)


def test_stages_and_schedules():
    def seconds(**layout):
        return step("4xh100", pp=4, grad_accum=8, **layout).total_seconds

    assert seconds(stages=(9, 8, 8, 7)) < seconds() < seconds(stages=(7, 7, 7, 11))  # the head weighs on the last
    assert seconds(schedule="interleaved", virtual_stages=2) < seconds()


def test_the_slowest_card_sets_the_pace():
    mixed, slow = (step(on, dp=2).parts["compute"] for on in ("4090,3060", "2x3060"))
    assert mixed == slow


def test_a_card_of_unknown_speed_has_no_time_but_ranks_layouts():
    assert step("gpu:80GiB") is None
    cluster = resolve_cluster("gpu:80GiB", "train")
    plain, recomputed = (
        sum(step_parts(training_profile(SHAPE, WORKLOAD, layout, "gpu"), WORKLOAD, layout, cluster, fitted()).values())
        for layout in (Layout(), Layout(recompute="full"))
    )
    assert 1.2 < recomputed / plain < 1.45


def test_decoding_is_bound_by_weights_the_host_or_offload(cli):
    def timing(on, *flags):
        answer = cli("plan", "llama-3.1-8b", "--task", "generate", "--on", on, "--seq", 128, *flags, "--json").json
        return answer["prediction"]["bottleneck"], answer["prediction"]["timing"]

    bottleneck, slow_memory = timing("l4")
    assert bottleneck == "memory traffic"
    assert 0.6 < slow_memory["decode_tokens_per_second"] * WEIGHT_BYTES / 300e9 < 1
    total = slow_memory["first_token_seconds"] + 255 / slow_memory["decode_tokens_per_second"]
    assert sum(slow_memory["parts"].values()) == pytest.approx(total)
    assert timing("b200")[0] == "host"
    bottleneck, from_ram = timing("4090:8GiB,cpu:64GiB")
    assert bottleneck == "offload"
    assert from_ram["decode_tokens_per_second"] < 31e9 / (WEIGHT_BYTES - 10 * 2**30)
    assert timing("4090:8GiB,cpu:4GiB,disk")[1]["decode_tokens_per_second"] < from_ram["decode_tokens_per_second"]
    assert timing("l4", "--new-tokens", 1)[1]["decode_tokens_per_second"] is None


def test_all_reduce_against_published_curves(reference_data):
    errors = []
    with (reference_data / "allreduce.csv").open() as file:
        for row in csv.DictReader(file):
            ranks, size = int(row["gpus"]), int(row["payload_bytes"])
            seconds = collective_seconds("all_reduce", size, ranks, resolve_cluster(f"{ranks}x{row['gpu']}", "train"))
            errors.append(abs(2 * (1 - 1 / ranks) * size / seconds / (float(row["busbw_gbps"]) * 1e9) - 1))
    assert statistics.median(errors) < 0.1


def test_published_runs_stay_within_their_targets(reference_data, cli, tmp_path):
    """An even sample of each set. Fails when the kernel lists have moved so far that the constants need a new fit."""
    runs = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/published_runs.py"))["read_runs"]()
    for name in dict.fromkeys(run.set for run in runs if not (run.rank_only or run.is_recent)):
        members, errors = [run for run in runs if run.set == name], []
        for run in members[:: max(1, len(members) // 12)]:
            (tmp_path / "config.json").write_text(json.dumps(run.config))
            answer = cli("estimate", tmp_path, *run.flags.split(), "--json").json
            errors.append(abs(answer["tokens_per_second"] / run.tokens_per_second - 1))
        assert statistics.median(errors) < (0.25 if name == "generate" else 0.1), name


def test_every_constant_is_explained_and_used():
    source = "".join(path.read_text() for path in FILE.parent.glob("*.py"))
    for name, entry in json.loads(FILE.read_text()).items():
        assert entry["meaning"]
        assert f'"{name.partition(".")[0]}' in source, name


def test_offloaded_inputs_cross_pcie_at_the_rate_of_every_other_copy():
    layout, block_input = Layout(recompute="full", offload=("activations",)), WORKLOAD.seq * SHAPE.hidden * 2
    profile, cluster = training_profile(SHAPE, WORKLOAD, layout, "gpu"), resolve_cluster("4090", "train")
    unknown = resolve_cluster("gpu:80GiB", "train")
    for each, rate in ((cluster, cluster.main.host_bytes_per_s), (unknown, fitted()["typical_link_bytes_per_s"])):
        waits = step_parts(profile, WORKLOAD, layout, each, fitted())["offload"]  # blocks hide all copies but one
        assert waits == pytest.approx(block_input / (rate * fitted()["upload_share"]))


@pytest.mark.parametrize(("ram", "reads_disk"), [("64GiB", False), ("4GiB", True)])
def test_the_disks_rate_is_noted_only_where_weights_lie_on_it(cli, ram, reads_disk):
    answer = cli("plan", "llama-3.1-8b", "--task", "generate", "--on", f"4090:8GiB,cpu:{ram},disk", "--json").json
    assert ("disk-rate" in [note["code"] for note in answer["prediction"]["notes"]]) == reads_disk
