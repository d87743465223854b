"""Under torchrun every process runs the whole command. What must happen once, or come out alike, happens here."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch

from shardwise.launcher.launch import LaunchConfig, Rank, is_main, launch, torchrun_world
from shardwise.spec.errors import DoesNotFitError, ShardwiseError

Result = TypeVar("Result")


def on_rank_zero(function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 alone, and give every process its result or its error."""
    world = torchrun_world()
    if world is None:
        return function()

    def attempt(rank: Rank) -> Result | ShardwiseError | None:
        try:
            return function() if rank.index == 0 else None
        except ShardwiseError as error:
            return error

    # This starts the process group before there is a plan. One that can serve GPUs serves CPU ranks too.
    gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    outcome = launch(attempt, ranks=LaunchConfig(count=world[1], kind="gpu" if gpus else "cpu"))[0]
    if isinstance(outcome, DoesNotFitError) and not is_main():
        outcome.answer = None  # one rank prints the figures
    if isinstance(outcome, ShardwiseError):
        raise outcome
    return outcome  # type: ignore[return-value]  # None only on the other ranks
