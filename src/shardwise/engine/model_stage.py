"""Runs a pipeline stage of a transformers model by its own forward, with stand-ins for other stages' modules.

Masks, rotary tables and scaling stay the model's business, and parameters keep their names.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from shardwise.engine.objective import Finished, Objective
from shardwise.modeling.structure import ModelStructure, with_hidden
from shardwise.parallel.pipeline.stage import MicroBatch, Stage, TensorMeta
from shardwise.spec.layout import Layout


@dataclass(frozen=True)
class Stream:
    """A stream gives the dtype and device of the hidden states between blocks, and the dtype of autocast."""

    dtype: torch.dtype
    device: torch.device
    autocast: torch.dtype | None


class ModelStage(Stage):
    """A model stage has as submodules only those that it owns, so FSDP2 can treat it as a model of its own."""

    def __init__(
        self, structure: ModelStructure, layout: Layout, index: int, objective: Objective, stream: Stream
    ) -> None:
        super().__init__()
        self._structure, self._objective, self._stream = structure, objective, stream
        self._is_last = index == layout.stage_count - 1
        self._stand_ins: dict[str, nn.Module] = {}
        self._length_divisor = layout.cp
        if layout.pp == 1:
            self.blocks = structure.blocks
            self.owned = nn.ModuleList([structure.model])
            return
        assert structure.shape is not None
        names, find, blocks = structure.shape.modules, structure.model.get_submodule, structure.blocks
        own = layout.stage_blocks(len(blocks))[index]
        self.blocks = blocks[own.start : own.stop]
        # Of what comes before the blocks, all stages share what has no parameters: rotary tables, masks, dropout.
        weighted = [name for name, _ in structure.model.named_parameters(remove_duplicate=False)]
        before = [name for name in names.before if any(weight.startswith(f"{name}.") for weight in weighted)]
        self.owned = nn.ModuleList(
            [*map(find, before if index == 0 else ()), *self.blocks, *map(find, names.after if self._is_last else ())]
        )
        earlier = [_labelled(_Earlier(), block) for block in blocks[: own.start]]
        later = [_labelled(_Later(), block) for block in blocks[own.stop :]]
        self._stand_ins[names.blocks] = nn.ModuleList([*earlier, *self.blocks, *later])
        if index > 0:
            self._stand_ins |= {name: self._stand_in_before(find(name), structure.shape.hidden) for name in before}
        if not self._is_last:
            self._stand_ins |= {name: _Later() for name in names.after}
        if layout.sequence_parallel and own.start > 0:
            self._length_divisor *= layout.tp

    def _stand_in_before(self, module: nn.Module, width: int) -> nn.Module:
        if module is self._structure.embedding:
            return _Zeros(self._stream, width)
        return _Zeros(self._stream, None) if isinstance(module, nn.Embedding) else nn.Identity()

    def input_meta(self, micro_batch: MicroBatch) -> TensorMeta:
        assert self._structure.shape is not None
        rows, length = micro_batch.inputs.shape
        return (rows, length // self._length_divisor, self._structure.shape.hidden), self._stream.dtype

    def forward(self, received: Tensor | None, micro_batch: MicroBatch) -> Tensor:
        if received is not None and not self.owned:
            return received
        stream = self._stream
        with torch.autocast(stream.device.type, stream.autocast, enabled=bool(stream.autocast)), self._fed(received):
            try:
                return self._objective.loss(self._structure.model, micro_batch)
            except Finished as finished:
                return finished.result if self._is_last else finished.result.to(stream.dtype)

    @contextmanager
    def _fed(self, received: Tensor | None) -> Iterator[None]:
        model = self._structure.model
        with ExitStack() as undo:
            for name, stand_in in self._stand_ins.items():
                undo.callback(model.set_submodule, name, model.get_submodule(name))
                model.set_submodule(name, stand_in)
            if received is not None:
                feed = with_hidden(lambda _: received)
                undo.enter_context(self.owned[0].register_forward_pre_hook(feed, prepend=True, with_kwargs=True))
            yield


def _labelled(stand_in: nn.Module, block: nn.Module) -> nn.Module:
    """Give a stand-in its block's text attributes, such as the `block_type` by which Nemotron-H picks a mask."""
    vars(stand_in).update({name: value for name, value in vars(block).items() if isinstance(value, str)})
    return stand_in


class _Earlier(nn.Module):
    """This stands in for an earlier stage's block. Its output can be indexed or unpacked, as some families expect."""

    def forward(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def __getitem__(self, index: int) -> Self:
        return self

    def __iter__(self) -> Iterator[Self | None]:
        return iter((self, None))


class _Later(nn.Module):
    """This stands in for a later stage's module, and ends the forward pass: its input is this stage's output."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise Finished(hidden_states)


class _Zeros(nn.Module):
    """This stands in for a first-stage embedding. Only its output's shape and dtype matter, so it takes no memory."""

    def __init__(self, stream: Stream, width: int | None) -> None:
        super().__init__()
        self._stream, self._width = stream, width
        self.weight = torch.empty(0, device=stream.device)  # Llama 4 moves the ids to its device

    def forward(self, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        zero = torch.zeros((), dtype=self._stream.dtype, device=self._stream.device)
        return zero if self._width is None else zero.expand(*ids.shape, self._width)
