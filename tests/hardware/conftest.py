import os
import sys
from types import SimpleNamespace

import pytest

from shardwise.spec.units import GiB


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def driver(monkeypatch):
    """Stands in for NVML, so that these tests see the same cards everywhere: `driver(("Tesla T4", 15, 14), ...)`."""

    class NVMLError(Exception):
        pass

    def unsupported(*_):
        raise NVMLError

    def install(*cards):
        def memory(index):
            _, total, free = cards[index]
            return unsupported() if total is None else SimpleNamespace(total=total * GiB, free=free * GiB)

        nvml = SimpleNamespace(
            NVMLError=NVMLError,
            nvmlInit=lambda: None,
            nvmlShutdown=lambda: None,
            nvmlDeviceGetCount=lambda: len(cards),
            nvmlDeviceGetHandleByIndex=lambda index: index,
            nvmlDeviceGetName=lambda index: cards[index][0],
            nvmlDeviceGetUUID=lambda index: f"GPU-{index}abc",
            nvmlDeviceGetMemoryInfo=memory,
            nvmlDeviceGetCudaComputeCapability=lambda index: (7, 5) if "T4" in cards[index][0] else (8, 9),
            nvmlDeviceGetMigMode=unsupported,
        )
        monkeypatch.setitem(sys.modules, "pynvml", nvml)
        monkeypatch.setattr("shardwise.hardware.gpus._cached_here", lambda index: 0)
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.fixture
def ram(monkeypatch):
    """Sets the host's RAM: `ram(total=120, available=100)`, in GiB."""

    def install(total, available):
        memory = SimpleNamespace(total=total * GiB, available=available * GiB)
        monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
        monkeypatch.setattr("shardwise.hardware.host._control_groups", lambda root: ())

    return install


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a program on the path that prints a text: `tool("sysctl", "hw.memsize: 8", status=1)`."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(name, text, status=0):
        (folder / f"{name}.txt").write_text(text)
        (folder / name).write_text(f'#!/bin/sh\ncat "$0.txt"\nexit {status}\n')
        (folder / name).chmod(0o755)

    return install


@pytest.fixture
def torch_sees(tmp_path, monkeypatch):
    """Stands in for a GPU build of torch in the process that detection asks. Sizes are in GiB."""

    def install(name, *, total, free, capability=(0, 0), integrated=False, gfx=None):
        card = {"name": name, "major": capability[0], "minor": capability[1], "is_integrated": integrated}
        (tmp_path / "site").mkdir(exist_ok=True)
        (tmp_path / "site/torch.py").write_text(
            "from types import SimpleNamespace as Of\n"
            f"version = Of(hip={gfx and '7.0'!r})\n"
            f"cuda = Of(device_count=lambda: 1, mem_get_info=lambda _: ({free * GiB}, {total * GiB}),"
            f" get_device_name=lambda _: {name!r}, get_device_properties=lambda _: Of(gcnArchName={gfx!r}, **{card}))\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
        if gfx:
            monkeypatch.setattr("shardwise.hardware.gpus._AMD_NODES", [tmp_path])
            monkeypatch.setattr("shardwise.hardware.gpus._has_rocm_torch", lambda: True)

    return install
