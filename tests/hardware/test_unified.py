"""Unified memory is one pool, whether it is listed or detected."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwise
from shardwise import InputError, Settings
from shardwise.api.preparing import prepare
from shardwise.hardware.cluster import describe, resolve_cluster
from shardwise.hardware.gpus import find_gpus
from shardwise.spec.units import GiB, MiB
from tests.tiny import write_config


def in_memory(cluster):
    return sum(device.capacity_bytes for kind in ("gpu", "cpu") for device in cluster.devices(kind))


@pytest.mark.parametrize(
    ("on", "logged_mb"),
    [("m1", 11453.25), ("m2-pro", 22906.50), ("m3-pro", 28991.03), ("m4-max:36GiB", 28991.03)],
)
def test_a_mac_gives_its_gpu_what_metal_does(on, logged_mb):
    """The figures are `recommendedMaxWorkingSetSize`, as llama.cpp prints it."""
    assert resolve_cluster(on, "generate").main.capacity_bytes == pytest.approx(logged_mb * 1e6, rel=1e-5)


def test_ram_is_taken_in_the_gigabytes_in_which_it_is_sold():
    assert resolve_cluster("m3-pro:36GB", "generate") == resolve_cluster("m3-pro:36GiB", "generate")
    assert resolve_cluster("4090:16GB", "generate").main.capacity_bytes == 16 * 10**9  # a cap is what it says


def test_more_ram_than_was_sold_is_answered_with_a_warning():
    def warns(on):
        notes = shardwise.estimate("llama-3.2-1b", Settings(task="generate"), on).notes
        return any(note.code == "memory-not-sold" for note in notes)

    assert warns("m4-max:256GiB") and not warns("m4-max:128GiB")


def test_a_user_can_state_the_share(home):
    (home / "devices.json").write_text('{"devices": [{"id": "m4-max", "gpu_share": 0.875}]}')
    assert resolve_cluster("m4-max:64GiB", "generate").main.capacity_bytes == 56 * GiB


@given(
    st.sampled_from(["m4-max", "m1", "dgx-spark", "strix-halo"]),
    st.integers(8, 512),
    st.sampled_from(["", ",cpu", ",cpu:1TiB,disk", ",cpu:1GiB", ",3xcpu:64GiB"]),
)
def test_listed_ram_is_never_counted_twice(name, size, rest):
    cluster = resolve_cluster(f"{name}:{size}GiB{rest}", "generate")
    assert cluster.main.unified_bytes == size * GiB
    assert 0.66 * size * GiB < cluster.main.capacity_bytes <= in_memory(cluster) < size * GiB
    assert resolve_cluster(describe(cluster), "generate") == cluster


def test_listing_the_cpu_does_not_make_a_model_larger_than_the_pool_fit():
    def fits(on):
        return shardwise.plan("llama-3.1-70b", Settings(task="generate"), on).fits  # 131 GiB of weights

    assert [fits(on) for on in ("m4-max,cpu:128GiB", "m4-max,cpu,disk", "4090,cpu:128GiB")] == [False, True, True]


def test_each_is_a_node_of_its_own():
    assert resolve_cluster("2xdgx-spark", "train").gpus_per_node == 1


def test_a_plan_is_held_to_its_ram(tmp_path):
    folder = write_config(tmp_path)
    plan = shardwise.plan(folder, Settings(task="generate"), "m4-max:64GiB,cpu:64GiB")
    for on in ("m4-max:64GiB,cpu:64GiB", "m4-max,cpu"):
        assert shardwise.estimate(folder, on=on, plan=plan).fits
    with pytest.raises(InputError, match="contradicts the plan"):
        shardwise.estimate(folder, on="m4-max:48GiB,cpu", plan=plan)


@pytest.mark.parametrize("name", ["NVIDIA GB10", "NVIDIA Thor"], ids=["catalogued", "unknown"])
def test_a_detected_pool_is_counted_once_and_with_its_page_cache(driver, torch_sees, ram, name):
    driver((name, None, None))
    torch_sees(name, total=120, free=60, capability=(12, 1), integrated=True)
    ram(total=120, available=100)
    cluster = resolve_cluster(None, "generate")
    assert in_memory(cluster) <= 100 * GiB
    assert cluster.main.capacity_bytes > 95 * GiB
    assert in_memory(resolve_cluster("gpu:110GiB,cpu:110GiB", "generate", to_run=True)) <= 100 * GiB
    assert cluster.target == "blackwell-rtx"


def test_a_card_that_nvml_refuses_keeps_its_own_memory_and_types(driver, torch_sees, ram):
    driver(("Tesla P100-PCIE-16GB", None, None))
    torch_sees("Tesla P100-PCIE-16GB", total=16, free=15, capability=(6, 0))
    ram(total=64, available=60)
    assert not find_gpus()[0].has_bf16
    assert in_memory(resolve_cluster(None, "generate")) == 75 * GiB - 400 * MiB


def test_a_run_on_a_spark_is_planned_within_its_pool(driver, ram, tmp_path):
    driver(("NVIDIA GB10", None, None))
    ram(total=120, available=20)
    assert shardwise.detect_hardware().on == "dgx-spark"
    cluster = prepare(write_config(tmp_path), on="dgx-spark,cpu", task="generate").plan.cluster
    assert 17 * GiB < in_memory(cluster) <= 20 * GiB
