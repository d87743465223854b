"""Computes speed over some steps. Tokens are those of the global batch, however many micro-batches and ranks."""

from collections.abc import Sequence

from shardwise.cost.timing.throughput import mfu
from shardwise.spec.prediction import Prediction
from shardwise.spec.record import Record
from shardwise.training.events import Stepped


class Throughput(Record, frozen=True, kw_only=True):
    step_seconds: float
    tokens_per_second: float  # with padding, which costs as much to compute
    tokens_per_second_per_device: float
    real_tokens_per_second: float
    mfu: float | None


def throughput(steps: Sequence[Stepped], prediction: Prediction) -> Throughput:
    assert prediction.layout is not None
    seconds, devices = sum(step.seconds for step in steps), prediction.layout.ranks
    rate = sum(step.tokens for step in steps) / seconds
    return Throughput(
        step_seconds=seconds / len(steps),
        tokens_per_second=rate,
        tokens_per_second_per_device=rate / devices,
        real_tokens_per_second=sum(step.real_tokens for step in steps) / seconds,
        mfu=mfu(rate, prediction.flops_per_token, devices, prediction.peak_flops),
    )


def timed_steps(steps: Sequence[Stepped]) -> Sequence[Stepped]:
    """Return the typical steps, or the quickest in a run too short to have any."""
    return [step for step in steps if step.typical] or [min(steps, key=lambda step: step.seconds)]
