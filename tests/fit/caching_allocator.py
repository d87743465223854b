"""A model of PyTorch's CUDA caching allocator, on one stream, after c10/cuda/CUDACachingAllocator.cpp.

Requests are rounded, served by best fit from a small or a large pool, and split off a cached block. When the device is
full, cached memory is given back and the request is tried once more. Ordinary segments can only be given back whole.
An expandable segment is one range of addresses, whose pages are mapped and unmapped one by one.
"""

from bisect import bisect_left, insort
from collections import defaultdict

MiB = 2**20
ROUNDING = 512
LARGEST_SMALL = MiB
SMALL_SEGMENT, MIDDLE_SEGMENT, OWN_SEGMENT_FROM = 2 * MiB, 20 * MiB, 10 * MiB


class DeviceFullError(Exception):
    pass


def round_up(size, unit):
    return -(-size // unit) * unit


class Pool:
    """The free blocks of one size class. Segments lie a byte apart, so blocks merge only within one."""

    def __init__(self, small):
        self.small = small
        self.by_size = []  # (size, address)
        self.size_at, self.start_of = {}, {}  # of free blocks, by their start and by their end
        self.segments = {}  # size by address
        self.top = 0

    def add(self, address, size):
        if (before := self.start_of.get(address)) is not None:
            address, size = before, size + self.remove(before)
        if address + size in self.size_at:
            size += self.remove(address + size)
        insort(self.by_size, (size, address))
        self.size_at[address], self.start_of[address + size] = size, address
        return address

    def remove(self, address):
        size = self.size_at.pop(address)
        del self.start_of[address + size], self.by_size[bisect_left(self.by_size, (size, address))]
        return size

    def best_fit(self, size):
        index = bisect_left(self.by_size, (size, -1))
        return self.by_size[index][1] if index < len(self.by_size) else None

    def grow(self, size, room):
        """Take memory from the device for a request. Return the address of its free block, and the bytes taken."""
        taken = SMALL_SEGMENT if self.small else MIDDLE_SEGMENT
        taken = round_up(size, 2 * MiB) if size >= OWN_SEGMENT_FROM else taken
        if taken > room:
            raise DeviceFullError
        address, self.top = self.top, self.top + taken + 1
        self.segments[address] = taken
        return self.add(address, taken), taken

    def release(self):
        whole = [address for address, size in self.size_at.items() if self.segments.get(address) == size]
        return sum(map(self.remove, whole))

    def splits(self, rest):
        return rest >= ROUNDING if self.small else rest > LARGEST_SMALL


class ExpandablePool(Pool):
    def __init__(self, small):
        super().__init__(small)
        self.page = SMALL_SEGMENT if small else MIDDLE_SEGMENT
        self.unmapped = {0: 2**60}  # size by address

    def best_fit(self, size):
        """A block before unmapped pages counts as large as it could grow."""
        index, blocks = bisect_left(self.by_size, (size, -1)), self.by_size

        def reach(index):
            return blocks[index][0] + self.unmapped.get(sum(blocks[index]), 0)

        while index + 1 < len(blocks) and reach(index + 1) < reach(index):
            index += 1
        return blocks[index][1] if index < len(blocks) else None

    def grow(self, size, room):
        """Map pages in the lowest run of free and unmapped addresses that is long enough."""
        for hole in sorted(self.unmapped):
            start = end = self.start_of.get(hole, hole)
            wanted = []
            while end < start + size and (length := self.size_at.get(end) or self.unmapped.get(end)):
                if end in self.unmapped:
                    length = min(length, round_up(start + size - end, self.page))
                    wanted.append((end, length))
                end += length
            if end >= start + size:
                break
        if (taken := sum(length for _, length in wanted)) > room:
            raise DeviceFullError
        for address, length in wanted:
            if rest := self.unmapped.pop(address) - length:
                self.unmapped[address + length] = rest
            self.add(address, length)
        return start, taken

    def release(self):
        released = 0
        ending_at = {address + size: address for address, size in self.unmapped.items()}
        for address, size in sorted(self.size_at.items()):
            first, last = round_up(address, self.page), (address + size) // self.page * self.page
            if first < last:
                self.remove(address)
                for start, stop in ((address, first), (last, address + size)):
                    if start < stop:
                        self.add(start, stop - start)
                released += last - first
                first, last = ending_at.pop(first, first), last + self.unmapped.pop(last, 0)
                self.unmapped[first], ending_at[last] = last - first, first
        return released

    def splits(self, rest):
        return rest >= ROUNDING


class CachingAllocator:
    def __init__(self, limit_bytes, *, expandable):
        self.limit_bytes = limit_bytes
        self.reserved_bytes = self.peak_reserved_bytes = 0
        self.pools = {small: (ExpandablePool if expandable else Pool)(small) for small in (True, False)}

    def malloc(self, size):
        size = round_up(size, ROUNDING)
        pool = self.pools[size <= LARGEST_SMALL]
        if (address := pool.best_fit(size)) is None:
            try:
                address = self._grow(pool, size)
            except DeviceFullError:
                self.reserved_bytes -= sum(each.release() for each in self.pools.values())
                address = self._grow(pool, size)
        found = pool.remove(address)
        if not pool.splits(found - size):
            return pool, address, found
        pool.add(address + size, found - size)
        return pool, address, size

    def free(self, block):
        pool, address, size = block
        pool.add(address, size)

    def _grow(self, pool, size):
        address, taken = pool.grow(size, self.limit_bytes - self.reserved_bytes)
        self.reserved_bytes += taken
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        return address


def peak_reserved(lifetimes, limit_bytes, *, expandable):
    """Replay a trace, and return the most that was reserved, or None if it runs out of memory.

    `lifetimes` has a pair for each allocation: its size, and the index of the first allocation after its death.
    """
    allocator, dying = CachingAllocator(limit_bytes, expandable=expandable), defaultdict(list)
    try:
        for time, (size, died) in enumerate(lifetimes):
            for block in dying.pop(time, ()):
                allocator.free(block)
            if size:
                dying[died].append(allocator.malloc(size))
    except DeviceFullError:
        return None
    return allocator.peak_reserved_bytes


def peak_live(lifetimes):
    live, peak, dying = 0, 0, defaultdict(int)
    for time, (size, died) in enumerate(lifetimes):
        live += size - dying.pop(time, 0)
        dying[died] += size
        peak = max(peak, live)
    return peak
