"""What `checkpoint inspect`, `verify` and `convert` answer."""

from typing import Literal

from shardwise.spec.documents import Document
from shardwise.spec.record import Record

Format = Literal["shardwise", "hf", "peft", "allamo", "torch", "dcp"]


class Fault(Record, frozen=True, kw_only=True):
    """Something wrong with a checkpoint."""

    file: str
    message: str  # a whole sentence, which names the file or tensor
    hint: str | None = None


class TensorInfo(Record, frozen=True, kw_only=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class FileInfo(Record, frozen=True, kw_only=True):
    path: str
    bytes: int
    checked: Literal["sha256", "md5", "crc32", "structure"] = "structure"  # the strongest check made of it
    digest: str | None = None  # when one was asked for


class StepInfo(Record, frozen=True, kw_only=True):
    """One of the checkpoints in a folder that holds several."""

    path: str
    step: int | None
    ok: bool
    validation_loss: float | None = None


class Inspection(Document, frozen=True, kw_only=True, tag="checkpoint-inspection"):
    path: str  # what the tensors are those of: in a run folder, its newest whole step
    format: Format
    ok: bool
    step: int | None
    model_type: str | None
    parameters: int
    bytes: int  # of the model's tensors
    optimizer_bytes: int
    tensors: tuple[TensorInfo, ...]
    files: tuple[FileInfo, ...]
    steps: tuple[StepInfo, ...] = ()
    problems: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()


class Verification(Document, frozen=True, kw_only=True, tag="checkpoint-verification"):
    path: str
    format: Format
    ok: bool
    files: tuple[FileInfo, ...]
    steps: tuple[StepInfo, ...] = ()
    problems: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()


class Conversion(Document, frozen=True, kw_only=True, tag="checkpoint-conversion"):
    source: str
    destination: str
    format: Format
    tensors: int
    bytes: int
    files: tuple[str, ...]  # names in `destination`
    notes: tuple[str, ...] = ()
