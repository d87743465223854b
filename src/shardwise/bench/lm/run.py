"""Decides how the language model is split, runs it, and gathers the result."""

import math
import os
from collections.abc import Iterator
from statistics import fmean

from shardwise.bench.devices import first_devices, machine_of, require_fit
from shardwise.bench.forecast import prediction_notes
from shardwise.bench.lm.corpus import WordCorpus, load_corpus
from shardwise.bench.lm.job import LmJob
from shardwise.bench.lm.predict import layer_costs, predict_job
from shardwise.bench.lm.rank import LmFindings, LmStep, run_rank
from shardwise.console import Bar, progress
from shardwise.launcher.launch import LaunchConfig, is_main, launch
from shardwise.meter.clock import noise_note
from shardwise.search.layouts.partition import balance
from shardwise.spec.commands.bench import LmBenchmark, LmResult
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.measurement import Run

MAX_STAGES = 4  # unless --balance names more
LOG_LINES = 12  # in a run
_MAX_EXPONENT = 700  # e to much more than this is no float


def train_language_model(benchmark: LmBenchmark, cluster: Cluster, data: PathLike | None) -> LmResult:
    devices = cluster.count(cluster.compute_kind)
    stages = _stage_count(benchmark, devices)
    cluster = first_devices(cluster, stages)
    corpus = load_corpus(data)
    job = decide(benchmark, corpus, cluster)
    prediction = predict_job(job, cluster)
    require_fit(prediction, "use a smaller --batch, or more --micro-batches")

    launches = []
    for index in range(benchmark.runs):  # fresh processes, so that runs share no luck
        label = f"Run {index + 1} of {benchmark.runs}" if benchmark.runs > 1 else "Training"
        with progress(label, job.steps, unit="steps", enabled=is_main()) as bar:
            ranks = LaunchConfig(count=stages, kind=cluster.compute_kind, isolate=True)
            launches.append(launch(run_rank, job, corpus, index == 0, ranks=ranks, on_event=_Log(bar, job.steps)))
    first = launches[0][0]
    valid_loss, test_loss = first.evaluation
    return LmResult(
        command="bench lm",
        subject=_subject(job, corpus),
        runs=tuple(map(_run, launches)),
        prediction=prediction,
        machine=machine_of(cluster),
        notes=(*_notes(job, first, cluster, devices), *prediction_notes(prediction)),
        vocabulary=corpus.vocabulary,
        balance=job.balance,
        losses=tuple(step.loss for step in first.steps),
        loss_scale=first.steps[-1].loss_scale,
        valid_loss=valid_loss,
        valid_perplexity=perplexity(valid_loss),
        test_loss=test_loss,
        test_perplexity=perplexity(test_loss),
    )


def perplexity(loss: float) -> float:
    return math.exp(min(loss, _MAX_EXPONENT))


def _stage_count(benchmark: LmBenchmark, devices: int) -> int:
    if isinstance(benchmark.balance, str):
        return min(devices, MAX_STAGES)
    if (stages := len(benchmark.balance)) > devices:
        raise InputError(
            f"--balance names {stages} stages, for {devices} device{'' if devices == 1 else 's'}",
            f"name {devices}, or use --on {stages}xcpu",
        )
    return stages


