"""Describes the structure of a decoder, in enough detail to count its weights and to replay its operations."""

from collections.abc import Iterator
from typing import Literal

from shardwise.spec.quantization import Quantization
from shardwise.spec.quirks import Quirks
from shardwise.spec.record import Record

Split = Literal["columns", "rows", "none"]  # which side of a matrix tensor parallelism divides: outputs or inputs


# clamped-swiglu is gpt-oss's gate. The three long-hand forms of GELU are several kernels each.
Activation = Literal["silu", "gelu", "relu", "relu2", "gelu_new", "gelu_fast", "gelu-bloom", "clamped-swiglu"]


class Linear(Record, frozen=True, kw_only=True):
    name: str  # the module's own name
    inputs: int
    outputs: int
    bias: bool = False
    split: Split = "none"
    copies: int = 1  # experts are stacked in one tensor
    module: bool = True  # False for a bare parameter, which bitsandbytes passes over
    adaptable: bool = True  # whether peft can put an adapter on it by name
    packed: bool = True  # False where a quantized checkpoint's ignore list leaves it in floats
    scheme: Quantization | None = None  # where a checkpoint mixes formats, and this layer's is not the main one

    @property
    def parameters(self) -> int:
        return self.copies * self.outputs * (self.inputs + 1 if self.bias else self.inputs)


class Norm(Record, frozen=True, kw_only=True):
    # rms: computed in fp32, cast back, then scaled. rms-late: scaled in fp32, then cast back.
    # rms-offset: as rms-late, by 1 + weight. rms-wide: as rms-late, by an fp32 copy of the weight.
    # layer: torch's LayerNorm.
    kind: Literal["rms", "rms-late", "rms-offset", "rms-wide", "layer"]
    width: int
    bias: bool = False
    learned: bool = True

    @property
    def parameters(self) -> int:
        if not self.learned:
            return 0
        return 2 * self.width if self.bias else self.width


class Latent(Record, frozen=True, kw_only=True):
    """These are the ranks of the bottlenecks that queries, keys and values pass in multi-head latent attention."""

    query_rank: int | None
    kv_rank: int


class Indexer(Record, frozen=True, kw_only=True):
    """In DeepSeek's sparse attention, an indexer picks the keys that each query sees. It is never trained."""

    top_k: int
    heads: int
    head_dim: int
    projections: tuple[Linear, ...]  # to its queries, key and head weights; none if an earlier layer's pick is reused

    @property
    def vector_parameters(self) -> int:
        return 2 * self.head_dim if self.projections else 0  # a LayerNorm on its key


class Mixer(Record, frozen=True, kw_only=True):
    """A mixer is the half of a block that lets positions see each other: attention, or a recurrent layer.

    A new kind is a subclass, and its entry in `cost.replay.layers.mixers`.
    """

    window: int | None = None  # how many positions back it keeps state for, if that is limited

    def linears(self) -> tuple[Linear, ...]:
        raise NotImplementedError

    @property
    def vector_parameters(self) -> int:
        """Count its parameters outside its linear layers."""
        return 0

    def tp_sizes(self) -> tuple[tuple[str, int], ...]:
        """Return the sizes that tensor parallelism divides, each with its name."""
        raise NotImplementedError

    def tp_conflict(self, degree: int) -> tuple[str, int] | None:
        """Return a size that no trainer could shard over so many ranks, if there is one."""
        return next(((name, size) for name, size in self.tp_sizes() if size % degree), None)


class NoMixer(Mixer, frozen=True, kw_only=True):
    """This stands in a block that has only an MLP."""

    def linears(self) -> tuple[Linear, ...]:
        return ()

    def tp_sizes(self) -> tuple[tuple[str, int], ...]:
        return ()


