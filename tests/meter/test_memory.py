import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.meter.memory import MemoryMeter, reference_kernels
from shardwise.meter.tensors import held_bytes
from shardwise.spec.errors import RunError


def block(size):
    return torch.empty(size, dtype=torch.uint8)


@hypothesis_settings(max_examples=8)
@given(st.lists(st.integers(2, 9999), max_size=4), st.lists(st.integers(-4, 9999).filter(bool), max_size=30))
def test_peak_equals_a_count_by_hand(before, actions):
    alive = [block(size) for size in before]
    peak = sum(before)
    with MemoryMeter("cpu", holding=alive) as meter:
        for action in actions:
            if action > 0:
                alive.append(block(action))
            elif alive:
                del alive[action % len(alive)]
            peak = max(peak, sum(tensor.nbytes for tensor in alive))
    assert meter.peak_bytes == peak


def test_each_phase_has_its_own_peak_even_if_it_allocates_nothing():
    with MemoryMeter("cpu") as meter:
        meter.mark("forward")
        kept = block(1000)
        block(5000)
        meter.mark("backward")
        del kept
        meter.mark("forward")
        block(10)
    assert (meter.peak_bytes, meter.phases) == (6000, {"forward": 6000, "backward": 1000})


def test_a_free_on_another_thread_is_seen():
    with MemoryMeter("cpu") as meter:
        for _ in range(3):
            worker = threading.Thread(target=[block(1000)].clear)
            worker.start()
            worker.join()
            del worker
    assert meter.peak_bytes == 1000


def test_an_old_storage_that_shrinks_is_seen():
    gathered = block(4000)
    with MemoryMeter("cpu", holding=gathered) as meter:
        gathered.untyped_storage().resize_(0)
        meter.mark("after")
        block(100)
    assert (meter.peak_bytes, meter.phases) == (4000, {"after": 100})


def test_weights_gradients_and_optimizer_state_count_once():
    layer = torch.nn.Linear(10, 10, bias=False)
    model = torch.nn.Sequential(layer, layer)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(10)).sum().backward()
    optimizer.step()
    assert held_bytes(model, optimizer, layer.weight[2:]) == 3 * 400
    assert held_bytes(torch.nn.Linear(10, 10, device="meta")) == 0


def test_a_failure_inside_leaves_the_meter_usable():
    with pytest.raises(ZeroDivisionError), MemoryMeter("cpu"):
        raise ZeroDivisionError
    with MemoryMeter("cpu") as meter:
        block(64)
        with pytest.raises(RunError, match="profiler is running"), MemoryMeter("cpu"):
            pass
    assert meter.peak_bytes == 64


def test_reference_kernels_are_undone():
    before = torch.get_num_threads(), torch.backends.mkldnn.enabled
    with reference_kernels():
        assert (torch.get_num_threads(), torch.backends.mkldnn.enabled) == (1, False)
    assert (torch.get_num_threads(), torch.backends.mkldnn.enabled) == before


def test_it_prints_nothing():
    code = """
import torch
from shardwise.meter.memory import MemoryMeter
old = torch.ones(9)
with MemoryMeter("cpu") as meter:
    del old
    torch.ones(5)
print(meter.peak_bytes)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("20\n", "")


def peaks_beside_idle_threads(rank):
    """gloo's threads run only when nothing else will, which is the worst that a busy machine can do to them."""
    torch.distributed.barrier()
    core = sorted(os.sched_getaffinity(0))[:1]
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), core)
        if "runloop" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    with MemoryMeter("cpu") as meter:
        for _ in range(3):
            torch.distributed.all_reduce(torch.zeros(1000))
            torch.zeros(1000)
    return meter.peak_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_a_collectives_tensor_does_not_outlive_its_wait():
    assert launch(peaks_beside_idle_threads, ranks=LaunchConfig(count=2)) == [4000, 4000]
