"""Seeds random numbers by their purpose, so that they do not depend on what was drawn before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardwise.launcher.rank import from_all_ranks
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.shape import Shape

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


def generator_kinds(device: torch.device) -> list[tuple[int, ...]]:
    """Return for each rank what decides the numbers that a seed gives on its device. All ranks must call it.

    CUDA shares a large tensor's numbers out among as many threads as the card runs at once.
    """
    if device.type == "cpu":
        return [()]
    card = torch.get_device_module(device).get_device_properties(device)
    return from_all_ranks((card.multi_processor_count, card.max_threads_per_multi_processor))


def require_same_dropout(shape: Shape, layout: Layout, device: torch.device) -> None:
    """Refuse tensor-parallel peers that would drop different elements of the hidden states that they share."""
    if layout.sequence_parallel or not (shape.embedding_dropout or any(b.residual_dropout for b in shape.blocks)):
        return
    kinds = generator_kinds(device)
    for first in range(0, len(kinds), layout.tp):
        if len(set(kinds[first : first + layout.tp])) > 1:
            raise InputError(
                f"ranks {first} to {first + layout.tp - 1} are unequal cards, which draw different dropout masks "
                "where tensor parallelism needs the same",
                "add --sequence-parallel, give each --tp group equal cards, or --set the model's dropout to 0",
            )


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
