"""Shared by the tests of whole runs: a model, its data, and a plain transformers loop to compare with."""

import json
import sys

import numpy as np
import torch
from safetensors.torch import load_file

from shardwise.training.data.shuffle import sample_at
from tests import tiny

SEQ = 16
SAMPLES = 50
COMMAND = [sys.executable, "-m", "shardwise"]


def write_inputs(folder, **changes):
    """Saves the tiny Llama as `model`, and token ids as `ids.npy` and `valid.npy`."""
    tiny.build(**changes).save_pretrained(folder / "model")
    random = np.random.default_rng(0)
    np.save(folder / "ids.npy", random.integers(0, 64, SAMPLES * SEQ))
    np.save(folder / "valid.npy", random.integers(0, 64, 10 * SEQ + 5))
    return folder


def train_args(inputs, out, flags, *, model="model", data="ids.npy"):
    return ["train", str(inputs / model), "--data", str(inputs / data), "--out", str(out), *flags.split()]


def plain_loop(model, ids, *, batch, rates, seed=0, clip=1.0):
    """Losses and gradient norms of AdamW on the samples that a run with this seed sees."""
    rows = torch.from_numpy(ids).view(-1, SEQ)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    losses, norms = [], []
    for step, rate in enumerate(rates):
        chosen = rows[[sample_at(step * batch + row, len(rows), seed) for row in range(batch)]]
        loss = model(input_ids=chosen, labels=chosen).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def saved_steps(out):
    return sorted(int(folder.name.removeprefix("step-")) for folder in out.glob("step-*"))


def log_of(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def same_weights(first, second, name="model.safetensors"):
    first, second = load_file(first / name), load_file(second / name)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
