"""Defines the record of a model, as it was read from its config."""

from typing import Any

from shardwise.spec.notes import Note
from shardwise.spec.prediction import ModelId
from shardwise.spec.record import Record
from shardwise.spec.shape import Shape


class Model(Record, frozen=True, kw_only=True):
    id: ModelId
    config: dict[str, Any]  # in transformers' form, with `overrides` applied
    shape: Shape | None  # None for an architecture that is not described, and has to be traced
    location: str | None = None  # the folder or Hub id that may hold its weights and tokenizer
    revision: str | None = None
    overrides: dict[str, Any] = {}
    trust_remote_code: bool = False
    defaults: dict[str, Any] = {}  # settings that the config itself implies, as a training config does
    file_bytes: int | None = None  # of all weights, where their files are at hand
    notes: tuple[Note, ...] = ()

    @property
    def is_stored_quantized(self) -> bool:
        return bool(self.shape and self.shape.quantization)
