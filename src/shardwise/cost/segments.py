"""Defines what a replay leaves for each piece of a model: its weights, its memory over time and its kernels."""

from functools import lru_cache
from typing import Literal, NamedTuple

from shardwise.cost.spans import Span
from shardwise.spec.record import Record

KernelKind = Literal[
    "matmul", "attention", "memory", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"
]
KernelAxis = Literal["tp", "cp", "ep"]


class Kernel(NamedTuple):
    """A kernel is one launch on one device."""

    kind: KernelKind
    moved_bytes: int  # read plus written; for a collective, the whole tensor; for an all-to-all, one rank's
    flops: int = 0  # really executed: a fused causal attention kernel skips half of its scores
    # matmul: (products, m, n, k). attention: (sequences × heads, queries, keys, head size).
    dims: tuple[int, ...] = ()
    itemsize: int = 2
    launches: int = 1  # above 1, the figures are totals over that many equal launches
    in_place: bool = False  # writes to memory that it already has
    axis: KernelAxis = "tp"  # of a collective


class Weight(NamedTuple):
    """A weight is one parameter tensor, as one tensor-parallel rank holds it."""

    count: int  # type: ignore[assignment]
    rows: int  # its first dimension, which FSDP2 pads and divides
    stored_bytes: int
    trainable: bool
    itemsize: int  # of its gradient
    tied: bool = False  # the head's use of the embedding's matrix
    unsharded_bytes: int = 0  # of those stored: bitsandbytes' scales, which FSDP2 leaves whole on every rank
    routed: bool = False  # it belongs to routed experts


class Segment(Record, frozen=True, kw_only=True, eq=False):
    """A segment is the replay of one micro-batch through the embedding, one block, or the head with its loss.

    Equal blocks share one.
    """

    weights: tuple[Weight, ...]
    forward: Span
    forward_kernels: tuple[Kernel, ...]
    released: Span = Span()  # its tensors that die when the whole forward pass returns
    backward: Span = Span()  # leaving new gradients
    accumulating: Span = Span()  # adding to gradients that exist
    backward_kernels: tuple[Kernel, ...] = ()  # with any recomputation
    output_bytes: int = 0  # what it hands to the next segment
    keeps_input: bool = False  # whether it saves what it was handed for backward
    offloaded_bytes: int = 0  # what waits in RAM for its backward pass
    largest_bytes: int = 0  # the largest tensor so far; the embedding, whose backward is last, has the whole pass's

    __hash__ = object.__hash__

    @property
    def weight_bytes(self) -> int:
        return sum(weight.stored_bytes for weight in self.weights)

    @property
    def parameters(self) -> int:
        return sum(weight.count for weight in self.weights)

    @property
    def trainable(self) -> int:
        return sum(weight.count for weight in self.weights if weight.trainable)


@lru_cache(maxsize=4096)
def dense_and_routed(segment: Segment) -> tuple[Segment, Segment]:
    """Return the segment twice: without the weights of routed experts, and with those alone."""
    dense, routed = (tuple(each for each in segment.weights if each.routed == wanted) for wanted in (False, True))
    return segment.replace(weights=dense), segment.replace(weights=routed)


class Profile(Record, frozen=True, kw_only=True, eq=False):
    """A profile holds the segments of one micro-batch's pass through a model."""

    embedding: Segment
    blocks: tuple[Segment, ...]
    head: Segment
    context: Segment = Segment(weights=(), forward=Span(), forward_kernels=())  # masks and rotary tables
    buffer_bytes: int = 0
    cuda: bool = True
    router_loss: bool = False

    __hash__ = object.__hash__


class ExpertSizes(Record, frozen=True, kw_only=True):
    """These are the sizes of one block's routed experts."""

    count: int
    active: int  # for each token
    expert_bytes: int  # of one expert's matrices

    @property
    def size_bytes(self) -> int:
        return self.count * self.expert_bytes


class Piece(Record, frozen=True, kw_only=True):
    """A piece is what a device map places as a whole, with the memory that it needs of the device that runs it."""

    role: Literal["embedding", "block", "head"]
    modules: tuple[str, ...]
    weight_bytes: int  # parameters and buffers; a head's includes `tied_bytes`
    tied_bytes: int = 0  # the part of a head that is the embedding's matrix
    cache_bytes: int = 0  # the most that its keys and values ever hold
    working_bytes: int = 0  # the most that is alive while it runs, beside weights and caches
    experts: ExpertSizes | None = None  # among its weights; they may be placed apart from the rest

    @property
    def dense_bytes(self) -> int:
        return self.weight_bytes - (self.experts.size_bytes if self.experts else 0)
