"""Replays attention where context-parallel ranks each hold a part of every sequence."""

from shardwise.cost.replay.autograd.tape import Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers.sdpa import Heads, attend


def attend_in_context(
    run: Replay, qkv: tuple[Tensor, ...], mask: Tensor | None, heads: Heads
) -> tuple[Tensor, Tensor | None]:
    """Return what `attend` does, for this rank's positions."""
    cp = run.config.cp
    if cp == 1:
        return attend(run, qkv, mask, heads)
    if run.config.layers.context == "ring":
        return attend(run, qkv, mask, heads._replace(ring=cp))
    # Ulysses (Jacobs et al. 2023): positions are swapped for heads, so every rank has the same causal work.
    counts = heads.q_count, heads.kv_count, heads.kv_count
    swapped = tuple(
        run.exchange(run.copy(x), "cp", x.count // count * share(count, cp) * cp)
        for x, count in zip(qkv, counts, strict=True)
    )
    whole = Heads(
        heads.spec,
        share(heads.q_count, cp),
        share(heads.kv_count, cp),
        cp * heads.queries,
        cp * heads.keys,
        heads.batch,
    )
    out, weights = attend(run, swapped, mask, whole)
    del swapped
    return run.copy(run.exchange(out, "cp", heads.products * heads.queries * heads.spec.value_dim)), weights
