"""Defines the rules that the regression gate takes, and the records of its answer."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import force_setattr

from shardwise.spec.documents import Document
from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.options import flag_of
from shardwise.spec.record import Record
from shardwise.spec.units import parse_number

Verdict = Literal["pass", "regression", "inconclusive", "not-comparable"]
Figure = Literal["speed", "memory", "loss", "latency"]
FIGURES: tuple[Figure, ...] = ("speed", "memory", "loss")  # those that `--only` names; latency goes with speed
SPEED_RULES = ("robust", "sigma")


class GateRules(Record, frozen=True, kw_only=True):
    """These rules say what the gate accepts.

    Tolerances are fractions of the golden figure, and may be spelt as on the command line (`"5%"`).
    """

    tolerance: float = 0.05  # the slowdown that is accepted
    memory_tolerance: float = 0.10  # each device's peak must grow by less than this
    loss_tolerance: float = 0.02
    rule: str = "robust"  # or "sigma": above the golden mean less three standard deviations
    only: Sequence[str] = FIGURES  # the figures to judge
    any_device: bool = False  # compare runs from different processors or GPUs

    def __post_init__(self) -> None:
        for name in ("tolerance", "memory_tolerance", "loss_tolerance"):
            force_setattr(self, name, _fraction(getattr(self, name), flag_of(name)))
        if self.tolerance >= 1:
            raise InputError(f"--tolerance must be below 100%, not {self.tolerance:.0%}", "write it like 5%")
        if self.rule not in SPEED_RULES:
            raise unknown("--rule value", self.rule, SPEED_RULES)
        names = (self.only if isinstance(self.only, str) else ",".join(self.only)).lower().replace(",", " ").split()
        for name in names or [""]:
            if name not in FIGURES:
                raise unknown("--only value", name, FIGURES)
        force_setattr(self, "only", tuple(figure for figure in FIGURES if figure in names))


def _fraction(value: object, flag: str) -> float:
    text = str(value).strip()
    number = parse_number(text.removesuffix("%"), flag, example="5% or 0.05")
    if text.endswith("%"):
        return round(number / 100, 12)
    if number >= 1 and isinstance(value, str):  # 1.1 could mean 1.1%, 10% more or 110% more
        raise InputError(f"{flag} {shown(value)} could be a percentage or a ratio", "write it like 5% or 0.05")
    return number


class Check(Record, frozen=True, kw_only=True):
    """A check compares one figure of the run with the golden one."""

    figure: Figure
    verdict: Verdict
    mode: str | None = None  # of `bench tp`, or a test of a server's own benchmark
    name: str | None = None  # of a latency
    device: int | None = None  # its place in `peak_bytes`
    golden: float | None = None
    run: float | None = None
    change: float | None = None  # as a fraction of the golden figure
    interval: tuple[float, float] | None = None  # of the change
    confidence: float | None = None  # of the interval
    limit: float | None = None  # the change at which the verdict turns
    reason: str = ""

    @property
    def label(self) -> str:
        words = (self.mode, self.name or self.figure, None if self.device is None else f"on device {self.device}")
        return " ".join(filter(None, words))


class Difference(Record, frozen=True, kw_only=True):
    name: str
    golden: str
    run: str


class GateResult(Document, frozen=True, kw_only=True, tag="gate"):
    verdict: Verdict
    summary: str
    checks: tuple[Check, ...] = ()
    differences: tuple[Difference, ...] = ()  # those that make the two not comparable
    changes: tuple[Difference, ...] = ()  # those that are shown and allowed, such as library versions
    notes: tuple[str, ...] = ()
    rules: GateRules = GateRules()
    against: Literal["golden", "prediction"] = "golden"  # what the `golden` figures are
