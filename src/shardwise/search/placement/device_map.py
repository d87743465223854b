"""Finds device maps for generation and forward passes, for any model that can be given as a table of pieces.

Nothing is offloaded if it need not be. Among such maps, slower cards are left out where the faster ones suffice, and
the fullest card in use keeps the most room. Among offloading maps, the least is read from disk in a pass, and then
the least is copied to the GPU. A mixture's experts leave first, since a token reads only a few of them.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import ceil

from shardwise.cost.memory.allowance import CACHE_HOLES, HOLES, MARGIN_SHARE, inference_overhead
from shardwise.cost.memory.offload import STAGINGS, device_at, offloads, streamed_bytes, streamed_expert_bytes
from shardwise.cost.segments import Piece
from shardwise.search.placement import packing
from shardwise.search.placement.experts import SHARE_STEPS, Parting, partings
from shardwise.search.placement.packing import BOTH, EMBEDDING, HEAD, Bin, BinContents, PieceTable, StreamedLoad, Tiers
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Place, Placement, experts_key
from shardwise.spec.workload import Workload

# Room beyond this share of the largest card is not worth a hop to one more card.
AMPLE_ROOM = 0.5
# An embedding or head out of order costs a hop, so it must gain more room than this share of the largest card.
ORDER_ROOM = 0.001
# Below 64 tokens a chunk saves next to nothing, while each one is a whole pass over the weights.
PREFILL_CHUNKS = (8192, 4096, 2048, 1024, 512, 256, 128, 64)
# Chunks change the last bits of the logits, so they must cut the streamed bytes by at least this share.
CHUNK_GAIN = 0.05


def place(pieces: Sequence[Piece], cluster: Cluster, *, offload: bool = True) -> dict[str, Place]:
    """Find the best weight map. If none fits, return the one that overflows least.

    A model that fits its devices only tightly stays on them. Without streamed experts, transformers takes this map.
    """
    safe, tolerant = (_DeviceMapSearch(pieces, cluster, offload, safe=safe) for safe in (True, False))
    is_safe = safe.is_resident(0) or (not tolerant.is_resident(0) and safe.fits(0))
    return (safe if is_safe else tolerant).device_map()


def fits(pieces: Sequence[Piece], cluster: Cluster, *, offload: bool = True, safe: bool = False) -> bool:
    """Say whether some map fits. This is much quicker than making the map."""
    return _DeviceMapSearch(pieces, cluster, offload, safe=safe).fits(0)


def smallest_budget(pieces: Sequence[Piece], cluster: Cluster, *, offload: bool = True, safe: bool = False) -> int:
    """Find the least capacity of the first computing device that works, its reserve included, by bisection.

    With several GPUs, the others grow or shrink by as much.
    """
    return cluster.main.capacity_bytes + _DeviceMapSearch(pieces, cluster, offload, safe=safe).shortfall_bytes()


def prefill_chunks(workload: Workload) -> list[int]:
    """List the prefill chunk sizes worth trying, the whole prompt (0) first and the smallest last."""
    return [0, *(chunk for chunk in PREFILL_CHUNKS if chunk < workload.seq and workload.task == "generate")]


def choose_placement(
    pieces_for: Callable[[int], Sequence[Piece]],
    workload: Workload,
    cluster: Cluster,
    *,
    batch: int = 1,
    prefill_chunk: int | None = None,
    offload: bool = True,
) -> Placement:
    """Choose the prefill chunk and the device map together. `pieces_for` gives the pieces under a chunk.

    The choice is a safe one if there is any, and otherwise the leanest.
    """
    best: Placement | None = None
    best_traffic = closest_chunk = 0
    is_settled = False
    closest: _DeviceMapSearch | None = None
    for chunk in prefill_chunks(workload) if prefill_chunk is None else [prefill_chunk]:
        pieces = pieces_for(chunk)
        search = _DeviceMapSearch(pieces, cluster, offload, safe=True)
        if not search.fits(0):
            if closest is None or search.whole_bytes < closest.whole_bytes:
                closest, closest_chunk = search, chunk
            continue
        device_map = search.device_map()
        placement = Placement(device_map={}, batch=batch, prefill_chunk=chunk).with_weight_map(device_map)
        if not offloads(device_map, cluster):
            return placement
        traffic = _traffic(pieces, placement, workload, cluster)
        if best is None or (traffic < (1 - CHUNK_GAIN) * best_traffic and not is_settled):
            best, best_traffic = placement, traffic
            # Each chunk reads the experts anew, so the prompt is not cut merely to cache a few more of them.
            is_settled = bool(placement.dense_map) and not any(streamed_bytes(pieces, device_map, cluster))
    if best is not None:
        return best
    assert closest is not None
    device_map = place(pieces_for(closest_chunk), cluster, offload=offload)
    return Placement(device_map={}, batch=batch, prefill_chunk=closest_chunk).with_weight_map(device_map)


def _traffic(pieces: Sequence[Piece], placement: Placement, workload: Workload, cluster: Cluster) -> int:
    """Return the bytes that a whole request streams."""
    places, chunk = placement.weight_map, min(placement.prefill_chunk or workload.seq, workload.seq)
    dense = sum(streamed_bytes(pieces, places, cluster))
    return sum(
        passes * (dense + sum(streamed_expert_bytes(pieces, places, cluster, placement.batch * tokens)))
        for passes, tokens in ((-(-workload.seq // chunk), chunk), (max(workload.new_tokens - 1, 0), 1))
    )


class _DeviceMapSearch:
    """This search packs pieces with `extra` bytes added to every computing device. Below zero, that is headroom."""

    def __init__(self, pieces: Sequence[Piece], cluster: Cluster, offload: bool, *, safe: bool) -> None:
        self.devices = [(place, _with_fixed_overhead(each, safe)) for place, each in _computing(cluster, len(pieces))]
        self.table = PieceTable(_with_holes(pieces, cluster, safe))
        self.whole_bytes = self.table.need_bytes(BOTH, 0, self.table.count, StreamedLoad())
        self.has_gpus = cluster.compute_kind == "gpu"
        self.largest_bytes = max(device.usable_bytes for _, device in self.devices)
        ram, disk = device_at("cpu", cluster), device_at("disk", cluster)
        self.ram_bytes, self.disk_bytes = (device.usable_bytes if device else None for device in (ram, disk))
        self.may_offload = offload and (disk is not None or (self.has_gpus and ram is not None))
        lower = (self.ram_bytes if self.has_gpus else None, self.disk_bytes)
        self.partings = [(each, each.table()) for each in partings(self.table.pieces, *lower)] if offload else []

    def is_resident(self, extra: int) -> bool:
        return packing.resident(self.table, _bins(self.devices, extra)) is not None

    def fits(self, extra: int) -> bool:
        if self.is_resident(extra):
            return True
        return self.may_offload and (_packs(self.table, self._tiers(extra)) or self._parting(extra) is not None)

    def _parting(self, extra: int) -> Parting | None:
        """Return the best way to stream experts that fits. Blocks keep theirs only where no dense weight streams."""
        for parting, table in self.partings:
            tiers = parting.rest_of(self._tiers(extra))
            if (tiers.ram_bytes or 0) >= 0 and (_held(table, tiers) or (parting.is_complete and _packs(table, tiers))):
                return parting
        return None

    def shortfall_bytes(self) -> int:
        return _least(range(-self.largest_bytes, self.whole_bytes - self.largest_bytes + 1), self.fits)

    def device_map(self) -> dict[str, Place]:
        extra = 0 if self.fits(0) else self.shortfall_bytes()
        contents = self._resident(extra)
        if not contents and (parting := self._parting(extra)):
            experts = {experts_key(block): place for block, place in reversed(parting.places.items())}
            return self._by_module(_pack_dense(parting, parting.rest_of(self._tiers(extra)))) | experts
        contents = contents or packing.least_streamed(self.table, self._tiers(extra), STAGINGS)
        assert contents is not None
        return {"": contents[0].place} if len(contents) == 1 else self._by_module(contents)

    def _by_module(self, contents: list[BinContents]) -> dict[str, Place]:
        ends = {"embedding": EMBEDDING, "head": HEAD}
        places = {role: held.place for role, end in ends.items() for held in contents if held.ends & end}
        blocks = (held.place for held in contents for _ in held.blocks)
        device_map: dict[str, Place] = {}
        for piece in self.table.pieces:
            device_map |= dict.fromkeys(piece.modules, next(blocks) if piece.role == "block" else places[piece.role])
        return device_map

    def _tiers(self, extra: int) -> Tiers:
        if self.has_gpus:
            return Tiers(_bins(self.devices, extra), self.ram_bytes, self.disk_bytes)
        return Tiers((), self.largest_bytes + extra, self.disk_bytes)

    def _resident(self, extra: int) -> list[BinContents] | None:
        for slowest in sorted({_speed(device) for _, device in self.devices}, reverse=True):
            devices = [(place, device) for place, device in self.devices if _speed(device) >= slowest]
            if contents := packing.resident(self.table, _bins(devices, extra)):
                return self._roomiest(devices, extra) if len(devices) > 1 else contents
        return None

    def _roomiest(self, devices: list[tuple[Place, Device]], extra: int) -> list[BinContents] | None:
        def packed(change: int) -> list[BinContents] | None:
            return packing.resident(self.table, _bins(devices, change))

        def in_order(change: int) -> list[BinContents] | None:
            return packing.resident_in_order(self.table, _bins(devices, change))

        ample = min(extra, -int(AMPLE_ROOM * self.largest_bytes))
        best = ample if packed(ample) else _least(range(ample, extra + 1), packed)
        tolerated = min(extra, best + int(ORDER_ROOM * self.largest_bytes))
        return in_order(_least(range(best, tolerated + 1), in_order)) or packed(best)


def _packs(table: PieceTable, tiers: Tiers) -> bool:
    return any(packing.offloaded(table, tiers, STAGINGS[-1], STAGINGS[-1]))


def _held(table: PieceTable, tiers: Tiers) -> list[BinContents] | None:
    """Find an arrangement on the devices that compute, if there is one."""
    return packing.resident(table, tiers.gpus or [Bin("cpu", tiers.ram_bytes or 0)])


def _pack_dense(parting: Parting, tiers: Tiers) -> list[BinContents]:
    """Place the dense weights. On several GPUs, each gets the blocks whose experts it can cache an equal share of."""
    too_many = _least(range(SHARE_STEPS + 2), lambda steps: not _held(parting.table(steps), tiers))
    contents = (
        _held(parting.table(too_many - 1), tiers)
        if too_many
        else packing.least_streamed(parting.table(), tiers, STAGINGS)
    )
    assert contents is not None
    return contents


def _with_fixed_overhead(device: Device, safe: bool) -> Device:
    overhead = inference_overhead(device, 0, 0)
    return device.replace(reserve_bytes=overhead.reserve_bytes + (overhead.margin_bytes if safe else 0))


def _with_holes(pieces: Sequence[Piece], cluster: Cluster, safe: bool) -> Sequence[Piece]:
    """Grow each piece's transient bytes by the holes that they leave in the default allocator."""
    if not any(each.allowance and each.allowance.allocator == "default" for each in cluster.computing):
        return pieces
    factor = 1 + HOLES + (MARGIN_SHARE if safe else 0)
    return [
        piece.replace(
            cache_bytes=ceil((factor + CACHE_HOLES) * piece.cache_bytes),
            working_bytes=ceil(factor * piece.working_bytes),
        )
        for piece in pieces
    ]


def _computing(cluster: Cluster, most: int) -> list[tuple[Place, Device]]:
    """Return the devices that compute, with their places. Of many equal GPUs, no more than `most` can be of use."""
    devices: list[tuple[Place, Device]] = []
    first = 0
    for group in cluster.groups:
        if group.device.kind == "gpu":
            devices += [(first + index, group.device) for index in range(min(group.count, most))]
            first += group.count
    return devices or [("cpu", cluster.main)]


def _bins(devices: list[tuple[Place, Device]], extra: int) -> list[Bin]:
    return [Bin(place, device.usable_bytes + extra) for place, device in devices]


def _speed(device: Device) -> float:
    """Return a device's memory bandwidth, which sets the pace of decoding."""
    return device.memory_bytes_per_s or 0.0


def _least(values: range, works: Callable[[int], object]) -> int:
    """Find the first value that works by bisection, or else return the last."""
    return values[bisect_left(values, True, hi=len(values) - 1, key=lambda value: bool(works(value)))]
