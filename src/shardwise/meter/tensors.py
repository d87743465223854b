"""Finds the tensors that an object keeps alive."""

import gc
import logging
import types
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shardwise.meter.allocator import bucket_bytes

# These lead to the whole interpreter, not to what the object owns.
_DEAD_ENDS = (type, types.ModuleType, types.FrameType, logging.Logger, str, bytes, int, float)


def _reachable(roots: tuple[object, ...]) -> Iterator[object]:
    seen: dict[int, object] = {}  # holds each object, as an id is reused once its object dies
    pending = list(roots)
    while pending:
        item = pending.pop()
        kind = type(item)  # not isinstance: proxies compute `__class__`
        if id(item) in seen or issubclass(kind, _DEAD_ENDS):
            continue
        seen[id(item)] = item
        yield item
        if issubclass(kind, types.FunctionType):
            pending.extend(item.__closure__ or ())  # type: ignore[attr-defined]
            continue
        pending.extend(gc.get_referents(item))
        if issubclass(kind, torch.Tensor) and item.is_leaf:  # type: ignore[attr-defined]
            pending.append(item.grad)  # type: ignore[attr-defined]


def local_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the plain tensors that hold a tensor's data: a DTensor's shard, a sparse tensor's parts, or itself."""
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from local_tensors(inner)
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout == torch.strided and not _is_wrapper(tensor):
        yield tensor


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Say whether this is a wrapper subclass, which has no data of its own: any that it holds is in its attributes."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def held_tensors(*roots: object) -> Iterator[torch.Tensor]:
    """Yield the plain tensors that are reachable from `roots`, gradients included."""
    for item in _reachable(roots):
        if issubclass(type(item), torch.Tensor):
            yield from local_tensors(item)  # type: ignore[arg-type]


def _on(tensor: torch.Tensor, device: torch.device | None) -> bool:
    if device is None:
        return not tensor.is_meta
    return tensor.device.type == device.type and device.index in (None, tensor.device.index or 0)


def held_blocks(*roots: object, device: torch.device | None = None) -> tuple[dict[int, int], int]:
    """Return the size of each storage reachable from `roots`, by address, and the bytes held at no known address."""
    blocks: dict[int, int] = {}
    hidden_bytes = 0
    for item in _reachable(roots):
        if issubclass(type(item), torch.Tensor):
            for tensor in local_tensors(item):  # type: ignore[arg-type]
                if _on(tensor, device) and (storage := tensor.untyped_storage()).nbytes():
                    blocks[storage.data_ptr()] = max(storage.nbytes(), blocks.get(storage.data_ptr(), 0))
        elif dist.is_available() and type(item) is dist.Reducer:  # type: ignore[attr-defined]
            hidden_bytes += bucket_bytes(item)
    return blocks, hidden_bytes


def held_bytes(*roots: object, device: torch.device | str | None = None) -> int:
    """Return the bytes of the distinct storages reachable from `roots`, on one device or on all. Gradients count."""
    blocks, hidden_bytes = held_blocks(*roots, device=torch.device(device) if device else None)
    return sum(blocks.values()) + hidden_bytes
