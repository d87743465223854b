"""Makes hollow tensors: ordinary CPU tensors, with true shapes, strides and lifetimes, that take no memory.

torch's `FakeTensor` is asked for the outputs of each distinct call (`op_cost`), but is not what the model runs on. It
costs over ten times as much per operator, cannot be mixed with real values, and makes transformers take the paths that
it keeps for compilers, which hold more memory than a real run does.
"""

import functools
import itertools
import mmap
import sys
from typing import NamedTuple

import torch

from shardwise.spec.errors import RunError
from shardwise.tracing.dispatch.torch_private import storage_at

_ALIGNMENT = 64  # torch's own
_ADDRESSES = 2**22  # distinct ones, for code that tells tensors apart by `data_ptr`
_MAP_NORESERVE = 0x4000  # Linux's; Python names it only from 3.13
_serial = itertools.count()


class Form(NamedTuple):
    """A form describes a tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    storage_bytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        size_bytes = tensor.untyped_storage().nbytes()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, int(tensor.storage_offset()), size_bytes)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.stride)


@functools.cache
def _void() -> torch.Tensor:
    """Map address space that is never backed. All hollow tensors point into it, so a stray read finds zeros."""
    unreserved = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if sys.platform == "linux" else {}
    for power in (42, 38, 34, 30):
        try:
            return torch.frombuffer(mmap.mmap(-1, 2**power, **unreserved), dtype=torch.uint8)
        except (OSError, OverflowError):
            continue
    raise RunError("the trace cannot reserve 1 GiB of address space", "raise the limit that `ulimit -v` shows")


def hollow_storage(size_bytes: int) -> torch.UntypedStorage:
    return storage_at(_void().data_ptr() + next(_serial) % _ADDRESSES * _ALIGNMENT, size_bytes)


def is_hollow(tensor: torch.Tensor) -> bool:
    """Say whether a tensor has no values."""
    return tensor.is_meta or 0 <= tensor.untyped_storage().data_ptr() - _void().data_ptr() < _ADDRESSES * _ALIGNMENT
