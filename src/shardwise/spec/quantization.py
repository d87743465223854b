"""Describes how quantized weights are stored."""

from typing import Literal

from shardwise.spec.record import Record


class Quantization(Record, frozen=True, kw_only=True):
    """A quantization says how a block's matrices are stored, when not as plain floats."""

    method: str
    bits: int
    overhead_bits: float = 0.0  # scales and zero points, per weight
    row_bytes: int = 0  # more of them, per output row
    column_bytes: int = 0  # and per input column
    covers: Literal["linears", "experts", "both"] = "linears"
