"""Predicted memory against each real rank's allocator."""

import random

from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora, Workload
from tests.cost.cases import draw_config, predicted
from tests.cost.ranks import draw_split, measured_on_ranks, rank_errors
from tests.tiny import TINY_LLAMA


def test_drawn_splits_match_each_rank():
    grids = [(2, 1, 1), (1, 2, 1), (1, 1, 2)] * 4
    cases = [draw_split(random.Random(f"test {seed}"), *grid) for seed, grid in enumerate(grids)]
    for case, readings in zip(cases, measured_on_ranks(cases), strict=True):
        assert max(map(abs, rank_errors(predicted(*case, "2xcpu:1GiB"), readings))) <= 0.03, case


def test_pipelines_with_passes_in_a_row_and_large_tables_match_each_rank():
    workload, split = Workload(task="train", seq=64, precision="fp32"), Layout(dp=2, pp=2, batch=2, shard="gradients")
    cases = [
        (TINY_LLAMA, workload, split.replace(grad_accum=2, recompute="full")),
        (TINY_LLAMA, workload, split.replace(grad_accum=3, shard="full", schedule="gpipe")),
        (TINY_LLAMA | {"vocab_size": 4000}, workload.replace(seq=8), split.replace(loss="chunked")),
        (
            TINY_LLAMA | {"vocab_size": 4000},
            workload.replace(seq=8, precision="bf16-master"),
            split.replace(shard="none", grad_accum=4),
        ),
    ]
    for case, readings in zip(cases, measured_on_ranks(cases), strict=True):
        assert max(map(abs, rank_errors(predicted(*case, "4xcpu:1GiB"), readings))) <= 0.03, case


def test_buckets_and_deferred_reductions_match_each_rank_where_gradients_set_the_peak():
    workload, two = Workload(task="train", seq=4, precision="fp32", optimizer="sgd"), Layout(dp=2)
    master, deferred = workload.replace(precision="bf16-master"), two.replace(grad_accum=3, defer_reduce=True)
    cases = [
        (TINY_LLAMA, workload, two),
        (TINY_LLAMA, master, two.replace(shard="optimizer", grad_accum=2)),
        (TINY_LLAMA | {"vocab_size": 4001}, workload, two.replace(shard="optimizer")),
        (TINY_LLAMA, workload, deferred.replace(shard="full")),
        (TINY_LLAMA, master, deferred.replace(shard="full")),
        (TINY_LLAMA, master.replace(lora=Lora(rank=8)), deferred.replace(shard="gradients")),
    ]
    for case, readings in zip(cases, measured_on_ranks(cases), strict=True):
        assert max(map(abs, rank_errors(predicted(*case, "2xcpu:1GiB"), readings))) <= 0.02, case


def test_hsdp_matches_each_rank():
    drawn = [draw_split(random.Random(f"hsdp {seed}"), 4, 1, 1) for seed in range(6)]
    shards = ("full", "full", "full", "gradients", "gradients", "optimizer")
    cases = [
        (config, workload, layout.replace(dp_replicate=2, shard=shard))
        for (config, workload, layout), shard in zip(drawn, shards, strict=True)
    ]
    for case, readings in zip(cases, measured_on_ranks(cases), strict=True):
        assert max(map(abs, rank_errors(predicted(*case, "4xcpu:1GiB"), readings))) <= 0.03, case


def test_routers_that_transformers_makes_in_fp32_are_sharded_with_16_bit_weights():
    config = draw_config("deepseek_v3", random.Random(0))
    case = config, Workload(task="train", seq=16, precision="bf16-true"), Layout(dp=2, shard="full")
    [readings] = measured_on_ranks([case])
    assert max(map(abs, rank_errors(predicted(*case, "2xcpu:1GiB"), readings))) <= 0.03


def test_context_and_expert_parallelism_and_offloading_match_each_rank():
    workload = Workload(task="train", seq=64, precision="fp32", optimizer="sgd")
    experts = TINY_LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 3}
    cases = [
        (experts, workload, Layout(dp=2, tp=2, ep=4, batch=4, sequence_parallel=True)),
        (experts, workload.replace(seq=8), Layout(dp=4, ep=4, shard="full")),
        (experts, workload.replace(seq=8), Layout(dp=4, ep=4)),
        (experts, workload, Layout(dp=2, cp=2, ep=2, shard="full", recompute="full")),
        (TINY_LLAMA, workload.replace(seq=256), Layout(cp=4, batch=2, recompute="attention", loss="chunked")),
        (TINY_LLAMA, workload.replace(seq=8), Layout(cp=2, pp=2, grad_accum=3, offload=("optimizer",))),
    ]
    for case, readings in zip(cases, measured_on_ranks(cases), strict=True):
        assert max(map(abs, rank_errors(predicted(*case, "4xcpu:1GiB"), readings))) <= 0.03, case
