"""Builds the benchmark's MLP, whole and split by each mode."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from shardwise.bench.tp.grids import EXPANSION, Grid
from shardwise.parallel.multidim.layers import FEATURES, IN, OUT, GridLinear, GridSplit, Linear2D, Linear2p5D, Linear3D
from shardwise.parallel.multidim.products import GridAxis, Product
from shardwise.spec.commands.bench import TpBenchmark


@dataclass(frozen=True)
class _Megatron(Product):
    """A Megatron product multiplies locally, as in column- and row-parallel linear layers.

    Sharded inputs leave partial outputs to all-reduce, and sharded outputs leave partial input gradients.
    """

    axis: GridAxis
    divides: int

    def output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        part = inputs @ weight.t()
        return self.axis.all_reduce(part) if self.divides == IN else part

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        part = gradient @ weight
        return self.axis.all_reduce(part) if self.divides == OUT else part

    def weight_gradient(self, gradient: Tensor, inputs: Tensor) -> Tensor:
        return gradient.t() @ inputs


class _Linear1D(GridLinear):
    """This layer runs Megatron-LM's split as a grid layer, so that all modes pay the same overhead."""

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh, divides: int) -> None:
        inputs, outputs = (FEATURES, None) if divides == IN else (None, FEATURES)
        super().__init__(linear, mesh, GridSplit((inputs,), (divides,), (outputs,)))
        self.product = _Megatron(self.axes[0], divides)


@dataclass
class Case:
    """A case holds a model with one step's tensors. `upstream` is the gradient that arrives at its output."""

    model: nn.Sequential
    inputs: Tensor
    upstream: Tensor
    replicas: GridAxis | None = None

    def forward(self) -> Tensor:
        output: Tensor = self.model(self.inputs)
        return output

    def backward(self, output: Tensor) -> None:
        output.backward(self.upstream)
        if self.replicas:
            for parameter in self.model.parameters():
                self.replicas.all_reduce(local(parameter.grad))

    def clear(self) -> None:
        self.model.zero_grad()
        self.inputs.grad = None

    def results(self) -> list[Tensor]:
        """Run one step, and return the output, the input's gradient, then each parameter's gradient."""
        output = self.forward()
        self.backward(output)
        found: list[Any] = [output.detach(), self.inputs.grad, *(each.grad for each in self.model.parameters())]
        self.clear()
        return found

    def axes(self) -> list[GridAxis]:
        inner = [axis for layer in self.model if isinstance(layer, GridLinear) for axis in layer.axes]
        return [*inner, self.replicas] if self.replicas else inner

    def own_rows(self, whole: Tensor) -> Tensor:
        """Return this replica's part of a batch."""
        return whole.chunk(self.replicas.size)[self.replicas.index] if self.replicas else whole


def whole_case(benchmark: TpBenchmark) -> Case:
    """Build the unsplit MLP and its tensors on the CPU, the same on every rank."""
    hidden, shape = benchmark.hidden, (benchmark.batch, benchmark.seq, benchmark.hidden)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(hidden, EXPANSION * hidden), nn.GELU(), nn.Linear(EXPANSION * hidden, hidden))
    return Case(model, torch.randn(shape, requires_grad=True), torch.randn(shape))


def moved(case: Case, device: torch.device, dtype: torch.dtype) -> Case:
    inputs, upstream = (tensor.detach().to(device, dtype, copy=True) for tensor in (case.inputs, case.upstream))
    return Case(deepcopy(case.model).to(device, dtype), inputs.requires_grad_(), upstream)


def split_case(whole: Case, grid: Grid, device: torch.device) -> Case:
    if grid.ranks == 1:
        return moved(whole, device, torch.float32)
    replicas = None
    if grid.replicas > 1:
        world = init_device_mesh(device.type, (grid.replicas, *grid.shape), mesh_dim_names=("data", "row", "column"))
        mesh, replicas = world["row", "column"], GridAxis(world, 0)
    else:
        mesh = init_device_mesh(device.type, grid.shape)
    up, down = _layers(whole.model, grid.mode, mesh)
    case = Case(nn.Sequential(up, nn.GELU(), down), whole.inputs, whole.upstream, replicas)
    case.inputs = part_of(case.own_rows(whole.inputs), mesh, up.input_placements(3)).requires_grad_()
    case.upstream = part_of(case.own_rows(whole.upstream), mesh, down.output_placements(3))
    return case


def _layers(model: Any, mode: str, mesh: DeviceMesh) -> tuple[GridLinear, GridLinear]:
    up, _, down = model
    if mode == "1d":
        return _Linear1D(up, mesh, OUT), _Linear1D(down, mesh, IN)
    if mode == "3d":
        return Linear3D(up, mesh), Linear3D(down, mesh, flipped=True)
    layer = Linear2D if mode == "2d" else Linear2p5D
    return layer(up, mesh), layer(down, mesh)


def part_of(whole: Tensor, mesh: DeviceMesh, placements: Any) -> DTensor:
    """Copy this rank's shard of a tensor that every rank has into memory of its own."""
    part = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).to_local()
    return DTensor.from_local(part.clone(memory_format=torch.contiguous_format), mesh, placements)


def local(tensor: Any) -> Tensor:
    block: Tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return block
