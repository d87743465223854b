"""Replays attention where context-parallel ranks each hold a part of every sequence."""

from math import gcd

from shardwise.cost.replay.autograd.tape import InputGradients, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers.sdpa import Heads, attend


def attend_in_context(
    run: Replay, qkv: tuple[Tensor, ...], mask: Tensor | None, heads: Heads
) -> tuple[Tensor, Tensor | None]:
    """Return what `attend` does, for this rank's positions."""
    cp = run.config.cp
    if cp == 1 or run.config.layers.context == "ring":
        return _recomputable(run, qkv, mask, heads._replace(ring=cp))
    # Ulysses (Jacobs et al. 2023): positions are swapped for heads, so every rank has the same causal work.
    own, group = share(heads.q_count, cp), share(heads.q_count, heads.kv_count)
    whole = Heads(heads.spec, own, own // gcd(own, group), cp * heads.queries, cp * heads.keys, heads.batch)
    query, key, value = qkv
    swapped = (
        _own_heads(run, query, heads.q_count, whole.q_count),
        _own_heads(run, key, heads.kv_count, whole.kv_count),
        _own_heads(run, value, heads.kv_count, whole.kv_count),
    )
    out = _recomputable(run, swapped, mask, whole)[0]
    del swapped
    out = _swap(run, out, to_heads=False)
    count = heads.products * heads.queries * heads.spec.value_dim
    return out if out.count == count else run.copy(run.slice(out, count)), None


def _recomputable(
    run: Replay, qkv: tuple[Tensor, ...], mask: Tensor | None, heads: Heads
) -> tuple[Tensor, Tensor | None]:
    if not run.config.recompute_attention or run.config.attention == "flash":
        return attend(run, qkv, mask, heads)
    held = [mask] if mask else []
    mask = mask and mask.view()
    return run.checkpoint(lambda *again: attend(run, again, mask, heads)[0], qkv, held), None


def _own_heads(run: Replay, x: Tensor, heads: int, own: int) -> Tensor:
    """Repeat or pad `heads` until each rank can have its `own`, and swap them for the other ranks' positions."""
    x, count = run.autocast_down(x), x.count // heads * own * run.config.cp
    return _swap(run, x if count == x.count else run.pad(x, count), to_heads=True)


def _swap(run: Replay, x: Tensor, *, to_heads: bool) -> Tensor:
    """Replay an all-to-all with the copies around it. One sequence needs none on the side of its positions."""
    count, itemsize, is_one = x.count, x.itemsize, run.config.batch == 1

    def swapped(to_heads: bool) -> Tensor:
        like = Tensor(None, count, itemsize)
        sent = run.map(like) if to_heads or not is_one else None
        run.communicate("all_to_all", like.size_bytes, "cp")
        arrived = run.new(count, itemsize)
        del sent
        return arrived if to_heads and is_one else run.map(arrived)

    def backward(_: Tensor) -> InputGradients:
        return (swapped(not to_heads),)

    return run.record(run.once(lambda: swapped(to_heads)), (x,), backward)
