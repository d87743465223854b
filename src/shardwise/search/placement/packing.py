"""Packs a table of pieces into devices of given sizes. The search is exact: what it does not find does not exist.

Blocks fill the GPUs in order, then RAM, then disk. The embedding and the head may lie anywhere, together if they are
tied. What each device is charged is set by `cost.memory.offload`.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from shardwise.cost.memory.offload import Staging
from shardwise.cost.segments import Piece
from shardwise.spec.layout import Place

# Sets of ends, as bits.
EMBEDDING, HEAD = 1, 2
BOTH = EMBEDDING | HEAD


class Bin(NamedTuple):
    """A bin is a device that computes, with the room that it has."""

    place: Place
    room_bytes: int


class BinContents(NamedTuple):
    """This record says which blocks and which ends (embedding, head) one place holds."""

    place: Place
    ends: int
    blocks: range


class StreamedLoad(NamedTuple):
    """A streamed load is the memory that streamed pieces need on the device that runs them."""

    held_bytes: int = 0
    working_bytes: int = 0


class PieceTable:
    """A piece table holds the pieces, with the prefix sums that packing asks for again and again."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.blocks = [piece for piece in pieces if piece.role == "block"]
        self.count = len(self.blocks)
        self._sizes = [block.weight_bytes for block in self.blocks]
        self._working = [block.working_bytes for block in self.blocks]
        self._weights = list(accumulate(self._sizes, initial=0))
        self._caches = list(accumulate((block.cache_bytes for block in self.blocks), initial=0))
        roles = ((), ("embedding",), ("head",), ("embedding", "head"))
        ends = [[piece for piece in pieces if piece.role in chosen] for chosen in roles]
        tied_bytes = sum(piece.tied_bytes for piece in pieces)
        self._end_weights = [sum(piece.weight_bytes for piece in group) for group in ends]
        self._end_weights[BOTH] -= tied_bytes
        self._end_caches = [sum(piece.cache_bytes for piece in group) for group in ends]
        self._end_working = [max((piece.working_bytes for piece in group), default=0) for group in ends]
        self._head_bytes = max((piece.weight_bytes for piece in ends[HEAD]), default=0)
        self.tied = tied_bytes > 0
        self._end_sets = (BOTH, 0) if self.tied else (BOTH, EMBEDDING, HEAD, 0)

    def subsets(self, ends: int) -> list[int]:
        """Return the subsets of `ends` that may be placed on their own. A tied embedding and head stay together."""
        return [subset for subset in self._end_sets if subset & ends == subset]

    def weight_bytes(self, ends: int, start: int, stop: int) -> int:
        return self._end_weights[ends] + self._weights[stop] - self._weights[start]

    def streamed(self, ends: int, start: int, stop: int) -> StreamedLoad:
        """Return the KV cache and working memory that running these pieces takes, wherever their weights lie."""
        cache = self._end_caches[ends] + self._caches[stop] - self._caches[start]
        return StreamedLoad(cache, max(self._end_working[ends], max(self._working[start:stop], default=0)))

    def need_bytes(self, ends: int, start: int, stop: int, streamed: StreamedLoad) -> int:
        own = self.streamed(ends, start, stop)
        held = self.weight_bytes(ends, start, stop) + own.held_bytes + streamed.held_bytes
        return held + max(own.working_bytes, streamed.working_bytes)

    def largest(self, ends: int, start: int) -> tuple[int, int]:
        """Return the bytes of the largest block from `start` on, and of the head if it is among `ends`."""
        return max(self._sizes[start:], default=0), self._head_bytes if ends & HEAD else 0

    def pass_bytes(self, ends: int, start: int) -> int:
        """Return the bytes that one pass moves if it streams `ends` and the blocks from `start` on."""
        return self.weight_bytes(ends & HEAD, start, self.count)

    def reach(self, room_bytes: int, ends: int, blocks: range, streamed: StreamedLoad) -> int:
        """Return where the longest run of `blocks` that fits beside `ends` stops.

        If the ends alone do not fit, the result is below the blocks' start.
        """
        start, stops = blocks.start, range(blocks.start, blocks.stop + 1)
        return (
            start - 1 + bisect_right(stops, room_bytes, key=lambda stop: self.need_bytes(ends, start, stop, streamed))
        )


def fill(
    table: PieceTable, bins: Sequence[Bin], ends: int, stop: int, streamed: StreamedLoad | None = None
) -> list[BinContents] | None:
    """Place `ends` and as many of the first `stop` blocks as fit, by dynamic programming over the bins.

    For each set of ends placed so far, only the arrangement that got furthest through the blocks can matter. The first
    bin runs the `streamed`, so it is always used.
    """
    furthest: dict[int, tuple[int, list[BinContents]]] = {0: (0, [])}
    for place, room_bytes in bins:
        following = dict(furthest) if streamed is None else {}
        for placed, (start, contents) in furthest.items():
            for here in table.subsets(ends & ~placed):
                reached = table.reach(room_bytes, here, range(start, stop), streamed or StreamedLoad())
                if reached >= (start if here else start + 1) and reached > following.get(placed | here, (-1, []))[0]:
                    following[placed | here] = (reached, [*contents, BinContents(place, here, range(start, reached))])
        furthest, streamed = following, None
        if ends in furthest and furthest[ends][0] == stop:
            break
    return furthest[ends][1] if ends in furthest else None


