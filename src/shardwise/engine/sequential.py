"""A user's own `nn.Sequential` as a pipeline, one run of layers on each rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.engine.allocation import Inventory
from shardwise.engine.engine import Engine, ShardedModel
from shardwise.engine.initial_weights import copy_from_first_rank, from_tensors
from shardwise.engine.micro_batches import PairBatcher
from shardwise.engine.optimizers import MakeOptimizer, optimizer_maker
from shardwise.parallel.mesh import Axis, Mesh
from shardwise.parallel.param_shard import ParamShard
from shardwise.parallel.pipeline.stage import MicroBatch, Stage
from shardwise.search.layouts.partition import balance
from shardwise.spec.engine import Pipelining, Tuning
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload

__all__ = ["Pipelining", "pipeline_sequential"]

LossFunction = Callable[..., Tensor]


def pipeline_sequential(
    model: nn.Sequential,
    loss: LossFunction,
    how: Pipelining,
    tuning: Tuning,
    device: torch.device,
    make_optimizer: MakeOptimizer | None = None,
) -> Engine:
    """Collective. This rank's layers move to `device` and train in place. The others are left as they are."""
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
    stages[-1].finish_with(loss, fused=how.loss_in_last)
    ties = inventory.ties([*stages], mesh)
    own: dict[int, Stage] = {index: stages[index] for index in range(mesh.pp.index, len(stages), ranks)}
    held = nn.ModuleList(own.values())
    names = {key: inventory.name_of(tensor) or key for key, tensor in held.state_dict(keep_vars=True).items()}
    exact = {name: inventory.tensors[name].detach() for name in names.values()}
    held.to(device)
    for parameter in held.parameters() if how.precision != "fp32" else ():  # buffers keep their type
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(getattr(torch, workload.weight_dtype))
    tensors = {names[key]: tensor for key, tensor in held.state_dict(keep_vars=True).items()}
    shards = [ParamShard(name=name, shape=t.shape, held=t, tie=ties.get(name, Axis())) for name, t in tensors.items()]
    parts = ShardedModel(
        model=held,
        stages=own,
        shards=shards,
        cut=PairBatcher(count=how.micro_batches or len(stages)),
        mesh=mesh,
        layout=layout,
        precision=how.precision,
        aliases=inventory.aliases,
    )
    make = make_optimizer or optimizer_maker(how.optimizer, workload.optimizer_impl, tuning)
    return Engine(parts, tuning, make, from_tensors(exact))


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


class _LayerStage(Stage):
    def __init__(self, layers: Sequence[nn.Module], workload: Workload, device: torch.device) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self._workload, self._device = workload, device
        self._loss: tuple[LossFunction, bool] | None = (
            None  # in a tuple, or a loss that is a module would join the stage
        )

    def finish_with(self, loss: LossFunction, *, fused: bool) -> None:
        if isinstance(loss, nn.Module):
            loss.to(self._device)
        self._loss = loss, fused

    def forward(self, received: Tensor | None, micro_batch: MicroBatch) -> Tensor:
        workload, device = self._workload, self._device
        value: Any = self._placed(micro_batch.inputs) if received is None else received
        if received is not None and getattr(self.layers[0], "inplace", False):
            value = value.clone()
        loss, fused = self._loss or (None, False)
        layers = list(self.layers)
        with torch.autocast(device.type, getattr(torch, workload.compute_dtype), enabled=workload.autocast):
            for layer in layers[:-1] if fused else layers:
                value = layer(value)
            if loss is None:
                if not isinstance(value, Tensor):
                    raise InputError(
                        f"{type(layers[-1]).__name__} ends a stage, and returns a {type(value).__name__}",
                        "only one tensor can pass between stages: give another balance",
                    )
                return value
            targets = self._placed(micro_batch.targets)
            mean = loss(layers[-1], value, targets) if fused else loss(value, targets)
        if mean.ndim:
            raise InputError(f"the loss has the shape {tuple(mean.shape)}", "return the micro-batch's mean")
        return mean.float() * micro_batch.weight

    def _placed(self, tensor: Tensor) -> Tensor:
        is_narrow = tensor.is_floating_point() and self._workload.weight_dtype != "float32"
        return tensor.to(self._device, getattr(torch, self._workload.weight_dtype) if is_narrow else tensor.dtype)
