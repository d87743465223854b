"""Predictions against CUDA's own allocator. These are what confirm the CUDA rules."""

import pytest
import torch

import shardwise
from shardwise import Hardware, Settings
from shardwise.meter.memory import MemoryMeter
from tests.gpu.cases import CASES, LLAMA, TOLERANCE, compare
from tests.tiny import write_config

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_predicted_and_traced_peaks_are_within_three_percent(name, tmp_path):
    peaks = compare(name, tmp_path)
    assert peaks["traced"] == pytest.approx(peaks["measured"], rel=TOLERANCE)
    assert peaks["predicted"] == pytest.approx(peaks["measured"], rel=TOLERANCE)


def test_the_meter_agrees_with_torch_phase_by_phase():
    with MemoryMeter("cuda:0") as meter:
        meter.mark("large")
        torch.empty(2**20, dtype=torch.uint8, device="cuda:0")
        meter.mark("small")
        torch.empty(2**10, dtype=torch.uint8, device="cuda:0")
    assert {phase: peak - meter.start_bytes for phase, peak in meter.phases.items()} == {"large": 2**20, "small": 2**10}


def test_the_largest_batch_that_is_said_to_fit_runs(tmp_path):
    budget, folder = 4 * 2**30, write_config(tmp_path, LLAMA)
    on = Hardware(on=f"gpu:{budget}")
    settings = Settings(task="train", seq=512, recompute="none", loss="plain")
    batch = shardwise.estimate(folder, settings, on).max_batch
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(budget / torch.cuda.get_device_properties(0).total_memory, 0)
    try:
        measurement = shardwise.measure(folder, settings.replace(batch=batch), on, steps=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
    assert budget / 2 < measurement.runs[0].peak_bytes[0] <= budget
