"""Defines the entries of the device catalogue. Units are those of datasheets, since people write these by hand."""

from typing import Annotated, Literal

from msgspec import Meta

from shardwise.spec.architecture import Architecture
from shardwise.spec.documents import Document
from shardwise.spec.record import Record
from shardwise.spec.units import parse_bytes

DatasheetFigure = Annotated[float, Meta(ge=1e-3, le=1e9)]
Interconnect = Literal["pcie", "nvlink", "mesh"]  # mesh: a link of its own to each peer, as AMD's xGMI


class Card(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A card describes one model of GPU."""

    id: str
    name: str = ""
    aliases: tuple[str, ...] = ()
    driver_names: tuple[str, ...] = ()
    architecture: Architecture = "other"
    memory: str  # the total that PyTorch reports: "24111MiB"
    memory_gb_per_s: DatasheetFigure | None = None
    tflops: dict[
        Literal["fp32", "tf32", "fp16", "bf16", "fp8"], DatasheetFigure
    ] = {}  # dense peaks; absent if unsupported
    best_matmul_tflops: DatasheetFigure | None = None  # the highest 16-bit rate measured over a search of shapes
    link: Interconnect = "pcie"
    link_gb_per_s: DatasheetFigure | None = None  # to its peers, one way
    host_gb_per_s: DatasheetFigure | None = None  # from RAM, one way
    note: str = ""
    sources: dict[str, str] = {}

    @property
    def memory_bytes(self) -> int:
        return parse_bytes(self.memory)


class ListedDevice(Record, frozen=True, kw_only=True):
    """This record is a card as `hardware list` shows it, in bytes and FLOP/s."""

    id: str
    name: str
    aliases: tuple[str, ...]
    capacity_bytes: int
    reserve_bytes: int
    usable_bytes: int
    peak_flops: dict[str, float]
    memory_bytes_per_s: float | None
    link: Interconnect
    link_bytes_per_s: float | None
    host_bytes_per_s: float | None
    note: str
    sources: dict[str, str]


class Catalogue(Document, frozen=True, kw_only=True, tag="catalogue"):
    devices: tuple[ListedDevice, ...]
    sources: dict[str, str]
    user_file: str  # where users add their own
