"""Lets `save` and `load` find the engine behind a model that `parallelize` has split.

Such a model's own tensors are slices, or 16-bit copies. Only its engine knows where they lie in the whole.
"""

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn

ENGINE = "engine"  # the key of its counters in a step


class ShardedState(Protocol):
    """This is what the store asks of an engine."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def state(self) -> dict[str, Any]: ...

    def load_state(self, loaded: Mapping[str, Any]) -> None: ...

    def weight_views(self) -> dict[str, torch.Tensor]: ...

    def weight_names(self) -> set[str]: ...

    def publish_weights(self) -> None: ...

    def adopt_weights(self) -> None: ...

    def optimizer_names(self) -> dict[torch.Tensor, str]: ...


_engines: weakref.WeakKeyDictionary[nn.Module, weakref.ref[ShardedState]] = weakref.WeakKeyDictionary()


def register_engine(engine: ShardedState) -> None:
    _engines[engine.model] = weakref.ref(engine)


def engine_of(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> ShardedState | None:
    """Return the engine that trains `model`, unless `optimizer` is another one than its own."""
    engine = _engines[model]() if model in _engines else None
    return engine if engine and optimizer in (None, engine.optimizer) else None
