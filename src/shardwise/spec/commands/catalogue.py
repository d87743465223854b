"""Defines the entries of the device catalogue. Units are those of datasheets, since people write these by hand."""

from typing import Annotated, Literal

from msgspec import Meta

from shardwise.spec.architecture import VENDOR, Architecture, Vendor
from shardwise.spec.documents import Document
from shardwise.spec.hardware import GPUS_PER_NODE
from shardwise.spec.limits import MAX_DEVICES
from shardwise.spec.record import Record
from shardwise.spec.units import GiB, parse_bytes

DatasheetFigure = Annotated[float, Meta(ge=1e-3, le=1e9)]
Interconnect = Literal["pcie", "nvlink", "mesh"]  # mesh: a link of its own to each peer, as AMD's xGMI

_SMALL_MAC_BYTES = 32 * GiB


def metal_bytes(ram_bytes: int) -> int:
    """Return what Metal lets a Mac's GPU take by default: its `recommendedMaxWorkingSetSize`, before macOS 26."""
    return ram_bytes * 2 // 3 if ram_bytes <= _SMALL_MAC_BYTES else ram_bytes * 3 // 4


class Card(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A card describes one model of GPU."""

    id: str
    name: str = ""
    aliases: tuple[str, ...] = ()
    driver_names: tuple[str, ...] = ()
    architecture: Architecture = "other"
    memory: str  # the total that PyTorch reports: "24111MiB". Under `unified`, the largest RAM that was sold
    smaller_memory: str = ""  # of a card that is sold under the same name
    unified: bool = False  # the GPU and the CPU share one pool of memory
    gpu_share: Annotated[float, Meta(ge=0.01, le=1)] | None = None  # of that pool; by default, as on a Mac
    memory_gb_per_s: DatasheetFigure | None = None
    tflops: dict[
        Literal["fp32", "tf32", "fp16", "bf16", "fp8", "fp4"], DatasheetFigure
    ] = {}  # dense peaks; absent if unsupported
    best_matmul_tflops: DatasheetFigure | None = None  # the highest 16-bit rate measured over a search of shapes
    link: Interconnect = "pcie"
    link_gb_per_s: DatasheetFigure | None = None  # to its peers, one way
    host_gb_per_s: DatasheetFigure | None = None  # from RAM, one way
    gpus_per_node: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] | None = None  # that its link joins, if not the usual
    note: str = ""
    sources: dict[str, str] = {}

    @property
    def vendor(self) -> Vendor | None:
        return VENDOR.get(self.architecture)

    @property
    def scales(self) -> bool:
        """Say whether people buy it in multiples, to train on. A GPU of unified memory comes with its machine."""
        return not self.unified

    @property
    def listed_bytes(self) -> int:
        return parse_bytes(self.memory)

    @property
    def memory_bytes(self) -> int:
        """Return the most memory that the GPU can have."""
        return self.capacity_bytes(None)

    def capacity_bytes(self, size_bytes: int | None) -> int:
        """Return the GPU's memory under the `:SIZE` of `--on`, which is a cap, or the whole of a unified memory."""
        size = size_bytes or self.listed_bytes
        if not self.unified:
            return min(size, self.listed_bytes)
        return max(1, int(size * self.gpu_share) if self.gpu_share else metal_bytes(size))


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
    vendor: Vendor | None = None
    architecture: Architecture = "other"
    unified_bytes: int | None = None  # the whole RAM, of which `capacity_bytes` is the GPU's share
    gpus_per_node: int = GPUS_PER_NODE


class Catalogue(Document, frozen=True, kw_only=True, tag="catalogue"):
    devices: tuple[ListedDevice, ...]
    sources: dict[str, str]
    user_file: str  # where users add their own
