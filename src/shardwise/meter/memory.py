"""Measures the peak of live tensor bytes in a stretch of code, by CUDA's statistics or the CPU allocator's events."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, Self

import torch

from shardwise.meter import allocator, gloo
from shardwise.meter.tensors import held_blocks


class MemoryMeter:
    """A memory meter measures one device while its `with` block runs. Read `peak_bytes` and `phases` afterwards.

    CUDA's allocator knows what is alive already. The CPU's does not, so there the count starts from the tensors that
    `holding` leads to. Metering slows a CPU down: time other steps.
    """

    def __init__(self, device: torch.device | str, *, holding: object = None) -> None:
        self.device = torch.device(device)
        self.start_bytes = 0
        self._holding = holding
        self._peaks: dict[str, int] = {}
        self._phase = ""

    @property
    def peak_bytes(self) -> int:
        return max(self._peaks.values(), default=0)

    @property
    def phases(self) -> dict[str, int]:
        """Return the peak bytes within each marked phase."""
        return {phase: peak for phase, peak in self._peaks.items() if phase}

    def mark(self, phase: str) -> None:
        """Begin a phase, which lasts until the next mark. A name may come again."""
        if self.device.type == "cpu":
            allocator.mark(phase)
        else:
            self._close_gpu_phase()
        self._phase = phase

    def __enter__(self) -> Self:
        self._peaks, self._phase = {}, ""
        self._watch = self._watch_cpu() if self.device.type == "cpu" else self._watch_gpu()
        self._watch.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._watch.__exit__(*error)

    def _reach(self, phase: str, live_bytes: int) -> None:
        self._peaks[phase] = max(self._peaks.get(phase, 0), live_bytes)

    def _close_gpu_phase(self) -> None:
        self._reach(self._phase, torch.cuda.max_memory_allocated(self.device))
        torch.cuda.reset_peak_memory_stats(self.device)

    @contextlib.contextmanager
    def _watch_gpu(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)  # also starts the allocator, without which a reset fails
        torch.cuda.reset_peak_memory_stats(self.device)
        self.start_bytes = torch.cuda.memory_allocated(self.device)
        yield
        self._close_gpu_phase()

    @contextlib.contextmanager
    def _watch_cpu(self) -> Iterator[None]:
        gc.collect()  # garbage from before is not in the count, so it must not be freed during it
        blocks, hidden_bytes = held_blocks(self._holding, device=self.device)
        self.start_bytes = sum(blocks.values()) + hidden_bytes
        with gloo.prompt_frees(), allocator.recording(blocks) as readings:
            yield
        for phase, change_bytes in readings:
            self._reach(phase, self.start_bytes + change_bytes)


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Use the CPU kernels that predictions assume: one thread, and no oneDNN.

    Scratch space grows with threads, and oneDNN's depends on the chip.
    """
    threads, onednn = torch.get_num_threads(), torch.backends.mkldnn.enabled
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.mkldnn.enabled = onednn
