"""Chooses the predictor of a model: its description if it has one, and otherwise a trace."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.console import progress
from shardwise.cost import predict as described
from shardwise.cost.predictor import Predictor
from shardwise.spec.errors import require_extra, shown
from shardwise.spec.model import Model


@contextmanager
def predictor_for(model: Model, *, trace: bool = False) -> Iterator[Predictor]:
    """Yield the predictor. A trace takes seconds, so progress is shown while it is in use."""
    if model.shape and not trace:
        yield described
        return
    _require_torch(model)
    with progress("Tracing the real model"):
        from shardwise.tracing import predict as traced

        yield traced


def generates(model: Model) -> bool:
    """Say whether the model generates text, as an encoder such as BERT does not."""
    if model.shape:
        return True
    _require_torch(model)
    from shardwise.tracing import predict as traced

    return traced.generates(model)


def _require_torch(model: Model) -> None:
    kind = shown(model.id.model_type)
    require_extra("run", "--trace" if model.shape else f"the model type {kind} has to be traced, which")
