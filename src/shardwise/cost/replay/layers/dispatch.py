"""Replays the way of tokens to the expert-parallel ranks that hold their experts, and back. Routing counts as even."""

from collections.abc import Callable

from shardwise.cost.replay.autograd.tape import InputGradients, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.spec.shape import Linear


def held_here(run: Replay, matrix: Linear) -> Linear:
    """Describe this rank's part of the experts' stacked matrix."""
    ep = run.config.ep
    return matrix if ep == 1 else matrix.replace(copies=matrix.copies // ep, split="none")


def own_slice(run: Replay, x: Tensor) -> Tensor:
    """Take the tokens that this rank sends, of those that all its tensor-parallel peers have."""
    return x if run.config.tp == 1 else run.slice(x, x.count // run.config.tp)


def among_all(run: Replay, x: Tensor, count: int) -> Tensor:
    """Put this rank's results among zeros, for the sum over its tensor-parallel peers."""
    return x if run.config.tp == 1 else run.pad(x, count)


def on_their_ranks(
    run: Replay, x: Tensor, shares: Tensor, active: int, mix: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Replay the engine's hooks around stock experts, which `mix` rows that have one pick each, with their shares."""
    order, own_experts = run.indices(shares.count), run.indices(shares.count)
    run.communicate("all_to_all", 0, "ep")  # the counts
    shares = _travel(run, shares, 1, order, outward=True)
    arrived = _travel(run, x, active, order, outward=True)
    out = _travel(run, mix(arrived, shares), active, order, outward=False)
    del own_experts
    return out


def _travel(run: Replay, x: Tensor, picks: int, order: Tensor, *, outward: bool) -> Tensor:
    """Send each row to its `picks` experts, or bring their results back and add them. Gradients go the other way."""
    spread = Tensor(None, x.count * picks if outward else x.count, x.itemsize)

    def moved(outward: bool) -> Tensor:
        rows = run.map(spread) if outward else None
        run.communicate("all_to_all", spread.size_bytes, "ep")
        rows = run.new(spread.count, spread.itemsize)
        if outward:
            return rows
        rows = run.map(rows)
        return rows if picks == 1 else run.reduce(rows, spread.count // picks)

    def backward(_: Tensor) -> InputGradients:
        return (moved(not outward),)

    # The order is kept beside the graph, so a recomputation does not go on for its sake.
    last_save = run.last_save
    out = run.record(moved(outward), (x,), backward, (order,))
    run.last_save = last_save
    return out


def _sorts_twice(run: Replay) -> bool:
    layers = run.config.layers
    return layers.always_dispatches or (run.config.ep > 1 and layers.own_experts)


def sent(run: Replay, rows: Tensor, picks: int) -> Tensor:
    """Exchange rows that are sorted by expert, and sort those that arrive by expert again."""
    return _reordered(run, _exchanged(run, rows, picks, outward=True)) if _sorts_twice(run) else rows


def returned(run: Replay, rows: Tensor, picks: int) -> Tensor:
    return _exchanged(run, _reordered(run, rows), picks, outward=False) if _sorts_twice(run) else rows


def _exchanged(run: Replay, rows: Tensor, picks: int, *, outward: bool) -> Tensor:
    """Without `ep`, tensor-parallel peers gather a row for each pick. Their region has counted one for each token."""
    if run.config.ep > 1:
        return run.exchange(rows, "ep")
    if run.config.tp == 1 or picks == 1:
        return rows
    more_bytes = rows.size_bytes // picks * (picks - 1)

    def backward(gradient: Tensor) -> InputGradients:
        run.communicate("reduce_scatter" if outward else "all_gather", more_bytes)
        return (gradient,)

    run.communicate("all_gather" if outward else "reduce_scatter", more_bytes)
    return run.record(rows.view(count=rows.count), (rows,), backward)


def _reordered(run: Replay, rows: Tensor) -> Tensor:
    def backward(gradient: Tensor) -> InputGradients:
        return (run.map(gradient),)

    return run.record(run.map(rows), (rows,), backward)
