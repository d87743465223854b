"""Racks, and the flags that describe the host."""

import pytest

import shardwise
from shardwise import Hardware, InputError, Settings
from shardwise.cost.timing.constants import fitted
from shardwise.cost.timing.network import group_of
from shardwise.hardware.cluster import resolve_cluster


def group(on, ranks, stride=1, **flags):
    return group_of(resolve_cluster(Hardware(on=on, **flags), "train"), ranks, stride, fitted())


def test_a_rack_of_72_shares_nvlink():
    assert resolve_cluster("512xgb200", "train").gpus_per_node == 72
    assert not any(group("512xgb200", ranks).spans_nodes for ranks in (16, 64))
    assert not group("144xgb200", 72).spans_nodes
    assert group("512xgb200", 128).spans_nodes
    assert group("512xgb200", 16, gpus_per_node=8).spans_nodes
    assert group("512xb200", 16).spans_nodes


def test_the_network_is_that_of_a_whole_rack():
    """64 GPUs of a rack have 64 of its 72 adapters."""
    whole = group("512xgb200", 8, 64, network=f"{72 * 400}Gbit/s")
    assert (
        whole == group("512xgb200", 8, 64, network=f"{64 * 400}Gbit/s", gpus_per_node=64) == group("512xgb200", 8, 64)
    )


def test_an_answer_names_the_rack():
    settings = Settings(task="train", kernels="fused", tp=16, pp=4, batch=1, grad_accum=16)
    assert any(
        "Nodes of 72 GPUs (64" in text
        for text in shardwise.estimate("llama-3.1-70b", settings, "512xgb200").assumptions
    )


def decoding_rate(model, on, **flags):
    answer = shardwise.plan(model, Settings(task="generate", seq=16), Hardware(on=on, **flags))
    return answer.prediction.timing.decode_tokens_per_second


def test_offloaded_generation_goes_at_the_slower_of_ram_and_pcie():
    def rate(**flags):
        return decoding_rate("llama-3.1-70b", "4090,cpu:256GiB", **flags)

    assert rate(pcie="8GB/s") == pytest.approx(rate(pcie="16GB/s") / 2)
    assert rate(pcie="31GB/s") == rate() == rate(ram_bandwidth="80GB/s")
    assert rate(pcie="31GB/s", ram_bandwidth="8GB/s") == rate(pcie="8GB/s")


@pytest.mark.parametrize("on", ["cpu:64GiB", "m3-max"])
def test_decoding_out_of_ram_follows_its_bandwidth(on):
    slow, fast = (decoding_rate("llama-3.1-8b", on, ram_bandwidth=rate) for rate in ("5GB/s", "10GB/s"))
    assert fast == pytest.approx(2 * slow, rel=0.1)


def test_pcie_slows_the_cards_that_talk_over_it():
    assert group("2x4090", 2, pcie="15.5GB/s").bus_bytes_per_s == group("2x4090", 2).bus_bytes_per_s / 2
    assert group("2xh100", 2, pcie="8GB/s") == group("2xh100", 2)


def test_a_plan_keeps_the_hosts_rates(tmp_path):
    on = Hardware(on="4090,cpu:256GiB", pcie="8GB/s")
    made = shardwise.plan("llama-3.1-70b", Settings(task="generate"), on)
    shardwise.write_plan(made, tmp_path / "plan.json")
    for flags in ({}, {"pcie": "64Gbit/s"}):
        again = shardwise.estimate("llama-3.1-70b", on=Hardware(**flags), plan=tmp_path / "plan.json")
        assert again.step_seconds == made.prediction.step_seconds
    for flags, said in (({"pcie": "16GB/s"}, "has --pcie 8GB/s"), ({"ram_bandwidth": "80GB/s"}, "no --ram-bandwidth")):
        with pytest.raises(InputError, match=said):
            shardwise.estimate("llama-3.1-70b", on=Hardware(**flags), plan=made)
