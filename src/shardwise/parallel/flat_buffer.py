"""Lays tensors out for one collective, in which each rank of an axis owns its rows of every one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.launcher.rank import backend_of
from shardwise.parallel import torch_private
from shardwise.parallel.mesh import Axis


class FlatBuffer:
    """A flat buffer holds the first rank's rows of all its tensors, then the second's, and so on.

    One tensor is its own buffer, and several are copied. Nothing is padded: with fewer rows than ranks, as in LoRA's
    factors and fused experts, padding would be most of the traffic.
    """

    def __init__(self, tensors: Sequence[Tensor], axis: Axis) -> None:
        self._axis = axis
        self._is_even = axis.size == 1 or all(len(tensor) % axis.size == 0 for tensor in tensors)
        self._shapes = [_own_shape(tensor, axis) for tensor in tensors]
        pieces = self._pieces(tensors)
        self.data = (tensors[0] if len(tensors) == 1 else torch.cat(pieces, dim=-1)).view(-1)
        if self._is_even:
            self._sizes = [len(self.data) // axis.size] * axis.size
        else:
            count = len(tensors)
            self._sizes = [sum(map(len, pieces[at : at + count])) for at in range(0, len(pieces), count)]
        start = sum(self._sizes[: axis.index])
        self.own = self.data[start : start + self._sizes[axis.index]]

    def _pieces(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return views of the tensors that make the buffer when they are joined along their last dimension."""
        ranks = self._axis.size
        if self._is_even:
            return [tensor.view(ranks, tensor.numel() // ranks) for tensor in tensors]
        by_tensor = [tensor.view(-1).split(_owned_elements(tensor, ranks)) for tensor in tensors]
        return [piece for of_one_rank in zip(*by_tensor, strict=True) for piece in of_one_rank]

    def own_rows(self) -> list[Tensor]:
        """Return this rank's rows of each tensor, as views of the buffer."""
        parts = self.own.split([math.prod(shape) for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def copy_to(self, tensors: Sequence[Tensor]) -> None:
        """Copy the buffer back into the tensors that it was made of."""
        if len(tensors) > 1:
            pieces = self._pieces(tensors)
            joined = self.data.view(self._axis.size, -1) if self._is_even else self.data
            torch.split_with_sizes_copy(joined, [piece.shape[-1] for piece in pieces], dim=-1, out=pieces)

    def reduce_scatter(self) -> Any:
        """Sum each rank's rows on that rank, in place. Returns the work to wait for, or None if it is done."""
        group, data, own = self._axis.group, self.data, self.own
        if backend_of(data.device.type, group) == "gloo":
            # gloo's own reduce-scatter is an all-reduce, which moves twice the bytes.
            terms = data.new_empty((self._axis.size, len(own)))
            dist.all_to_all_single(terms.view(-1), data, [len(own)] * len(terms), self._sizes, group=group)
            own.copy_(terms[0])
            for term in terms[1:]:
                own.add_(term)
            return None
        if self._is_even:
            return torch_private.reduce_scatter(own, data, group=group, async_op=True)
        return dist.reduce_scatter(own, list(data.split(self._sizes)), group=group, async_op=True)

    def all_gather(self) -> None:
        """Fill in the other ranks' rows."""
        group = self._axis.group
        if self._is_even:
            torch_private.all_gather(self.data, self.own, group=group)
        elif backend_of(self.data.device.type, group) == "nccl":  # no other backend gathers unequal parts
            dist.all_gather(list(self.data.split(self._sizes)), self.own, group=group)
        else:
            for owner, part in enumerate(self.data.split(self._sizes)):
                if len(part):
                    dist.broadcast(part, group=group, group_src=owner)


def _own_shape(tensor: Tensor, axis: Axis) -> tuple[int, ...]:
    if axis.size == 1:
        return tuple(tensor.shape)
    rows = axis.part(len(tensor))
    return (rows.stop - rows.start, *tensor.shape[1:])


def _owned_elements(tensor: Tensor, ranks: int) -> list[int]:
    parts = (Axis(index, ranks).part(len(tensor)) for index in range(ranks))
    row = math.prod(tensor.shape[1:])
    return [(part.stop - part.start) * row for part in parts]
