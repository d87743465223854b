"""Runs many set-ups in one launch of ranks, and compares each with a plain transformers loop."""

import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
import torch

from shardwise.engine.build import EngineConfig, build_engine
from shardwise.engine.micro_batches import Batch
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.models.read import read_model
from shardwise.spec.engine import Tuning
from shardwise.spec.errors import ShardwiseError
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload
from tests.tiny import TINY_LLAMA, build

VOCAB, ROWS, SEQ = 101, 8, 12  # a prime vocabulary, so that its shards are uneven
LLAMA = {**TINY_LLAMA, "hidden_size": 32, "intermediate_size": 48, "vocab_size": VOCAB, "pad_token_id": 60}
TIED = {**LLAMA, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
TUNING = Tuning(lr=1e-3, clip=0.5, weight_decay=0.1)
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "sgd-momentum": lambda groups, lr: torch.optim.SGD(groups, lr, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
}
_folders = tempfile.TemporaryDirectory(prefix="shardwise-tests-")


@dataclass(frozen=True)
class Case:
    layout: dict
    config: dict = field(default_factory=lambda: TIED)
    workload: dict = field(default_factory=dict)
    tuning: Tuning = TUNING
    steps: int = 5
    rows: int = ROWS

    @property
    def ranks(self):
        return Layout(**self.layout).ranks

    def setup(self, **changes):
        folder = saved(json.dumps(self.config))
        workload = Workload(**{"task": "train", "seq": SEQ, "precision": "fp32", "attention": "eager", **self.workload})
        layout = Layout(**{"batch": 2, **self.layout})
        setup = EngineConfig(
            model=read_model(folder), workload=workload, layout=layout, tuning=self.tuning, weights=folder
        )
        return setup.replace(**changes)


@cache
def saved(config_text):
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    build(json.loads(config_text)).save_pretrained(folder)
    return folder


def batch(step, rows=ROWS):
    """Rows with unequal numbers of labels, so that a mean of means would be wrong. The second step's rows are full."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(0, VOCAB, (rows, SEQ), generator=generator)
    lengths = torch.randint(2, SEQ + 1, (rows, 1), generator=generator)
    return Batch(ids, ids.masked_fill((torch.arange(SEQ) >= lengths) & (step != 1), -100))


@dataclass
class Trace:
    gradients: dict = None  # of the first step
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    weights: dict = None  # after the last step
    evaluation: float = None
    start: dict = None


def plain_loop(model, case):
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": case.tuning.weight_decay},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = OPTIMIZERS[case.workload.get("optimizer", "adamw")](groups, lr=case.tuning.lr)
    trace = Trace()
    for step in range(case.steps):
        ids, labels, _ = batch(step, case.rows)
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        if step == 0:
            trace.gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
        trace.norms.append(torch.nn.utils.clip_grad_norm_(trainable, case.tuning.clip).item())
        trace.losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    ids, labels, _ = batch(99, rows=3)
    logits = model.eval()(input_ids=ids, use_cache=False).logits
    trace.evaluation = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).item()
    trace.weights = model.state_dict()
    return trace


def plain_model(case):
    model = build(case.config)
    model.set_attn_implementation("eager")
    return model.train()


_expected = {}


def expected(case):
    key = repr((case.config, case.workload.get("optimizer"), case.tuning, case.steps, case.rows))
    if key not in _expected:
        _expected[key] = plain_loop(plain_model(case), case)
    return _expected[key]


def drive(engine, steps, rows=ROWS):
    trace = Trace(start=engine.gather())
    for step in range(steps):
        engine.backward(batch(step, rows))
        if step == 0:
            trace.gradients = engine.gather("gradients")
        result = engine.update()
        trace.losses.append(result.loss)
        trace.norms.append(result.grad_norm)
        if step in (0, steps - 1):  # training goes on after the first
            trace.evaluation = engine.evaluate(batch(99, rows=3)).loss
    trace.weights = engine.gather()
    return trace


def _drive_all(rank, jobs):
    for name, (setup, steps, rows) in jobs.items():
        rank.emit((name, rank.index, drive(build_engine(setup, rank.device), steps, rows)))
        rank.should_stop()  # a barrier, so that a failure is laid to the right case


class Traces(dict):
    def __getitem__(self, name):
        if isinstance(found := super().__getitem__(name), Exception):
            raise found
        return found


def run_cases(cases, kind="cpu"):
    """For each case, each rank's trace. A case that fails raises when it is looked up, and spares the others."""
    traces = Traces()
    while waiting := [name for name in cases if name not in traces]:
        count, heard = cases[waiting[0]].ranks, []
        jobs = {name: (case.setup(), case.steps, case.rows) for name in waiting if (case := cases[name]).ranks == count}
        failure = None
        try:
            launch(_drive_all, jobs, ranks=LaunchConfig(count=count, kind=kind, threads=1), on_event=heard.append)
        except ShardwiseError as caught:
            failure = caught
        for name in jobs:
            ranks = {index: trace for case, index, trace in heard if case == name}
            traces[name] = [ranks[index] for index in range(count)] if len(ranks) == count else failure
            if len(ranks) < count:
                break
    return traces


def error(ours, theirs):
    """The largest difference between two sets of tensors, over the largest expected value."""
    assert set(theirs) <= set(ours)
    worst = max((ours[name].float() - value).abs().max().item() for name, value in theirs.items())
    return worst / max(value.abs().max().item() for value in theirs.values())


def assert_matches(ranks, reference, *, gradients=1e-5, figures=1e-4):
    first = ranks[0]
    assert error(first.gradients, reference.gradients) < gradients
    assert first.losses == pytest.approx(reference.losses, abs=figures)
    assert first.norms == pytest.approx(reference.norms, abs=figures, rel=figures)
    assert first.evaluation == pytest.approx(reference.evaluation, abs=figures)
    assert all((rank.losses, rank.norms) == (first.losses, first.norms) for rank in ranks)
