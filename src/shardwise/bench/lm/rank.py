"""Runs one stage: warms up and measures memory on a model that is thrown away, then trains and evaluates."""

import math
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.bench.lm.corpus import WordCorpus
from shardwise.bench.lm.job import LmJob
from shardwise.bench.lm.loss import decoder_loss
from shardwise.bench.lm.model import build_model, windows
from shardwise.engine.engine import Engine
from shardwise.engine.sequential import pipeline_sequential
from shardwise.launcher.launch import Rank
from shardwise.meter.clock import now
from shardwise.meter.memory import MemoryMeter
from shardwise.spec.engine import Pipelining, Tuning
from shardwise.spec.errors import RunError


class LmStep(NamedTuple):
    seconds: float
    words: int
    loss: float
    loss_scale: float | None


class LmFindings(NamedTuple):
    steps: list[LmStep]
    peak_bytes: int
    evaluation: tuple[float, ...]  # the loss on the validation and the test text


def run_rank(rank: Rank, job: LmJob, corpus: WordCorpus, evaluate: bool) -> LmFindings:
    if rank.device.type == "cpu":
        torch.set_num_threads(job.threads[rank.index])
    peak_bytes = _rehearse(rank, job, corpus)
    engine = _engine(rank, job)
    steps = []
    for batch in _training_batches(job, corpus):
        start = now(rank.device)
        result = engine.step(batch)
        steps.append(LmStep(now(rank.device) - start, batch[1].numel(), result.loss, result.loss_scale))
        if not math.isfinite(steps[-1].loss):
            raise RunError(f"the loss is {steps[-1].loss} at step {len(steps)}", "use a lower --lr")
        if rank.index == 0:
            rank.emit(steps[-1])
    texts = (corpus.valid, corpus.test) if evaluate else ()
    return LmFindings(steps, peak_bytes, tuple(_evaluate(engine, job, words) for words in texts))


def _engine(rank: Rank, job: LmJob) -> Engine:
    benchmark = job.benchmark
    pipelining = Pipelining(
        balance=job.balance,
        micro_batches=job.micro_batches,
        precision=job.precision,
        optimizer="adam",
        loss_in_last=True,
    )
    tuning = Tuning(lr=benchmark.lr, clip=None, seed=benchmark.seed)
    return pipeline_sequential(build_model(benchmark, job.vocabulary), decoder_loss, pipelining, tuning, rank.device)


def _training_batches(job: LmJob, corpus: WordCorpus) -> Iterator[tuple[Tensor, Tensor]]:
    benchmark = job.benchmark
    epochs = (windows(corpus.train, benchmark.batch, benchmark.seq) for _ in range(benchmark.epochs))
    return islice(chain.from_iterable(epochs), job.steps)


def _rehearse(rank: Rank, job: LmJob, corpus: WordCorpus) -> int:
    """Measure the peak memory of a step on a throwaway model, once the optimizer has its state."""
    engine, batch = _engine(rank, job), next(_training_batches(job, corpus))
    engine.step(batch)
    with MemoryMeter(rank.device, holding=(engine, batch)) as meter:
        engine.step(batch)
    return meter.peak_bytes


def _evaluate(engine: Engine, job: LmJob, words: "array[int]") -> float:
    benchmark = job.benchmark
    rows = min(benchmark.eval_batch, len(words) // 2)
    total = count = 0.0
    for batch in islice(windows(words, rows, benchmark.seq), benchmark.eval_steps):
        total += engine.evaluate(batch).loss * batch[1].numel()
        count += batch[1].numel()
    return total / count
