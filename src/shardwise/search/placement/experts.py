"""Parts a mixture's blocks into their dense weights, which every token needs, and their experts, which stream."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwise.cost.memory.expert_cache import ExpertCache
from shardwise.cost.segments import Piece
from shardwise.search.placement.packing import Bin, PieceTable, Tiers
from shardwise.spec.layout import Place

SHARE_STEPS = 256  # of its experts, that a block can be weighed with


class Parting(NamedTuple):
    """A parting puts the experts of some blocks in RAM or on disk. The blocks before those keep theirs."""

    pieces: Sequence[Piece]
    places: dict[str, Place]  # of the experts, by block

    def table(self, steps: int = 0) -> PieceTable:
        """Return what remains to be packed, with `steps` of `SHARE_STEPS` of each block's experts, for its cache."""
        return PieceTable(
            [
                piece.replace(weight_bytes=piece.dense_bytes + piece.experts.size_bytes * steps // SHARE_STEPS)
                if piece.experts and piece.modules[0] in self.places
                else piece
                for piece in self.pieces
            ]
        )

    @property
    def is_complete(self) -> bool:
        return all(piece.modules[0] in self.places for piece in self.pieces if piece.experts)

    def rest_of(self, tiers: Tiers) -> Tiers:
        """Return the room that the experts, and the smallest caches that they pass through, leave of `tiers`."""
        in_ram, on_disk = (
            [piece.experts for piece in self.pieces if piece.experts and self.places.get(piece.modules[0]) == place]
            for place in ("cpu", "disk")
        )
        on_gpu = ExpertCache.smallest(in_ram + on_disk, from_disk=False).size_bytes
        ram = sum(each.size_bytes for each in in_ram) + ExpertCache.smallest(on_disk, from_disk=True).size_bytes
        # Dense weights go to disk only where the experts are there too.
        disk = (tiers.disk_bytes or 0) - sum(each.size_bytes for each in on_disk) if on_disk else None
        gpus = [Bin(place, room_bytes - on_gpu) for place, room_bytes in tiers.gpus]
        return Tiers(gpus, None if tiers.ram_bytes is None else tiers.ram_bytes - ram, disk)


def partings(pieces: Sequence[Piece], ram_bytes: int | None, disk_bytes: int | None) -> Iterator[Parting]:
    """Yield the partings worth trying, the best first. `ram_bytes` is None unless RAM lies below a GPU.

    All experts lie in RAM if they can. Otherwise they lie on disk, and RAM is a cache for the most used.
    """
    rooms: list[dict[Place, int]] = []
    if ram_bytes is not None:
        rooms.append({"cpu": ram_bytes})
    if disk_bytes is not None:
        rooms.append({"disk": disk_bytes, "cpu": ram_bytes or 0})
    for room in rooms:
        places: dict[str, Place] = {}
        for piece in reversed(pieces):
            if piece.experts:
                size_bytes = piece.experts.size_bytes
                if (place := next((place for place in room if room[place] >= size_bytes), None)) is None:
                    break
                places[piece.modules[0]] = place
                room[place] -= size_bytes
        if places:
            yield Parting(pieces, places)
