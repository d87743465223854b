"""Defines the records of an answer for llama.cpp."""

from typing import Literal

from msgspec import structs

from shardwise.spec.documents import SCHEMA
from shardwise.spec.hardware import Cluster
from shardwise.spec.prediction import BasePrediction, ModelId, Speed
from shardwise.spec.record import Record
from shardwise.spec.stack import LLAMA_CPP

MICRO_BATCH = 512  # llama.cpp's default


class LlamaCppSetup(Record, frozen=True, kw_only=True):
    """This set-up says how llama.cpp is started, and what it is asked. Each field is the setting of its name."""

    quantize: str
    seq: int
    new_tokens: int
    max_model_len: int  # of each slot
    batch: int = 1  # slots
    cache_dtype: str = "f16"
    attention: str = "flash"  # or "eager"
    prefill_chunk: int = MICRO_BATCH
    gpu_layers: int = 0
    cpu_moe: int = 0
    tensor_split: tuple[float, ...] | None = None  # None divides the layers by the GPUs' memory


class LlamaCppPlan(LlamaCppSetup, frozen=True, kw_only=True, tag_field="kind", tag="llama.cpp-plan"):
    schema: int = SCHEMA
    stack: str = LLAMA_CPP.name
    model: ModelId
    source: tuple[str, ...]  # the words that name the weights to llama.cpp: `-m FILE` or `-hf REPO -hff FILE`
    cluster: Cluster


class Rung(Record, frozen=True, kw_only=True):
    """A rung is one quant on the ladder, placed as well as it can be."""

    quantize: str
    weight_bytes: int
    fits: bool
    tight: bool
    offloads: bool  # layers or experts stay in RAM, beside a GPU
    max_context: int
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None
    cache_dtype: str = "f16"
    chosen: bool = False  # the rest of the answer is about this one


class ContextPoint(Record, frozen=True, kw_only=True):
    """This point gives the speeds once the context holds so many tokens."""

    depth: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


class LlamaCppPrediction(BasePrediction, frozen=True, kw_only=True, tag="llama.cpp-prediction"):
    """This prediction says where llama.cpp puts a model, and how fast it reads a prompt and decodes."""

    route: Literal["header", "config"]  # whether the tensors' types were read from a file, or worked out
    setup: LlamaCppSetup
    source: tuple[str, ...]
    offloads: bool
    compute_bytes: int  # the compute buffers of all devices
    prefill_tokens_per_second: float | None = None  # as `llama-bench` counts them, for one sequence
    decode_tokens_per_second: float | None = None
    prefill: Speed | None = None
    decode: Speed | None = None
    max_context: int = 0  # the longest for each slot that fits safely under this placement
    model_max_seq: int | None = None
    by_context: tuple[ContextPoint, ...] = ()
    ladder: tuple[Rung, ...] = ()  # where no quant was named, the largest first

    @property
    def plan(self) -> LlamaCppPlan:
        return LlamaCppPlan(**structs.asdict(self.setup), model=self.model, source=self.source, cluster=self.cluster)
