"""Replays the attention masks and rotary tables that a model makes once for all its blocks, and RoPE itself."""

from typing import NamedTuple

from shardwise.cost.replay.autograd.tape import BY_HEAD, BY_TOKEN, FP32, INDEX_BYTES, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.spec.shape import Attention, Shape


class Positions(NamedTuple):
    """These are the mask, rotary table and position ids that the blocks of one window size share."""

    mask: Tensor | None = None
    table: Tensor | None = None  # stands for the cosines, and holds the memory of the sines too
    ids: Tensor | None = None
    per_layer: Tensor | None = None  # all blocks' inputs of their own

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor]


def make_positions(run: Replay, shape: Shape, kinds: list[Attention], itemsize: int) -> dict[int | None, Positions]:
    if not kinds:
        return {}
    config, by_window = run.config, {kind.window: kind for kind in sorted(kinds, key=lambda kind: kind.rotary_dim > 0)}
    axes = run.quirks.position_axes
    rows = config.rows if config.cached or axes > 1 else config.tokens  # generation gives each sequence its own
    ids = run.indices(rows * (axes + 1 if config.cached and axes > 1 else 1))
    unused = {window: kinds[0].replace(window=window) for window in run.quirks.mask_windows}
    masks = {window: _mask(run, attention, itemsize) for window, attention in (unused | by_window).items()}
    if run.quirks.scores == "biased":
        ids = run.new(config.batch * share(kinds[0].heads, config.tp) * config.visible(None), itemsize)
    elif run.quirks.scores == "filled":
        ids = run.new(kinds[0].heads * (shape.max_seq or config.tokens), FP32)
    made: dict[int | None, Positions] = {}
    table = None
    for window, attention in by_window.items():
        if attention.rotary_dim and (table is None or shape.rotary_per_window):
            table = _table(run, attention, rows, itemsize)
        made[window] = Positions(masks[window], table, ids)
    return {window: Positions(mask, None, ids) for window, mask in masks.items()} | made


def _table(run: Replay, attention: Attention, rows: int, itemsize: int) -> Tensor:
    count = rows * attention.rotary_dim
    if run.quirks.rotary in ("halves-fp32", "complex"):
        itemsize = FP32
    if run.quirks.rotary in ("complex", "pairs") or attention.sinks:  # these keep each frequency once
        count //= 2
    run.scratch(count * max(4, 2 * run.quirks.position_axes) * FP32)
    run.launch(count * 8 * FP32, 8)
    return run.new(2 * count, itemsize).view(count=count)


def _mask(run: Replay, attention: Attention, itemsize: int) -> Tensor | None:
    config = run.config
    config = config._replace(tokens=config.tokens * config.cp)  # a rank attends to whole sequences
    keys = config.visible(attention.window)
    if config.attention == "flash" or config.layers.own_attention or attention.indexer:
        return None
    is_plain = not (attention.window and keys >= attention.window) and (config.tokens == 1 or config.past == 0)
    if config.attention == "sdpa" and is_plain and run.quirks.mask == "when-needed" and not config.padded:
        return None
    plane = config.tokens * keys
    run.scratch((config.tokens + keys) * INDEX_BYTES + (3 * plane if attention.window else plane))
    run.launch(2 * plane, 4)
    boolean = run.new((config.batch if config.padded else 1) * plane, 1).view(count=config.batch * plane)
    if run.quirks.mask == "per-head":
        return run.new(boolean.count * attention.heads, itemsize)
    if config.attention == "sdpa":
        return boolean
    additive = run.map(boolean, itemsize=itemsize)
    return run.map(additive, itemsize=1) if run.quirks.scores == "filled" else additive


def rotate(run: Replay, x: Tensor, table: Tensor, attention: Attention, head_dim: int) -> Tensor:
    """Replay RoPE on `x`, which holds heads of `head_dim`, of which the first `rotary_dim` elements turn."""
    style, turned = run.quirks.rotary, x.count // head_dim * attention.rotary_dim
    if run.config.layers.fused_elementwise:
        return run.scale(x)
    if style == "complex":
        return run.cast(run.mul(run.cast(x, FP32), table), x.itemsize)
    if style == "products":
        first, second = run.split(x, (x.count // 2,) * 2)
        halves = [run.add(run.mul(a, table), run.mul(b, table)) for a, b in ((first, second), (second, first))]
        return run.cat(halves)
    if style in ("halves", "halves-fp32"):
        out = _turn(run, x, table)
        return run.cast(out, x.itemsize) if style == "halves-fp32" else out
    if style == "pairs":
        table = run.new(4 * table.count, table.itemsize).view(count=2 * table.count)
    part, rest = run.slice(x, turned), run.slice(x, x.count - turned)
    return run.cat((_turn(run, part, table), rest), BY_TOKEN if style == "pairs" else BY_HEAD)


def _turn(run: Replay, x: Tensor, table: Tensor) -> Tensor:
    half = x.count // 2
    straight = run.mul(x, table)
    first, second = run.slice(x, half), run.slice(x, x.count - half)
    return run.add(straight, run.mul(run.cat((run.scale(second), first)), table))
