"""Times code honestly: waits for the device, warms up, and keeps every sample."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

NOISY_SPREAD = 0.10  # of the median; past it, a comparison to within a few percent means little


def now(*devices: torch.device | str) -> float:
    """Return the seconds on a steady clock, read once the devices have finished what was queued."""
    for device in map(torch.device, devices):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(step: Callable[[], object], *devices: torch.device | str) -> float:
    start = now(*devices)
    step()
    return now(*devices) - start


def sample(
    step: Callable[[], object], *devices: torch.device | str, warmup: int = 1, repeats: int = 5
) -> tuple[float, ...]:
    """Return the seconds of each of `repeats` calls, after `warmup` calls that do not count."""
    return tuple(timed(step, *devices) for _ in range(warmup + repeats))[warmup:]


def noise_note(samples_seconds: Sequence[float]) -> str | None:
    """Return a warning if the samples disagree, or None."""
    if len(samples_seconds) < 2 or (middle := statistics.median(samples_seconds)) <= 0:
        return None
    spread = statistics.stdev(samples_seconds) / middle
    if spread <= NOISY_SPREAD:
        return None
    return f"Times were noisy (standard deviation {spread:.0%} of the median): was the machine busy?"
