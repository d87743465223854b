"""Defines the options and the results of the two reference benchmarks."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import force_setattr

from shardwise.spec.documents import Document
from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.hardware import Cluster
from shardwise.spec.limits import MAX_DIMENSION, MAX_LAYERS
from shardwise.spec.measurement import Machine, Measurement, Run
from shardwise.spec.options import flag_of
from shardwise.spec.prediction import Prediction
from shardwise.spec.record import Record
from shardwise.spec.settings import Settings
from shardwise.spec.units import parse_count, parse_number

MODES = ("1d", "2d", "2.5d", "3d")
MAX_RUNS = 1000
_MOST = {"runs": MAX_RUNS, "layers": MAX_LAYERS, "seq": 2**18, "seed": 2**63 - 1}
_LM_PRECISIONS = {"fp32": "fp32", "fp16": "fp16-true", "fp16-true": "fp16-true"}


def _parse_counts(record: Record, flags: dict[str, str]) -> None:
    for name, flag in flags.items():
        if (value := getattr(record, name)) is not None:
            count = parse_count(value, flag, least=int(name != "seed"), most=_MOST.get(name, MAX_DIMENSION))
            force_setattr(record, name, count)


def _words(value: Any) -> list[str]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return re.findall(r"[^\s,\[\]]+", text.lower())


class TpBenchmark(Record, frozen=True, kw_only=True):
    """These options time an MLP of hidden → 4 × hidden → hidden. The defaults are those of ColossalAI's benchmark."""

    batch: int = 8
    seq: int = 120
    hidden: int = 1024
    steps: int | None = None  # timed, in each mode and run; None is 2,000 on GPUs and a time budget on CPUs
    modes: Sequence[str] = ()  # none: those that suit the number of devices
    runs: int = 1

    def __post_init__(self) -> None:
        flags = {"batch": "--bs", "seq": "--seq-len", "hidden": "--hid-dim", "steps": "--num-steps", "runs": "--runs"}
        _parse_counts(self, flags)
        names = [name.replace("2p5d", "2.5d") for name in _words(self.modes)]
        for name in names:
            if name not in MODES:
                raise unknown("--modes value", name, MODES)
        force_setattr(self, "modes", tuple(mode for mode in MODES if mode in names))


class Traffic(Record, frozen=True, kw_only=True):
    """This record counts what one rank communicates in one pass."""

    collectives: dict[str, int] = {}  # how many of each kind
    sent_bytes: int = 0  # by the least that each must send, averaged over its ranks


class ModeResult(Record, frozen=True, kw_only=True):
    grid: tuple[int, ...]
    replicas: int = 1  # data-parallel copies of the grid
    forward_seconds: float  # medians over all steps, of the slowest rank
    backward_seconds: float
    max_error: float  # of the output and each gradient, as a fraction of the unsplit one's largest value
    activation_bytes: int  # what a rank keeps from forward for backward
    forward_traffic: Traffic
    backward_traffic: Traffic
    runs: tuple[Run, ...]
    prediction: Prediction  # its `timing.parts` are "forward" and "backward"

    @property
    def step_seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @property
    def peak_bytes(self) -> int:
        return max(peak for run in self.runs for peak in run.peak_bytes)


class TpResult(Document, frozen=True, kw_only=True, tag="tp-measurement"):
    """This document is the answer of `bench tp`.

    On one device the only mode is `1d` with a grid of 1, which is the unsplit MLP.
    """

    command: str = "bench tp"
    subject: dict[str, str | int | float | bool | None]
    modes: dict[str, ModeResult]
    winner: str  # the fastest
    leanest: str  # the lowest peak
    skipped: dict[str, str] = {}  # modes that cannot divide these sizes, and why
    cluster: Cluster
    machine: Machine
    notes: tuple[str, ...] = ()


class LmBenchmark(Record, frozen=True, kw_only=True):
    """These options train a small language model in a pipeline. The defaults are those of fairscale's benchmark."""

    width: int = 50
    ffn: int = 50
    heads: int = 2
    layers: int = 1  # transformer layers; embedding, positions and decoder make three more
    batch: int = 500
    eval_batch: int = 200
    seq: int = 35
    lr: float = 1e-3
    precision: str | None = None  # None is pure fp16 on GPUs and fp32 on CPUs
    epochs: int = 1
    steps: int | None = None  # stop after so many
    eval_steps: int | None = None  # batches of each evaluation text; None is all
    balance: str | Sequence[int] = "cost"  # "even", or the number of layers in each stage
    micro_batches: int | None = None  # None is one for each stage
    seed: int = 0
    runs: int = 1

    def __post_init__(self) -> None:
        counts = [name for name in self.__struct_fields__ if name not in ("lr", "precision", "balance")]
        _parse_counts(self, {name: flag_of(name) for name in counts})
        force_setattr(self, "lr", parse_number(self.lr, "--lr", example="1e-3"))
        force_setattr(self, "balance", _balance(self.balance, self.layers + 3))
        if self.precision is not None:
            if (name := Settings(precision=self.precision).precision) not in _LM_PRECISIONS:
                raise InputError(f"this benchmark does not run in {name}", "use --precision fp32 or --precision fp16")
            force_setattr(self, "precision", _LM_PRECISIONS[name])
        if self.width % self.heads:
            raise InputError(
                f"--width {self.width} cannot be shared evenly by {self.heads} heads",
                f"use --width {self.width + -self.width % self.heads}, or other --heads",
            )


def _balance(value: object, layers: int) -> str | tuple[int, ...]:
    words = _words(value)
    if words in (["cost"], ["even"]):
        return words[0]
    if not words or not words[0].lstrip("+-")[:1].isdigit():
        raise unknown("--balance value", value, ("cost", "even"), "Use cost, even, or layers per stage, like 1,1,2")
    sizes = tuple(parse_count(word, "each stage of --balance") for word in words)
    if sum(sizes) != layers:
        raise InputError(
            f"--balance {shown(value)} places {sum(sizes)} layers, and the model has {layers}",
            f"make the counts sum to {layers}, like {layers - 1},1",
        )
    return sizes


class LmResult(Measurement, frozen=True, kw_only=True, tag="measurement"):
    """This measurement is the answer of `bench lm`.

    Each run's `loss` is that of its last step. Runs share a seed, so the loss curve and the evaluation are the first
    run's.
    """

    vocabulary: int
    balance: tuple[int, ...]  # layers in each stage
    losses: tuple[float, ...]
    loss_scale: float | None = None  # at the end, in fp16
    valid_loss: float
    valid_perplexity: float
    test_loss: float
    test_perplexity: float
