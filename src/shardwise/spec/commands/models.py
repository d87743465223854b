"""Defines the records in which `shardwise models` lists the presets."""

from shardwise.spec.documents import Document
from shardwise.spec.record import Record


class LocalRun(Record, frozen=True, kw_only=True):
    """This says how llama.cpp would run a preset on the listed devices."""

    quantize: str
    weight_bytes: int
    offloads: bool
    max_context: int
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None


class ListedModel(Record, frozen=True, kw_only=True):
    name: str
    model_type: str
    parameters: int
    active_parameters: int
    max_seq: int | None
    hub: tuple[str, ...]
    run: LocalRun | None = None  # None if it does not run there


class Listing(Document, frozen=True, kw_only=True, tag="models"):
    models: tuple[ListedModel, ...]
    on: str = ""  # the devices, as `--on` takes them
    has_gpu: bool = False
    context: int = 0  # that each run was placed for
