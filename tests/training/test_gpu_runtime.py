"""What a run does about GPUs, as far as it can be shown without one."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import shardwise
from shardwise.checkpoint.store.saved_step import SavedStep
from shardwise.checkpoint.store.saver import Saver
from shardwise.engine.engine import Engine
from shardwise.hardware.host import find_host
from shardwise.launcher import allocator
from shardwise.launcher.gpu_support import has_kernels, require_usable_gpus
from shardwise.launcher.launch import LaunchConfig, launch, own_device
from shardwise.launcher.out_of_memory import out_of_memory
from shardwise.launcher.torch_private import allocator_settings
from shardwise.spec.commands.detection import FoundGpu
from shardwise.spec.errors import GpuMemoryError, InputError
from shardwise.spec.units import GiB, MiB, format_bytes
from shardwise.training import run
from tests import tiny
from tests.training.runs import SEQ, plain_loop, train_args

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]  # of torch 2.11's wheel
# As c10/cuda/CUDACachingAllocator.cpp words it.
EXHAUSTED = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.50 GiB of which 512.00 MiB is "
    "free. Including non-PyTorch memory, this process has 23.00 GiB memory in use. Of the allocated memory 20.00 GiB "
    "is allocated by PyTorch, and 2.50 GiB is reserved by PyTorch but unallocated. If reserved but unallocated ..."
)


@pytest.fixture
def driver_shows_a_card(monkeypatch):
    card = FoundGpu(id="rtx-4090", name="NVIDIA GeForce RTX 4090", total_bytes=24 * GiB, free_bytes=23 * GiB)
    monkeypatch.setattr("shardwise.hardware.cluster.find_gpus", lambda: (card,))
    monkeypatch.setattr("shardwise.bench.devices.find_gpus", lambda: (card,))


@pytest.fixture
def cuda_build(monkeypatch):
    """Has torch answer as its CUDA 13 build does beside one card."""

    def beside(name, capability):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        answers = {"is_available": True, "device_count": 1, "current_device": 0, "set_device": None}
        answers |= {"get_arch_list": CU130, "get_device_name": name, "get_device_capability": capability}
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)

    return beside


@pytest.fixture
def settings_given(monkeypatch):
    """What reaches torch's allocator, on a platform that has expandable segments and with nothing configured."""
    given = []
    monkeypatch.setattr(allocator, "_given", [])
    monkeypatch.setattr(allocator, "set_allocator_settings", given.append)
    monkeypatch.setattr(allocator, "allocator_settings", lambda: given[-1] if given else "")
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.release", lambda: "6.8.0")
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    return given


def test_segments_expand_during_a_run_and_stay_so_for_a_loop_of_ones_own(cuda_build, settings_given):
    cuda_build("NVIDIA A10", (8, 6))
    on, off, environment = "expandable_segments:True", "expandable_segments:False", dict(os.environ)
    assert launch(lambda rank: list(settings_given), ranks=LaunchConfig()) == [[]]
    assert launch(lambda rank: list(settings_given), ranks=LaunchConfig(kind="gpu")) == [[on]]
    assert settings_given == [on, off]
    assert own_device().type == "cuda"
    launch(lambda rank: None, ranks=LaunchConfig(kind="gpu"))
    assert settings_given == [on, off, on] and dict(os.environ) == environment


@pytest.mark.parametrize(
    "obstacle",
    [
        lambda patch, given: patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128"),
        lambda patch, given: patch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:128"),
        lambda patch, given: patch.setenv("PYTORCH_HIP_ALLOC_CONF", "expandable_segments:False"),
        lambda patch, given: given.append("garbage_collection_threshold:0.8"),
        lambda patch, given: patch.setattr("platform.system", lambda: "Windows"),
        lambda patch, given: patch.setattr(torch.version, "hip", "6.4"),
    ],
)
def test_a_configured_allocator_and_a_platform_without_them_are_left_alone(obstacle, monkeypatch, settings_given):
    obstacle(monkeypatch, settings_given)
    before = list(settings_given)
    with allocator.expanding_segments():
        pass
    assert settings_given == before


@pytest.mark.pinned
def test_torch_takes_the_setting():
    def work(rank):
        with mock.patch.object(allocator, "can_expand_segments", lambda: True), allocator.expanding_segments():
            inside = allocator_settings()
        return inside, allocator_settings()

    with mock.patch.dict(os.environ, {name: "" for name in os.environ if name.endswith("ALLOC_CONF")}):
        [found] = launch(work, ranks=LaunchConfig(isolate=True))
    assert found == ("expandable_segments:True", "expandable_segments:False")


@pytest.mark.parametrize(
    ("built", "runs_on", "fails_on"),
    [
        (CU130, [(7, 5), (8, 9), (10, 3), (12, 1)], [(6, 1), (7, 0), (11, 0)]),
        (["sm_70", "sm_90"], [(7, 0), (7, 5), (9, 0)], [(8, 0), (12, 0)]),
        (["sm_86", "compute_90"], [(8, 9), (12, 0)], [(8, 0)]),
        (["sm_90a", "compute_100f"], [(9, 0), (10, 3)], [(9, 1), (12, 0)]),
    ],
)
def test_which_cards_a_build_has_kernels_for(built, runs_on, fails_on):
    assert [card for card in runs_on + fails_on if has_kernels(built, card)] == runs_on


