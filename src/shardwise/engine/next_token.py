"""Computes a micro-batch's loss under a transformers model: its own, or ours on sharded or chunked logits."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.engine.losses import Chunking, Vocabulary, chunked_cross_entropy, sharded_cross_entropy
from shardwise.engine.micro_batches import IGNORED, MicroBatches, TokenBatcher
from shardwise.engine.objective import Finished, Objective
from shardwise.engine.ragged import RaggedBatcher, refuse_documents
from shardwise.engine.router_loss import RouterLoss
from shardwise.modeling import packing
from shardwise.modeling.structure import ModelStructure
from shardwise.modeling.varlen import without_cudnn
from shardwise.parallel.context_parallel import ContextParallel
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.spec.layout import Layout


class NextTokenLoss(Objective):
    """This objective is a language model's cross-entropy, with the router loss where the config asks for one."""

    def __init__(self, structure: ModelStructure, layout: Layout, mesh: Mesh) -> None:
        model, shape = structure.model, structure.shape
        self._structure, self._layout = structure, layout
        self._pipelined, self._scale = layout.pp > 1, 1.0
        self._ragged: RaggedBatcher | None = None
        self._packer = packing.Packer(model, recompute=layout.recompute == "attention")
        self._context = ContextParallel(structure, self._packer, mesh.cp) if layout.cp > 1 else None
        self._follows_length = packing.rotary_follows_length(model)
        self._batcher = TokenBatcher(
            mesh=mesh,
            rows=layout.batch,
            vocab=model.config.get_text_config().vocab_size,
            shift=int(structure.predicts_next_token),
            length_multiple=layout.cp * (layout.tp if layout.sequence_parallel else 1),
            masks_padding=bool(getattr(model.config.get_text_config(), "output_router_logits", False)),
        )
        self._options: dict[str, Any] = {}
        if "use_cache" in inspect.signature(model.forward).parameters:
            self._options["use_cache"] = False
        self._router = RouterLoss(model, shape, mesh) if shape and shape.router_loss else None
        if self._router:
            self._options["output_router_logits"] = False
        self._vocabulary = Vocabulary(mesh.tp.part(shape.vocab).start, mesh.tp) if shape else Vocabulary()
        self._head: Any = None
        self._chunking: dict[str, Any] = {}
        if layout.loss != "plain":
            assert shape is not None
            self._head, text_config = structure.head, model.config.get_text_config()
            self._chunking = {
                "rows": LOSS_CHUNK_ROWS["gpu" if mesh.device.type == "cuda" else "cpu"],
                "logit_divisor": text_config.logits_scaling if shape.logits == "scaled" else 1.0,
                "softcap": text_config.final_logit_softcapping if shape.logits == "capped" else None,
                "vocabulary": self._vocabulary,
                "defer": layout.pp > 1 and layout.schedule == "gpipe",  # or each micro-batch holds a head's gradient
            }

    def skip_padding(self) -> None:
        structure = self._structure
        # In a model that is not described, its own router loss and rotary scaling depend on how the batch is cut.
        is_known = structure.shape or not self._follows_length
        if is_known and packing.is_causal(structure) and (self._router or not self._batcher.masks_padding):
            packs = packing.can_pack(structure)
            self._ragged = RaggedBatcher(
                padded=self._batcher, shape=structure.shape, packs=packs, pipelined=self._pipelined
            )

    def micro_batches(self, batch: Any) -> MicroBatches:
        if self._ragged:
            return self._ragged(batch)
        refuse_documents(batch)
        return self._batcher(batch)

    @contextmanager
    def running(self, micro_batches: list[MicroBatch]) -> Iterator[None]:
        with ExitStack() as stack:
            if any(each.padded_width for each in micro_batches):
                stack.enter_context(without_cudnn())
            if self._context:
                stack.enter_context(self._context.installed())
            elif any(each.boundaries for each in micro_batches):
                stack.enter_context(self._packer.installed())
            yield

    def begin_step(self, micro_batches: list[MicroBatch], forward_only: Callable[[], object], scale: float) -> None:
        self._scale = scale
        if self._router:
            self._router.begin()
            if len(micro_batches) > 1 or self._pipelined:  # some backward pass precedes some forward one
                forward_only()
                self._router.settle(scale)

    def before_backward(self) -> None:
        if self._router:
            self._router.settle(self._scale)

    def extra_loss(self) -> Tensor | float:
        return self._router.value if self._router else 0.0

    def loss(self, model: Callable[..., Any], micro_batch: MicroBatch) -> Tensor:
        if self._context:
            micro_batch = self._context.enter(micro_batch)
        inputs = {"input_ids": micro_batch.inputs, **self._options}
        if micro_batch.mask is not None:
            inputs["attention_mask"] = micro_batch.mask
        if micro_batch.positions is not None:
            # With no mask at all, transformers would wait for the device, to find the boundaries in the positions.
            everything = micro_batch.inputs.new_ones((), dtype=torch.bool).expand_as(micro_batch.inputs)
            inputs |= {"position_ids": micro_batch.positions, "attention_mask": everything}
        if self._router:
            self._router.enter(micro_batch)
        with ExitStack() as stack:
            stack.enter_context(self._packer.calling(micro_batch.boundaries))
            if self._follows_length and micro_batch.padded_width:
                stack.enter_context(packing.rotating_as_padded(self._structure.model, micro_batch.padded_width))
            return self._loss(partial(model, **inputs), micro_batch)

    def _loss(self, forward: Callable[..., Any], micro_batch: MicroBatch) -> Tensor:
        if self._head is not None:
            self._head.forward = partial(self._finish_in_chunks, micro_batch)
            try:
                forward()
            finally:
                del self._head.forward
            raise AssertionError(f"{type(self._structure.model).__name__} did not call its head")
        is_sharded, learnt = self._vocabulary.axis.size > 1, micro_batch.learnt
        if learnt is None and not (is_sharded or self._context):
            loss: Tensor = forward(labels=micro_batch.targets).loss
            return loss * micro_batch.weight
        with nullcontext() if learnt is None else self._structure.head.register_forward_pre_hook(_picking(learnt)):
            logits = forward().logits.flatten(0, 1)
        targets = _next_tokens(micro_batch) if learnt is None else _next_tokens(micro_batch)[learnt]
        if is_sharded:
            return sharded_cross_entropy(logits, targets, self._vocabulary, _per_token(micro_batch))
        return functional.cross_entropy(logits.float(), targets, reduction="sum") * _per_token(micro_batch)

    def _finish_in_chunks(self, micro_batch: MicroBatch, hidden: Tensor) -> NoReturn:
        how = Chunking(scale=_per_token(micro_batch), only=micro_batch.learnt, **self._chunking)
        weight, bias, hidden = self._head.weight, self._head.bias, hidden.flatten(0, 1)
        if how.only is not None:  # a chunk then holds a copy of its inputs too, in the room of a few rows of logits
            assert self._structure.shape is not None
            vocab = self._structure.shape.vocab // self._layout.tp
            how = replace(how, rows=max(min(how.rows, len(hidden)) * vocab // (vocab + hidden.shape[1]), 1))
        raise Finished(chunked_cross_entropy(hidden, weight, bias, _next_tokens(micro_batch), how))


def _picking(positions: Tensor) -> Callable[..., Tensor]:
    """Make a forward pre-hook that keeps only these of the flat positions."""
    return lambda _, inputs: inputs[0].flatten(0, 1).index_select(0, positions).unsqueeze(0)


def _next_tokens(micro_batch: MicroBatch) -> Tensor:
    later = micro_batch.targets[:, 1:]  # under context parallelism they reach into the next rank's part
    return functional.pad(later, (0, micro_batch.inputs.shape[1] - later.shape[1]), value=IGNORED).flatten()


def _per_token(micro_batch: MicroBatch) -> float:
    return micro_batch.weight / max(micro_batch.tokens, 1)
