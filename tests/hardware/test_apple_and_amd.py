"""Detection through the makers' own tools. The samples are written in the formats that those print."""

import json
from types import SimpleNamespace

import pytest

import shardwise
from shardwise import InputError, Settings
from shardwise.hardware.cluster import resolve_cluster
from shardwise.spec.units import GiB, MiB
from tests.tiny import write_config

IOREG = """+-o AGXAcceleratorG16X  <class AGXAcceleratorG16X, id 0x100000481, registered, matched, active>
    {{
      "model" = "{chip}"
      "gpu-core-count" = {cores}
      "IOClass" = "AGXAcceleratorG16X"
    }}
"""


@pytest.fixture
def mac(driver, tool, ram, monkeypatch):
    def install(chip="Apple M4 Max", cores=40, gib=64, limit_mb=0):
        driver()
        ram(total=gib, available=gib - 4)
        monkeypatch.setattr("shardwise.hardware.apple.sys", SimpleNamespace(platform="darwin"))
        limit = "" if limit_mb is None else f"iogpu.wired_limit_mb: {limit_mb}\n"  # before macOS 14 it is unknown
        tool("sysctl", f"machdep.cpu.brand_string: {chip}\nhw.memsize: {gib * GiB}\n{limit}", status=int(not limit))
        tool("ioreg", IOREG.format(chip=chip, cores=cores))

    return install


@pytest.mark.parametrize(
    ("machine", "on", "share_gib"),
    [
        ({}, "m4-max:64GiB", 48),
        ({"limit_mb": 57344}, "m4-max:64GiB", 56),
        ({"cores": 32, "gib": 36}, "m4-max-32core", 27),
        ({"chip": "Apple M2", "cores": 8, "gib": 24, "limit_mb": None}, "m2", 16),
        ({"chip": "Apple M9 Max"}, "gpu:48GiB", 48),
    ],
)
def test_a_mac_is_detected(mac, machine, on, share_gib):
    mac(**machine)
    found = shardwise.detect_hardware()
    [gpu] = found.gpus
    assert (found.on, gpu.total_bytes, gpu.architecture) == (on, share_gib * GiB, "apple")
    assert any("use the CPU" in note for note in found.notes)
    assert any("10-core" in note for note in found.notes) == (on == "m2")
    cluster = resolve_cluster(None, "generate")
    assert cluster.main.capacity_bytes + next(cluster.devices("cpu")).capacity_bytes <= found.cpu.free_bytes


def test_an_intel_mac_has_no_gpu(mac):
    mac(chip="Intel(R) Core(TM) i9-9880H CPU @ 2.30GHz")
    assert shardwise.detect_hardware().gpus == ()


def test_a_mac_is_estimated_on_its_gpu_and_runs_on_its_cpu(mac, cli, tmp_path):
    mac()
    folder, plan = write_config(tmp_path / "model"), tmp_path / "plan.json"
    answer = shardwise.estimate(folder, Settings(task="generate"))
    assert answer.devices[0].name == "M4 Max"
    assert "unified-memory" in [note.code for note in answer.notes]
    planned = cli("plan", folder, "--task", "train", "--seq", 16, "-o", plan)
    assert "does not run on the Apple M4 Max" in planned.err
    assert cli("measure", folder, "--plan", plan, "--steps", 1).status == 0
    ran = cli("measure", folder, "--task", "generate", "--seq", 8, "--new-tokens", 2, "--steps", 1, "--json")
    assert ran.json["prediction"]["devices"][0]["name"] == "CPU"
    assert "does not run on the Apple M4 Max" in ran.err
    assert shardwise.plan(folder, Settings(task="train", dp=2)).plan.cluster.count("cpu") == 2
    with pytest.raises(InputError, match="does not run on the Apple M4 Max"):
        shardwise.measure(folder, on="m4-max")


