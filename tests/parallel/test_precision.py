"""16-bit training, loss scaling, LoRA and quantized bases."""

from dataclasses import replace

import pytest
import torch

from shardwise.engine import optimizers
from shardwise.engine.build import build_engine
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.modeling.lora import unadaptable
from shardwise.spec.workload import Lora
from tests.parallel.reference import (
    LLAMA,
    TUNING,
    Case,
    assert_matches,
    batch,
    drive,
    error,
    expected,
    plain_loop,
    plain_model,
    run_cases,
)
from tests.parallel.test_families import CONFIGS

CPU = torch.device("cpu")
SCALED = TUNING.replace(loss_scale=1024.0)
LAYOUTS = {
    "zero-1": {"dp": 2, "shard": "optimizer"},
    "zero-3": {"dp": 2, "shard": "full", "loss": "chunked"},
    "sp": {"tp": 2, "sequence_parallel": True, "batch": 8},
    "pp": {"pp": 2, "loss": "chunked", "batch": 4},
}
NARROW = {
    f"{dtype}-{mode}: {name}": Case(layout, workload={"precision": f"{dtype}-{mode}"}, tuning=SCALED, steps=3)
    for dtype in ("bf16", "fp16")
    for mode in ("mixed", "true", "master")
    for name, layout in LAYOUTS.items()
}
LORA = {"lora": Lora(rank=3)}
FAST = TUNING.replace(lr=0.02, clip=0.1)


def on(*targets):
    return {"lora": Lora(rank=3, targets=targets)}


ADAPTED = {name: Case(layout, workload=LORA, tuning=FAST) for name, layout in LAYOUTS.items()} | {
    "tp": Case({"tp": 2, "recompute": "full"}, workload=LORA, tuning=FAST),
    "frozen first stage": Case({"pp": 2, "dp": 2, "shard": "full", "stages": (0, 4)}, workload=LORA, tuning=FAST),
    "two targets": Case({"tp": 2}, workload={"lora": Lora(rank=3, targets=("q_proj", "down_proj"))}, tuning=FAST),
    "alpha": Case({"tp": 2}, workload={"lora": Lora(rank=3, alpha=2.5)}, tuning=FAST),
    "last block": Case({"pp": 2}, workload=on("layers.3.mlp.up_proj"), tuning=FAST),
    "first block": Case({"pp": 2, "recompute": "full"}, workload=on("layers.0.self_attn.v_proj"), tuning=FAST),
    "one block under fsdp": Case(LAYOUTS["zero-3"], workload=on("layers.2.self_attn.o_proj"), tuning=FAST),
    "one block under sp": Case(LAYOUTS["sp"], workload=on("layers.2.self_attn.o_proj"), tuning=FAST),
    "head": Case({"dp": 2, "shard": "full"}, workload=on("lm_head"), tuning=FAST),
    "both ends": Case({"dp": 2, "shard": "full"}, workload=on("embed_tokens", "lm_head"), tuning=FAST),
    "gpt2's tables": Case({"dp": 2}, CONFIGS["gpt2"], on("wte", "wpe", "lm_head", "attn.c_proj"), FAST),
    "gpt2": Case({"pp": 2}, CONFIGS["gpt2"], LORA, FAST),
    "mixtral": Case({"dp": 2, "shard": "full"}, CONFIGS["mixtral"], LORA, FAST),
}
OTHERS = {
    "16-bit base under fsdp": Case(LAYOUTS["zero-3"], workload={**LORA, "precision": "bf16-true"}, tuning=FAST),
    "16-bit base, master": Case(LAYOUTS["zero-3"], workload={**LORA, "precision": "bf16-master"}, tuning=FAST),
}


@pytest.fixture(scope="module")
def traces():
    return run_cases(NARROW | ADAPTED | OTHERS)


def assert_close_to_fp32(name, ranks):
    tolerance = 0.05 if name.startswith("bf16") else 0.01
    assert_matches(ranks, expected(NARROW[name]), gradients=tolerance, figures=tolerance)


@pytest.mark.parametrize("name", NARROW)
def test_16_bits_follow_fp32(name, traces):
    assert_close_to_fp32(name, traces[name])


@pytest.mark.gpu
def test_16_bits_on_gpus():
    cases = NARROW
    if torch.cuda.device_count() < 2:
        cases = {name: replace(case, layout={"loss": case.layout.get("loss", "plain")}) for name, case in cases.items()}
    traces = run_cases(cases, "gpu")
    for name in cases:
        assert_close_to_fp32(name, traces[name])


