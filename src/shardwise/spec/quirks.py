"""Records the accidents of a family's code in transformers. They move memory and time, and never the result."""

from typing import Literal

from shardwise.spec.record import Record


class Quirks(Record, frozen=True, kw_only=True, cache_hash=True):
    """Quirks say how a family writes the same mathematics, and so what temporaries exist. The defaults are Llama's."""

    # halves: rotates whole heads. halves-fp32: with fp32 tables. joined: rotates a part and joins the rest on.
    # pairs: as joined, on neighbouring pairs. products: four products of half-heads. complex: one complex product.
    rotary: Literal["halves", "halves-fp32", "joined", "pairs", "products", "complex"] = "halves"
    # Eager scores. fp32: softmax in fp32. native: in the scores' type. fp32-product: the product in fp32 too.
    # biased: the product adds ALiBi. filled: ALiBi is added, then the mask is filled in.
    scores: Literal["fp32", "native", "fp32-product", "biased", "filled"] = "fp32"
    packing: Literal["by-role", "by-head", "by-group"] = "by-role"  # the order in a packed projection's output
    scaled_query: bool = False
    mask: Literal["when-needed", "always", "per-head"] = "when-needed"
    mask_windows: tuple[int | None, ...] = ()  # masks that the model makes even if no layer uses them
    # What a block keeps in variables after its last use. outputs: each half's, to the end of the block.
    # weights: the attention weights, until the next block returns. everything: both, and the norms' outputs.
    keeps: Literal["nothing", "outputs", "weights", "everything"] = "nothing"
    bare_products: bool = False  # `x @ weight.T + bias`, so autocast neither caches the weight nor casts the bias
    positions_per_row: bool = False  # a learned table is looked up for each sequence, not once
    has_sdpa: bool = True  # otherwise transformers runs it with eager attention
    attention_interface: bool = True  # it calls the attention function that `--recompute attention` wraps
    has_flash: bool = True  # otherwise transformers refuses flash attention
    late_head_norms: bool = False  # queries and keys are normed after they are rotated
    position_axes: int = 1  # with more, each sequence has rotary tables of its own, made from one for each axis
    dense_experts: bool = False  # every expert runs on every token, and those not chosen see zeros
    fp32_residual: bool = False  # the stream between blocks
    fp32_logits: bool = False
    keeps_lookup: bool = False  # the rows of the per-layer table, until all blocks are done
    keeps_picks: bool = False  # each block hands the keys that its indexer picked to the next