def decide(benchmark: LmBenchmark, corpus: WordCorpus, cluster: Cluster) -> LmJob:
    stages = cluster.count(cluster.compute_kind)
    predicted_words = len(corpus.train) // benchmark.batch - 1  # in each strand
    if predicted_words < 1:
        raise InputError(
            f"the training text has {len(corpus.train):,} words, too few for --batch {benchmark.batch:,}",
            f"use --batch {len(corpus.train) // 2} or less",
        )
    micro_batches = benchmark.micro_batches or min(stages, benchmark.batch)
    if micro_batches > benchmark.batch:
        raise InputError(
            f"--batch {benchmark.batch} cannot fill {micro_batches} micro-batches",
            f"use --micro-batches {benchmark.batch} or less",
        )
    steps = benchmark.epochs * math.ceil(predicted_words / benchmark.seq)
    in_fp16 = benchmark.precision == "fp16-true" if benchmark.precision else cluster.compute_kind == "gpu"
    job = LmJob(
        benchmark=benchmark,
        vocabulary=corpus.vocabulary,
        precision="fp16-true" if in_fp16 else "fp32",
        length=min(benchmark.seq, predicted_words),
        steps=min(steps, benchmark.steps or steps),
        micro_batches=micro_batches,
    )
    costs = layer_costs(job, cluster)
    if isinstance(benchmark.balance, str):
        cut = balance(costs, stages) if benchmark.balance == "cost" else Layout(pp=stages).stage_blocks(len(costs))
        job = job.replace(balance=tuple(map(len, cut)))
    else:
        job = job.replace(balance=tuple(benchmark.balance))
    shares = [sum(costs[stage]) / sum(costs) for stage in job.stages]
    return job.replace(threads=tuple(_threads(share, (cluster.main.cores or 1) * stages) for share in shares))


def _threads(share: float, cores: float) -> int:
    """Give a stage threads in proportion to its work: an equal split would leave most idle beside the decoder."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, round(min(share * cores, int(limit) if limit.isdecimal() else cores)))


class _Log:
    """This log prints a line now and then, with the means of the steps since the last line."""

    def __init__(self, bar: Bar, steps: int) -> None:
        self._bar, self._total = bar, steps
        self._every = math.ceil(steps / LOG_LINES)
        self._done = 0
        self._recent: list[LmStep] = []

    def __call__(self, step: LmStep) -> None:
        self._done += 1
        self._recent.append(step)
        if len(self._recent) == self._every or self._done == self._total:
            loss = fmean([each.loss for each in self._recent], [each.words for each in self._recent])
            milliseconds = 1000 * fmean(each.seconds for each in self._recent)
            self._bar.print(
                f"step {self._done}/{self._total}  {milliseconds:,.1f} ms/batch  loss {loss:.3f}  "
                f"perplexity {perplexity(loss):.6g}  loss scale {step.loss_scale or 1:g}"
            )
            self._recent = []
        self._bar.update(self._done, note="evaluating" if self._done == self._total else None)


def _run(ranks: list[LmFindings]) -> Run:
    steps = ranks[0].steps  # a step begins and ends on the first stage
    samples = tuple(step.seconds for step in steps)
    return Run(
        tokens_per_second=sum(step.words for step in steps) / sum(samples),
        peak_bytes=tuple(findings.peak_bytes for findings in ranks),
        loss=steps[-1].loss,
        step_seconds=fmean(_full_steps(steps)),
        samples_seconds=samples,
    )


def _full_steps(steps: list[LmStep]) -> list[float]:
    """Return the seconds of every step but an epoch's short last window."""
    return [step.seconds for step in steps if step.words == steps[0].words]


def _subject(job: LmJob, corpus: WordCorpus) -> dict[str, str | int | float | bool | None]:
    names = ("width", "ffn", "heads", "layers", "batch", "seq", "lr", "seed")
    return {name: getattr(job.benchmark, name) for name in names} | {
        "data": corpus.fingerprint,
        "precision": job.precision,
        "steps": job.steps,
        "balance": ",".join(map(str, job.balance)),
        "micro_batches": job.micro_batches,
    }


def _notes(job: LmJob, findings: LmFindings, cluster: Cluster, devices: int) -> Iterator[str]:
    if (stages := len(job.balance)) < devices:
        yield f"{stages} of the {devices} devices were used, one for each stage."
    if cluster.compute_kind == "cpu" and stages > 1:
        yield f"The stages shared the cores by their work, with {', '.join(map(str, job.threads))} threads."
    if limit := job.benchmark.eval_steps:
        yield f"Validation and test loss are of at most {limit:,} batch{'' if limit == 1 else 'es'} each."
    if note := noise_note(_full_steps(findings.steps)):
        yield note
