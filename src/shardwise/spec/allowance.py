"""Defines the allowance, which is the memory that a run takes on a GPU beside its tensors."""

from typing import Literal

from shardwise.spec.record import Record

Allocator = Literal["default", "expandable"]  # PyTorch's caching allocator, without or with expandable segments


class Allowance(Record, frozen=True, kw_only=True):
    context_bytes: int
    workspace_bytes: int
    communicator_bytes: int = 0
    fragmentation: float  # the allocator's holes, as a share of the tensors' peak
