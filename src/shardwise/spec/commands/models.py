"""Defines the records in which `shardwise models` lists the presets."""

from shardwise.spec.documents import Document
from shardwise.spec.record import Record


class ListedModel(Record, frozen=True, kw_only=True):
    name: str
    model_type: str
    parameters: int
    active_parameters: int
    max_seq: int | None
    hub: tuple[str, ...]


class Listing(Document, frozen=True, kw_only=True, tag="models"):
    models: tuple[ListedModel, ...]
