"""What the engine holds, by the allocator's own count."""

import pytest
import torch

from shardwise.engine.build import build_engine
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.meter.memory import MemoryMeter, reference_kernels
from tests.parallel.reference import LLAMA, VOCAB, Case, plain_model

SEQ = 128


def peak_of(step, holding):
    with reference_kernels():
        step()  # the optimizer's state exists from the second step on
        with MemoryMeter("cpu", holding=holding) as meter:
            step()
    return meter.peak_bytes


def engine_peaks(rank, jobs):
    peaks = []
    for setup, rows in jobs:
        engine, ids = build_engine(setup, rank.device), torch.randint(0, VOCAB, (rows, SEQ))
        peaks.append(peak_of(lambda engine=engine, ids=ids: engine.step(ids), engine))
    return peaks


def test_one_rank_holds_what_a_plain_loop_holds_and_recomputing_holds_less():
    model, ids = plain_model(Case({}, LLAMA)), torch.randint(0, VOCAB, (2, SEQ))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    jobs = [
        (Case({"recompute": how}, LLAMA, {"stack": "transformers"}).setup(), 2)
        for how in ("none", 2, "full", "attention")
    ]
    [[plain, two_blocks, all_blocks, attention]] = launch(engine_peaks, jobs, ranks=LaunchConfig())
    assert plain == pytest.approx(peak_of(step, (model, optimizer)), rel=0.005)
    assert all_blocks < two_blocks < 0.8 * plain and attention < 0.8 * plain


def test_1f1b_holds_no_more_for_more_micro_batches():
    layouts = [{"pp": 2, "batch": 1, "schedule": schedule} for schedule in ("1f1b", "gpipe")]
    jobs = [(Case(layout, LLAMA).setup(), rows) for layout in layouts for rows in (4, 12)]
    for few, many, gpipe_few, gpipe_many in launch(engine_peaks, jobs, ranks=LaunchConfig(count=2)):
        assert many == pytest.approx(few, rel=0.005)
        assert gpipe_many > 2 * gpipe_few


def loading_peaks(rank, setups):
    peaks = []
    for setup in setups:
        with MemoryMeter("cpu") as meter:
            build_engine(setup, rank.device)
        peaks.append(meter.peak_bytes)
    return peaks


def test_no_rank_ever_holds_the_whole_model():
    config = {**LLAMA, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 12}
    cases = [Case(layout, config) for layout in ({"dp": 2, "shard": "full"}, {"tp": 2}, {"pp": 2})]
    setups = [case.setup(**source) for case in cases for source in ({}, {"weights": "random"})]
    whole = 4 * setups[0].model.shape.parameters
    for peaks in launch(loading_peaks, setups, ranks=LaunchConfig(count=2)):
        assert all(0.45 * whole < peak < 0.7 * whole for peak in peaks), [peak / whole for peak in peaks]
