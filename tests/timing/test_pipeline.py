"""The closed form of a pipeline against a simulation of the schedule that really runs."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.cost.timing.training import bubble_seconds
from shardwise.spec.schedule import Action, Pipeline, actions, consumer


def simulated(pipeline, rank_seconds):
    queues = [deque(actions(pipeline, rank)) for rank in range(pipeline.pp)]
    ready = {Action("forward", 0, i): 0.0 for i in range(pipeline.micro_batches)}
    ready |= {Action("backward", pipeline.stages - 1, i): 0.0 for i in range(pipeline.micro_batches)}
    clocks = [0.0] * pipeline.pp
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and queue[0] in ready:
                action = queue.popleft()
                share = (1 if action.kind == "forward" else 2) / 3 / pipeline.virtual_stages
                clocks[rank] = max(clocks[rank], ready[action]) + share * rank_seconds[rank]
                ready[consumer(pipeline, action)] = clocks[rank]
    return max(clocks)


def closed_form(pipeline, rank_seconds):
    pace, count = max(rank_seconds), pipeline.micro_batches
    return count * pace + bubble_seconds(pace, sum(rank_seconds), count, pipeline.virtual_stages)


@given(
    st.sampled_from([("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)]),
    st.integers(2, 6),
    st.integers(1, 18),
)
def test_equal_stages_are_exact(kind, pp, micro_batches):
    pipeline = Pipeline(kind[0], pp, kind[1], micro_batches)
    assert closed_form(pipeline, [1] * pp) == pytest.approx(simulated(pipeline, [1] * pp))


@given(st.lists(st.floats(1, 1.5), min_size=2, max_size=8), st.integers(1, 24))
def test_uneven_stages(seconds, micro_batches):
    def ratio(schedule, chunks, costs):
        pipeline = Pipeline(schedule, len(costs), chunks, micro_batches)
        return closed_form(pipeline, costs) / simulated(pipeline, costs)

    assert ratio("gpipe", 1, seconds) == pytest.approx(1)
    assert ratio("1f1b", 1, sorted(seconds)) == pytest.approx(1)  # the head makes the last stage the slowest
    assert ratio("1f1b", 1, seconds) == pytest.approx(1, abs=0.2)
    assert ratio("interleaved", 2, seconds) == pytest.approx(1, abs=0.2)
