"""Runs a user's own `nn.Sequential` as a pipeline, with consecutive layers in each stage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.engine.allocation import Inventory
from shardwise.engine.engine import Engine, ShardedModel
from shardwise.engine.initial_weights import copy_from_first_rank, from_tensors
from shardwise.engine.micro_batches import MicroBatches, PairBatcher
from shardwise.engine.objective import Objective
from shardwise.engine.optimizers import MakeOptimizer, optimizer_maker
from shardwise.parallel.communicators import warm_up
from shardwise.parallel.mesh import Axis, Mesh
from shardwise.parallel.param_shard import ParamShard
from shardwise.parallel.pipeline.stage import MicroBatch, Stage
from shardwise.search.layouts.partition import balance
from shardwise.spec.engine import Pipelining, Tuning
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload

LossFunction = Callable[..., Tensor]
_Place = Callable[[Tensor], Tensor]


def pipeline_sequential(
    model: nn.Sequential,
    loss: LossFunction,
    how: Pipelining,
    tuning: Tuning,
    device: torch.device,
    make_optimizer: MakeOptimizer | None = None,
) -> Engine:
    """Build this rank's engine; every rank must call it. Its layers move to `device` and train in place."""
    if not isinstance(model, nn.Sequential):
        raise InputError(f"a pipeline needs an nn.Sequential, not a {type(model).__name__}")
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    sizes = _stage_sizes(model, how, ranks)
    layout = Layout(pp=ranks, schedule=how.schedule, virtual_stages=len(sizes) // ranks, stages=sizes)
    mesh = Mesh(layout, device)
    workload = Workload(task="train", seq=1, precision=how.precision, optimizer=how.optimizer)
    copy_from_first_rank(model, device)

    inventory, layers = Inventory(model), list(model)
    stages = [_LayerStage(layers[run.start : run.stop], workload, device) for run in layout.stage_blocks(len(layers))]
    if isinstance(loss, nn.Module):
        loss.to(device)
    place = partial(_placed, workload=workload, device=device)
    holds_last = mesh.pp.index == ranks - 1  # no other rank may keep that layer alive
    last_layer = layers[-1] if how.loss_in_last and holds_last else None
    objective = _PairLoss(loss, last_layer, how.micro_batches or len(stages), place)
    stages[-1].finish_with(objective, calls_last_layer=how.loss_in_last)
    ties = inventory.ties([*stages], mesh)
    warm_up(mesh, inventory.trained(ties))
    own: dict[int, Stage] = {index: stages[index] for index in range(mesh.pp.index, len(stages), ranks)}
    held = nn.ModuleList(own.values())
    names = {key: inventory.name_of(tensor) or key for key, tensor in held.state_dict(keep_vars=True).items()}
    exact = {name: inventory.tensors[name].detach() for name in names.values()}
    held.to(device)
    for parameter in held.parameters():  # buffers keep their type
        if how.precision != "fp32" and parameter.is_floating_point():
            parameter.data = parameter.data.to(getattr(torch, workload.weight_dtype))
    tensors = {names[key]: tensor for key, tensor in held.state_dict(keep_vars=True).items()}
    shards = [ParamShard(name=name, shape=t.shape, held=t, tie=ties.get(name, Axis())) for name, t in tensors.items()]
    parts = ShardedModel(
        model=held,
        stages=own,
        segments=[[shards]],
        mesh=mesh,
        layout=layout,
        precision=how.precision,
        aliases=inventory.aliases,
    )
    make = make_optimizer or optimizer_maker(how.optimizer, workload.optimizer_impl, tuning)
    return Engine(parts, objective, tuning, make, from_tensors(exact))


def _stage_sizes(model: nn.Sequential, how: Pipelining, ranks: int) -> tuple[int, ...]:
    sizes = tuple(how.balance or ())
    if not sizes:
        if len(model) < ranks:
            raise InputError(f"{len(model)} layers cannot fill {ranks} ranks", f"use at most {len(model)} ranks")
        costs = [1 + sum(parameter.numel() for parameter in layer.parameters()) for layer in model]
        sizes = tuple(len(run) for run in balance(costs, ranks))
    if sum(sizes) != len(model):
        raise InputError(f"the balance {sizes} covers {sum(sizes)} layers, and the model has {len(model)}")
    several = how.schedule == "interleaved" and ranks > 1 and len(sizes) % ranks == 0
    if len(sizes) != ranks and not several:
        raise InputError(
            f"the balance {sizes} has {len(sizes)} stages, and there are {ranks} ranks",
            "give one stage to each rank, or the same number to each with the interleaved schedule",
        )
    return sizes


class _PairLoss(Objective):
    """This objective is the user's own loss on (inputs, targets)."""

    def __init__(self, loss: LossFunction, last_layer: nn.Module | None, count: int, place: _Place) -> None:
        """With a `last_layer`, the loss is given that layer and its input, so that it can fuse the two."""
        self._loss, self._last_layer, self._batcher, self._place = loss, last_layer, PairBatcher(count=count), place

    def micro_batches(self, batch: Any) -> MicroBatches:
        return self._batcher(batch)

    def loss(self, model: Callable[..., Any], micro_batch: MicroBatch) -> Tensor:
        value, targets = model(), self._place(micro_batch.targets)
        mean = self._loss(value, targets) if self._last_layer is None else self._loss(self._last_layer, value, targets)
        if mean.ndim:
            raise InputError(f"the loss has the shape {tuple(mean.shape)}", "return the micro-batch's mean")
        return mean.float() * micro_batch.weight


class _LayerStage(Stage):
    """This stage is a run of an `nn.Sequential`'s layers."""

    def __init__(self, layers: Sequence[nn.Module], workload: Workload, device: torch.device) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self._called = list(layers)
        self._workload, self._device = workload, device
        self._objective: Objective | None = None

    def finish_with(self, objective: Objective, *, calls_last_layer: bool) -> None:
        self._objective = objective
        if calls_last_layer:
            self._called.pop()

    def forward(self, received: Tensor | None, micro_batch: MicroBatch) -> Tensor:
        workload = self._workload
        with torch.autocast(self._device.type, getattr(torch, workload.compute_dtype), enabled=workload.autocast):
            if self._objective:
                return self._objective.loss(partial(self._output, received, micro_batch), micro_batch)
            output = self._output(received, micro_batch)
        if not isinstance(output, Tensor):
            raise InputError(
                f"{type(self.layers[-1]).__name__} ends a stage, and returns a {type(output).__name__}",
                "only one tensor can pass between stages: give another balance",
            )
        return output

    def _output(self, received: Tensor | None, micro_batch: MicroBatch) -> Any:
        value = _placed(micro_batch.inputs, self._workload, self._device) if received is None else received
        if received is not None and getattr(self.layers[0], "inplace", False):
            value = value.clone()
        for layer in self._called:
            value = layer(value)
        return value


def _placed(tensor: Tensor, workload: Workload, device: torch.device) -> Tensor:
    is_narrow = tensor.is_floating_point() and workload.weight_dtype != "float32"
    return tensor.to(device, getattr(torch, workload.weight_dtype) if is_narrow else tensor.dtype)
