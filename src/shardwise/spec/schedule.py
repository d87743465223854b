"""Gives the pipeline schedules (GPipe, 1F1B, interleaved 1F1B) as data: what each rank does, in order, and when.

Stage `s` of `pp * virtual_stages` runs on rank `s % pp`. Every schedule takes any number of micro-batches.
"""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from shardwise.spec.layout import Schedule

BACKWARD_TICKS = 2  # a backward pass does two matrix products for each one of the forward pass


class Pipeline(NamedTuple):
    schedule: Schedule
    pp: int
    virtual_stages: int
    micro_batches: int

    @property
    def stages(self) -> int:
        return self.pp * self.virtual_stages


class Action(NamedTuple):
    kind: Literal["forward", "backward"]
    stage: int
    micro_batch: int


class Slot(NamedTuple):
    """A slot places an action in time, as if all stages cost the same and messages took no time."""

    start: int
    end: int
    action: Action


def actions(pipeline: Pipeline, rank: int) -> list[Action]:
    """List one rank's passes in order: warm-up forwards, then backward and forward in turn (1F1B).

    Under GPipe, every forward pass is part of the warm-up.
    """
    stages = range(rank, pipeline.stages, pipeline.pp)
    rounds = _rounds(pipeline)
    forwards = [Action("forward", stage, i) for group in rounds for stage in stages for i in group]
    backwards = [Action("backward", stage, i) for group in rounds for stage in reversed(stages) for i in group]
    ahead = in_flight(pipeline, rank)
    work = forwards[:ahead]
    for i, backward in enumerate(backwards):
        work += [backward, *forwards[ahead + i : ahead + i + 1]]
    return work


def in_flight(pipeline: Pipeline, rank: int) -> int:
    """Return the most forward passes (of one stage each) that wait on this rank for their backward pass."""
    total = pipeline.micro_batches * pipeline.virtual_stages
    later_ranks = pipeline.pp - 1 - rank
    if pipeline.schedule == "gpipe":
        return total
    if pipeline.virtual_stages == 1:
        return min(total, later_ranks + 1)
    # As in Narayanan et al. 2021, "Efficient Large-Scale Language Model Training on GPU Clusters", section 2.2.2.
    return min(total, 2 * later_ranks + (pipeline.virtual_stages - 1) * len(_rounds(pipeline)[0]) + 1)


def _rounds(pipeline: Pipeline) -> list[range]:
    """Group the micro-batches that visit a rank's stages together: at least `pp` in each, the longest first."""
    total = pipeline.micro_batches
    count = max(1, total // pipeline.pp)
    sizes = (total // count + (i < total % count) for i in range(count))
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def consumer(pipeline: Pipeline, action: Action) -> Action | None:
    """Return the action of a neighbouring stage that needs this one's result, if there is one."""
    stage = action.stage + (1 if action.kind == "forward" else -1)
    return action._replace(stage=stage) if 0 <= stage < pipeline.stages else None


def timeline(pipeline: Pipeline, *, training: bool = True) -> list[Slot]:
    """Schedule all ranks' actions, each as early as its input and its rank allow, and sort them by their ends."""
    return sorted(_slots(pipeline, training), key=lambda slot: (slot.end, slot.action))


def _slots(pipeline: Pipeline, training: bool) -> Iterator[Slot]:
    queues = [
        deque(action for action in actions(pipeline, rank) if training or action.kind == "forward")
        for rank in range(pipeline.pp)
    ]
    arrivals = {Action("forward", 0, i): 0 for i in range(pipeline.micro_batches)}
    arrivals |= {Action("backward", pipeline.stages - 1, i): 0 for i in range(pipeline.micro_batches)}
    clocks = [0] * pipeline.pp
    awake = [0]
    while awake:
        rank = awake.pop()
        while queues[rank] and queues[rank][0] in arrivals:
            action = queues[rank].popleft()
            start = max(clocks[rank], arrivals[action])
            clocks[rank] = start + (1 if action.kind == "forward" else BACKWARD_TICKS)
            yield Slot(start, clocks[rank], action)
            if following := consumer(pipeline, action):
                arrivals[following] = clocks[rank]
                awake.append(following.stage % pipeline.pp)
    assert not any(queues), f"{pipeline} deadlocks"
