"""Random numbers that depend on a purpose, not on what was drawn before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(device: torch.device, *purpose: int | str) -> Iterator[None]:
    """Seed torch's generators for `device` from `purpose`, and give the caller's state back afterwards."""
    seed = int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest())
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
