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
        nvml = SimpleNamespace(
            NVMLError=NVMLError,
            nvmlInit=lambda: None,
            nvmlShutdown=lambda: None,
            nvmlDeviceGetCount=lambda: len(cards),
            nvmlDeviceGetHandleByIndex=lambda index: index,
            nvmlDeviceGetName=lambda index: cards[index][0],
            nvmlDeviceGetUUID=lambda index: f"GPU-{index}abc",
            nvmlDeviceGetMemoryInfo=lambda i: SimpleNamespace(total=cards[i][1] * GiB, free=cards[i][2] * GiB),
            nvmlDeviceGetCudaComputeCapability=lambda index: (7, 5) if "T4" in cards[index][0] else (8, 9),
            nvmlDeviceGetMigMode=unsupported,
        )
        monkeypatch.setitem(sys.modules, "pynvml", nvml)
        monkeypatch.setattr("shardwise.hardware.gpus._cached_here", lambda index: 0)
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install
