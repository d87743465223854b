"""Draws set-ups that fill a card, and records their allocations for the model of the caching allocator."""

from unittest import mock

import torch

import shardwise
from shardwise.engine.build import EngineConfig, build_engine
from shardwise.engine.micro_batches import Batch
from shardwise.measuring import random_model
from shardwise.modeling.kernels import choose_kernels
from shardwise.models.read import read_model
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.tracing.dispatch import torch_private
from shardwise.tracing.dispatch.tracer import tracing
from shardwise.tracing.training import _as_rank, traced_micro_batches
from tests.fit.caching_allocator import peak_reserved

SMALL = ("smollm2-135m", "qwen2.5-0.5b", "qwen3-0.6b", "llama-3.2-1b", "gemma-3-1b", "qwen3-1.7b", "gemma-2-2b")
MIDDLE = ("llama-3.2-3b", "qwen2.5-3b", "phi-3-mini", "mistral-7b", "qwen2.5-7b", "llama-3.1-8b", "llama-2-7b")
CARDS = {"t4": SMALL + MIDDLE[:3], "a100:16GiB": SMALL + MIDDLE[:3], "4090": SMALL[2:] + MIDDLE}
CARDS |= {"a10g": CARDS["4090"], "h100": (*SMALL[3:], *MIDDLE, "phi-4"), "a100": (*SMALL[3:], *MIDDLE, "llama-2-13b")}
STEPS = 3
NEW_TOKENS = 8  # the cache is made anew for each, so the first few show what the rest would


def draw_setup(rng):
    """Return the name of a preset, and its prediction at `max_batch` or as planned. None if nothing fits."""
    card = rng.choice(list(CARDS))
    name, stack = rng.choice(CARDS[card]), rng.choice(("transformers", "shardwise"))
    how = rng.choice(("train", "train", "train", "plan", "plan", "generate"))
    values = {"task": "train", "stack": stack, "seq": rng.choice((256, 512, 1024, 2048, 4096))}
    if how == "generate":
        values |= {"task": "generate", "new_tokens": NEW_TOKENS}
    else:
        values["lora"] = rng.choice((None, 16))
        card = rng.choice((card, card, card, f"{rng.choice((2, 4, 8))}x{card}"))
    if how == "plan":
        settings = shardwise.Settings(**values, global_batch=rng.choice((32, 64, 128)), tp=1, pp=1)
        prediction = shardwise.plan(name, settings, card).prediction
        return (name, prediction) if prediction.fits else None
    if how == "train":
        values |= {"recompute": rng.choice(("none", "full")), "loss": rng.choice(("plain", "chunked"))}
        values["grad_accum"] = rng.choice((1, 1, 4))
    settings = shardwise.Settings(**values)
    batch = shardwise.estimate(name, settings, card).max_batch
    return (name, shardwise.estimate(name, settings.replace(batch=batch), card)) if batch else None


def record(name, prediction):
    """Trace the whole run from its first allocation, at full depth. Return each allocation's size and death."""
    model, workload, layout = read_model(name), prediction.workload, prediction.layout
    target = prediction.cluster.target
    with tracing(target) as tracer, mock.patch.dict(LOSS_CHUNK_ROWS, cpu=LOSS_CHUNK_ROWS["gpu"]):
        if layout:
            _train(model, workload, layout.replace(grad_accum=traced_micro_batches(layout)), target)
        else:
            _generate(model, workload, prediction.placement, target)
    return [(entry.size_bytes, entry.died) for entry in tracer.allocations.entries]


def outcome(prediction, lifetimes):
    """Replay a trace in what the card leaves to PyTorch. Return the most bytes in use, or None if it runs out."""
    device = prediction.devices[0]
    outside = sum(size for cause, size in device.allowance.items() if cause != "fragmentation")
    expandable = prediction.cluster.main.allowance.allocator == "expandable"
    reserved = peak_reserved(lifetimes, device.capacity_bytes - outside, expandable=expandable)
    return reserved and reserved + outside


def _train(model, workload, layout, target):
    with _as_rank(layout, 0):
        config = EngineConfig(model=model, workload=workload, layout=layout, weights="blank")
        engine = build_engine(config, torch.device("cpu"))
        choose_kernels(engine.model, workload, target)
        with torch_private.untraced():
            batch = Batch(input_ids=random_model.random_tokens(engine.model, layout.global_batch, workload.seq))
        for _ in range(STEPS):
            engine.step(batch)


def _generate(model, workload, placement, target):
    module = random_model.skeleton(model, workload)
    random_model.fill(module, workload, torch.device("cpu"))
    choose_kernels(module, workload, target)
    with random_model.transformers_quiet():
        for _ in range(2):
            tokens = random_model.random_tokens(module, placement.batch, workload.seq)
            random_model.run_generation(module, tokens, workload)
