import subprocess
import sys

import pytest

from shardwise.hardware.gpus import find_gpus, visible_indices
from shardwise.hardware.host import find_host
from shardwise.spec.units import GiB, MiB
from tests.tiny import write_config


@pytest.mark.parametrize(
    ("setting", "visible"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("0,0", []),
        ("GPU-b1,GPU-aa", [2, 0]),
        ("GPU-a", []),
    ],
)
def test_cuda_visible_devices(setting, visible):
    assert visible_indices(setting, ["GPU-aa", "GPU-ab", "GPU-b1"]) == visible


def test_detect_shows_visible_cards_with_their_free_memory(driver, cli, monkeypatch):
    driver(("Tesla T4", 15, 14), ("NVIDIA L4", 22, 21), ("NVIDIA L40", 45, 30))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    found = cli("hardware", "detect", "--json").json
    assert [(gpu["id"], gpu["free_bytes"]) for gpu in found["gpus"]] == [("gpu", 30 * GiB), ("t4", 14 * GiB)]
    text = cli("hardware", "detect").out
    assert "--on gpu:30GiB,t4:14GiB" in text
    assert "NVIDIA L40 is not in the catalogue" in text


def test_an_unknown_card_gets_memory_answers_and_no_mfu_until_a_peak_is_given(driver, cli, tmp_path):
    driver(("NVIDIA L40", 45, 30))
    ask = ("estimate", write_config(tmp_path), "--task", "train", "--json")
    answer = cli(*ask).json
    assert answer["fits"]
    assert answer["devices"][0]["capacity_bytes"] == 30 * GiB
    assert (answer["step_seconds"], answer["tokens_per_second"], answer["mfu"]) == (None, None, None)
    answer = cli(*ask, "--peak-tflops", 181).json
    assert answer["mfu"] == pytest.approx(answer["tokens_per_second"] * answer["flops_per_token"] / 181e12)


V2 = {
    "proc/self/cgroup": "0::/jobs/mine\n",
    "sys/fs/cgroup/jobs/mine/memory.max": "max\n",
    "sys/fs/cgroup/jobs/mine/cpu.max": "max 100000\n",
    "sys/fs/cgroup/jobs/memory.max": f"{256 * MiB}\n",
    "sys/fs/cgroup/jobs/memory.current": f"{100 * MiB}\n",
    "sys/fs/cgroup/jobs/memory.stat": f"anon 1\ninactive_file {30 * MiB}\nactive_file {10 * MiB}\n",
    "sys/fs/cgroup/cpu.max": "50000 100000\n",
}
V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{256 * MiB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{100 * MiB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {40 * MiB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_container_limits(tmp_path, files):
    assert not find_host(tmp_path).limited
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    host = find_host(tmp_path)
    assert (host.total_bytes, host.free_bytes, host.cores, host.limited) == (256 * MiB, 196 * MiB, 0.5, True)


def test_a_listed_card_loads_no_detection():
    program = (
        "import sys; from shardwise.hardware.cluster import resolve_cluster; resolve_cluster('8xh100', 'train');"
        "sys.exit(bool({'psutil', 'pynvml', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.gpu
def test_detection_agrees_with_torch():
    import torch

    gpus = find_gpus()
    assert [gpu.name for gpu in gpus] == [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    free, total = torch.cuda.mem_get_info(0)
    assert gpus[0].total_bytes == pytest.approx(total, rel=0.05)
    assert gpus[0].free_bytes == pytest.approx(free, abs=GiB)
