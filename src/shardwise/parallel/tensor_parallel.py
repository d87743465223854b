"""Applies tensor parallelism as in Shoeybi et al. 2019 ("Megatron-LM"), from outside the model.

Modules keep their class and names, and hold plain slices of their weights. Hooks add the collectives where a block's
attention or MLP begins and ends. transformers' own `tp_plan` is not used: plain slices also take LoRA's factors and
sequence parallelism.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.modeling.structure import ModelStructure, with_hidden
from shardwise.parallel.collectives import gather_sequence, scatter_sequence, sum_gradients, sum_values
from shardwise.parallel.mesh import Axis
from shardwise.parallel.seeds import RegionDropout
from shardwise.spec.shape import Block, Shape


@dataclass
class ShardDims:
    """Shard dims say how tensor parallelism shards each of the model's parameters, by its `id`."""

    dims: dict[int, int] = field(default_factory=dict)  # the dimension along which it is cut
    sections: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the lengths of what is packed along that
    partial: set[int] = field(default_factory=set)  # whole on each rank, with only a part of its gradient


class TensorParallel:
    def __init__(self, axis: Axis, *, sequence_parallel: bool, dropout: bool = False) -> None:
        """`dropout` says whether anything between a block's collectives drops activations."""
        # Under sequence parallelism each rank has its own positions, and so its own seed throughout.
        self._dropout = RegionDropout(axis.index) if dropout and not sequence_parallel else None
        self._axis = axis
        self._by_sequence = sequence_parallel
        self._dims = ShardDims()

    def apply(self, structure: ModelStructure, shape: Shape) -> ShardDims:
        """Attach the collectives, and say how to cut the weights."""
        self._split_embedding(structure.embedding, shape.vocab)
        for module, block in zip(structure.blocks, shape.blocks, strict=True):
            self._split_block(module, block)
        self._split_columns(structure.head)
        _before(structure.head, self._enter)
        if self._by_sequence:
            _before(structure.blocks[0], self._own_positions)
            self._dims.partial = {id(parameter) for parameter in structure.model.parameters()}
        self._dims.partial -= set(self._dims.dims)
        return self._dims

    def _split_block(self, module: nn.Module, block: Block) -> None:
        splits = {linear.name: linear.split for linear in block.linears()}
        for half in module.children():  # attention and the MLP
            linears = [(splits[name], child) for name, child in half.named_children() if name in splits]
            if not linears:
                continue
            _before(half, self._enter_half)
            self._dims.partial |= {id(parameter) for parameter in half.parameters()}
            for split, linear in linears:
                assert split != "none", f"{type(half).__name__} has a matrix that cannot be split"
                (self._split_columns if split == "columns" else self._split_rows)(linear)

    def _split_columns(self, linear: Any) -> None:
        base = getattr(linear, "base_layer", linear)
        adapters = linear.lora_B.parameters() if base is not linear else ()
        self._dims.dims |= {id(parameter): 0 for parameter in (*base.parameters(), *adapters)}

    def _split_rows(self, linear: Any) -> None:
        base = getattr(linear, "base_layer", linear)
        adapters = linear.lora_A.parameters() if base is not linear else ()
        self._dims.dims |= {id(parameter): 1 for parameter in (base.weight, *adapters)}
        if base.bias is not None:  # it is added once, to the sum
            self._dims.partial.discard(id(base.bias))
            base.forward = lambda inputs: functional.linear(inputs, base.weight)
        linear.register_forward_hook(torch.compiler.disable(partial(self._leave, base)))

    def _split_embedding(self, embedding: Any, vocab: int) -> None:
        vocab_rows = self._axis.part(vocab)
        self._dims.dims[id(embedding.weight)] = 0
        if embedding.padding_idx is not None:
            is_here = vocab_rows.start <= embedding.padding_idx < vocab_rows.stop
            embedding.padding_idx = embedding.padding_idx - vocab_rows.start if is_here else None
        look_up = embedding.forward

        def forward(ids: Tensor) -> Tensor:
            elsewhere = (ids < vocab_rows.start) | (ids >= vocab_rows.stop)
            found = look_up((ids - vocab_rows.start).masked_fill_(elsewhere, 0)).masked_fill_(
                elsewhere.unsqueeze(-1), 0
            )
            whole = sum_values(found, self._axis)
            # The model wants the whole length here, for positions and masks. Each rank goes on with a part of it.
            return sum_gradients(whole, self._axis) if self._by_sequence else whole

        embedding.forward = forward

    def _own_positions(self, hidden: Tensor) -> Tensor:
        return hidden[:, self._axis.part(hidden.shape[1])].clone()

    def _enter_half(self, hidden: Tensor) -> Tensor:
        if self._dropout:
            self._dropout.enter(hidden.device)
        return self._enter(hidden)

    def _enter(self, hidden: Tensor) -> Tensor:
        return (gather_sequence if self._by_sequence else sum_gradients)(hidden, self._axis)

    def _leave(self, base: Any, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if self._dropout:
            self._dropout.leave()
        total = (scatter_sequence if self._by_sequence else sum_values)(output, self._axis)
        return total if base.bias is None else total + base.bias.to(total.dtype)


def _before(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_pre_hook(torch.compiler.disable(with_hidden(change)), with_kwargs=True)