def radeon(series, gfx, node, vram_mib, gtt_mib=32768, used_mib=100):
    return {
        "VRAM Total Memory (B)": str(vram_mib * MiB),
        "VRAM Total Used Memory (B)": str(used_mib * MiB),
        "GTT Total Memory (B)": str(gtt_mib * MiB),
        "GTT Total Used Memory (B)": "0",
        "Card Series": series,
        "Card Vendor": "Advanced Micro Devices, Inc. [AMD/ATI]",
        "Node ID": str(node),
        "GFX Version": gfx,
    }


@pytest.fixture
def rocm_smi(driver, tool, monkeypatch):
    def install(*cards):
        driver()
        for variable in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            monkeypatch.delenv(variable, raising=False)
        report = {f"card{index}": card for index, card in enumerate(cards)} | {"system": {"Driver version": "6.17"}}
        tool("rocm-smi", f"WARNING: AMD GPU device(s) is/are in a low-power state.\n\n{json.dumps(report)}\n")

    return install


def test_amd_cards_are_detected_without_torch(rocm_smi, monkeypatch):
    rocm_smi(
        radeon("Navi 23 [Radeon RX 6600/6600 XT/6600M]", "gfx1032", 2, 8176),
        radeon("Radeon RX 7900 XTX", "gfx1100", 1, 24560),
        radeon("N/A", "gfx1036", 3, 512),  # the processor's own
    )
    found = shardwise.detect_hardware()
    assert [(gpu.id, gpu.architecture, gpu.has_bf16, gpu.free_bytes) for gpu in found.gpus] == [
        ("rx-7900-xtx", "rdna3", True, 24460 * MiB),
        ("gpu", "rdna2", False, 8076 * MiB),
    ]
    assert any("ROCm build of torch" in note for note in found.notes)
    assert resolve_cluster(None, "train", to_run=True).compute_kind == "cpu"
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert [gpu.architecture for gpu in shardwise.detect_hardware().gpus] == ["rdna2"]


@pytest.mark.parametrize("text", ["", "ERROR: Driver not initialized", "{", '{"card0": {}}', '{"card0": 7}'])
def test_a_broken_rocm_smi_shows_no_card(driver, tool, text):
    driver()
    tool("rocm-smi", text, status=1)
    assert shardwise.detect_hardware().gpus == ()


@pytest.mark.parametrize("with_torch", [False, True])
@pytest.mark.parametrize(
    ("vram_mib", "gtt_mib", "host_gib", "gpu_gib", "both_gib"),
    [(512, 131072, 124, 118, 120), (512, 63488, 124, 62, 120), (98304, 16000, 31, 96, 123)],
    ids=["all mapped", "half mapped", "set aside"],
)
def test_strix_halo(rocm_smi, torch_sees, ram, with_torch, vram_mib, gtt_mib, host_gib, gpu_gib, both_gib):
    rocm_smi(radeon("AMD Radeon Graphics", "gfx1151", 1, vram_mib, gtt_mib, used_mib=0))
    ram(total=host_gib, available=host_gib - 4)
    if with_torch:
        size = max(vram_mib, gtt_mib) // 1024
        torch_sees("AMD Radeon Graphics", total=size, free=size, integrated=True, gfx="gfx1151")
    assert shardwise.detect_hardware().on == "strix-halo"
    cluster = resolve_cluster(None, "generate", to_run=with_torch)
    assert cluster.main.capacity_bytes == gpu_gib * GiB
    assert gpu_gib * GiB + next(cluster.devices("cpu")).capacity_bytes == both_gib * GiB - 400 * MiB


def test_a_rocm_build_of_torch_makes_a_card_runnable(driver, torch_sees):
    driver()
    torch_sees("AMD Instinct MI355X", total=288, free=280, gfx="gfx950:sramecc+:xnack-")
    device = resolve_cluster("mi355x", "train", to_run=True).main
    assert (device.capacity_bytes, device.architecture) == (280 * GiB, "cdna")
