"""Computes speed over some steps. Tokens are those of the global batch, however many micro-batches and ranks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shardwise.cost.flops import flops_per_token
from shardwise.cost.timing.throughput import mfu
from shardwise.spec.prediction import Prediction
from shardwise.spec.record import Record
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload
from shardwise.training.data.samples import NO_LOSS, Rows
from shardwise.training.events import Stepped


class Throughput(Record, frozen=True, kw_only=True):
    step_seconds: float
    tokens_per_second: float  # with padding only under a stack that works on it
    tokens_per_second_per_device: float
    real_tokens_per_second: float
    mfu: float | None


def throughput(steps: Sequence[Stepped], prediction: Prediction) -> Throughput:
    assert prediction.layout is not None
    seconds, devices = sum(step.seconds for step in steps), prediction.layout.ranks
    rate = sum(step.tokens for step in steps) / seconds
    full_row_rate = sum(step.tokens * step.relative_flops for step in steps) / seconds
    return Throughput(
        step_seconds=seconds / len(steps),
        tokens_per_second=rate,
        tokens_per_second_per_device=rate / devices,
        real_tokens_per_second=sum(step.real_tokens for step in steps) / seconds,
        mfu=mfu(full_row_rate, prediction.flops_per_token, devices, prediction.peak_flops),
    )


class RaggedFlops:
    """This counts what a token of ragged rows needs, lest MFU include work that was never done."""

    def __init__(self, shape: Shape, workload: Workload) -> None:
        self._shape, self._workload = shape, workload

    def relative(self, rows: Rows) -> float:
        """Return the FLOPs of a real token, over those of one in a full row that is all learnt."""
        is_first = np.zeros(rows.present.shape, bool) if rows.starts is None else rows.starts.copy()
        is_first[:, 0] = True
        lengths = np.diff(np.flatnonzero(is_first[rows.present != 0]), append=rows.real_tokens)
        seq, unlearnt = self._workload.seq, np.mean(rows.labels[rows.present != 0] == NO_LOSS)
        if lengths.min() == seq and not unlearnt:
            return 1.0
        full, per_key = self._full_and_per_key
        head = 2 * self._shape.hidden * self._shape.vocab * (2 if self._workload.lora else 3)
        return float(1 - (per_key * (seq - np.average(lengths, weights=lengths)) + head * unlearnt) / full)

    @cached_property
    def _full_and_per_key(self) -> tuple[int, float]:
        seq = self._workload.seq
        full, half = (flops_per_token(self._shape, self._workload.replace(seq=each)) for each in (seq, seq // 2))
        return full, (full - half) / (seq - seq // 2)


def timed_steps(steps: Sequence[Stepped]) -> Sequence[Stepped]:
    """Return the typical steps, or the quickest in a run too short to have any."""
    return [step for step in steps if step.typical] or [min(steps, key=lambda step: step.seconds)]
