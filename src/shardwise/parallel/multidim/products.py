"""Multiplies matrices over a grid of ranks, working on each rank's local blocks.

Inputs are (rows, in), weights (out, in) and outputs (rows, out). Backward fetches other ranks' blocks again, so that
nothing but a rank's own blocks is kept between the passes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise.parallel import torch_private

CollectiveKind = Literal["broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce"]


class Collective(NamedTuple):
    kind: CollectiveKind
    size_bytes: int  # of the whole tensor
    ranks: int


class GridAxis:
    """A grid axis runs collectives along one dimension of a mesh, and appends them to `log` when that is a list."""

    def __init__(self, mesh: DeviceMesh, dim: int) -> None:
        self._mesh, self._dim = mesh, dim  # not the group itself, which would stop a layer from being copied
        self.size = mesh.size(dim)
        self.index = mesh.get_local_rank(dim)
        self.log: list[Collective] | None = None

    def broadcast(self, mine: Tensor, spare: Tensor, root: int) -> Tensor:
        """Return the root's `mine`. Other ranks receive it in `spare`."""
        block = mine if root == self.index else spare
        dist.broadcast(block, group=self._group("broadcast", block), group_src=root)
        return block

    def reduce(self, part: Tensor, root: int) -> None:
        dist.reduce(part, group=self._group("reduce", part), group_dst=root)

    def all_reduce(self, part: Tensor) -> Tensor:
        dist.all_reduce(part, group=self._group("all_reduce", part))
        return part

    def all_gather(self, block: Tensor) -> Tensor:
        whole = block.new_empty(self.size * block.shape[0], *block.shape[1:])
        torch_private.all_gather(whole, block, group=self._group("all_gather", whole))
        return whole

    def reduce_scatter(self, part: Tensor) -> Tensor:
        block = part.new_empty(part.shape[0] // self.size, *part.shape[1:])
        torch_private.reduce_scatter(block, part, group=self._group("reduce_scatter", part))
        return block

    def _group(self, kind: CollectiveKind, whole: Tensor) -> dist.ProcessGroup:
        if self.log is not None:
            self.log.append(Collective(kind, whole.nbytes, self.size))
        return self._mesh.get_group(self._dim)


def _release(*buffers: Tensor) -> None:
    """Free the buffers now. gloo's thread holds on to a finished collective's tensors until it is next scheduled."""
    for buffer in buffers:
        buffer.untyped_storage().resize_(0)


class Product(ABC):
    @abstractmethod
    def output(self, inputs: Tensor, weight: Tensor) -> Tensor: ...

    @contextmanager
    def shared(self, gradient: Tensor) -> Iterator[Tensor]:
        """Yield the output's gradient in the form that `input_gradient` and `weight_gradient` both take."""
        yield gradient

    @abstractmethod
    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def weight_gradient(self, gradient: Tensor, inputs: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Summa(Product):
    """SUMMA (van de Geijn and Watts, 1997) broadcasts and multiplies block t of the input and the weight in round t.

    Rank (i, j) holds rows i and features j of the activations, and inputs i and outputs j of the weight.
    """

    rows: GridAxis
    columns: GridAxis
    depth: GridAxis | None = None  # copies of the grid that share the weight and divide the rows

    def output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        total = inputs.new_empty(inputs.shape[0], weight.shape[0])
        spare_inputs, spare_weight = torch.empty_like(inputs), torch.empty_like(weight)
        for turn in range(self.rows.size):
            left = self.columns.broadcast(inputs, spare_inputs, turn)
            right = self.rows.broadcast(weight, spare_weight, turn)
            total.addmm_(left, right.t(), beta=min(turn, 1))
        _release(spare_inputs, spare_weight)
        return total

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        mine = gradient.new_empty(gradient.shape[0], weight.shape[1])
        others, spare = torch.empty_like(mine), torch.empty_like(weight)
        for turn in range(self.rows.size):
            part = mine if turn == self.columns.index else others
            torch.mm(gradient, self.rows.broadcast(weight, spare, turn), out=part)
            self.columns.reduce(part, turn)
        _release(others, spare)
        return mine

    def weight_gradient(self, gradient: Tensor, inputs: Tensor) -> Tensor:
        mine = gradient.new_empty(gradient.shape[1], inputs.shape[1])
        others, spare = torch.empty_like(mine), torch.empty_like(inputs)
        for turn in range(self.rows.size):
            part = mine if turn == self.rows.index else others
            torch.mm(gradient.t(), self.columns.broadcast(inputs, spare, turn), out=part)
            self.rows.reduce(part, turn)
        _release(others, spare)
        return self.depth.all_reduce(mine) if self.depth else mine


@dataclass(frozen=True)
class Cube(Product):
    """A cube multiplies by the 3D algorithm of Agarwal and others (1995).

    It all-gathers the input along one axis and the weight along another, and reduce-scatters along the third. The
    gathered rows need not be neighbours in the batch: each is multiplied alone, and the scatter deals them out in the
    order in which they came.
    """

    inputs: GridAxis
    weights: GridAxis
    outputs: GridAxis

    def output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        left, right = self.inputs.all_gather(inputs), self.weights.all_gather(weight)
        return _scattered(left @ right.t(), self.outputs, spent=(left, right))

    @contextmanager
    def shared(self, gradient: Tensor) -> Iterator[Tensor]:
        yield (whole := self.outputs.all_gather(gradient))
        _release(whole)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        right = self.weights.all_gather(weight)
        return _scattered(gradient @ right, self.inputs, spent=(right,))

    def weight_gradient(self, gradient: Tensor, inputs: Tensor) -> Tensor:
        right = self.inputs.all_gather(inputs)
        return _scattered(gradient.t() @ right, self.weights, spent=(right,))


def _scattered(part: Tensor, axis: GridAxis, spent: tuple[Tensor, ...]) -> Tensor:
    _release(*spent)
    block = axis.reduce_scatter(part)
    _release(part)
    return block
