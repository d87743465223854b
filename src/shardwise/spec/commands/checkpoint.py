"""Defines the records that the `checkpoint` functions take and return."""

from typing import Any, Literal

from shardwise.spec.documents import Document
from shardwise.spec.files import PathLike
from shardwise.spec.record import Record

Format = Literal["shardwise", "hf", "peft", "allamo", "torch", "dcp"]
Checksum = Literal["sha256", "md5", "crc32", "structure"]


class Fault(Record, frozen=True, kw_only=True):
    """A fault is something that is wrong with a checkpoint."""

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
    checked: Checksum = "structure"  # the strongest check made of it
    digest: str | None = None  # when one was asked for


class StepInfo(Record, frozen=True, kw_only=True):
    """This record describes one of the checkpoints in a folder that holds several."""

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
    warnings: tuple[str, ...] = ()  # also printed to stderr


class ConvertOptions(Record, frozen=True, kw_only=True):
    """These are the options that `convert` seldom needs."""

    base: PathLike | None = None  # the model to merge an adapter into, if not the one that it names
    merge: bool = True  # False writes an adapter as a peft folder
    config: PathLike | None = None  # a config.json for weights that have none beside them
    name: str | None = None  # the X of allamo's model_X.pt; by default the source's, or `ckpt`
    flush: bool = True  # False does not wait for the disk: a power cut soon after could damage the output


class Loaded(Record, frozen=True, kw_only=True):
    """This record says what `load` found."""

    path: str
    step: int | None
    extra: Any = None
    warnings: tuple[str, ...] = ()  # also printed to stderr
