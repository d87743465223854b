"""Each layout learns what a plain transformers loop learns on one process."""

import pytest
import torch

from tests.parallel.reference import LLAMA, TIED, TUNING, Case, assert_matches, error, expected, run_cases

INTERLEAVED = {"schedule": "interleaved", "virtual_stages": 2}
HSDP = {"dp": 4, "dp_replicate": 2, "batch": 1}
DEFERRED = {"shard": "full", "batch": 1, "defer_reduce": True}
DEEP = {**TIED, "num_hidden_layers": 7}
CASES = {
    "one rank": Case({"batch": 8}),
    "accumulation": Case({"batch": 3}),
    "chunked loss": Case({"loss": "chunked"}),
    "sdpa": Case({}, workload={"attention": "sdpa"}),
    "recompute full": Case({"recompute": "full"}),
    "recompute 2 blocks": Case({"recompute": 2}),
    "recompute attention": Case({"recompute": "attention"}),
    "recompute sdpa": Case({"recompute": "attention"}, workload={"attention": "sdpa"}),
    "ddp": Case({"dp": 2}),
    "ddp, one row for two ranks": Case({"dp": 2}, rows=1),
    "zero-1": Case({"dp": 2, "shard": "optimizer"}),
    "zero-2": Case({"dp": 2, "shard": "gradients"}),
    "zero-3": Case({"dp": 2, "shard": "full"}),
    "zero-3, untied": Case({"dp": 2, "shard": "full", "loss": "chunked", "recompute": "full"}, LLAMA),
    "zero-1 on 3 ranks": Case({"dp": 3, "shard": "optimizer"}),
    "zero-3 on 3 ranks, short batch": Case({"dp": 3, "shard": "full"}, rows=2),
    "zero-2, deferred": Case({"dp": 2, "shard": "gradients", "batch": 1, "defer_reduce": True}),
    "zero-3, deferred, recomputed": Case({"dp": 2, **DEFERRED, "recompute": "full", "loss": "chunked"}),
    "zero-3, deferred, one micro-batch": Case({"dp": 2, **DEFERRED, "batch": 4}),
    "tp": Case({"tp": 2}),
    "tp, untied, chunked": Case({"tp": 2, "loss": "chunked"}, LLAMA),
    "sp": Case({"tp": 2, "sequence_parallel": True}),
    "sp, chunked, recomputed": Case({"tp": 2, "sequence_parallel": True, "loss": "chunked", "recompute": "full"}),
    "gpipe": Case({"pp": 2, "schedule": "gpipe"}),
    "gpipe, chunked": Case({"pp": 2, "schedule": "gpipe", "loss": "chunked"}),
    "1f1b": Case({"pp": 2}),
    "1f1b, untied": Case({"pp": 2, "recompute": 3}, LLAMA),
    "interleaved": Case({"pp": 2, **INTERLEAVED}),
    "interleaved, 7 blocks, 5 micro-batches": Case({"pp": 2, "batch": 1, **INTERLEAVED}, DEEP, rows=5),
    "3 stages, batch 8 in 3 micro-batches": Case({"pp": 3, "batch": 3}),
    "3 stages, a final batch of 2": Case({"pp": 3, "batch": 3}, rows=2),
    "ends without blocks": Case({"pp": 3, "stages": (0, 4, 0)}),
    "tied stages under sgd": Case({"pp": 2}, workload={"optimizer": "sgd"}, tuning=TUNING.replace(lr=0.5)),
    "dp × tp": Case({"dp": 2, "tp": 2}),
    "zero-3 × sp": Case({"dp": 2, "tp": 2, "shard": "full", "sequence_parallel": True}),
    "dp × pp": Case({"dp": 2, "pp": 2, "batch": 1, **INTERLEAVED}),
    "zero-2 × gpipe": Case({"dp": 2, "pp": 2, "shard": "gradients", "schedule": "gpipe"}),
    "zero-3 × interleaved": Case({"dp": 2, "pp": 2, "shard": "full", **INTERLEAVED}),
    "deferred × interleaved": Case({"dp": 2, "pp": 2, **DEFERRED, **INTERLEAVED}),
    "zero-1 × 1f1b": Case({"dp": 2, "pp": 2, "shard": "optimizer", "batch": 1}),
    "zero-1 × sp": Case({"dp": 2, "tp": 2, "shard": "optimizer", "sequence_parallel": True}),
    "sp × pp": Case({"tp": 2, "pp": 2, "sequence_parallel": True, "stages": (0, 4)}),
    "hsdp": Case({**HSDP, "shard": "full", "batch": 2}),
    "hsdp, accumulation": Case({**HSDP, "shard": "full", "recompute": "full", "loss": "chunked"}),
    "hsdp, zero-2, short batch": Case({**HSDP, "shard": "gradients"}, LLAMA, rows=3),
    "hsdp, zero-1": Case({**HSDP, "shard": "optimizer"}),
    "hsdp, deferred": Case({**HSDP, **DEFERRED}),
    "hsdp with groups of one": Case({"dp": 2, "dp_replicate": 2, "shard": "full"}),
    "hsdp × tp": Case({**HSDP, "tp": 2, "shard": "full", "sequence_parallel": True}),
    "hsdp × pp": Case({**HSDP, "pp": 2, "shard": "full", **INTERLEAVED}),
    "2 × 2 × 2, zero-1": Case({"dp": 2, "tp": 2, "pp": 2, "shard": "optimizer"}),
    "2 × 2 × 2, zero-3": Case(
        {"dp": 2, "tp": 2, "pp": 2, "shard": "full", "sequence_parallel": True, "loss": "chunked", **INTERLEAVED}
    ),
}
for optimizer in ("adam", "sgd-momentum", "rmsprop", "adagrad"):
    CASES[optimizer] = Case({"dp": 2, "shard": "full"}, LLAMA, {"optimizer": optimizer}, steps=3)
CASES["adafactor"] = Case({"pp": 2}, LLAMA, {"optimizer": "adafactor"}, steps=3)
for impl in ("loop", "foreach"):
    CASES[impl] = Case({"dp": 2, "shard": "optimizer"}, workload={"optimizer_impl": impl})


@pytest.fixture(scope="module")
def traces():
    return run_cases(CASES)


@pytest.mark.parametrize("name", CASES)
def test_matches_a_plain_loop(name, traces):
    reference = expected(CASES[name])
    assert max(reference.norms) > TUNING.clip, "clipping would go untested"
    assert_matches(traces[name], reference)


def test_tied_stages_end_on_the_weights_of_one_process(traces):
    name = "tied stages under sgd"
    assert error(traces[name][0].weights, expected(CASES[name]).weights) < 1e-5


@pytest.mark.gpu
def test_layouts_on_gpus():
    cases = {name: case for name, case in CASES.items() if case.ranks <= min(2, torch.cuda.device_count())}
    traces = run_cases(cases, "gpu")
    for name, case in cases.items():
        assert_matches(traces[name], expected(case), gradients=1e-4, figures=1e-3)