class Attention(Mixer, frozen=True, kw_only=True):
    """This mixer is multi-head, grouped-query or latent attention, whose state is the KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    projections: tuple[Linear, ...]  # one fused, or q, k and v as far as `kv` has them, or those of `latent`
    output: Linear
    norms: tuple[Norm, ...] = ()  # on queries, keys and values, or on the bottlenecks of `latent`
    rotary_dim: int = 0
    latent: Latent | None = None
    dropout: float = 0.0
    softcap: bool = False
    sinks: bool = False
    gated: bool = False  # the query projection is twice as wide, and its other half gates the output
    values_are_keys: bool = False  # one projection serves both
    # lent: later layers attend to this layer's keys and values too. borrowed: it has none, and no cache, of its own.
    kv: Literal["own", "lent", "borrowed"] = "own"
    temperature: bool = False  # queries are scaled by their position
    indexer: Indexer | None = None

    def linears(self) -> tuple[Linear, ...]:
        return (*self.projections, self.output, *(self.indexer.projections if self.indexer else ()))

    @property
    def vector_parameters(self) -> int:
        of_indexer = self.indexer.vector_parameters if self.indexer else 0
        return sum(norm.parameters for norm in self.norms) + (self.heads if self.sinks else 0) + of_indexer

    def tp_sizes(self) -> tuple[tuple[str, int], ...]:
        return ("attention heads", self.heads), ("key/value heads", self.kv_heads)

    def tp_conflict(self, degree: int) -> tuple[str, int] | None:
        """Return a head count that cannot be sharded, if any. With more ranks than KV heads, those are replicated."""
        is_copied = self.heads % degree == 0 and degree % self.kv_heads == 0
        return None if is_copied else super().tp_conflict(degree)


class Mlp(Record, frozen=True, kw_only=True):
    inputs: tuple[Linear, ...]  # gate and up, or one matrix that holds both, or up alone
    output: Linear
    activation: Activation
    gated: bool

    def linears(self) -> Iterator[Linear]:
        yield from (*self.inputs, self.output)


class Experts(Record, frozen=True, kw_only=True):
    count: int
    active: int
    router: Linear
    mlp: Mlp  # its matrices have `count` copies
    shared: Mlp | None = None
    # -fp32: the router's weights are fp32 too. softmax-cast: the shares go back to the logits' type.
    routing: Literal["softmax", "softmax-cast", "softmax-fp32", "sigmoid", "sigmoid-fp32", "top-softmax"] = "softmax"
    shared_gate: Linear | None = None  # scales the shared expert's output, token by token
    latent: tuple[Linear, ...] = ()  # into and out of a narrower space, in which the routed experts work
    # Gemma 4 gives each branch norms of its own: after the shared expert, in the router, and around the routed ones.
    norms: tuple[Norm, ...] = ()

    def linears(self) -> Iterator[Linear]:
        yield self.router
        for mlp in filter(None, (self.mlp, self.shared)):
            yield from mlp.linears()
        yield from filter(None, (self.shared_gate, *self.latent))

    @property
    def vector_parameters(self) -> int:
        """Count its parameters outside its linear layers. A router with a norm also learns a scale for each expert."""
        return sum(norm.parameters for norm in self.norms) + (self.count if self.norms else 0)


class Block(Record, frozen=True, kw_only=True, cache_hash=True):
    """A block is one transformer layer: a mixer, an MLP or both, joined by norms and the residual stream."""

    mixer: Mixer
    mlp: Mlp | Experts | None
    norms: tuple[Norm, ...]
    # pre: a norm before each half. post: a norm on each half's output. sandwich: both.
    # after-sum: a norm on each residual sum. parallel: both halves read the block's input.
    wiring: Literal["pre", "post", "sandwich", "after-sum", "parallel"] = "pre"
    residual_dropout: float = 0.0
    residual_scaled: bool = False
    per_layer: Mlp | None = None  # a third part, gated by the block's share of `Shape.per_layer`, with the last norm
    output_scaled: bool = False
    # Held but not run on text, as in `Shape`: a block that attends to an image.
    other_parameters: int = 0
    other_linears: tuple[Linear, ...] = ()

    def linears(self) -> Iterator[Linear]:
        yield from self.mixer.linears()
        for mlp in (self.mlp, self.per_layer):
            if mlp:
                yield from mlp.linears()

    @property
    def parameters(self) -> int:
        vectors = sum(norm.parameters for norm in self.norms) + self.mixer.vector_parameters
        if isinstance(self.mlp, Experts):
            vectors += self.mlp.vector_parameters
        return vectors + sum(linear.parameters for linear in self.linears()) + self.other_parameters

    @property
    def idle_parameters(self) -> int:
        """Count the parameters of the experts that a token is not routed to."""
        if not isinstance(self.mlp, Experts):
            return 0
        stacked = sum(linear.parameters for linear in self.mlp.mlp.linears())
        return stacked // self.mlp.count * (self.mlp.count - self.mlp.active)


class PerLayerInputs(Record, frozen=True, kw_only=True):
    """Gemma 4's small models give each block an input of its own, from a second table and the token's embedding."""

    vocab: int
    projection: Linear  # under its full name; its outputs are as wide as the table, and hold all blocks' inputs
    norm: Norm  # as wide as one block's input

    @property
    def parameters(self) -> int:
        return self.vocab * self.projection.outputs + self.projection.parameters + self.norm.parameters


class Modules(Record, frozen=True, kw_only=True):
    """This record names the transformers model's modules. With the blocks, they cover every parameter and buffer."""

    before: tuple[str, ...] = ("model.embed_tokens", "model.rotary_emb")  # the token embedding first
    blocks: str = "model.layers"
    after: tuple[str, ...] = ("model.norm", "lm_head")  # the head last
    # LoRA targets also go by these.
    mixer: str = "self_attn"  # within a block
    recurrent: str = "mixer"  # a mixer that is not attention
    mlp: str = "mlp"  # empty if its layers lie in the block itself
    moe: str | None = None  # what holds the router and `experts`, if not `mlp`
    shared: str = "mlp.shared_experts"
    experts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # peft's names for them, from before fusing
    positions: str | None = None  # a learned table, if it is a plain embedding
    untrained: tuple[str, ...] = ()  # runs of name parts, of modules that the loss on text never reaches

    def is_untrained(self, name: str) -> bool:
        return any(f".{part}." in f".{name}." for part in self.untrained)


