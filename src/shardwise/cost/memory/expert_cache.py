"""Sizes the cache that streamed experts pass through, and says how many of a pass's experts it lacks.

Routing is taken to be even and independent. A real router has favourites, which the cache keeps, so it misses less.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.cost.segments import ExpertSizes, Piece
from shardwise.models.quantization import quantization_config
from shardwise.spec.model import Model
from shardwise.spec.units import KiB, MiB
from shardwise.spec.workload import Workload

SLOT_PADDING_BYTES = 1 * KiB  # each of an expert's two matrices is aligned, to 512 bytes at most
EXPERT_READERS = 4  # threads, each with a buffer on the way from a file to a slot
EXPERT_READ_BYTES = 1 * MiB
_SECTOR_MARGIN_BYTES = 8 * KiB  # a direct read is widened to whole sectors, at both ends
MOST_IN_FLIGHT = 16  # experts that are read at once; each displaces one that the cache held


class ExpertCache(NamedTuple):
    """An expert cache has equal slots, and serves the experts of some blocks."""

    served: Sequence[ExpertSizes]
    slots: int
    from_disk: bool

    @classmethod
    def smallest(cls, served: Sequence[ExpertSizes], *, from_disk: bool) -> "ExpertCache":
        """Return the cache that holds one token's experts of one block."""
        return cls(served, max((each.active for each in served), default=0), from_disk)

    @property
    def slot_bytes(self) -> int:
        return max((each.expert_bytes + SLOT_PADDING_BYTES for each in self.served), default=0)

    @property
    def experts(self) -> int:
        return sum(each.count for each in self.served)

    @property
    def window_bytes(self) -> int:
        return read_window_bytes(self.slot_bytes - SLOT_PADDING_BYTES) if self.from_disk and self.served else 0

    @property
    def size_bytes(self) -> int:
        return self.slots * self.slot_bytes + self.window_bytes

    def grown(self, room_bytes: int) -> "ExpertCache":
        """Return this cache with as many more slots as `room_bytes` holds and its experts can fill."""
        if not self.served:
            return self
        return self._replace(slots=min(self.slots + max(room_bytes, 0) // self.slot_bytes, self.experts))

    def kept_share(self, tokens: int) -> float:
        """Return the share of its experts that a pass finds in it. Slots that misses pass through keep nothing."""
        if self.slots >= self.experts:
            return 1.0
        missed = max(picked(each, tokens) for each in self.served) * (1 - self.slots / self.experts)
        return max(self.slots - min(missed, MOST_IN_FLIGHT), 0) / self.experts


def read_window_bytes(expert_bytes: int) -> int:
    """Return the bytes of all readers' buffers."""
    return EXPERT_READERS * (min(EXPERT_READ_BYTES, expert_bytes // 2) + _SECTOR_MARGIN_BYTES)


def picked(experts: ExpertSizes, tokens: int) -> float:
    """Return how many distinct experts of a block so many tokens pick, on average."""
    return experts.count * (1 - (1 - experts.active / experts.count) ** tokens)


def streams_experts(model: Model, workload: Workload) -> bool:
    """Say whether experts can be read one by one. Stored quantized ones, and a model's own code, have other forms."""
    own_code = model.trust_remote_code and "auto_map" in model.config
    return workload.facts.streams_experts and not own_code and not quantization_config(model.config)


def as_placed(pieces: Sequence[Piece], model: Model, workload: Workload) -> Sequence[Piece]:
    """Return the pieces as a placement may treat them: with their experts fixed to them, unless those can stream."""
    if streams_experts(model, workload):
        return pieces
    return [piece.replace(experts=None) if piece.experts else piece for piece in pieces]
