import pytest
import torch

from shardwise.meter.memory import MemoryMeter


@pytest.mark.gpu
def test_the_meter_agrees_with_torch_phase_by_phase():
    with MemoryMeter("cuda:0") as meter:
        meter.mark("large")
        torch.empty(2**20, dtype=torch.uint8, device="cuda:0")
        meter.mark("small")
        torch.empty(2**10, dtype=torch.uint8, device="cuda:0")
    assert {phase: peak - meter.start_bytes for phase, peak in meter.phases.items()} == {"large": 2**20, "small": 2**10}
