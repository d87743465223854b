"""Defines the records of what we expect of a run: memory by device and part, time by cause, and the assumptions."""

from typing import Any, Literal, Self, get_args

from msgspec.structs import force_setattr

from shardwise.spec.allowance import Cause
from shardwise.spec.documents import Document
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.notes import Note
from shardwise.spec.record import Record
from shardwise.spec.stack import STACKS
from shardwise.spec.workload import Workload

Part = Literal["weights", "gradients", "optimizer", "activations", "logits", "cache", "temporaries"]
PARTS: tuple[Part, ...] = get_args(Part)
# device: where the arithmetic runs, which is a GPU's memory or a CPU rank's. host: RAM that serves GPUs.
MemoryPlace = Literal["device", "host", "disk"]
JOB_FILE = "job-file"  # the code of the note that names the files of a user's own job


class ModelId(Record, frozen=True, kw_only=True):
    name: str
    model_type: str
    blocks: int
    fingerprint: str  # of the architecture, so a preset, its Hub id and a fine-tuned folder are the same model


class Moment(Record, frozen=True, kw_only=True):
    """A moment is one point on the timeline of memory through a step."""

    phase: str  # "forward", "backward", "optimizer", "prefill" or "decode"
    parts: dict[str, int]


class DeviceMemory(Record, frozen=True, kw_only=True):
    """This record is one pool of memory: a pipeline rank's (its replicas are alike), a placed device's, or a host's."""

    name: str
    blocks: int
    peak_bytes: int  # live tensors, as `torch.cuda.max_memory_allocated` counts them
    parts: dict[str, int]  # what is alive at the peak, by `Part`; they sum to it
    state: dict[str, int]  # weights, gradients and optimizer at their full size
    reserve_bytes: int
    capacity_bytes: int
    allowance: dict[Cause, int] = {}  # a GPU's reserve by cause, unless `--reserve` gave it
    margin_bytes: int = 0  # what must be spare beyond the reserve, for a fit to be safe
    peak_phase: str = ""
    phases: dict[str, int] = {}  # the peak within each phase
    ranks: int = 1  # how many devices this stands for
    place: MemoryPlace = "device"
    staging_bytes: int = 0  # of its temporaries: what streamed weights pass through
    cached_experts: int = 0  # how many streamed experts it keeps, of all blocks together
    expert_cache_bytes: int = 0  # what they take of its weights

    @property
    def usable_bytes(self) -> int:
        return max(self.capacity_bytes - self.reserve_bytes, 0)

    @property
    def spare_bytes(self) -> int:
        return self.capacity_bytes - self.reserve_bytes - self.peak_bytes

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0

    @property
    def safe_spare_bytes(self) -> int:
        return self.spare_bytes - self.margin_bytes

    @property
    def transient_bytes(self) -> int:
        """Return the bytes of the peak that are made and freed again in every step."""
        resting = self.parts.get("weights", 0) + self.parts.get("optimizer", 0) + self.staging_bytes
        return self.peak_bytes - resting


class Timing(Record, frozen=True, kw_only=True):
    """A timing breaks down the time of one optimizer step, one forward pass, or one whole generation."""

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


class Speed(Record, frozen=True, kw_only=True):
    """A speed is one predicted figure of an inference server, with its range and what bounds it."""

    value: float
    low: float  # eight published runs in ten lie in the range
    high: float
    causes: dict[str, float]  # shares of the time, the largest first


class Bill(Record, frozen=True, kw_only=True):
    """A bill gives the days, GPU-hours and cost of getting through a number of tokens."""

    tokens: int
    days: float
    gpu_hours: float
    cost: float | None = None


class Edit(Record, frozen=True, kw_only=True):
    """An edit is one changed key of a user's job file."""

    file: str
    key: str  # with dots, where it lies within a section
    old: Any  # None if the file does not have it
    new: Any


