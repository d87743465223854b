"""Defines the records that describe this machine, as detection finds it."""

from shardwise.spec.architecture import Architecture
from shardwise.spec.documents import Document
from shardwise.spec.record import Record


class FoundGpu(Record, frozen=True, kw_only=True):
    name: str  # as the driver gives it
    id: str = "gpu"  # in the catalogue; "gpu" if it is not there
    total_bytes: int
    free_bytes: int
    has_bf16: bool = True
    architecture: Architecture | None = None
    unified_bytes: int | None = None  # the machine's whole RAM, where the GPU's memory is a part of it
    in_host_ram: bool = False  # what it takes comes out of the host's free RAM, since the firmware set none aside
    runnable: bool = True  # False where shardwise can only predict for it


class FoundHost(Record, frozen=True, kw_only=True):
    """This record gives the host's cores and RAM, within the limits of the process's affinity and container."""

    name: str
    cores: float
    total_bytes: int
    free_bytes: int
    limited: bool = False  # by a container


class Detection(Document, frozen=True, kw_only=True, tag="detection"):
    gpus: tuple[FoundGpu, ...]  # the visible ones, in CUDA's order
    cpu: FoundHost
    disk_total_bytes: int
    disk_free_bytes: int
    on: str  # this machine, as `--on` takes it
    calibrated: dict[str, str] = {}  # device name -> when
    notes: tuple[str, ...] = ()
