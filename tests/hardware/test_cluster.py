import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise import Hardware, InputError
from shardwise.hardware.catalogue import catalogue
from shardwise.hardware.cluster import check_runnable, describe, resolve_cluster
from shardwise.spec.units import GiB, MiB


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("8xh100", "8xh100-sxm"),
        (" 8 × A100 ", "8xa100-sxm-80gb"),
        ("2X4090", "2xrtx-4090"),
        ("RTX 4090,rtx_4090,", "2xrtx-4090"),
        ("2xmi300x", "2xmi300x"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("rtx-4090,rtx-3060,cpu:64GiB,disk", "rtx-4090,rtx-3060,cpu:64GiB,disk"),
        ("gpu:24g,GPU: 8 GB", "gpu:24GiB,gpu:8GB"),
        ("5060-ti,RTX 5060Ti,2x5060ti", "4xrtx-5060-ti"),
        ("7900xtx,2x7900XTX,Radeon 7900 XTX:20GiB", "3xrx-7900-xtx,rx-7900-xtx:20GiB"),
        ("9070 XT", "rx-9070-xt"),
        ("Apple M4 Max:64GiB", "m4-max:64GiB"),
        ("m4max:128GiB", "m4-max"),
        ("GB10", "dgx-spark"),
        ("NVIDIA DGX Spark", "dgx-spark"),
        ("MacBook Pro M4 Max 64GB", "m4-max:64GiB"),
        ("2x mac-mini-m4-pro", "2xm4-pro"),
        ("3060-12gb,2x RTX 4060 Ti 16GB,7900xtx-24g", "rtx-3060,2xrtx-4060-ti,rx-7900-xtx"),
        ("H100-SXM5-80GB,h200-141gb:100GiB", "h100-sxm,h200:100GiB"),
        ("strix-halo,7900xtx", "strix-halo,rx-7900-xtx"),
        ("Ryzen AI Max+ 395", "strix-halo"),
        ("4090:12GiB", "rtx-4090:12GiB"),
        ("4090:100GiB", "rtx-4090"),
        ("4xcpu:256MiB,disk:1TB", "4xcpu:256MiB,disk:1000GB"),
    ],
)
def test_lists_as_people_type_them(typed, meant):
    assert describe(resolve_cluster(typed, "generate")) == meant


@pytest.mark.parametrize(
    ("hardware", "said"),
    [
        ("rtx-4085", "unknown device 'rtx-4085'"),
        (Hardware(on="h100", pcie="16"), "--pcie"),
        (Hardware(on="h100", ram_bandwidth="0GB/s"), "--ram-bandwidth"),
        ("h10", "did you mean `h100-sxm`"),
        ("5060", "did you mean `rtx-5060-ti`"),
        ("macbook", "`shardwise hardware list macbook` shows the"),
        ("4060ti-8gb", "rtx-4060-ti:8GiB caps it"),
        ("3080 12GB", "gpu:12GiB"),
        ("m4-max,4090", "m4-max with rtx-4090, but that machine takes no graphics card"),
        ("2x3090,spark", "dgx-spark with rtx-3090"),
        ("h100x8", "8xh100-sxm"),
        ("0xh100", "at least 1"),
        ("1.5xh100", "whole number"),
        ("2000000xh100", "limit"),
        ("600000xh100,600000xa100", "limit"),
        ("gpu:24", "24GiB"),
        ("gpu:-1GiB", "at least 1"),
        ("gpu:", "must be a number"),
        ("gpu", "gpu:24GiB"),
        ("8x", "names no device"),
        ("", "no device"),
        ("disk", "no device that computes"),
        ("cpu,2xdisk", "more than one disk"),
        (8, "takes text"),
        (Hardware(num_gpus=2), "shows no GPUs"),
        (Hardware(on="h100", num_gpus=1), "--num-gpus"),
        (Hardware(on="h100", peak_tflops=0), "--peak-tflops"),
        (Hardware(on="h100", peak_tflops=float("nan")), "--peak-tflops"),
        (Hardware(on="h100", gpus_per_node=0), "--gpus-per-node"),
        (Hardware(on="h100", network="400"), "--network"),
        (Hardware(on="h100", reserve="-1"), "--reserve"),
    ],
)
def test_bad_hardware_names_its_cause(driver, hardware, said):
    driver()
    with pytest.raises(InputError) as caught:
        resolve_cluster(hardware, "train")
    assert said in str(caught.value)


