"""Defines the records of what a real run did. Figures have the names that they have in a prediction."""

from msgspec.structs import force_setattr

from shardwise.spec.documents import Document
from shardwise.spec.prediction import Prediction
from shardwise.spec.record import Record


class Run(Record, frozen=True, kw_only=True):
    """A run is one independent repeat of a measurement."""

    tokens_per_second: float
    peak_bytes: tuple[int, ...]  # one per rank or device
    loss: float | None = None
    step_seconds: float | None = None
    samples_seconds: tuple[float, ...] = ()  # every timed step, after warm-up
    phases: tuple[dict[str, int], ...] = ()  # per rank: the peak within each phase, where it was measured
    state: tuple[dict[str, int], ...] = ()  # per rank: weights, gradients and optimizer at their full size


class Machine(Record, frozen=True, kw_only=True):
    devices: tuple[str, ...] = ()  # the processor's or each GPU's name, one per rank or device
    cores: int = 0
    memory_bytes: int = 0
    system: str = ""
    versions: dict[str, str] = {}


class Measurement(Document, frozen=True, kw_only=True, tag="measurement"):
    """A measurement holds the figures of real runs.

    Commands with more to say subclass this and keep its tag, so that `gate` reads them all.
    """

    command: str = ""  # "measure", "train", "trainer" (the callback), "generate", "bench lm" or "bench tp"
    subject: dict[str, str | int | float | bool | None] = {}  # model and workload: runs compare only if it is equal
    runs: tuple[Run, ...]
    prediction: Prediction | None = None
    machine: Machine = Machine()
    notes: tuple[str, ...] = ()
    stack: str | None = None  # the prediction's

    def __post_init__(self) -> None:
        if self.prediction:
            force_setattr(self, "stack", self.prediction.stack)
