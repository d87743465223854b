"""Dropout under tensor parallelism: heads on different ranks draw their own masks, and the rest is drawn alike."""

import torch

from shardwise.engine.build import build_engine
from shardwise.launcher.launch import LaunchConfig, launch
from tests.parallel.reference import LLAMA, Case, batch, error

DROPPING = {**LLAMA, "attention_dropout": 0.5}


def step_and_watch(rank, setups):
    found = []
    for setup in setups:
        engine, dropped, outputs = build_engine(setup, rank.device), [], []
        block = engine.model.model.layers[0]
        block.self_attn.register_forward_hook(lambda _, __, out, dropped=dropped: dropped.append(out[1] == 0))
        block.register_forward_hook(lambda _, __, out, outputs=outputs: outputs.append(out.detach()))
        engine.backward(batch(0, rows=2).input_ids)  # full rows: packed ones give no attention weights
        full = engine.gather("gradients")
        engine.update(lr=0.0)
        engine.backward(batch(0, rows=2))
        found.append((dropped[0], outputs[0], full, engine.gather("gradients")))
    return found


def test_heads_on_other_ranks_get_other_masks_and_recomputation_replays_them():
    setups = [Case({"tp": 2, "recompute": what}, DROPPING).setup() for what in ("none", "full")]
    (plain, *recomputed), (peer, *_) = launch(step_and_watch, setups, ranks=LaunchConfig(count=2))
    assert not torch.equal(plain[0], peer[0])
    assert torch.equal(plain[1], peer[1]), "the residual stream must stay the same on both ranks"
    assert all(error(each[kind], plain[kind]) < 1e-6 for each in recomputed for kind in (2, 3))
