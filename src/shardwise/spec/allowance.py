"""Defines the allowance, which is the memory that a run takes on a GPU beside its tensors."""

from typing import Literal

from shardwise.spec.record import Record

Cause = Literal["context", "workspaces", "communicators", "fragmentation"]
Allocator = Literal["default", "expandable"]  # PyTorch's caching allocator, without or with expandable segments

EXPANDABLE_SETTING = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


class Allowance(Record, frozen=True, kw_only=True):
    """This record holds what a card's allowance rests on. `cost.memory.allowance` adds what a set-up makes of it."""

    context_bytes: int
    workspace_bytes: int
    group_bytes: int  # for each NCCL communicator of a process group
    allocator: Allocator = "default"
