"""Defines a tensor whose values stay in their file until an operation needs them.

A streamed weight is one of these whenever its block is not running. So the model looks ordinary from outside (devices,
dtypes, `state_dict`), and code that reaches for a weight out of turn gets the right values, never stale ones.
A write to it or to its `.data` is refused, as it would be lost. A view of it is a copy.

All of this layer's private torch APIs for tensors are here (tried on torch 2.13).
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.inference.offload.weight import SourcedWeight
from shardwise.spec.errors import InputError
from shardwise.spec.units import MiB

SLICE_BYTES = 4 * MiB  # of a matrix that is multiplied without being staged; within `cost.memory.offload`'s read window
SLICE_ROWS = 64  # slices hold a multiple of this, so that kernels tile them as they would tile the whole
_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__  # type: ignore[attr-defined]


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

    def alias(self) -> Self:
        """Return the same weight as a tensor that is no parameter, without reading it."""
        made = type(self)(self.weight, self.device)
        vars(made).update(vars(self), _is_param=False)
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.linear and not kwargs and isinstance(args[1], OffloadedTensor):
                return _linear_by_slices(*args)
            if func == _GET_DATA:
                return args[0].alias()
            if func in (torch.Tensor.numpy, torch.Tensor.tolist):  # these go round `__torch_dispatch__`
                return func(args[0].load(), *args[1:], **(kwargs or {}))
            if func in (_SET_DATA, torch.Tensor.__setitem__) and args[0] is not args[-1]:  # `to` sets it to itself
                _refuse_write(args[0])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.embedding.default and isinstance(args[0], OffloadedTensor):
            return args[0].weight.gather(args[1], args[0].device)
        for at, formal in enumerate(func._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                _refuse_write(args[at] if at < len(args) else (kwargs or {}).get(formal.name))
        args, kwargs = tree_map_only(OffloadedTensor, lambda each: each.load(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _refuse_write(targets: object) -> None:
    if any(isinstance(target, OffloadedTensor) for target in tree_leaves(targets)):
        raise InputError(
            "a streamed weight cannot be changed",
            "load the model onto devices that hold it all; to merge an adapter, give its folder to shardwise.load",
        )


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
