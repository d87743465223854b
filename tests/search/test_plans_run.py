"""Every plan that is said to fit runs: draw a family and flags, plan, and take one step."""

import math
import random

import pytest
import torch

from shardwise import InputError, Settings, plan
from shardwise.engine.build import EngineConfig, build_engine
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.models.read import model_from_config
from shardwise.search.validity.axes import expert_count
from tests.cost.cases import FAMILIES, draw_config

FLAGS = {
    "precision": ("bf16-mixed", "bf16-true", "bf16-master", "fp16-mixed"),
    "attention": ("eager", "sdpa", "flash"),
    "optimizer": ("adam", "sgd-momentum", "rmsprop", "adagrad", "adafactor"),
    "optimizer_impl": ("loop", "foreach"),
    "tp": (2,),
    "pp": (2,),
    "dp_replicate": (2,),
    "shard": ("none", "optimizer", "gradients", "full"),
    "sequence_parallel": (True,),
    "schedule": ("gpipe", "interleaved"),
    "recompute": ("attention", "full", 1),
    "loss": ("plain", "chunked"),
    "lora": (4,),
}
TARGETS = (
    "q_proj,v_proj",
    "c_attn",
    "down_proj",
    "lm_head",
    "embed_tokens",
    "self_attn.o_proj",
    "layers.1.mlp.up_proj",
)


def draw_axes(rng, model, ranks):
    axes = {"offload": (rng.choice(["optimizer", "weights"]),)} if rng.random() < 0.2 else {}
    if ranks > 1 and rng.random() < 0.2:
        axes["cp"] = 2
    if ranks > 1 and expert_count(model.shape) > 1 and rng.random() < 0.5:
        axes["ep"] = 2
    return axes


def draw_plans(ranks, seeds):
    """The plans that fit, and how many requests were refused."""
    fitting, refused = [], 0
    for seed in seeds:
        rng = random.Random(f"{ranks} ranks, {seed}")
        model = model_from_config(draw_config(FAMILIES[seed % len(FAMILIES)], rng))
        flags = {name: rng.choice(values) for name, values in FLAGS.items() if rng.random() < 0.18}
        if "lora" in flags and rng.random() < 0.5:
            flags["lora_targets"] = rng.choice(TARGETS)
        flags |= draw_axes(random.Random(seed), model, ranks)
        seq = rng.choice([8, 15, 32, 32, 520])  # the last is past the learned tables of positions
        settings = Settings(task="train", seq=seq, global_batch=ranks * (1 if seq > 32 else 2), **flags)
        try:
            result = plan(model, settings, f"{ranks}xcpu:{rng.choice([16, 64, 1024])}MiB")
        except InputError:
            refused += 1
            continue
        if result.fits and not any(note.code == "does-not-run-here" for note in result.prediction.notes):
            fitting.append((model, result.plan))
    return fitting, refused


def step_each(rank, plans):
    for model, chosen in plans:
        rank.emit(f"{model.config}\n{chosen.workload}\n{chosen.layout}")
        engine = build_engine(EngineConfig(model=model, workload=chosen.workload, layout=chosen.layout), rank.device)
        ids = torch.randint(3, 100, (chosen.global_batch, chosen.workload.seq), generator=torch.manual_seed(0))
        assert math.isfinite(engine.step(ids).loss)
        rank.should_stop()  # a barrier, so that a failure is laid to the right plan


@pytest.mark.parametrize(("ranks", "count"), [(1, 50), (2, 50), (4, 30)])
def test_a_plan_that_fits_takes_a_step(ranks, count):
    plans, refused = draw_plans(ranks, range(count))
    assert len(plans) >= count // 3 and refused
    begun = []
    try:
        launch(step_each, plans, ranks=LaunchConfig(count=ranks, threads=1), on_event=begun.append)
    except Exception as error:
        pytest.fail(f"{error}\n{begun[-1]}")
    assert len(begun) == ranks * len(plans)


@pytest.mark.parametrize("command", ["plan", "measure"])
def test_a_length_past_a_learned_table_is_refused(cli, command):
    on = "a100" if command == "plan" else "cpu"
    result = cli(command, "gpt2", "--task", "train", "--on", on, "--seq", 2048)
    assert result.status == 2 and "1,024 rows" in result.err and "--seq 1024" in result.err


def test_a_default_length_is_no_reason_to_refuse_a_generation():
    assert plan("gpt2", Settings(task="generate", new_tokens=16), "a100").fits
    with pytest.raises(InputError, match="--seq 1009"):
        plan("gpt2", Settings(task="generate", seq=1024, new_tokens=16), "a100")
