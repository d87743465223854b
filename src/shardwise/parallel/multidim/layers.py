"""Splits linear layers over a 2D, 2.5D or 3D grid of ranks, with weights and activations sharded at rest."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from shardwise.parallel.multidim.products import Cube, GridAxis, Product, Summa
from shardwise.spec.errors import InputError

# For each dimension of the mesh, the dimension of a tensor that it divides, or None.
SplitDims = tuple[int | None, ...]
BATCH, FEATURES = 0, -1  # of activations
OUT, IN = 0, 1  # of weights


class GridSplit(NamedTuple):
    inputs: SplitDims
    weight: SplitDims
    outputs: SplitDims


def _placements(cuts: SplitDims, dimensions: int) -> tuple[Placement, ...]:
    return tuple(Replicate() if cut is None else Shard(cut % dimensions) for cut in cuts)


class _GridMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: "GridLinear") -> Tensor:
        inputs, weight = inputs.contiguous(), weight.contiguous()
        ctx.layer = layer
        ctx.save_for_backward(inputs, weight)
        output = layer.product.output(inputs.flatten(0, -2), weight)
        if bias is not None:
            output += bias
        return output.view(-1, *inputs.shape[1:-1], output.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        layer: GridLinear = ctx.layer
        gradient = gradient.contiguous().flatten(0, -2)
        of_inputs = of_weight = of_bias = None
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0)
            for axis, cut in zip(layer.axes, layer.split.outputs, strict=True):
                if cut == BATCH:
                    axis.all_reduce(of_bias)
        with layer.product.shared(gradient) as shared:
            if ctx.needs_input_grad[0]:
                of_inputs = layer.product.input_gradient(shared, weight).view_as(inputs)
            if ctx.needs_input_grad[1]:
                of_weight = layer.product.weight_gradient(shared, inputs.flatten(0, -2))
        return of_inputs, of_weight, of_bias, None


class GridLinear(nn.Module):
    """A grid layer keeps `weight` and `bias` as DTensors in `nn.Linear`'s shapes, so any split loads its checkpoint."""

    product: Product

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh, split: GridSplit) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.mesh, self.split = mesh, split
        self.axes = [GridAxis(mesh, dim) for dim in range(mesh.ndim)]
        self._require_even("out_features", self.out_features, split.weight, OUT)
        self._require_even("in_features", self.in_features, split.weight, IN)
        bias_cuts = tuple(OUT if cut == FEATURES else None for cut in split.outputs)
        self.weight = self._sharded(linear.weight, split.weight)
        self.bias = None if linear.bias is None else self._sharded(linear.bias, bias_cuts)

    def input_placements(self, dimensions: int) -> tuple[Placement, ...]:
        """Return the placements in which the layer takes an input of so many dimensions without redistributing it."""
        return _placements(self.split.inputs, dimensions)

    def output_placements(self, dimensions: int) -> tuple[Placement, ...]:
        return _placements(self.split.outputs, dimensions)

    def forward(self, inputs: Tensor) -> DTensor:
        """Apply the layer to (batch, ..., in_features): a DTensor, or a plain tensor that is the same on every rank."""
        if inputs.ndim < 2 or inputs.shape[-1] != self.in_features:
            raise InputError(
                f"{type(self).__name__} got an input of shape {tuple(inputs.shape)}",
                f"give it (batch, ..., {self.in_features})",
            )
        self._require_even("the batch", inputs.shape[0], self.split.inputs, BATCH)
        if not isinstance(inputs, DTensor):
            inputs = DTensor.from_local(inputs, self.mesh, [Replicate()] * self.mesh.ndim)
        wanted = self.input_placements(inputs.ndim)
        if inputs.placements != wanted or inputs.device_mesh != self.mesh:
            inputs = inputs.redistribute(self.mesh, wanted)
        blocks = [_local(tensor) for tensor in (inputs, self.weight, self.bias)]
        output = _GridMatmul.apply(*blocks, self)  # type: ignore[no-untyped-call]
        return DTensor.from_local(output, self.mesh, self.output_placements(inputs.ndim))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, grid={_shape_text(self.mesh.shape)}"

    def _sharded(self, parameter: Tensor, cuts: SplitDims) -> nn.Parameter:
        # The first rank's values win. A copy, as they are broadcast in place and the caller's layer must stay as it is.
        whole = parameter.detach().clone()
        shard = distribute_tensor(whole, self.mesh, _placements(cuts, whole.ndim))
        return nn.Parameter(shard, requires_grad=parameter.requires_grad)

    def _require_even(self, what: str, size: int, cuts: SplitDims, dim: int) -> None:
        parts = prod(axis.size for axis, cut in zip(self.axes, cuts, strict=True) if cut == dim)
        if size % parts:
            raise InputError(
                f"{type(self).__name__} on a {_shape_text(self.mesh.shape)} grid divides {what} by {parts}, "
                f"and it is {size}",
                f"use a multiple of {parts}, such as {size + -size % parts}",
            )