def _stop(contents: list[BinContents]) -> int:
    return contents[-1].blocks.stop if contents else 0


def resident(table: PieceTable, bins: Sequence[Bin]) -> list[BinContents] | None:
    """Find an arrangement in which nothing is streamed, if there is one."""
    contents = fill(table, bins, BOTH, table.count)
    return contents if contents is not None and _stop(contents) == table.count else None


def resident_in_order(table: PieceTable, bins: Sequence[Bin]) -> list[BinContents] | None:
    """Find a resident arrangement with the embedding on the first device in use, and an untied head on the last."""
    first = BOTH if table.tied else EMBEDDING
    contents: list[BinContents] = []
    for place, room_bytes in bins:
        ends, rest = 0 if contents else first, range(_stop(contents), table.count)
        if table.need_bytes(ends | (BOTH & ~first), rest.start, rest.stop, StreamedLoad()) <= room_bytes:
            return [*contents, BinContents(place, ends | (BOTH & ~first), rest)]
        reached = table.reach(room_bytes, ends, rest, StreamedLoad())
        if reached >= (rest.start if ends else rest.start + 1):  # a device in use must hold something
            contents.append(BinContents(place, ends, range(rest.start, reached)))
    return None


class Tiers(NamedTuple):
    """The tiers give the room on the GPUs, in RAM and on disk. None is a tier that is not listed."""

    gpus: Sequence[Bin]
    ram_bytes: int | None
    disk_bytes: int | None


class StreamedArrangement(NamedTuple):
    cost: tuple[int, int, int]  # bytes a pass from disk, then from outside the GPUs, then the embedding's level
    contents: list[BinContents]


def offloaded(
    table: PieceTable, tiers: Tiers, gpu_staging: Staging, ram_staging: Staging
) -> Iterator[StreamedArrangement]:
    """Yield the arrangement that streams the least, for each choice of tiers for the embedding and the head."""
    for on_gpus in table.subsets(BOTH if tiers.gpus else 0):
        upper = _on_gpus(table, tiers.gpus, on_gpus, gpu_staging) if tiers.gpus else []
        if upper is None:
            continue
        below, start = BOTH & ~on_gpus, _stop(upper)
        for in_ram in table.subsets(below):
            on_disk = below & ~in_ram
            stop = _in_ram(table, tiers, (in_ram, on_disk), start, ram_staging)
            if stop is None or table.weight_bytes(on_disk, stop, table.count) > (tiers.disk_bytes or 0):
                continue
            level = bool(below & EMBEDDING) + bool(on_disk & EMBEDDING)
            outside = table.pass_bytes(below, start) if tiers.gpus else 0
            lower = [
                BinContents("cpu", in_ram, range(start, stop)),
                BinContents("disk", on_disk, range(stop, table.count)),
            ]
            yield StreamedArrangement((table.pass_bytes(on_disk, stop), outside, level), upper + lower)


def _on_gpus(table: PieceTable, gpus: Sequence[Bin], ends: int, staging: Staging) -> list[BinContents] | None:
    """Place the most blocks that the GPUs hold beside `ends`, while the first one in use runs all the others."""

    def streamed(start: int) -> StreamedLoad:
        running = table.streamed(BOTH & ~ends, start, table.count)
        buffer = staging.size_bytes(*table.largest(BOTH & ~ends, start))
        return StreamedLoad(running.held_bytes + buffer, running.working_bytes)

    rooms = [gpu.room_bytes for gpu in gpus]
    best: list[BinContents] | None = [] if not ends and sum(streamed(0)) <= max(rooms) else None
    for first, (room, roomiest_before) in enumerate(zip(rooms, accumulate([-1, *rooms], max), strict=False)):
        if room <= roomiest_before:  # the roomier one before it could take its part
            continue
        # Each block that has to leave brings its cache to the first GPU, which may push out more.
        stop, contents = table.count, fill(table, gpus[first:], ends, table.count, streamed(table.count))
        while contents is not None and _stop(contents) < stop:
            stop = _stop(contents)
            contents = fill(table, gpus[first:], ends, stop, streamed(stop))
        if contents is not None and (best is None or stop > _stop(best)):
            best = contents
    return best


def _in_ram(table: PieceTable, tiers: Tiers, ends: tuple[int, int], start: int, staging: Staging) -> int | None:
    """Return where the blocks in RAM stop and those on disk begin. `ends` are those in RAM and those on disk."""
    in_ram, on_disk = ends
    if tiers.ram_bytes is None:
        return None if in_ram else start
    room = tiers.ram_bytes - (0 if tiers.gpus else sum(table.streamed(BOTH, 0, table.count)))
    stops = range(start, table.count + 1)
    stop = table.count
    while stop >= start:
        largest = table.largest(on_disk, stop)
        left = room - staging.needed_bytes(*largest, from_disk=True)
        reached = start - 1 + bisect_right(stops, left, key=lambda end: table.weight_bytes(in_ram, start, end))
        if reached >= stop:
            return stop
        stop = reached
    return None


def least_streamed(table: PieceTable, tiers: Tiers, stagings: Sequence[Staging]) -> list[BinContents] | None:
    """Find the arrangement that streams the least, with the best staging that leaves one."""
    for gpu_staging, ram_staging in product(stagings if tiers.gpus else stagings[:1], stagings):
        if found := list(offloaded(table, tiers, gpu_staging, ram_staging)):
            return min(found, key=lambda arrangement: arrangement.cost).contents
    return None