def test_a_torch_that_cannot_use_the_card_is_refused_before_data_is_read(
    cli, inputs, tmp_path, monkeypatch, driver_shows_a_card, cuda_build
):
    monkeypatch.setattr(run, "read_data", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(torch.version, "cuda", None)
    train = train_args(inputs, tmp_path / "out", f"--seq {SEQ} --steps 1 --batch 1")
    for args in (train, ["measure", inputs / "model", "--seq", SEQ], ["bench", "tp"]):
        result = cli(*args)
        assert result.status == 2 and "built for CPUs only" in result.err and "build for CUDA" in result.err
    cuda_build("Tesla V100", (7, 0))
    result = cli(*train)
    assert result.status == 2 and "no kernels for GPU 0, Tesla V100 (sm_70)" in result.err and "12.6" in result.err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"(?s)cannot start a GPU.*driver for CUDA 13\.0"):
        require_usable_gpus([0])


def test_running_out_of_memory_shows_predicted_beside_reached_and_what_to_try(cli, inputs, tmp_path, monkeypatch):
    flags = "--on cpu --seq 256 --batch 2 --recompute none --loss plain --stack shardwise"
    predicted = cli("estimate", inputs / "model", "--task", "train", *flags.split(), "--json").json["devices"][0]
    np.save(tmp_path / "ids.npy", np.zeros(4096, dtype=int))
    monkeypatch.setattr(Engine, "step", mock.Mock(side_effect=torch.OutOfMemoryError(EXHAUSTED)))
    train = train_args(inputs, tmp_path / "out", f"{flags} --steps 1", data=tmp_path / "ids.npy")
    for args in (train, ["measure", inputs / "model", *flags.split()]):
        result = cli(*args)
        assert result.status == 4 and "Traceback" not in result.err
        assert f"{format_bytes(predicted['peak_bytes'])} predicted, at least {format_bytes(22 * GiB)}" in result.err
        assert "hint: try --" in result.err and "--reserve" in result.err


def test_running_out_of_memory_in_generation_is_explained_too(cli, monkeypatch):
    monkeypatch.setattr(
        "transformers.GenerationMixin.generate", mock.Mock(side_effect=torch.OutOfMemoryError(EXHAUSTED))
    )
    result = cli(
        "generate", Path(__file__).parents[1] / "release/fixtures/d2253c4/model", "--on", "cpu", "--prompt", "a"
    )
    assert result.status == 4 and f"predicted, at least {format_bytes(22 * GiB)} reached" in result.err


def test_the_rank_that_ran_out_is_named_with_its_figures():
    def work(rank):
        if rank.index == 1:
            raise torch.OutOfMemoryError(EXHAUSTED)
        rank.should_stop()

    with pytest.raises(GpuMemoryError, match=r"^GPU 0 ran out of memory on rank 1") as caught:
        launch(work, ranks=LaunchConfig(count=2))
    assert (caught.value.rank, *caught.value.shortage) == (1, 0, 24064 * MiB, 22 * GiB, 3 * GiB)


def test_libraries_that_run_out_are_recognised_and_other_errors_are_not():
    for text in (
        "CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
    ):
        assert out_of_memory(RuntimeError(text)).shortage is None
    assert out_of_memory(RuntimeError(EXHAUSTED.replace("512.00 MiB", "0 bytes"))).shortage.other_bytes == 3584 * MiB
    assert out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered")) is None


def test_a_background_save_pins_nothing(tmp_path):
    value = torch.arange(5.0)
    on_gpu = mock.patch.object(torch.Tensor, "is_cuda", True)
    with on_gpu, mock.patch("torch.empty", wraps=torch.empty) as empty, Saver(tmp_path) as saver:
        saver.save(1, {"model": {"weight": value}})
    assert empty.call_count and not any(call.kwargs.get("pin_memory") for call in empty.call_args_list)
    SavedStep(tmp_path / "step-1").load_into(loaded := {"model": {"weight": torch.zeros(5)}})
    assert torch.equal(loaded["model"]["weight"], value)


def test_a_background_save_leaves_a_margin_of_ram(monkeypatch):
    found = shardwise.plan("llama-3.1-8b", shardwise.Settings(task="train", seq=1024, shard="full", dp=8), "8xh100")
    state = found.prediction.tightest.state
    copy_bytes = 8 * (state["weights"] + state["optimizer"])
    for free, has_room in ((1.05, False), (2, True)):
        host = find_host().replace(free_bytes=int(free * copy_bytes))
        monkeypatch.setattr(run, "find_host", lambda host=host: host)
        assert run._has_room_for_copy(mock.Mock(prepared=found, plan=found.plan)) == has_room


SCRIPT = """
import sys, torch.distributed as dist, shardwise
dist.init_process_group("cuda:gloo", init_method=f"file://{sys.argv[2]}/store", rank=int(sys.argv[3]), world_size=2)
model, settings = f"{sys.argv[1]}/model", shardwise.Settings(seq=16, batch=2, dp=2, shard="optimizer")
options = shardwise.TrainOptions(steps=2, lr=1e-3)
result = shardwise.train(model, f"{sys.argv[1]}/ids.npy", f"{sys.argv[2]}/out", options, settings=settings, on="2xcpu")
shardwise.measure(model, settings, "2xcpu", steps=1)
shardwise.parallelize(model, settings).gather()
print(result.losses[0])
"""


def test_a_default_group_without_a_cpu_backend_will_do(inputs, tmp_path):
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    environment = {**os.environ, **world, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-c", SCRIPT, inputs, tmp_path]
    ranks = [
        subprocess.Popen([*command, rank], env={**environment, "RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        losses = [float(rank.communicate(timeout=300)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    expected, _ = plain_loop(tiny.build(), np.load(inputs / "ids.npy"), batch=4, rates=[0])
    assert losses == pytest.approx(expected * 2, abs=1e-4)
