"""Gives a rank its shard of each initial weight, from a checkpoint, a model in memory, or a seed."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwise.checkpoint.matching import match_weights
from shardwise.checkpoint.weights import open_weights
from shardwise.launcher.rank import backend_for, group_timeout
from shardwise.modeling import compat
from shardwise.modeling.lora import fresh_adapter, is_adapter
from shardwise.modeling.skeleton import WeightSource
from shardwise.modeling.structure import ModelStructure
from shardwise.parallel.param_shard import region
from shardwise.parallel.seeds import seeded
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike


def from_files(path: PathLike, model: nn.Module, *, verify: bool) -> WeightSource:
    """Return a source that reads from a checkpoint only the rows that are asked for."""
    stored = match_weights(open_weights(path, verify=verify), model)
    return lambda name, out, start: stored[name].read_into(out, start) if out.numel() else None


def from_tensors(tensors: Mapping[str, Tensor]) -> WeightSource:
    def fill(name: str, out: Tensor, start: Sequence[int]) -> None:
        out.copy_(tensors[name][region(start, out)])

    return fill


def copy_from_first_rank(model: nn.Module, device: torch.device) -> None:
    """Give every rank rank 0's weights, in case they were drawn from different seeds."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        # No step uses a communicator of all ranks, so this one gives its memory back before weights are allocated.
        group = dist.new_group(backend=backend_for(device.type), timeout=group_timeout())
        for tensor in chain(model.parameters(), model.buffers()):
            sent = tensor.detach().to(device).contiguous()
            dist.broadcast(sent, 0, group=group)
            tensor.detach().copy_(sent)
        dist.destroy_process_group(group)


def with_fresh_adapters(base: WeightSource, shapes: Mapping[str, torch.Size], seed: int) -> WeightSource:
    def fill(name: str, out: Tensor, start: Sequence[int]) -> None:
        if not is_adapter(name):
            return base(name, out, start)
        cpu = torch.device("cpu")
        with seeded(cpu, "weights", seed, name):
            out.copy_(fresh_adapter(name, shapes[name], cpu)[region(start, out)])
        return None

    return fill


class FreshWeights:
    """Fresh weights follow the model's own initialisation, with a seed for each block or outer module, drawn in turn.

    So the weights do not depend on the layout, and a rank never holds more than one whole block.
    """

    def __init__(self, twin: ModelStructure, seed: int, device: torch.device) -> None:
        """`twin` is a second skeleton of the model, in fp32."""
        self._model, self._seed, self._device = twin.model, seed, device
        blocks = set(twin.blocks)
        self._block_names = [name for name, module in self._model.named_modules() if module in blocks]
        self._drawn: dict[str, Tensor] = {}

    @torch.no_grad()
    def __call__(self, name: str, out: Tensor, start: Sequence[int]) -> None:
        if name not in self._drawn:
            self._drawn.clear()
            block = next((block for block in self._block_names if name.startswith(f"{block}.")), None)
            self._drawn = self._draw(block or name.rpartition(".")[0], recurse=block is not None)
        out.copy_(self._drawn[name][region(start, out)])

    def _draw(self, path: str, *, recurse: bool) -> dict[str, Tensor]:
        unit = self._model.get_submodule(path)
        modules = list(unit.modules()) if recurse else [unit]
        empty = [(module, *entry) for module in modules for entry in module.named_parameters(recurse=False)]
        for module, attribute, parameter in empty:
            setattr(module, attribute, nn.Parameter(torch.full(parameter.shape, torch.nan, device=self._device)))
        with seeded(self._device, "weights", self._seed, path):
            self._initialise(path, reversed(modules))
        drawn = dict(unit.named_parameters(path, recurse)) | dict(unit.named_buffers(path, recurse))
        for module, attribute, parameter in empty:
            setattr(module, attribute, parameter)
        for name, value in drawn.items():
            if value.is_floating_point() and value.sum().isnan():
                raise InputError(
                    f"{type(self._model).__name__} has no rule to initialise {name}",
                    "save a fresh model with `save_pretrained`, and start from that folder",
                )
        return drawn

    def _initialise(self, path: str, modules: Any) -> None:
        """Initialise children before their parents, which may overrule them, as GPT-2's blocks scale their outputs."""
        parts = path.split(".")
        ancestors = [self._model.get_submodule(".".join(parts[:depth])) for depth in reversed(range(len(parts)))]
        owner = next(module for module in ancestors if isinstance(module, PreTrainedModel))
        for module in modules:
            compat.init_weights(owner, module)
            own = module.parameters(recurse=False)
            if hasattr(module, "reset_parameters") and any(parameter.sum().isnan() for parameter in own):
                module.reset_parameters()  # left to torch's default, as a model that is built in memory has it
        for ancestor in ancestors:
            owner = ancestor if isinstance(ancestor, PreTrainedModel) else owner
            compat.init_weights(owner, ancestor)
