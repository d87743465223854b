"""Defines the sizes in a DeepSpeed config that bear on memory."""

from collections.abc import Mapping
from typing import Any

from shardwise.spec.record import Record

AUTO = "auto"


class ZeroConfig(Record, frozen=True, kw_only=True):
    """These are keys of `zero_optimization`, with DeepSpeed's defaults. Sizes count elements."""

    reduce_bucket_size: int = 500_000_000
    overlap_comm: bool = False  # ZeRO-1 and ZeRO-2 then fill one bucket while they reduce another
    sub_group_size: int = 1_000_000_000  # ZeRO-3 updates so much of a rank's shard at a time
    stage3_prefetch_bucket_size: int = 50_000_000
    stage3_param_persistence_threshold: int = 100_000  # a parameter of at most this size stays gathered
    stage3_max_live_parameters: int = 1_000_000_000  # nothing is prefetched while so much is gathered
    stage3_max_reuse_distance: int = 1_000_000_000  # a parameter stays gathered if less is used before its next use


def zero_config(given: Mapping[str, Any], hidden_size: int) -> ZeroConfig:
    """Return the config with those values, where `auto` is filled in as transformers' Trainer does it."""
    auto: dict[str, Any] = {
        "reduce_bucket_size": hidden_size * hidden_size,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size * hidden_size),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    return ZeroConfig(**{key: auto[key] if value == AUTO else value for key, value in given.items()})
