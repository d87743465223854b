"""Measures a few steps of a training loop that is someone else's. It runs no collective, so no rank can wait for it."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardwise.meter import clock
from shardwise.meter.memory import MemoryMeter
from shardwise.spec.errors import RunError
from shardwise.spec.measurement import Run

# The optimizer makes its state in the first step, and ZeRO-3 learns what to prefetch.
WARM_UP_STEPS = 2


class BatchShape(NamedTuple):
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


class StepWatch:
    """A step watch is told where each step begins and ends, and of each micro-batch between."""

    _metering: "StepWatch | None" = None  # a training that fails tells no callback, so the next one stops its meter

    def __init__(self, device: torch.device, holding: Any) -> None:
        if StepWatch._metering:
            StepWatch._metering.close()
        self.device, self._holding = device, holding
        self.samples_seconds: list[float] = []
        self.metered: list[BatchShape] = []  # those that the peak covers
        self._tokens: list[int] = []
        self._current: list[BatchShape] = []
        self._steps, self._began = 0, 0.0
        self._meter: MemoryMeter | None = None
        self._peak_bytes = 0
        # CUDA's peak is read and never reset, since the script may log it too.
        self._earlier_peak_bytes = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        self._notes: list[str] = []

    def begin(self) -> None:
        self._current = []
        if self.device.type == "cpu" and self._steps == WARM_UP_STEPS - 1:  # its meter is slow, so no timed step has it
            try:
                self._meter = MemoryMeter(self.device, holding=self._holding).__enter__()
                StepWatch._metering = self
            except RunError as error:
                self._notes.append(f"No peak was taken: {error.message}.")
        self._began = self._now()

    def saw(self, batch: BatchShape) -> None:
        self._current.append(batch)

    def end(self) -> None:
        seconds, self._steps = self._now() - self._began, self._steps + 1
        if self._steps > WARM_UP_STEPS:
            self.samples_seconds.append(seconds)
            self._tokens.append(sum(batch.tokens for batch in self._current))
        if self.device.type == "cuda":
            self._peak_bytes = torch.cuda.max_memory_allocated(self.device)
            self.metered += self._current
        elif meter := self._meter:
            self.close()
            self._peak_bytes, self.metered = meter.peak_bytes, self._current
        elif not self._peak_bytes:
            self.metered += self._current

    def close(self) -> None:
        if meter := self._meter:
            self._meter, StepWatch._metering = None, None
            meter.__exit__(None, None, None)

    def _now(self) -> float:
        if self.device.type == "mps":
            torch.mps.synchronize()
        return clock.now(self.device)

    def run(self, replicas: int) -> Run:
        """Return the figures so far. Every replica is taken to get as many tokens as this one."""
        rates = [tokens / seconds for tokens, seconds in zip(self._tokens, self.samples_seconds, strict=True)]
        return Run(
            tokens_per_second=replicas * statistics.median(rates),
            peak_bytes=(self._peak_bytes,) if self._peak_bytes else (),
            step_seconds=statistics.median(self.samples_seconds),
            samples_seconds=tuple(self.samples_seconds),
        )

    def notes(self) -> Iterator[str]:
        yield from self._notes
        if 0 < self._peak_bytes == self._earlier_peak_bytes:
            yield "The peak was reached before the training began, so a step takes less."
        if len(set(self._tokens)) > 1:
            yield "Steps differ in length: the prediction is for the largest micro-batch that the peak covers."
        elif noise := clock.noise_note(self.samples_seconds):
            yield noise
