"""Defines the options of a training run, what a checkpoint remembers of them, and the result."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, get_args

from shardwise.spec import parsers
from shardwise.spec.documents import Document
from shardwise.spec.engine import INITIAL_LOSS_SCALE
from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.files import PathLike
from shardwise.spec.measurement import Measurement
from shardwise.spec.options import Option, parse_options
from shardwise.spec.record import Record

Decay = Literal["constant", "linear", "cosine"]
Data = PathLike | Sequence[PathLike]

DATA_RULES_VERSION = 2
COLUMN_KEYS = (
    *("messages", "conversations", "prompt", "completion", "instruction", "input", "output", "text"),
    *("system", "history", "tools"),
)
MAX_SEED = 2**32 - 1  # the range that every generator takes


def _sources(value: Any, flag: str) -> tuple[str, ...] | None:
    return as_names(value) or None


def _columns(value: Any, flag: str) -> dict[str, str]:
    pairs = (
        value.items() if isinstance(value, Mapping) else (item.partition("=")[::2] for item in str(value).split(","))
    )
    columns = {str(key).strip().lower(): str(name).strip() for key, name in pairs}
    for key, name in columns.items():
        if not name:
            raise InputError(
                f"{flag} takes KEY=COLUMN, not {shown(key)}", "write it like prompt=question,completion=answer"
            )
        if key not in COLUMN_KEYS:
            raise unknown(f"{flag} key", key, COLUMN_KEYS, f"Write KEY=COLUMN, with a KEY of: {', '.join(COLUMN_KEYS)}")
    return columns


_data = partial(Option, "Data", on_resume="keep")
_learning = partial(Option, "Learning", on_resume="warn")
_saving = partial(Option, "Checkpoints and logs", on_resume="keep")


class TrainOptions(Record, frozen=True, kw_only=True):
    """These options say how to train. None is the default, or when resuming the run's own value."""

    eval_data: Annotated[
        Data | None,
        _data("PATH", "Validate on this with each checkpoint. Default: the validation split.", _sources, multiple=True),
    ] = None
    eval_every: Annotated[int | None, _data("N", "Also validate every N steps.", parsers.steps(0))] = None
    eval_batches: Annotated[int | None, _data("N", "Validate on N global batches. Default: all.", parsers.steps(1))] = (
        None
    )
    tokenizer: Annotated[PathLike | None, _data("NAME", "A folder or Hub id. Default: the model's own.")] = None
    columns: Annotated[
        Mapping[str, str] | str | None,
        _data("KEY=COLUMN,...", "Map other column names, as in prompt=question,completion=answer.", _columns),
    ] = None
    split_turns: Annotated[
        bool | None, _data("", "Make a sample of each answer, for templates that drop earlier reasoning.")
    ] = None
    isolate_documents: Annotated[
        bool | None, _data("", "Keep attention and positions within each document of a sample.", on_resume="warn")
    ] = None
    steps: Annotated[
        int | None,
        _learning(
            "N", "The last step, counted from the run's start. Default: one epoch.", parsers.steps(1), on_resume="keep"
        ),
    ] = None
    epochs: Annotated[
        float | None,
        _learning("X", "In place of --steps.", parsers.number("3 or 0.5", positive=True), on_resume="free"),
    ] = None
    lr: Annotated[
        float | None, _learning("X", "Default: 2e-5; 2e-4 with LoRA; 3e-4 from scratch.", parsers.number("1e-4"))
    ] = None
    warmup: Annotated[int | None, _learning("N", "Steps over which the rate rises. Default: 0.", parsers.steps(0))] = (
        None
    )
    decay: Annotated[
        str | None,
        _learning(
            "constant|linear|cosine",
            "After the warm-up. Default: constant.",
            parsers.choice(get_args(Decay), {"none": "constant"}),
        ),
    ] = None
    min_lr: Annotated[float | None, _learning("X", "Where the decay ends. Default: 0.", parsers.number("1e-5"))] = None
    weight_decay: Annotated[float | None, _learning("X", "On matrices only. Default: 0.", parsers.number("0.1"))] = None
    betas: Annotated[Sequence[float] | None, _learning("X,X", "Adam's. Default: 0.9,0.999.", parsers.betas)] = None
    clip: Annotated[
        float | None, _learning("X", "The largest gradient norm; 0 for any. Default: 1.", parsers.number("1.0"))
    ] = None
    loss_scale: Annotated[
        float | None,
        _learning("X", "Where fp16's starts. Default: 65536.", parsers.number("1024", positive=True), on_resume="keep"),
    ] = None
    seed: Annotated[
        int | None,
        _learning(
            "N",
            "Of the data's order, dropout and new weights. Default: 0.",
            parsers.count(0, most=MAX_SEED),
            on_resume="refuse",
        ),
    ] = None
    from_scratch: Annotated[bool, _learning("", "Start from random weights.", on_resume="keep")] = False
    compile: Annotated[bool | None, _learning("", "Use torch.compile.", on_resume="keep")] = None
    resume: Annotated[bool, _saving("", "Carry on from the newest whole checkpoint in --out.", on_resume="free")] = (
        False
    )
    save_every: Annotated[
        int | None, _saving("N", "Steps; 0 saves only at the end. Default: 500.", parsers.steps(0))
    ] = None
    keep: Annotated[int | None, _saving("N", "Keep the newest N, and the best. Default: all.", parsers.steps(1))] = None
    background_save: Annotated[bool | None, _saving("", "Default: if RAM holds the copy.")] = None
    log_every: Annotated[int | None, _saving("N", "Steps to a line of the logs. Default: 1.", parsers.steps(1))] = None
    force: Annotated[bool, Option("Hardware", "", "Run even if it is predicted not to fit.", on_resume="free")] = False

    def __post_init__(self) -> None:
        parse_options(self)
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both say how long to train", "give one of them")


