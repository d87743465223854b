"""Defines a tensor whose values stay in their file until an operation needs them.

A streamed weight is one of these whenever its block is not running. So the model looks ordinary from outside (devices,
dtypes, `state_dict`), and code that reaches for a weight out of turn gets the right values, never stale ones.

All of this layer's private torch APIs for tensors are here (tried on torch 2.13).
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from shardwise.inference.offload.weight import SourcedWeight
from shardwise.spec.errors import InputError
from shardwise.spec.units import MiB

SLICE_BYTES = 4 * MiB  # of a matrix that is multiplied without being staged; within `cost.memory.offload`'s read window
SLICE_ROWS = 64  # slices hold a multiple of this, so that kernels tile them as they would tile the whole


class OffloadedTensor(torch.Tensor):
    weight: SourcedWeight

    def __new__(cls, weight: SourcedWeight, device: torch.device, *, like: torch.Tensor | None = None) -> Self:
        """`like` is the parameter or buffer that this stands in for."""
        made: Self = torch.Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=weight.dtype, device=device, requires_grad=like is not None and like.requires_grad
        )
        made.weight = weight
        made._is_param = isinstance(like, torch.nn.Parameter)
        return made

    def load(self) -> torch.Tensor:
        return self.weight.load(self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.linear and not kwargs and isinstance(args[1], OffloadedTensor):
                return _linear_by_slices(*args)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.embedding.default and isinstance(args[0], OffloadedTensor):
            return args[0].weight.gather(args[1], args[0].device)
        for value, formal in zip(args, func._schema.arguments, strict=False):
            if isinstance(value, OffloadedTensor) and formal.alias_info and formal.alias_info.is_write:
                raise InputError("a streamed weight cannot be changed", "load the model onto devices that hold it all")
        args, kwargs = tree_map_only(OffloadedTensor, lambda each: each.load(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear_by_slices(inputs: torch.Tensor, matrix: OffloadedTensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    weight, rows = matrix.weight, matrix.shape[0]
    step = max(1, SLICE_BYTES * rows // weight.size_bytes // SLICE_ROWS) * SLICE_ROWS
    out = None
    for start in range(0, rows, step):
        # `matmul` picks its kernel by whether the matrix asks for gradients.
        part = weight.rows(start, start + step).load(matrix.device).requires_grad_(matrix.requires_grad)
        product = torch.nn.functional.linear(inputs, part, None if bias is None else bias[start : start + step])
        out = product.new_empty((*product.shape[:-1], rows)) if out is None else out
        out[..., start : start + step] = product
        del part
    assert out is not None
    return out
