"""Seeds random numbers by their purpose, so that they do not depend on what was drawn before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_SEEDS = 2**62


@contextmanager
def seeded(device: torch.device, *purpose: int | str) -> Iterator[None]:
    """Seed torch's generators for `device` from `purpose`, and give the caller's state back afterwards."""
    seed = _seed_of(*purpose)
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


class RegionDropout:
    """This gives each tensor-parallel rank dropout masks of its own, as Megatron-LM's second generator does.

    The seed is drawn from the generator that the ranks share, so activation checkpointing replays it.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._shared: list[tuple[torch.Generator, torch.Tensor]] = []

    def enter(self, device: torch.device) -> None:
        seed = _seed_of(int(torch.randint(_SEEDS, ())), self._index)
        self._shared = [(generator, generator.get_state()) for generator in _generators(device)]
        for generator, _ in self._shared:
            generator.manual_seed(seed)

    def leave(self) -> None:
        for generator, state in self._shared:
            generator.set_state(state)
        self._shared = []


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


def _seed_of(*purpose: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest())