class TrainConfig(Record, frozen=True, kw_only=True):
    """A training config holds the options with every default filled in."""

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
    loss_scale: float = INITIAL_LOSS_SCALE
    from_scratch: bool = False
    eval_every: int = 0  # 0: only with each checkpoint
    eval_batches: int | None = None
    save_every: int = 500  # 0: only at the end
    keep: int | None = None
    background_save: bool | None = None  # None: if there is memory for the copy
    log_every: int = 1
    compile: bool = False
    isolate_documents: bool = False

    def lr_at(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1. No step is wasted on a rate of zero."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        if self.decay == "constant":
            return self.lr
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        left = 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


class DataRules(Record, frozen=True, kw_only=True):
    """Data rules decide which tokens some data gives. A run keeps the version that it began with."""

    version: int = 1
    columns: dict[str, str] = {}
    split_turns: bool = False


class RunState(Document, frozen=True, kw_only=True, tag="training-run"):
    """A run state is a checkpoint's `training.json`, which `--resume` carries on with and checks against."""

    recipe: TrainConfig
    data: str  # for messages; the digest is what identifies it
    data_digest: str
    data_rules: DataRules = DataRules()
    seq_limit: int | None = None  # the run's `--seq`, where its plan is for the shorter samples that the data has
    eval_data: tuple[str, ...] = ()  # as it was given: a validation split is found again
    eval_digest: str | None = None
    base_digest: str | None = None  # of the frozen weights under LoRA adapters
    other_tokenizer: bool = False  # the one in the checkpoint came from `--tokenizer`, not from the model
    config: dict[str, Any] = {}
    overrides: dict[str, Any] = {}


class StepLog(Record, frozen=True, kw_only=True):
    """A step log is one line of `log.jsonl`. Loss and speed are means over the steps since the line before."""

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
    """This result says what one call of `train` did. `runs` is empty if no step was left to take."""

    first_step: int
    losses: tuple[float, ...]  # one per step, from `first_step`
    grad_norms: tuple[float | None, ...]  # before clipping; None where fp16 overflowed and the step was skipped
    learning_rates: tuple[float, ...]
    validations: tuple[Validation, ...] = ()
    steps: int  # where the run ends
    finished: bool  # False if a signal stopped it early
    out: str
    checkpoint: str | None = None  # the newest
    real_tokens_per_second: float | None = None  # padding left out; `runs` counts it under a stack that pads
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
    """Turn one path or several into a tuple of strings."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(items, Sequence) or not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError(f"data must be a path or a list of paths, not {shown(data)}", "save it to a file first")
    return tuple(os.fspath(item) for item in items)
