"""Defines the objective that the engine minimises. It is passed in, so a new loss changes nothing in the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from shardwise.engine.micro_batches import MicroBatches
from shardwise.modeling.structure import ModelStructure
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.layout import Layout


class Objective(ABC):
    """An objective says how a batch is cut into micro-batches, and what the loss of each is."""

    @abstractmethod
    def micro_batches(self, batch: Any) -> MicroBatches:
        """Return this replica's micro-batches of the whole batch, with weights that sum to 1 over all replicas."""

    @abstractmethod
    def loss(self, model: Callable[..., Any], micro_batch: MicroBatch) -> Tensor:
        """Call `model`, and return the micro-batch's mean loss times its weight.

        On a stage that is not the last, the call does not return: it leaves by `Finished`.
        """

    def skip_padding(self) -> None:
        """From now on spend no work on a batch's padding, if this objective knows how."""
        return

    def running(self, micro_batches: list[MicroBatch]) -> AbstractContextManager[object]:
        """Return the context of all forward and backward passes over these micro-batches."""
        return nullcontext()

    def begin_step(self, micro_batches: list[MicroBatch], forward_only: Callable[[], object], scale: float) -> None:
        """Prepare a step. `forward_only` runs the whole batch without gradients, for what must be known first."""
        return

    def before_backward(self) -> None:
        """Prepare a backward pass."""
        return

    def extra_loss(self) -> Tensor | float:
        """Return the part of the step's loss that is no sum over micro-batches."""
        return 0.0


MakeObjective = Callable[[ModelStructure, Layout, Mesh], Objective]


class Finished(Exception):
    """This leaves the model's forward early, with what the caller wanted from it."""

    def __init__(self, result: Tensor) -> None:
        self.result = result
