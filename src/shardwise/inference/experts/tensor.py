"""Defines the tensor that stands in for a stack of experts, and brings in only those that an operation touches.

transformers' own code runs unchanged around it, with the same products on the same rows, so the logits are the same.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from shardwise.inference.experts.caches import GpuExpertCache, RamExpertCache, Visitor
from shardwise.inference.experts.slots import Picks
from shardwise.inference.experts.stack import ExpertStack
from shardwise.inference.offload.lazy_tensor import OffloadedTensor
from shardwise.modeling import compat


class CachedStack(NamedTuple):
    stack: ExpertStack
    cache: RamExpertCache | GpuExpertCache


class ExpertsTensor(OffloadedTensor):
    """Any operation that is not known here reads the whole stack, as for every offloaded tensor."""

    _stacks: Sequence[CachedStack]
    _lock: threading.RLock
    _transposed: bool

    @classmethod
    def of(
        cls, stacks: Sequence[CachedStack], lock: threading.RLock, device: torch.device, like: torch.Tensor | None
    ) -> "ExpertsTensor":
        """Stand in for the first of `stacks`. The same experts of the others will be asked for next."""
        made = cls(stacks[0].stack.weight, device, like=like)
        made._stacks, made._lock, made._transposed = stacks, lock, False
        return made

    def load(self) -> torch.Tensor:
        return self._dressed(self._stacks[0].stack.weight.load(self.device))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if handler := _HANDLERS.get(func):
            with torch.no_grad():
                if (result := handler(func, *args, **(kwargs or {}))) is not None:
                    return result
        return super().__torch_function__(func, types, args, kwargs)

    def changed(self, dtype: torch.dtype, *, transpose: bool = False) -> "ExpertsTensor":
        """Return this in another dtype, or with each matrix transposed, still without reading anything."""
        count, rows, columns = self.shape
        shape = (count, columns, rows) if transpose else (count, rows, columns)
        made = ExpertsTensor(self.weight._replace(shape=shape, dtype=dtype), self.device)
        made._stacks, made._lock, made._transposed = self._stacks, self._lock, self._transposed != transpose
        return made

    def visit(self, picks: Picks, visitor: Visitor) -> None:
        with self._lock:
            for stack, cache in self._stacks:
                cache.prefetch(stack, picks)
            stack, cache = self._stacks[0]
            cache.visit(stack, picks, lambda expert, matrix: visitor(expert, self._dressed(matrix)))

    def _dressed(self, matrices: torch.Tensor) -> torch.Tensor:
        matrices = matrices.to(self.weight.dtype)
        return matrices.mT if self._transposed else matrices


def _transpose(func: Any, stack: Any, *dims: Any, **others: Any) -> torch.Tensor | None:
    return stack.changed(stack.dtype, transpose=True) if set(dims) in ({-1, -2}, {1, 2}) else None


def _cast(func: Any, stack: Any, dtype: Any = None, *more: Any, **others: Any) -> torch.Tensor | None:
    is_plain = isinstance(stack, ExpertsTensor) and isinstance(dtype, torch.dtype) and not more and not others
    return stack.changed(dtype) if is_plain and stack.dtype == stack._stacks[0].stack.weight.dtype != dtype else None


def _grouped_product(func: Any, rows: Any, stack: Any, offs: Any = None, **others: Any) -> torch.Tensor | None:
    """Multiply rows that are sorted by expert, with the kernel that was asked for, one group at a time."""
    if not isinstance(stack, ExpertsTensor) or offs is None or any(value is not None for value in others.values()):
        return None
    spans = list(pairwise([0, *offs.tolist()]))
    out = rows.new_empty((len(rows), stack.weight.shape[2]))
    # On a CPU torch's kernel only loops over plain products, which cost less when called directly.
    loops = rows.is_cpu and func is compat.grouped_products()[0]

    def multiply(expert: int, matrix: torch.Tensor) -> None:
        start, stop = spans[expert]
        if loops:
            torch.mm(rows[start:stop], matrix, out=out[start:stop])
        else:
            out[start:stop] = func(rows[start:stop], matrix[None], offs=offs[expert : expert + 1] - start)

    stack.visit({expert: stop - start for expert, (start, stop) in enumerate(spans) if stop > start}, multiply)
    return out  # type: ignore[no-any-return]


def _batched_product(func: Any, rows: Any, stack: Any, **others: Any) -> torch.Tensor | None:
    """Multiply as Llama 4 does, which hands every expert every token, as zeros where it was not picked."""
    if not isinstance(stack, ExpertsTensor) or others:
        return None
    out = rows.new_zeros((*rows.shape[:2], stack.shape[2]))

    def multiply(expert: int, matrix: torch.Tensor) -> None:
        # A batch of one goes to another kernel, which rounds otherwise. Twice is still less work than all experts.
        out[expert] = func(rows[expert].expand(2, -1, -1), matrix.expand(2, -1, -1))[0]

    stack.visit({expert: n for expert, n in enumerate(rows.any(-1).sum(-1).tolist()) if n}, multiply)
    return out  # type: ignore[no-any-return]


def _gather(func: Any, stack: Any, index: Any) -> torch.Tensor | None:
    """Copy out the experts that `index` names, as `batched_mm` and the eager loop do."""
    index = torch.tensor(index) if type(index) is int else index
    if type(index) is not torch.Tensor or index.dtype not in (torch.int32, torch.int64):
        return None
    named, count = index.flatten().tolist(), stack.shape[0]
    if strange := [expert for expert in named if not -count <= expert < count]:
        raise IndexError(f"index {strange[0]} is out of bounds for {count} experts")
    named = [expert % count for expert in named]
    out = torch.empty((len(named), *stack.shape[1:]), dtype=stack.dtype, device=stack.device)

    def copy(expert: int, matrix: torch.Tensor) -> None:
        for row in (row for row, each in enumerate(named) if each == expert):
            out[row] = matrix

    stack.visit(Counter(named), copy)
    return out.view(*index.shape, *out.shape[1:])


# Each returns None for a use that it does not know.
_HANDLERS: dict[Any, Callable[..., torch.Tensor | None]] = {
    torch.Tensor.transpose: _transpose,
    torch.Tensor.to: _cast,
    torch.Tensor.__getitem__: _gather,
    torch.bmm: _batched_product,
    **dict.fromkeys(compat.grouped_products(), _grouped_product),
}
