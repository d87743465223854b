"""Applies context parallelism by all-to-all, as in Jacobs et al. 2023 ("DeepSpeed Ulysses"), from outside the model.

Each rank runs the model on its own part of every sequence. Around attention the ranks swap positions for heads, so each
attends over the whole length with a few heads. Causal work is then the same on all, and masks, windows and the
boundaries of packed sequences are those of the undivided row.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import gcd
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from shardwise.modeling import compat
from shardwise.modeling.packing import Packer, can_pack
from shardwise.modeling.structure import ModelStructure
from shardwise.parallel.collectives import exchange
from shardwise.parallel.mesh import Axis
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.errors import InputError


class ContextParallel:
    """This lies around a packer's attention, which it asks for even where each row is one sequence."""

    def __init__(self, structure: ModelStructure, packer: Packer, axis: Axis) -> None:
        if not (structure.shape and can_pack(structure)):
            raise InputError(
                f"--cp {axis.size} cannot divide the attention of this {type(structure.model).__name__}", "use --cp 1"
            )
        self._packer, self._axis = packer, axis
        self._counts_positions = structure.shape.quirks.positions_per_row  # as OPT does, leaving out what is masked
        self._whole: MicroBatch | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Switch the model's attention for forward and backward passes. Each call of it must follow `enter`."""
        with self._packer.installed():
            inner = compat.attention_implementation(self._packer.configs[0])
            name = f"divided_{inner}"
            AttentionInterface.register(name, torch.compiler.disable(partial(self._attention, inner)))
            AttentionMaskInterface.register(name, partial(self._mask, inner))
            try:
                with compat.attention_named(self._packer.configs, name):
                    yield
            finally:  # the registries outlive the model
                AttentionInterface.register(name, compat.attention_function(inner))
                AttentionMaskInterface.register(name, compat.mask_function(inner))
                self._whole = None

    def enter(self, whole: MicroBatch) -> MicroBatch:
        """Return this rank's positions of the micro-batch that is about to run. Its targets go one further."""
        self._whole, length = whole, whole.inputs.shape[1]
        own, width = self._axis.part(length), whole.padded_width or length - whole.filled
        positions, counted = whole.positions, whole.mask if whole.counted is None else whole.counted
        if whole.mask is not None and self._counts_positions:
            positions = (whole.mask != 0).cumsum(dim=1) * (whole.mask != 0) - 1
        elif positions is None:  # what fills the row up must not pass the end of a table of positions
            positions = torch.arange(length, device=whole.inputs.device).clamp_(max=width - 1).unsqueeze(0)
        return whole.replace(
            inputs=whole.inputs[:, own],
            targets=whole.targets[:, own.start : own.stop + 1],
            positions=positions[:, own],
            counted=None if counted is None else counted[:, own],
            padded_width=width,
            mask=None,
            learnt=None,  # the rank with the most would set the pace anyway
        )

    def _mask(self, inner: str, **arguments: Any) -> Any:
        assert self._whole is not None
        length, padding = self._whole.inputs.shape[1], self._whole.mask
        whole = {"q_length": length, "kv_length": length, "attention_mask": None if padding is None else padding != 0}
        return compat.mask_function(inner)(**arguments | whole)

    def _attention(
        self,
        inner: str,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Take [batch, heads, own positions, width], and return [batch, own positions, heads, width]."""
        axis, heads = self._axis, query.shape[1]
        own_heads, group = -(-heads // axis.size), heads // key.shape[1]
        own_group = gcd(group, own_heads)  # the most query heads that share a key head on every rank
        view = copy.copy(module)  # which a second run in backward finds as it was
        vars(view)["num_key_value_groups"] = own_group
        if (sinks := options.get("s_aux")) is not None:
            padded = functional.pad(sinks, (0, own_heads * axis.size - heads))
            vars(view)["sinks"] = options["s_aux"] = padded[axis.part(len(padded))]
        options.pop("position_ids", None)  # flash attention would look for boundaries in them
        output = compat.attention_function(inner)(
            view,
            self._own_heads(query, own_heads),
            self._own_heads(key, own_heads // own_group, group // own_group),
            self._own_heads(value, own_heads // own_group, group // own_group),
            attention_mask,
            **options,
        )[0]
        output = exchange(output, axis, _to_positions, _to_heads)
        return output if output.shape[2] == heads else output[:, :, :heads].contiguous(), None

    def _own_heads(self, states: Tensor, count: int, repeats: int = 1) -> Tensor:
        """Return `count` heads at the whole length, after repeating each head, and filling up with heads of zeros."""
        states, kind = states.transpose(1, 2), states.device.type
        if torch.is_autocast_enabled(kind):  # as attention would: rotation leaves queries and keys in fp32
            states = states.to(torch.get_autocast_dtype(kind))
        if repeats > 1:
            states = states.unsqueeze(3).expand(-1, -1, -1, repeats, -1).flatten(2, 3)
        if missing := count * self._axis.size - states.shape[2]:
            states = functional.pad(states, (0, 0, 0, missing))
        return exchange(states, self._axis, _to_heads, _to_positions).transpose(1, 2)


def _to_heads(states: Tensor, axis: Axis) -> Tensor:
    return _swap(states, axis, scattered=2, gathered=1)


def _to_positions(states: Tensor, axis: Axis) -> Tensor:
    return _swap(states, axis, scattered=1, gathered=2)


def _swap(states: Tensor, axis: Axis, *, scattered: int, gathered: int) -> Tensor:
    """Deal one dimension of [batch, positions, heads, width] out to the ranks, and join their parts of another."""
    sent = states.unflatten(scattered, (axis.size, -1)).movedim(scattered, 0).contiguous()
    arrived = torch.empty_like(sent)
    dist.all_to_all_single(arrived, sent, group=axis.group)
    del sent
    return arrived.movedim(0, gathered).flatten(gathered, gathered + 1).contiguous()