class Fix(Record, frozen=True, kw_only=True):
    """A fix is a suggested change to the request, with figures that are estimated anew for it."""

    summary: str  # "recompute every block"
    flags: str  # "--recompute full"
    fits: bool
    peak_bytes: int
    tokens_per_second: float | None = None
    changes_result: bool = False  # whether what is learnt or generated changes too
    changes_method: bool = False  # it trains adapters in place of the model, or on a shorter context
    tight: bool = False
    # For a job file
    edits: dict[str, Any] = {}  # its top-level keys, with their whole new values
    diff: tuple[Edit, ...] = ()  # the same, key by key and file by file
    other_flags: str = ""  # what goes with the edits and stands in no file, such as more devices


class HardwareOption(Record, frozen=True, kw_only=True):
    """This row of the answer to `--on any` gives the fewest cards of one kind that do the job."""

    on: str  # as `--on` takes it
    count: int
    capacity_bytes: int  # of one card
    peak_bytes: int
    tokens_per_second: float | None
    flags: str  # the set-up on these cards
    cost_per_hour: float | None = None  # of them all, where each card has its own price


class BasePrediction(Document, frozen=True, kw_only=True):
    """This record holds what the prediction of any stack says."""

    fits: bool
    tight: bool = False  # it fits, but by less than a device's margin
    peak_bytes: int  # on the fullest device
    stack: str = ""
    stack_version: str | None = None  # the release that is described
    parameters: int
    active_parameters: int
    flops_per_token: int
    weight_bytes: int = 0  # all weights, as they are stored
    device_weight_bytes: int = 0  # as they are held, on the computing device that has the most
    kv_cache_bytes: int = 0
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    bottleneck: str | None = None
    devices: tuple[DeviceMemory, ...]
    fixes: tuple[Fix, ...] = ()  # what would fit; if this fits already, what would avoid offloading or save much
    options: tuple[HardwareOption, ...] = ()  # under `--on any`, smallest first; the rest describes the first
    notes: tuple[Note, ...] = ()
    assumptions: tuple[str, ...] = ()  # the texts of the notes at each level
    warnings: tuple[str, ...] = ()
    model: ModelId
    cluster: Cluster

    def __post_init__(self) -> None:
        if self.stack in STACKS:
            force_setattr(self, "stack_version", STACKS[self.stack].version)

    def noted(self, *notes: Note, first: bool = False) -> Self:
        """Return a copy with more notes, after its own or `first`."""
        joined = tuple(dict.fromkeys((*notes, *self.notes) if first else (*self.notes, *notes)))
        return self.replace(
            notes=joined,
            assumptions=tuple(note.text for note in joined if note.level == "assumption"),
            warnings=tuple(note.text for note in joined if note.level == "warning"),
        )

    @property
    def computing(self) -> tuple[DeviceMemory, ...]:
        """Return the devices that run the model. In training there is one for each pipeline rank."""
        return tuple(device for device in self.devices if device.place == "device")

    @property
    def tightest(self) -> DeviceMemory:
        """Return the device with the least memory to spare, which decides whether the run fits."""
        return min(self.devices, key=lambda device: device.spare_bytes)


class Prediction(BasePrediction, frozen=True, kw_only=True, tag="prediction"):
    """A prediction says what memory and time one set-up takes under a stack that runs on PyTorch's own loop."""

    peak_flops: float | None = None  # per device: the peak behind `mfu`
    timing: Timing | None = None
    bill: Bill | None = None
    max_batch: int | None = None  # the largest that fits safely, all else equal; 0 if none does
    max_seq: int | None = None
    max_seq_chunked: int | None = None  # with the prompt read in chunks, where that reaches much further
    model_max_seq: int | None = None  # the longest that the model was made for, where `max_seq` stops
    method: Literal["model", "trace"] = "model"
    workload: Workload
    layout: Layout | None = None
    placement: Placement | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "stack", self.workload.stack)
        super().__post_init__()

    @property
    def is_of_job_file(self) -> bool:
        return any(note.code == JOB_FILE for note in self.notes)

    @property
    def cannot_load(self) -> bool:
        """Say whether the stack cannot load the stored weights, whatever the memory."""
        return any(note.code == "cannot-load" for note in self.notes)


class Overview(Record, frozen=True, kw_only=True):
    """An overview is the answer of `estimate` when no task is named."""

    generate: Prediction
    train: Prediction

    @property
    def fits(self) -> bool:
        return self.generate.fits and self.train.fits

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.generate.warnings, *self.train.warnings)))
