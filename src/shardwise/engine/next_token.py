"""Computes a micro-batch's loss under a transformers model: its own, or ours on sharded or chunked logits."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import functional

from shardwise.engine.losses import Chunking, Vocabulary, chunked_cross_entropy, sharded_cross_entropy
from shardwise.engine.micro_batches import IGNORED, MicroBatches, TokenBatcher
from shardwise.engine.objective import Finished, Objective
from shardwise.engine.router_loss import RouterLoss
from shardwise.modeling.structure import ModelStructure
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.spec.layout import Layout


class NextTokenLoss(Objective):
    """This objective is a language model's cross-entropy, with the router loss where the config asks for one."""

    def __init__(self, structure: ModelStructure, layout: Layout, mesh: Mesh) -> None:
        model, shape = structure.model, structure.shape
        self._pipelined, self._scale = layout.pp > 1, 1.0
        self._batcher = TokenBatcher(
            mesh=mesh,
            rows=layout.batch,
            vocab=model.config.get_text_config().vocab_size,
            shift=int(structure.predicts_next_token),
            length_multiple=layout.tp if layout.sequence_parallel else 1,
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
        if layout.loss == "chunked":
            assert shape is not None
            self._head, text_config = structure.head, model.config.get_text_config()
            self._chunking = {
                "rows": LOSS_CHUNK_ROWS["gpu" if mesh.device.type == "cuda" else "cpu"],
                "logit_divisor": text_config.logits_scaling if shape.logits == "scaled" else 1.0,
                "softcap": text_config.final_logit_softcapping if shape.logits == "capped" else None,
                "vocabulary": self._vocabulary,
                "defer": layout.pp > 1 and layout.schedule == "gpipe",  # or each micro-batch holds a head's gradient
            }

    def micro_batches(self, batch: Any) -> MicroBatches:
        return self._batcher(batch)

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
        inputs = {"input_ids": micro_batch.inputs, **self._options}
        if micro_batch.mask is not None:
            inputs["attention_mask"] = micro_batch.mask
        if self._router:
            self._router.enter(micro_batch)
        if self._head is not None:
            self._head.forward = partial(self._finish_in_chunks, micro_batch)
            try:
                model(**inputs)
            finally:
                del self._head.forward
            raise AssertionError(f"{type(model).__name__} did not call its head")
        if self._vocabulary.axis.size > 1:
            logits = model(**inputs).logits.flatten(0, 1)
            return sharded_cross_entropy(logits, _next_tokens(micro_batch), self._vocabulary, _per_token(micro_batch))
        loss: Tensor = model(**inputs, labels=micro_batch.targets).loss
        return loss * micro_batch.weight

    def _finish_in_chunks(self, micro_batch: MicroBatch, hidden: Tensor) -> NoReturn:
        how = Chunking(scale=_per_token(micro_batch), **self._chunking)
        weight, bias = self._head.weight, self._head.bias
        raise Finished(chunked_cross_entropy(hidden.flatten(0, 1), weight, bias, _next_tokens(micro_batch), how))


def _next_tokens(micro_batch: MicroBatch) -> Tensor:
    return functional.pad(micro_batch.targets[:, 1:], (0, 1), value=IGNORED).flatten()


def _per_token(micro_batch: MicroBatch) -> float:
    return micro_batch.weight / max(micro_batch.tokens, 1)