def peft_loop(case, start):
    """peft's own model, from the same adapters."""
    import peft

    lora = case.workload["lora"]
    plain, targets = plain_model(case), list(lora.targets) or "all-linear"
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, exclude_modules=unadaptable(plain)
    )
    model = peft.get_peft_model(plain, config)
    adapters = {f"base_model.model.{name}": value for name, value in start.items() if ".lora_" in name}
    assert set(adapters) == set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    peft.set_peft_model_state_dict(model, adapters)
    trace = plain_loop(model, case)
    trace.gradients = {
        k.removeprefix("base_model.model.").replace(".default", ""): g for k, g in trace.gradients.items()
    }
    return trace


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model has `tie_word")
@pytest.mark.parametrize("name", ADAPTED)
def test_lora_matches_peft(name, traces):
    first = traces[name][0]
    assert_matches(traces[name], peft_loop(ADAPTED[name], first.start))
    assert all(torch.equal(first.weights[key], value) != (".lora_" in key) for key, value in first.start.items())


@pytest.mark.parametrize("name", OTHERS)
def test_adapters_stay_fp32_over_a_16_bit_base(name, traces):
    first = traces[name][0]
    assert all((value.dtype == torch.float32) == (".lora_" in key) for key, value in first.weights.items())
    assert first.losses == pytest.approx(traces["zero-3"][0].losses, abs=0.05)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_qlora_packs_the_base_and_follows_lora(method, device, traces):
    pytest.importorskip("bitsandbytes")
    case = Case({"batch": 8}, workload={**LORA, "quantize": method}, tuning=FAST)
    engine = build_engine(case.setup(), torch.device(device))
    trace, exact = drive(engine, case.steps), traces["pp"][0]
    assert trace.weights["model.layers.0.mlp.up_proj.weight"].nbytes == 32 * 48 // (2 if method == "nf4" else 1)
    assert trace.losses == pytest.approx(exact.losses, abs=0.05)
    assert error(trace.gradients, exact.gradients) < (0.5 if method == "nf4" else 0.1)


@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop", "adagrad", "adafactor", "sgd-momentum"])
def test_fp16_true_keeps_the_moments_of_small_gradients(optimizer, monkeypatch):
    """Clipped to this norm, every gradient's square is zero in fp16, and a plain fp16 Adam divides by zero."""
    monkeypatch.setattr(optimizers, "WIDE_SLICE_ELEMENTS", 1000)
    lr = 500.0 if optimizer.startswith("sgd") else 0.01
    tuning = SCALED.replace(clip=1e-3, lr=lr, weight_decay=0.0)
    case = Case({"batch": 8}, LLAMA, {"precision": "fp16-true", "optimizer": optimizer}, tuning, steps=2)
    engine = build_engine(case.setup(), CPU)
    trace, exact, name = drive(engine, case.steps), expected(case), "model.layers.0.mlp.up_proj.weight"
    ours, theirs = (weights[name].float() - trace.start[name] for weights in (trace.weights, exact.weights))
    assert (ours - theirs).norm() < 0.2 * theirs.norm()
    held = {kind: sum(tensor.nbytes for tensor in tensors) for kind, tensors in engine.held_tensors().items()}
    assert held["optimizer"] < 2.01 * held["weights"]


def test_a_master_copy_keeps_updates_too_small_for_the_weights():
    case = Case({"batch": 8}, LLAMA, {"precision": "bf16-master", "optimizer": "sgd"}, TUNING.replace(lr=1e-3), steps=3)
    engine = build_engine(case.setup(), CPU)
    trace, name = drive(engine, case.steps), "model.norm.weight"
    start = plain_model(case).state_dict()[name]
    ours, theirs = engine.state()["model"][name] - start, expected(case).weights[name] - start
    assert (ours - theirs).norm() < 0.1 * theirs.norm()
    assert torch.equal(trace.weights[name], engine.state()["model"][name].bfloat16())


def overflow_on_stage_zero(rank, setup):
    engine, results, weights = build_engine(setup, rank.device), [], []
    for step in range(3):
        if rank.count == 1 and step == 1:
            continue
        engine.backward(batch(step).input_ids)  # full rows, which every layout cuts, and so rounds, alike
        if step == 1 and rank.index == 0:
            engine.model.model.layers[0].mlp.up_proj.weight.grad[0, 0] = torch.inf
        results.append(engine.update())
        weights.append(engine.gather())
    return results, weights


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-true"])
def test_an_overflow_on_one_stage_skips_the_step_on_all(precision):
    case = Case({"pp": 2}, LLAMA, {"precision": precision}, SCALED)
    (first, weights), (second, _) = launch(overflow_on_stage_zero, case.setup(), ranks=LaunchConfig(count=2))
    [(alone, _)] = launch(overflow_on_stage_zero, replace(case, layout={}).setup(), ranks=LaunchConfig())
    for results in (first, second):
        assert [(r.skipped, r.loss_scale) for r in results] == [(False, 1024), (True, 512), (False, 512)]
        assert results[2].loss == pytest.approx(alone[1].loss, abs=1e-5)
        assert results[2].grad_norm == pytest.approx(alone[1].grad_norm, rel=1e-3)
    assert error(weights[1], weights[0]) == 0 < error(weights[2], weights[1])


def test_the_loss_scale_grows_again(monkeypatch):
    monkeypatch.setattr("shardwise.engine.update.LOSS_SCALE_GROWTH_STEPS", 2)
    engine = build_engine(Case({}, LLAMA, {"precision": "fp16-mixed"}, SCALED).setup(), CPU)
    assert [engine.step(batch(step, rows=1)).loss_scale for step in range(4)] == [1024, 2048, 2048, 4096]
