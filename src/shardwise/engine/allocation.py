"""Turns the meta parameters of a rank's stages into its real shards, one block at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise.modeling.lora import is_adapter, stored_name
from shardwise.parallel.mesh import Axis, Mesh
from shardwise.parallel.param_shard import ParamShard
from shardwise.parallel.tp_slices import ShardDims


class Inventory:
    """An inventory lists a whole model's parameters and saved buffers by stored name; a tied one, by its first."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            name = stored_name(key)
            if (first := self._names.setdefault(id(tensor), name)) == name:
                self.tensors[name] = tensor
            else:
                self.aliases[name] = first

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def ties(self, stages: list[nn.Module], mesh: Mesh) -> dict[str, Axis]:
        """Return for each parameter tied across pipeline ranks the axis that joins them. Every rank must call it."""
        holders: dict[str, set[int]] = defaultdict(set)
        for index, stage in enumerate(stages):
            for parameter in stage.parameters():
                holders[self._names[id(parameter)]].add(index % mesh.pp.size)
        tied = {name: tuple(sorted(ranks)) for name, ranks in holders.items() if len(ranks) > 1}
        axes = {ranks: mesh.across(ranks) for ranks in sorted(set(tied.values()))}
        return {name: axes[ranks] for name, ranks in tied.items()}

    def trained(self, ties: dict[str, Axis]) -> list[Axis]:
        """Return the axes of those `ties` that have gradients to sum."""
        return [axis for name, axis in ties.items() if self.tensors[name].requires_grad]


@dataclass(frozen=True, kw_only=True)
class ShardAllocator:
    inventory: Inventory
    mesh: Mesh
    shard_dims: ShardDims
    ties: dict[str, Axis]
    dtype_of: Callable[[Tensor], torch.dtype]
    passed_over: set[str]  # weights that something else brings to the device

    def allocate(
        self, stage: nn.Module, blocks: list[nn.Module], shard: Callable[[nn.Module], None]
    ) -> list[ParamShard]:
        """Give `stage` empty tensors. Each block is sharded before the next is made, so only one is ever whole."""
        sites = list(self._sites(stage))
        made: dict[str, Tensor] = {}
        for unit in [*blocks, stage]:
            for module, attribute, name in list(self._sites(unit)):
                if name not in made:
                    made[name] = self._empty(self.inventory.tensors[name])
                setattr(module, attribute, made[name])
            made.clear()
            shard(unit)
        shards = {name: self._param_shard(name, getattr(module, attribute)) for module, attribute, name in sites}
        return list(shards.values())

    def _sites(self, root: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
        """Yield the module, attribute and stored name of each tensor under `root` that is not yet allocated."""
        for module in root.modules():
            for attribute, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                name = self.inventory.name_of(tensor)
                if name is not None and name not in self.passed_over:
                    yield module, attribute, name

    def _empty(self, whole: Tensor) -> Tensor:
        shape = list(whole.shape)
        if (dim := self.shard_dims.dims.get(id(whole))) is not None:
            part = (self.mesh.ep if id(whole) in self.shard_dims.experts else self.mesh.tp).part(shape[dim])
            shape[dim] = part.stop - part.start
        empty = torch.empty(shape, dtype=self.dtype_of(whole), device=self.mesh.device)
        return nn.Parameter(empty, whole.requires_grad) if isinstance(whole, nn.Parameter) else empty

    def _param_shard(self, name: str, held: Tensor) -> ParamShard:
        whole = self.inventory.tensors[name]
        return ParamShard(
            name=name,
            shape=whole.shape,
            held=held,
            split_dim=self.shard_dims.dims.get(id(whole)),
            split_sections=self.shard_dims.sections.get(id(whole), ()),
            tp_partial=id(whole) in self.shard_dims.partial,
            tie=self.ties.get(name, Axis()),
            is_adapter=is_adapter(name),
            is_expert=id(whole) in self.shard_dims.experts,
        )
