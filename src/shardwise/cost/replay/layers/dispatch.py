"""Replays the way of tokens to the expert-parallel ranks that hold their experts, and back. Routing counts as even."""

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


def sent(run: Replay, rows: Tensor) -> Tensor:
    """Exchange rows that are sorted by expert, and sort those that arrive by expert again."""
    return rows if run.config.ep == 1 else _reordered(run, run.exchange(rows, "ep"))


def returned(run: Replay, rows: Tensor) -> Tensor:
    return rows if run.config.ep == 1 else run.exchange(_reordered(run, rows), "ep")


def _reordered(run: Replay, rows: Tensor) -> Tensor:
    def backward(gradient: Tensor) -> InputGradients:
        return (run.map(gradient),)

    return run.record(run.map(rows), (rows,), backward)