FRAGMENTS = [*"x,:.-+e0 9×\0\ud800٣²İ", "h100", "cpu", "gpu", "disk", "GiB", "1e999", "8", "9" * 40]


@settings(max_examples=300)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
def test_any_text_gives_a_cluster_or_an_input_error(text):
    with contextlib.suppress(InputError):
        assert resolve_cluster(text, "generate").main.capacity_bytes > 0


def listings(*, unified):
    names = st.sampled_from([*(card.id for card in catalogue() if card.unified == unified), "gpu", "cpu"])
    return st.lists(st.tuples(st.integers(1, 999), names, st.integers(1024, 10**12)), min_size=1, max_size=4)


@given(listings(unified=False) | listings(unified=True))
def test_a_description_reads_back_as_the_same_cluster(items):
    cluster = resolve_cluster(",".join(f"{count}x{name}:{size}" for count, name, size in items), "train")
    assert resolve_cluster(describe(cluster), "train") == cluster


def test_the_allowance():
    def reserve(on, task="train", **options):
        return resolve_cluster(Hardware(on=on, **options), task).main.reserve_bytes

    assert reserve("4090") == reserve("2x4090", "generate") == (512 + 32) * MiB  # communicators follow the layout
    assert reserve("t4") < reserve("4090") < reserve("h100")  # their contexts
    assert reserve("2x4090", reserve="0") == reserve("cpu", reserve=0) == 0
    assert reserve("cpu:8GiB", reserve="1g") == GiB
    assert reserve("cpu:256MiB") < 32 * MiB


def test_cpu_processes_share_the_machine():
    one, four = (resolve_cluster(on, "train").main for on in ("cpu", "4xcpu"))
    assert four.cores == one.cores / 4
    assert four.capacity_bytes == pytest.approx(one.capacity_bytes / 4, rel=0.3)


def test_this_machine_is_the_default(driver):
    driver(("NVIDIA GeForce RTX 4090", 24, 20), ("Tesla T4", 15, 14))
    assert describe(resolve_cluster(None, "train")) == "rtx-4090:20GiB,t4:14GiB"
    assert describe(resolve_cluster(Hardware(num_gpus=1), "train")) == "rtx-4090:20GiB"
    assert [group.device.kind for group in resolve_cluster(None, "generate").groups] == ["gpu", "gpu", "cpu", "disk"]
    driver()
    assert [group.device.kind for group in resolve_cluster(None, "train").groups] == ["cpu"]


def test_a_run_takes_the_listed_gpus_as_the_visible_ones(driver):
    driver(("NVIDIA GeForce RTX 4090", 24, 20), ("Tesla T4", 15, 14))
    assert describe(resolve_cluster("4090,gpu:8GiB", "train", to_run=True)) == "rtx-4090:20GiB,t4:8GiB"
    with pytest.raises(InputError, match="GPU 0 is listed as T4"):
        resolve_cluster("t4,4090", "train", to_run=True)
    with pytest.raises(InputError, match="needs 3 GPUs"):
        check_runnable(resolve_cluster("3xgpu:1GiB", "train"))


def test_a_run_gets_no_more_ram_than_is_free():
    assert resolve_cluster("cpu:900TiB", "train").main.capacity_bytes == 900 * 1024 * GiB
    assert resolve_cluster("cpu:900TiB", "train", to_run=True).main.capacity_bytes < 100 * 1024 * GiB