class Shape(Record, frozen=True, kw_only=True, cache_hash=True):
    """A shape describes a decoder's architecture. How transformers happens to write it is kept apart, in `quirks`."""

    model_type: str
    vocab: int
    hidden: int
    blocks: tuple[Block, ...]
    final_norm: Norm | None
    tied: bool
    max_seq: int | None = None
    hard_limit: bool = False  # `max_seq` is the size of a table of positions, so a longer input fails
    position_rows: int = 0  # of a learned table
    extra_rows: int = 0  # of the embedding, for tokens that the head never predicts
    per_layer: PerLayerInputs | None = None
    embedding_dim: int = 0  # where it differs from `hidden`, and is projected in and out
    embedding_norm: Norm | None = None
    embedding_scaled: bool = False  # within the embedding's own module
    inputs_scaled: bool = False  # after it
    embedding_dropout: float = 0.0
    head_bias: bool = False
    logits: Literal["plain", "scaled", "capped"] = "plain"
    buffer_bytes: int = 0
    rotary_per_window: bool = False  # sliding and full layers have rotary tables of their own
    router_loss: bool = False  # training adds a loss that balances the experts' load
    other_parameters: int = 0  # held but not run on text: a vision or audio tower
    other_linears: tuple[Linear, ...] = ()  # the linear layers among those, each under its full name
    quantization: Quantization | None = None
    modules: Modules = Modules()
    native: bool = True  # transformers builds it with no code from the model's repository
    quirks: Quirks = Quirks()
    tensor_parallel: bool = False  # its tensor-parallel gradients are tested

    @property
    def parameters(self) -> int:
        """Count the distinct parameters, so a tied matrix counts once."""
        width = self.embedding_dim or self.hidden
        tables = self.vocab * width * (1 if self.tied else 2) + self.position_rows * self.hidden
        tables += self.extra_rows * width + (self.per_layer.parameters if self.per_layer else 0)
        if self.head_bias:
            tables += self.vocab
        projections = 2 * self.embedding_dim * self.hidden
        norms = sum(norm.parameters for norm in (self.embedding_norm, self.final_norm) if norm)
        return tables + projections + norms + self.other_parameters + self._over_blocks("parameters")

    @property
    def attentions(self) -> list[Attention]:
        """Return the distinct attention layers, in the order in which they first occur."""
        mixers = dict.fromkeys(block.mixer for block in dict.fromkeys(self.blocks))
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    @property
    def blocks_are_chained(self) -> bool:
        """Say whether every block runs, on nothing but the output of the one before it, as a pipeline needs."""
        borrows = any(a.kv == "borrowed" or (a.indexer and not a.indexer.projections) for a in self.attentions)
        return not (borrows or self.per_layer or any(block.other_parameters for block in set(self.blocks)))

    @property
    def has_experts(self) -> bool:
        return any(isinstance(block.mlp, Experts) for block in self.blocks)

    @property
    def active_parameters(self) -> int:
        return self.parameters - self._over_blocks("idle_parameters")

    def _over_blocks(self, figure: str) -> int:
        counts: dict[Block, int] = {}
        for block in self.blocks:
            counts[block] = counts.get(block, 0) + 1
        return sum(count * int(getattr(block, figure)) for block, count in counts.items())
