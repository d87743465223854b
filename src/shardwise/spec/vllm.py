"""Defines the records of an answer for vLLM."""

import math

from msgspec import structs

from shardwise.spec.documents import SCHEMA
from shardwise.spec.hardware import Cluster
from shardwise.spec.prediction import BasePrediction, ModelId, Speed
from shardwise.spec.record import Record


class VllmSetup(Record, frozen=True, kw_only=True):
    """This set-up says how vLLM is started, and the load on it. Each field is the setting of its name."""

    stack: str
    seq: int
    new_tokens: int
    concurrency: int  # over all replicas
    max_model_len: int
    tp: int = 1
    pp: int = 1
    dp: int = 1  # separate servers
    ep: int = 1
    prefill_chunk: int  # the tokens of one step
    max_seqs: int
    memory_utilization: float | None = None  # None is the release's default
    cache_dtype: str = "auto"
    quantize: str | None = None

    @property
    def busy_replicas(self) -> int:
        return min(self.dp, self.concurrency)

    @property
    def replica_gpus(self) -> int:
        return math.prod((self.tp, self.pp))

    @property
    def gpus(self) -> int:
        return self.dp * self.replica_gpus


class VllmPlan(VllmSetup, frozen=True, kw_only=True, tag_field="kind", tag="vllm-plan"):
    schema: int = SCHEMA
    model: ModelId
    source: tuple[str, ...]  # the words that name the model to vLLM
    has_experts: bool
    cluster: Cluster


class LoadPoint(Record, frozen=True, kw_only=True):
    """This point gives what one layout does under one load."""

    layout: str  # "tp 4 × 2 replicas"
    concurrency: int
    ttft_seconds: float
    tpot_seconds: float
    tokens_per_second_per_gpu: float


class VllmPrediction(BasePrediction, frozen=True, kw_only=True, tag="vllm-prediction"):
    """This prediction says how much vLLM's cache holds, and what latency and throughput a load gets."""

    setup: VllmSetup
    source: tuple[str, ...]
    has_experts: bool
    kv_cache_tokens: int  # of one replica, as vLLM logs it: the requests of `max_model_len` that fit, times that
    cached_requests: int  # that one replica holds at the full `seq` + `new_tokens`
    running_requests: float = 0.0  # on one replica; the rest of its share wait
    evicts: bool = False  # the cache cannot hold all that it admits
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None
    ttft: Speed | None = None
    tpot: Speed | None = None
    throughput: Speed | None = None
    cost_per_million_tokens: float | None = None  # of output
    unmet: tuple[str, ...] = ()  # the flags of the limits that a plan misses
    fewest_gpus: str | None = None  # the flags under which the fewest of these GPUs carry the load, if fewer do
    by_load: tuple[LoadPoint, ...] = ()

    @property
    def plan(self) -> VllmPlan:
        inputs = {name: getattr(self, name) for name in ("model", "source", "has_experts", "cluster")}
        return VllmPlan(**structs.asdict(self.setup), **inputs)