def _local(tensor: Any) -> Tensor | None:
    if tensor is None:
        return None
    block: Tensor = tensor.to_local()
    kind = block.device.type
    # The products write into buffers, which autocast leaves alone.
    autocast = torch.is_autocast_enabled(kind) and block.dtype != torch.float64
    return block.to(torch.get_autocast_dtype(kind)) if autocast else block


def _shape_text(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))


def _require_grid(name: str, mesh: DeviceMesh, pattern: tuple[str, ...], example: tuple[int, ...]) -> None:
    sides = {size for size, letter in zip(mesh.shape, pattern, strict=False) if letter == "q"}
    if mesh.ndim != len(pattern) or len(sides) != 1:
        raise InputError(
            f"{name} needs a mesh of shape ({', '.join(pattern)}), not {tuple(mesh.shape)}",
            f"make one like init_device_mesh({mesh.device_type!r}, {example})",
        )


class Linear2D(GridLinear):
    """This layer runs `linear` on a (q, q) mesh, by SUMMA. Rows of the grid divide the batch and columns the features.

    The output lies as the input does, so layers chain directly.
    """

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh) -> None:
        _require_grid("Linear2D", mesh, ("q", "q"), (2, 2))
        super().__init__(linear, mesh, GridSplit((BATCH, FEATURES), (IN, OUT), (BATCH, FEATURES)))
        self.product = Summa(*self.axes)


class Linear2p5D(GridLinear):
    """This layer runs `linear` on a (depth, q, q) mesh, by SUMMA on each of `depth` 2D grids.

    The grids divide the batch, and sum their weights' gradients.
    """

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh) -> None:
        _require_grid("Linear2p5D", mesh, ("depth", "q", "q"), (2, 2, 2))
        activations = (BATCH, BATCH, FEATURES)
        super().__init__(linear, mesh, GridSplit(activations, (None, IN, OUT), activations))
        depth, rows, columns = self.axes
        self.product = Summa(rows, columns, depth)


class Linear3D(GridLinear):
    """This layer runs `linear` on a (q, q, q) mesh. Each rank holds 1/q³ of the weight and of the activations.

    The first two axes swap roles from input to output. Give every second layer `flipped=True`, and it takes the
    previous one's output as it lies.
    """

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh, *, flipped: bool = False) -> None:
        _require_grid("Linear3D", mesh, ("q", "q", "q"), (2, 2, 2))
        straight, crossed = (BATCH, FEATURES, BATCH), (FEATURES, BATCH, BATCH)
        split = (
            GridSplit(crossed, (IN, OUT, OUT), straight) if flipped else GridSplit(straight, (OUT, IN, OUT), crossed)
        )
        super().__init__(linear, mesh, split)
        first, second, weights = self.axes
        self.product = Cube(second, weights, first) if flipped else Cube(first, weights, second)
