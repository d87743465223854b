"""What light adapters and offloaded activations let fit, and how answers speak of the host's RAM."""

import pytest

from shardwise.spec.units import GiB

QLORA = "--task train --stack shardwise --lora 16 --quantize nf4"
LEAN = "--recompute full --loss chunked"


@pytest.fixture
def ask(cli):
    return lambda line: cli(*line.split(), "--json").json


def test_an_8b_at_32k_tokens_fits_a_4090_as_the_trace_confirms(ask):
    line = f"estimate llama-3.1-8b {QLORA} {LEAN} --seq 32k --on 4090"
    answer = ask(line)
    assert answer["fits"] and not answer["tight"]
    assert ask(f"{line} --trace")["peak_bytes"] == pytest.approx(answer["peak_bytes"], rel=0.001)


def test_four_bits_save_what_the_weights_do(ask):
    line = f"estimate llama-3.1-8b --task train --stack shardwise --lora 16 {LEAN} --seq 8k --on h100"
    assert ask(line)["peak_bytes"] - ask(f"{line} --quantize nf4")["peak_bytes"] > 8 * GiB


def test_a_plan_offloads_only_to_listed_ram_and_only_where_it_must(ask):
    def planned(on):
        return ask(f"plan qwen2.5-7b {QLORA} --seq 32k --on {on}")

    offloaded, unlisted = planned("gpu:15GiB,cpu:32GiB"), planned("gpu:15GiB")
    gpu, host = offloaded["prediction"]["devices"]
    assert offloaded["plan"]["offload"] == ["activations"] and offloaded["prediction"]["fits"]
    assert host["place"] == "host" and host["peak_bytes"] == 28 * 2**28  # 224 MiB a block, rounded up as torch pins it
    assert not planned("gpu:24GiB,cpu:32GiB")["plan"].get("offload")
    assert not any(
        planned(on)["plan"].get("offload") for on in ("gpu:15GiB,cpu:4GiB", "gpu:15GiB,cpu:32GiB --no-offload")
    )
    assert unlisted["prediction"]["tight"] and "--offload activations" in unlisted["prediction"]["fixes"][0]["flags"]
    traced = ask(f"estimate qwen2.5-7b {QLORA} --seq 32k --on gpu:15GiB --offload activations --loss chunked --trace")
    assert traced["peak_bytes"] == pytest.approx(gpu["peak_bytes"], rel=0.001)


def test_a_slow_link_costs_time(ask):
    line = f"estimate llama-3.1-8b {QLORA} --seq 8k --on 4090 --loss chunked --offload activations --pcie"
    fast, slow = (ask(f"{line} {rate}") for rate in ("32GB/s", "0.1GB/s"))
    assert fast["timing"]["parts"]["offload"] < 0.01 * fast["step_seconds"]
    assert slow["step_seconds"] > 2 * 32 * (2 * 8192 * 4096) / 0.1e9  # each input crosses twice


def test_offloading_needs_checkpoints(cli):
    result = cli("estimate", "llama-3.1-8b", "--task", "train", "--offload", "activations", "--recompute", "none")
    assert result.status == 2 and "--recompute full" in result.err


def test_fsdp_divides_the_codes_and_leaves_the_scales(ask):
    one, two = (ask(f"estimate llama-3.1-70b {QLORA} --shard full --on {on}") for on in ("h100", "2xh100"))
    scales = 68.45e9 / 64 * (1 + 4 / 256)
    held = [answer["devices"][0]["state"]["weights"] for answer in (one, two)]
    assert held[1] == pytest.approx((held[0] + scales) / 2, rel=0.005)
