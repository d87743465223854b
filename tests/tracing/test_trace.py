"""The trace of transformers models, against real runs and torch's FLOP counter."""

import csv

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import shardwise
from shardwise import InputError, ModelRef, Settings
from shardwise.cost import predict as described
from shardwise.hardware.cluster import resolve_cluster
from shardwise.measuring import random_model
from shardwise.models.read import model_from_config
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload
from shardwise.tracing import depth
from shardwise.tracing.predict import predict_training
from tests.tiny import write_config
from tests.tracing import reference
from tests.tracing.zoo import ZOO


@pytest.fixture
def traced(tmp_path):
    def run(config, on="cpu:8GiB", **settings):
        return shardwise.estimate(write_config(tmp_path, config), Settings(**settings), on, trace=True)

    return run


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"task": "train", "precision": "bf16-mixed", "attention": "eager", "optimizer_impl": "foreach"}),
        ("llama", {"task": "train", "recompute": "full", "lora": 4, "seq": 100}),
        ("llama", {"task": "generate", "new_tokens": 40, "seq": 4}),  # the peak is in the last step
        ("llama", {"task": "generate", "new_tokens": 2, "prefill_chunk": 6, "attention": "eager"}),
        ("qwen3", {"task": "train", "precision": "bf16-mixed", "optimizer": "sgd", "seq": 4}),  # tied gradients add
        ("gemma3", {"task": "generate", "new_tokens": 6, "precision": "bf16-true"}),
        ("gpt2", {"task": "train"}),
        ("t5", {"task": "train"}),
        pytest.param("t5", {"task": "generate", "new_tokens": 12}, marks=pytest.mark.pinned),
        ("bert", {"task": "train", "precision": "bf16-true"}),
        ("bert", {"task": "forward"}),
        ("mamba", {"task": "train", "seq": 12}),
        ("granitemoe", {"task": "train"}),
        ("qwen3_next", {"task": "generate", "new_tokens": 5}),
        ("nemotron_h", {"task": "forward"}),
    ],
)
def test_peak_is_that_of_a_real_run(traced, name, settings):
    settings = {"batch": 2, "seq": 40, **settings}
    answer = traced(ZOO[name], **settings)
    (device,) = answer.devices
    assert answer.peak_bytes == pytest.approx(reference.true_peak(ZOO[name], Settings(**settings)), rel=0.005)
    assert sum(device.parts.values()) == answer.peak_bytes == max(device.phases.values())
    assert min(device.parts.values()) >= 0
    assert answer.method == "trace"


def test_parts_of_the_tiny_llama():
    answer = shardwise.estimate("tiny-llama", Settings(task="train", seq=64), "cpu", trace=True)
    (device,) = answer.devices
    weights = 180_800 * 4
    assert device.state == pytest.approx({"weights": weights, "gradients": weights, "optimizer": 2 * weights}, abs=200)
    assert (device.peak_phase, device.blocks) == ("backward", 4)
    wide = shardwise.estimate(
        ModelRef(name="tiny-llama", overrides={"vocab_size": 32768}), Settings(task="train", seq=512), "cpu", trace=True
    )
    assert wide.devices[0].parts["logits"] == 3 * 512 * 32768 * 4


@pytest.mark.parametrize("name", ["t5", "granitemoe"])
def test_flops_are_those_of_torchs_counter_on_the_eager_model(traced, name):
    settings = Settings(task="train", batch=1, seq=32, attention="eager")
    model = reference.build(ZOO[name], settings)
    if name == "granitemoe":
        model.set_experts_implementation("eager")
    tokens = torch.randint(3, 256, (1, 32))
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    fused_and_recomputed = traced(ZOO[name], "h100", task="train", seq=32, recompute="full", grad_accum=3)
    assert fused_and_recomputed.flops_per_token == counter.get_total_flops() / 32


def test_counts_and_cache(traced):
    answer = traced(ZOO["granitemoe"], task="generate", batch=3, seq=20, new_tokens=10)
    assert answer.parameters - answer.active_parameters == 2 * 2 * 3 * 64 * 96  # layers, idle experts, matrices
    assert answer.kv_cache_bytes == 2 * 2 * 3 * 30 * 2 * 16 * 4
    assert answer.tokens_per_second > 0
    short, long = (traced(ZOO["mamba"], task="generate", seq=seq, new_tokens=2).kv_cache_bytes for seq in (5, 9))
    assert short == long == pytest.approx(2 * 96 * (8 + 4) * 4, abs=16)  # its state and its convolution's window


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "train", "seq": 6},
        {"task": "train", "seq": 6, "recompute": "full", "optimizer_impl": "foreach"},
        {"task": "generate", "seq": 6, "new_tokens": 2},
    ],
)
def test_two_short_stacks_give_the_figures_of_the_long_one(traced, monkeypatch, settings):
    config = {**ZOO["mamba"], "num_hidden_layers": 7}
    whole = traced(config, **settings)
    monkeypatch.setattr(depth, "FORWARD_BUDGET", 0)
    short = traced({**config, "note": "traced anew"}, **settings)
    assert any("extrapolated to 7" in line for line in short.assumptions)
    assert short.devices[0].parts == whole.devices[0].parts
    assert short.devices[0].phases == pytest.approx(whole.devices[0].phases, rel=1e-3)
    for figure in ("parameters", "flops_per_token", "kv_cache_bytes"):
        assert getattr(short, figure) == getattr(whole, figure)


