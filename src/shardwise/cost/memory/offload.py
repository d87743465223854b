"""Counts what a device map needs of each device, and what it moves in every pass. The runtime has the same rules.

- Arithmetic runs on the GPUs if there are any. A piece that lies elsewhere is *streamed*: it runs on the main device,
  which also keeps its cache.
- Streamed pieces pass through one staging buffer on the main device. Those that lie on disk pass through one in RAM.
- An embedding is never staged: only the rows that a pass needs are read.
- A tied matrix counts once where embedding and head share a place, and twice where they do not.
- Experts with a place of their own pass through a cache on the device that runs their block, and from a disk through
  one in RAM. A cache takes the room that all else leaves.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from shardwise.cost.memory.device import device_memory
from shardwise.cost.memory.expert_cache import ExpertCache, picked
from shardwise.cost.segments import ExpertSizes, Piece
from shardwise.spec.errors import InputError, shown
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Place, experts_key
from shardwise.spec.prediction import PARTS, DeviceMemory
from shardwise.spec.units import MiB

# Bytes as stored, on their way from a file into staging: the windows that `inference.offload.files` casts through.
READ_WINDOW_BYTES = 8 * MiB


class Streamed(NamedTuple):
    """These are the bytes that one pass over the model streams, in the dtype that it runs in."""

    from_disk: int  # disk to RAM
    to_gpu: int  # RAM to the main GPU, what came from disk included


class Staging(NamedTuple):
    """A staging describes the buffer that streamed pieces pass through."""

    buffers: int  # blocks that it holds: with two, the next one arrives while this one runs
    whole_head: bool  # otherwise a streamed head passes in slices of its rows

    def size_bytes(self, block_bytes: int, head_bytes: int) -> int:
        return max(self.buffers * block_bytes, head_bytes if self.whole_head else 0)

    def needed_bytes(self, block_bytes: int, head_bytes: int, *, from_disk: bool) -> int:
        """Return its size, with the window that weights from a disk are read through."""
        window = min(READ_WINDOW_BYTES, max(block_bytes, head_bytes)) if from_disk else 0
        return self.size_bytes(block_bytes, head_bytes) + window


STAGINGS = (Staging(2, True), Staging(1, True), Staging(2, False), Staging(1, False))  # the best first


def best_staging(block_bytes: int, head_bytes: int, room_bytes: float, *, from_disk: bool) -> Staging:
    """Return the best staging that fits the room, or else the smallest."""
    fitting = (
        each for each in STAGINGS if each.needed_bytes(block_bytes, head_bytes, from_disk=from_disk) <= room_bytes
    )
    return next(fitting, STAGINGS[-1])


def place_of(name: str, device_map: Mapping[str, Place]) -> Place:
    """Return where a module or tensor lies, which is the entry of its nearest ancestor in the device map."""
    key = name
    while key and key not in device_map:
        key = key.rpartition(".")[0]
    if key not in device_map:
        raise InputError(f"the device map has no place for {shown(name)}", "make the plan again for this model")
    return device_map[key]


def places_of(pieces: Sequence[Piece], device_map: Mapping[str, Place]) -> list[Place]:
    return [place_of(piece.modules[-1 if piece.role == "head" else 0], device_map) for piece in pieces]


def device_at(place: Place, cluster: Cluster) -> Device | None:
    if isinstance(place, int):
        return next(islice(cluster.devices("gpu"), place, None), None) if place >= 0 else None
    return next(cluster.devices(place), None)


def main_place(device_map: Mapping[str, Place], cluster: Cluster) -> Place:
    """Return where streamed pieces run: the first GPU in use, as under accelerate, or else the roomiest."""
    if cluster.compute_kind == "cpu":
        return "cpu"
    if used := [place for place in device_map.values() if isinstance(place, int)]:
        return min(used)
    groups = [group for group in cluster.groups if group.device.kind == "gpu"]
    roomiest = max(range(len(groups)), key=lambda index: groups[index].device.usable_bytes)
    return sum(group.count for group in groups[:roomiest])


def is_streamed(place: Place, cluster: Cluster) -> bool:
    return place == "disk" or (place == "cpu" and cluster.compute_kind == "gpu")


def offloads(device_map: Mapping[str, Place], cluster: Cluster) -> bool:
    return any(is_streamed(place, cluster) for place in set(device_map.values()))


def streamed_bytes(pieces: Sequence[Piece], device_map: Mapping[str, Place], cluster: Cluster) -> Streamed:
    """Return what every pass streams, which leaves out the experts that are read only when picked."""
    from_disk = elsewhere = 0
    for piece, place in zip(_without_parted(pieces, device_map), places_of(pieces, device_map), strict=True):
        if piece.role != "embedding" and not isinstance(place, int):
            elsewhere += piece.weight_bytes
            if place == "disk":
                from_disk += piece.weight_bytes
    return Streamed(from_disk, elsewhere if cluster.compute_kind == "gpu" else 0)


def streamed_expert_bytes(
    pieces: Sequence[Piece], device_map: Mapping[str, Place], cluster: Cluster, tokens: int
) -> Streamed:
    """Return the bytes of the experts that a pass over so many tokens picks and finds in no cache, on average."""
    placed = _PlacedPieces(pieces, device_map, cluster)
    if not placed.parted:
        return Streamed(0, 0)
    caches = {place: placed.buffers(place)[1] for place in device_places(device_map, cluster)}
    kept = {place: cache.kept_share(tokens) for place, cache in caches.items() if cache.served}
    from_disk = to_gpu = 0.0
    for sizes, place, runner in placed.parted:
        picked_bytes, on_gpu = picked(sizes, tokens) * sizes.expert_bytes, 0.0 if runner == "cpu" else kept[runner]
        if runner != "cpu":
            to_gpu += picked_bytes * (1 - on_gpu)
        if place == "disk":  # RAM is asked only for what the GPU lacks, so the two keep different experts
            from_disk += picked_bytes * max(1 - on_gpu - kept.get("cpu", 0.0), 0)
    return Streamed(round(from_disk), round(to_gpu))


def _without_parted(pieces: Sequence[Piece], device_map: Mapping[str, Place]) -> list[Piece]:
    return [
        piece.replace(weight_bytes=piece.dense_bytes) if experts_key(piece.modules[0]) in device_map else piece
        for piece in pieces
    ]


def device_places(device_map: Mapping[str, Place], cluster: Cluster) -> tuple[Place, ...]:
    """Return the places that a map uses, in the order of `device_memories`."""
    used = set(device_map.values())
    if offloads(device_map, cluster):
        used.add(main_place(device_map, cluster))
    if "disk" in used and cluster.count("cpu"):
        used.add("cpu")
    lower: tuple[Place, ...] = ("cpu", "disk")
    return (*sorted(place for place in used if isinstance(place, int)), *(place for place in lower if place in used))


def device_memories(
    pieces: Sequence[Piece], device_map: Mapping[str, Place], cluster: Cluster
) -> tuple[DeviceMemory, ...]:
    """Predict the memory of each of `device_places`. Staging counts among the temporaries."""
    placed = _PlacedPieces(pieces, device_map, cluster)
    return tuple(placed.memory(place) for place in device_places(device_map, cluster))


class _PartedExperts(NamedTuple):
    sizes: ExpertSizes
    place: Place
    runner: Place


class _PlacedPieces:
    def __init__(self, pieces: Sequence[Piece], device_map: Mapping[str, Place], cluster: Cluster) -> None:
        self.cluster = cluster
        self.main = main_place(device_map, cluster)
        self.held: dict[Place, list[Piece]] = {}
        self.parted: list[_PartedExperts] = []
        for piece, place in zip(_without_parted(pieces, device_map), places_of(pieces, device_map), strict=True):
            self.held.setdefault(place, []).append(piece)
            if (lower := device_map.get(experts_key(piece.modules[0]))) is None:
                continue
            if piece.experts is None or not is_streamed(lower, cluster):
                raise InputError(
                    f"the plan streams the experts of {shown(piece.modules[0])} from {lower}, which cannot be done",
                    "make the plan again for this model",
                )
            self.parted.append(
                _PartedExperts(piece.experts, lower, self.main if is_streamed(place, cluster) else place)
            )
        self.streamed = [piece for place in self.held if is_streamed(place, cluster) for piece in self.held[place]]

    def parts(self, place: Place) -> dict[str, int]:
        """Return the bytes that are alive at a place's peak, by part, without the staging buffer."""
        held = self.held.get(place, [])
        running = ([] if is_streamed(place, self.cluster) else held) + (self.streamed if place == self.main else [])
        shared = any(piece.role == "embedding" for piece in held)
        parts: dict[str, int] = dict.fromkeys(PARTS, 0)
        parts["weights"] = sum(piece.weight_bytes - (piece.tied_bytes if shared else 0) for piece in held)
        parts["weights"] += sum(each.sizes.size_bytes for each in self.parted if each.place == place)
        parts["cache"] = sum(piece.cache_bytes for piece in running)
        if running:
            busiest = max(running, key=lambda piece: piece.working_bytes)
            parts["logits" if busiest.role == "head" else "activations"] = busiest.working_bytes
        return parts

    def device(self, place: Place) -> Device:
        if (device := device_at(place, self.cluster)) is None:
            raise InputError(
                f"the device map uses {f'GPU {place}' if isinstance(place, int) else place}, which is not listed",
                "add it to --on, or make the plan again",
            )
        return device

    def buffers(self, place: Place) -> tuple[int, ExpertCache]:
        """Share out a place's room: the smallest cache of experts, then the bytes of staging, then more experts."""
        served = [
            each.sizes for each in self.parted if (each.place == "disk" if place == "cpu" else each.runner == place)
        ]
        cache = ExpertCache.smallest(served, from_disk=place == "cpu")
        room = device_memory(self.device(place), self.parts(place), {}).safe_spare_bytes - cache.size_bytes
        staging = self.staging_bytes(place, room)
        return staging, cache.grown(room - staging)

    def staging_bytes(self, place: Place, room_bytes: int) -> int:
        passing = self.held.get("disk", []) if place == "cpu" else self.streamed if place == self.main else []
        block, head = (
            max((piece.weight_bytes for piece in passing if piece.role == role), default=0)
            for role in ("block", "head")
        )
        from_disk = place == "cpu"
        return best_staging(block, head, room_bytes, from_disk=from_disk).needed_bytes(block, head, from_disk=from_disk)

    def memory(self, place: Place) -> DeviceMemory:
        device, parts = self.device(place), self.parts(place)
        staging, cache = self.buffers(place)
        parts["temporaries"] = staging
        parts["weights"] += cache.size_bytes
        numbered = isinstance(place, int) and self.cluster.count("gpu") > 1
        return device_memory(
            device,
            parts,
            {"weights": parts["weights"]},
            name=f"{device.name} #{place}" if numbered else device.name,
            blocks=sum(piece.role == "block" for piece in self.held.get(place, [])),
            place="disk" if place == "disk" else "host" if is_streamed(place, self.cluster) else "device",
            staging_bytes=staging,
            cached_experts=cache.slots,
            expert_cache_bytes=cache.size_bytes,
        )
