"""A training run: the options that a user gives, what a checkpoint remembers of them, and the result."""

import math
import os
from collections.abc import Sequence
from typing import Any, Literal, get_args

from msgspec.structs import force_setattr

from shardwise.spec.documents import Document
from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.files import PathLike
from shardwise.spec.measurement import Measurement
from shardwise.spec.record import Record
from shardwise.spec.settings import Parser, flag_of
from shardwise.spec.units import parse_count, parse_number, parse_tokens

Decay = Literal["constant", "linear", "cosine"]
Data = PathLike | Sequence[PathLike]

MAX_SEED = 2**32 - 1  # the range that every generator takes


class TrainOptions(Record, frozen=True, kw_only=True):
    """How to train. Fields mirror the flags of `train`. None is the default, or when resuming the run's own value."""

    steps: int | None = None  # the last step's number, counted from the start of the run
    epochs: float | None = None
    lr: float | None = None
    warmup: int | None = None
    decay: str | None = None
    min_lr: float | None = None
    weight_decay: float | None = None
    betas: Sequence[float] | None = None
    clip: float | None = None
    seed: int | None = None
    loss_scale: float | None = None
    from_scratch: bool = False
    tokenizer: PathLike | None = None
    eval_data: Data | None = None
    eval_every: int | None = None
    eval_batches: int | None = None
    save_every: int | None = None
    keep: int | None = None
    background_save: bool | None = None
    log_every: int | None = None
    compile: bool | None = None
    resume: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            if (value := getattr(self, name)) is not None:
                force_setattr(self, name, parse(value, flag_of(name)))
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both say how long to train", "give one of them")


class TrainConfig(Record, frozen=True, kw_only=True):
    """The options with every default filled in."""

    steps: int
    lr: float
    # By default no step's learning rate depends on `steps`, so a run can be made longer and stay the same run.
    warmup: int = 0
    decay: Decay = "constant"
    min_lr: float = 0.0
    weight_decay: float = 0.0  # this and the next two as in transformers' Trainer
    betas: tuple[float, float] = (0.9, 0.999)
    clip: float = 1.0
    seed: int = 0
    loss_scale: float = 2.0**16  # as in torch's GradScaler
    from_scratch: bool = False
    eval_every: int = 0  # 0: only with each checkpoint
    eval_batches: int | None = None
    save_every: int = 500  # 0: only at the end
    keep: int | None = None
    background_save: bool | None = None  # None: if there is memory for the copy
    log_every: int = 1
    compile: bool = False

    def lr_at(self, step: int) -> float:
        """The learning rate of a step, counted from 1. No step is wasted on a rate of zero."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        if self.decay == "constant":
            return self.lr
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        left = 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


class RunState(Document, frozen=True, kw_only=True, tag="training-run"):
    """`training.json` in each checkpoint: what `--resume` carries on with, and checks against."""

    recipe: TrainConfig
    data: str  # for messages; the digest is what identifies it
    data_digest: str
    eval_data: tuple[str, ...] = ()
    eval_digest: str | None = None
    base_digest: str | None = None  # of the frozen weights under LoRA adapters
    other_tokenizer: bool = False  # the one in the checkpoint came from `--tokenizer`, not from the model
    config: dict[str, Any] = {}
    overrides: dict[str, Any] = {}


class StepLog(Record, frozen=True, kw_only=True):
    """One line of `log.jsonl`. Loss and speed are means over the steps since the line before."""

    step: int
    loss: float
    perplexity: float
    grad_norm: float | None
    lr: float
    loss_scale: float | None
    step_seconds: float
    tokens_per_second: float
    tokens_per_second_per_device: float
    real_tokens_per_second: float
    mfu: float | None
    seconds_left: float


class Validation(Record, frozen=True, kw_only=True):
    step: int
    loss: float  # the mean over every predicted token
    perplexity: float


class TrainResult(Measurement, frozen=True, kw_only=True):
    """What one call of `train` did. `runs` is empty if no step was left to take."""

    first_step: int
    losses: tuple[float, ...]  # one per step, from `first_step`
    grad_norms: tuple[float | None, ...]  # before clipping; None where fp16 overflowed and the step was skipped
    learning_rates: tuple[float, ...]
    validations: tuple[Validation, ...] = ()
    steps: int  # where the run ends
    finished: bool  # False if a signal stopped it early
    out: str
    checkpoint: str | None = None  # the newest
    real_tokens_per_second: float | None = None  # padding left out; `runs` counts it, as the prediction does
    mfu: float | None = None
    save_seconds: tuple[float, ...] = ()  # how long each save held training up

    @property
    def last_step(self) -> int:
        return self.first_step + len(self.losses) - 1


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def as_names(data: Data) -> tuple[str, ...]:
    """One path or several, as several."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(items, Sequence) or not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError(f"data must be a path or a list of paths, not {shown(data)}", "save it to a file first")
    return tuple(os.fspath(item) for item in items)


def _steps(least: int) -> Parser:
    def parse(value: object, flag: str) -> int:
        try:
            return parse_count(value, flag, least=least) if not _scaled(value) else parse_tokens(value, flag)
        except InputError as error:
            raise InputError(error.message, f"give a whole number, {least} or more") from None

    return parse


def _scaled(value: object) -> bool:
    """`10k` steps are 10,000, though a length of `8k` is 8,192."""
    return str(value).strip()[-1:].isalpha()


def _number(example: str, *, positive: bool = False) -> Parser:
    def parse(value: object, flag: str) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or number < 0 or (positive and number == 0):
            least = "above 0" if positive else "of 0 or more"
            raise InputError(f"{flag} must be a number {least}, not {shown(value)}", f"write it like {example}")
        return number

    return parse


def _betas(value: Any, flag: str) -> tuple[float, ...]:
    items = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    betas = tuple(parse_number(item, flag, example="0.9,0.95") for item in items)
    if len(betas) != 2 or max(betas) >= 1:
        raise InputError(f"{flag} takes two numbers below 1, not {shown(value)}", "write it like 0.9,0.95")
    return betas


def _decay(value: object, flag: str) -> str:
    name = str(value).strip().lower().replace("none", "constant")
    if name not in get_args(Decay):
        raise unknown(f"{flag} value", value, get_args(Decay))
    return name


_PARSERS: dict[str, Parser] = {
    "steps": _steps(1),
    "epochs": _number("3 or 0.5", positive=True),
    "lr": _number("1e-4"),
    "warmup": _steps(0),
    "decay": _decay,
    "min_lr": _number("1e-5"),
    "weight_decay": _number("0.1"),
    "betas": _betas,
    "clip": _number("1.0"),
    "seed": lambda value, flag: parse_count(value, flag, least=0, most=MAX_SEED),
    "loss_scale": _number("1024", positive=True),
    "eval_data": lambda value, flag: as_names(value) or None,
    "eval_every": _steps(0),
    "eval_batches": _steps(1),
    "save_every": _steps(0),
    "keep": _steps(1),
    "log_every": _steps(1),
}
