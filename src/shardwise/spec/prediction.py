"""What we expect of a run: memory by device and part, time by cause, and what that rests on."""

from typing import Literal

from shardwise.spec.documents import Document
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.record import Record
from shardwise.spec.workload import Workload

Part = Literal["weights", "gradients", "optimizer", "activations", "logits", "cache", "temporaries"]
PARTS: tuple[Part, ...] = ("weights", "gradients", "optimizer", "activations", "logits", "cache", "temporaries")


class ModelId(Record, frozen=True, kw_only=True):
    name: str
    model_type: str
    blocks: int
    fingerprint: str  # of the architecture, so a preset, its Hub id and a fine-tuned folder are the same model


class Moment(Record, frozen=True, kw_only=True):
    """One point of memory through a step."""

    phase: str  # "forward", "backward", "optimizer", "prefill" or "decode"
    parts: dict[str, int]


class DeviceMemory(Record, frozen=True, kw_only=True):
    """One pipeline rank (its replicas and tensor slices are alike), or one device of a placement."""

    name: str
    blocks: int
    peak_bytes: int  # live tensors, as `torch.cuda.max_memory_allocated` counts them
    parts: dict[str, int]  # what is alive at the peak, by `Part`; they sum to it
    state: dict[str, int]  # weights, gradients and optimizer at their full size
    reserve_bytes: int
    capacity_bytes: int
    peak_phase: str = ""
    phases: dict[str, int] = {}  # the peak within each phase
    ranks: int = 1  # how many devices this stands for

    @property
    def spare_bytes(self) -> int:
        return self.capacity_bytes - self.reserve_bytes - self.peak_bytes

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0


class Timing(Record, frozen=True, kw_only=True):
    """One optimizer step, one forward pass, or one whole generation."""

    parts: dict[str, float]  # seconds by cause; they sum to the total
    basis: Literal["datasheet", "calibration"] = "datasheet"
    first_token_seconds: float | None = None
    decode_tokens_per_second: float | None = None

    @property
    def total_seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def bottleneck(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


class Bill(Record, frozen=True, kw_only=True):
    """What it takes to get through a number of tokens."""

    tokens: int
    days: float
    gpu_hours: float
    cost: float | None = None


class Fix(Record, frozen=True, kw_only=True):
    """A change to the request, estimated anew."""

    summary: str  # "recompute every block"
    flags: str  # "--recompute full"
    fits: bool
    peak_bytes: int
    tokens_per_second: float | None = None
    changes_result: bool = False  # whether what is learnt or generated changes too


class HardwareOption(Record, frozen=True, kw_only=True):
    """The fewest cards of one kind that do the job: a row of the answer to `--on any`."""

    on: str  # as `--on` takes it
    count: int
    capacity_bytes: int  # of one card
    peak_bytes: int
    tokens_per_second: float | None
    flags: str  # the set-up on these cards


class Prediction(Document, frozen=True, kw_only=True, tag="prediction"):
    fits: bool
    peak_bytes: int  # on the fullest device
    parameters: int
    active_parameters: int
    flops_per_token: int
    kv_cache_bytes: int = 0
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    peak_flops: float | None = None  # per device: the peak behind `mfu`
    bottleneck: str | None = None
    timing: Timing | None = None
    bill: Bill | None = None
    max_batch: int | None = None  # the largest that fits, all else equal; 0 if none does
    max_seq: int | None = None
    model_max_seq: int | None = None  # the longest that the model was made for, where `max_seq` stops
    devices: tuple[DeviceMemory, ...]
    fixes: tuple[Fix, ...] = ()  # what would fit; if this fits already, what would avoid offloading or save much
    options: tuple[HardwareOption, ...] = ()  # under `--on any`, smallest first; the rest describes the first
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    method: Literal["model", "trace"] = "model"
    model: ModelId
    workload: Workload
    layout: Layout | None = None
    placement: Placement | None = None
    cluster: Cluster

    @property
    def tightest(self) -> DeviceMemory:
        """The device that decides the verdict."""
        return min(self.devices, key=lambda device: device.spare_bytes)


class Overview(Record, frozen=True, kw_only=True):
    """The answer of `estimate` when no task is named."""

    generate: Prediction
    train: Prediction

    @property
    def fits(self) -> bool:
        return self.generate.fits and self.train.fits

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.generate.warnings, *self.train.warnings)))