def test_an_undescribed_model_is_placed_across_devices(traced):
    settings = {"task": "generate", "seq": 16, "new_tokens": 4, "precision": "fp32"}
    whole = traced(ZOO["granitemoe"], "gpu:1GiB", **settings)
    size = whole.peak_bytes - whole.devices[0].parts["weights"] // 4
    split = traced(ZOO["granitemoe"], shardwise.Hardware(on=f"2xgpu:{size}", reserve=0), **settings)
    assert split.fits
    assert [device.blocks for device in split.devices] == [1, 1]
    assert sum(device.parts["weights"] for device in split.devices) == whole.devices[0].parts["weights"]
    assert sum(device.parts["cache"] for device in split.devices) == whole.kv_cache_bytes


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_ram_that_an_undescribed_model_offloads_to_is_checked(gpus):
    model, cluster = model_from_config(ZOO["llama"]), resolve_cluster(f"{gpus}x4090,cpu:1MiB", "train")
    workload = Workload(task="train", seq=24, precision="bf16-mixed", stack="transformers")
    layout = Layout(dp=gpus, shard="full", grad_accum=2, recompute="full", offload=("optimizer", "activations"))
    ram = described.predict_training(model, workload, layout, cluster).devices[-1]
    prediction = predict_training(model.replace(shape=None), workload, layout, cluster)
    assert prediction.devices[-1].parts == pytest.approx(ram.parts, rel=0.001)
    assert (prediction.devices[0].fits, prediction.fits) == (True, False)


def test_a_trace_leaves_torch_as_it_was(traced):
    state = torch.get_rng_state()
    traced(ZOO["gpt2"], "2xh100", task="train", seq=8)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.distributed.is_initialized()
    half = torch.ones(1, 1, 2, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert half.exp().dtype == torch.bfloat16
    assert torch.equal(torch.nn.functional.scaled_dot_product_attention(half, half, half), half)


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "--trust-remote-code"),
        ({"model_type": "no-such-type"}, {}, "no-such-type"),
        ({"model_type": "vit"}, {}, "not a language model"),
        (ZOO["bert"], {"task": "generate"}, "does not generate"),
        (ZOO["bert"], {"seq": 600}, "512"),
        (ZOO["llama"], {"kernels": "fused"}, "--stack transformers"),
    ],
)
def test_refusals(traced, config, settings, words):
    with pytest.raises(InputError, match=words):
        traced(config, **{"task": "train", **settings})


def test_an_encoder_has_an_answer_without_a_task(cli, tmp_path):
    result = cli("estimate", write_config(tmp_path, ZOO["bert"]), "--on", "cpu", "--seq", 16, "--json")
    assert result.status == 0
    assert result.json["generate"]["workload"]["task"] == "forward"


def test_every_undescribed_reference_config_has_its_exact_count(reference_data):
    from shardwise.models.read import read_model
    from shardwise.tracing.dispatch.tracer import tracing

    with (reference_data / "configs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["parameters"]]
    counted = 0
    for row in rows:
        if (model := read_model(reference_data / "configs" / row["directory"])).shape is None:
            with tracing("cpu"):
                module = random_model.skeleton(model, Workload(task="forward", seq=1, precision="fp32"))
            assert module.num_parameters() == int(row["published_parameters"] or row["parameters"]), row["name"]
            counted += 1
    assert counted >= 3  # BERT and T5


@pytest.mark.parametrize("split", [{"dp_replicate": 2, "grad_accum": 2}, {"tp": 2, "shard": "none"}])
def test_a_split_on_four_ranks_is_traced_as_it_is_described(tmp_path, split):
    model, settings = write_config(tmp_path, attention_dropout=0.1), Settings(task="train", seq=64, **split)
    described, traced = (shardwise.estimate(model, settings, "4xcpu:1GiB", trace=trace) for trace in (False, True))
    assert traced.peak_bytes == pytest.approx(described.peak_bytes, rel=0.03)
