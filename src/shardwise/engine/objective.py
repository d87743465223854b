"""A micro-batch's loss under a transformers model: the model's own, or ours where logits are sharded or chunked."""

import inspect
from functools import partial
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import functional

from shardwise.engine.losses import Chunking, Vocabulary, chunked_cross_entropy, sharded_cross_entropy
from shardwise.engine.micro_batches import IGNORED
from shardwise.engine.router_loss import RouterLoss
from shardwise.modeling.structure import ModelStructure
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.spec.layout import Layout


class Finished(Exception):
    """Leaves the model's forward early, with what the caller wanted from it."""

    def __init__(self, result: Tensor) -> None:
        self.result = result


class Objective:
    def __init__(self, structure: ModelStructure, layout: Layout, mesh: Mesh) -> None:
        model, shape = structure.model, structure.shape
        self._model = model
        self._options: dict[str, Any] = {}
        if "use_cache" in inspect.signature(model.forward).parameters:
            self._options["use_cache"] = False
        self.router = RouterLoss(model, mesh) if shape and RouterLoss.applies_to(model) else None
        if self.router:
            self._options["output_router_logits"] = False
        self._vocabulary = Vocabulary(mesh.tp.part(shape.vocab).start, mesh.tp) if shape else Vocabulary()
        self._head: Any = None
        self._chunking: dict[str, Any] = {}
        if layout.loss == "chunked":
            assert shape is not None
            self._head = structure.head
            self._chunking = {
                "rows": LOSS_CHUNK_ROWS["gpu" if mesh.device.type == "cuda" else "cpu"],
                # The top-level config: a vision-language model does not apply its text model's soft cap.
                "logit_divisor": getattr(model.config, "logits_scaling", 1.0) if shape.logits == "scaled" else 1.0,
                "softcap": getattr(model.config, "final_logit_softcapping", None) if shape.logits == "capped" else None,
                "vocabulary": self._vocabulary,
                "defer": layout.pp > 1 and layout.schedule == "gpipe",  # or each micro-batch holds a head's gradient
            }

    def __call__(self, micro_batch: MicroBatch) -> Tensor:
        """The weighted loss. It may also arrive as `Finished`."""
        inputs = {"input_ids": micro_batch.inputs, **self._options}
        if micro_batch.mask is not None:
            inputs["attention_mask"] = micro_batch.mask
        if self.router:
            self.router.enter(micro_batch)
        if self._head is not None:
            self._head.forward = partial(self._finish_in_chunks, micro_batch)
            try:
                self._model(**inputs)
            finally:
                del self._head.forward
            raise AssertionError(f"{type(self._model).__name__} did not call its head")
        if self._vocabulary.axis.size > 1:
            logits = self._model(**inputs).logits.flatten(0, 1)
            return sharded_cross_entropy(logits, _next_tokens(micro_batch), self._vocabulary, _per_token(micro_batch))
        loss: Tensor = self._model(**inputs, labels=micro_batch.targets).loss
        return loss * micro_batch.weight

    def _finish_in_chunks(self, micro_batch: MicroBatch, hidden: Tensor) -> NoReturn:
        how = Chunking(scale=_per_token(micro_batch), **self._chunking)
        weight, bias = self._head.weight, self._head.bias
        raise Finished(chunked_cross_entropy(hidden.flatten(0, 1), weight, bias, _next_tokens(micro_batch), how))


def _next_tokens(micro_batch: MicroBatch) -> Tensor:
    return functional.pad(micro_batch.targets[:, 1:], (0, 1), value=IGNORED).flatten()


def _per_token(micro_batch: MicroBatch) -> float:
    return micro_batch.weight / max(micro_batch.tokens, 1)
