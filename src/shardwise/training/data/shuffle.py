"""The order in which samples are seen: a function of the seed and the position alone, so of no layout."""

from hashlib import blake2b

# Four make a Feistel network a strong pseudorandom permutation (Luby and Rackoff, 1988); small sets want more.
_ROUNDS = 6


def sample_at(position: int, count: int, seed: int) -> int:
    """The sample at `position` of an endless run of epochs, each a new shuffle of `range(count)`.

    The shuffle is computed, not stored, so it takes no memory however large the corpus. Saved runs depend on it:
    it must never change.
    """
    epoch, index = divmod(position, count)
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:  # permute a power of four, and go round again until back inside the range
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            noise = blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << half | right
        if index < count:
            return index
