"""Defines the events that rank 0 sends to the launching process while it trains."""

from shardwise.spec.commands.training import Validation
from shardwise.spec.record import Record


class Stepped(Record, frozen=True, kw_only=True):
    step: int
    loss: float
    grad_norm: float | None  # None if fp16 overflowed, and the step was skipped
    lr: float
    loss_scale: float | None
    seconds: float  # from reading the batch to the end of the update
    typical: bool  # False while warming up or metering memory: such a step says little about speed
    tokens: int  # of the global batch, with padding if the stack works on it
    real_tokens: int
    relative_flops: float = 1.0  # of a token, to one in the full rows of the prediction


class Saving(Record, frozen=True, kw_only=True):
    step: int
    held_seconds: float  # how long training waited


class Stopping(Record, frozen=True, kw_only=True):
    step: int


Event = Stepped | Validation | Saving | Stopping
