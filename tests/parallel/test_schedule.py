from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.parallel.pipeline.runner import program
from shardwise.spec.schedule import Pipeline, actions, in_flight, timeline


@st.composite
def pipelines(draw):
    schedule = draw(st.sampled_from(["gpipe", "1f1b", "interleaved"]))
    virtual = draw(st.integers(2, 4)) if schedule == "interleaved" else 1
    return Pipeline(schedule, draw(st.integers(2, 6)), virtual, draw(st.integers(1, 20)))


@given(pipelines())
def test_every_action_runs_once_and_in_flight_is_the_most_that_waits(pipeline):
    for rank in range(pipeline.pp):
        work = actions(pipeline, rank)
        assert len(set(work)) == len(work) == 2 * pipeline.virtual_stages * pipeline.micro_batches
        waiting = accumulate(1 if action.kind == "forward" else -1 for action in work)
        assert max(waiting) == in_flight(pipeline, rank)


@given(pipelines(), st.booleans())
def test_no_deadlock_even_if_every_message_blocks_both_ranks(pipeline, training):
    programs = [list(program(pipeline, rank, training)) for rank in range(pipeline.pp)]
    arrived = set()
    while any(programs):
        heads = {steps[0] for steps in programs if steps}
        moved = False
        for steps in filter(None, programs):
            operation, action = steps[0]
            if operation == "run":
                starts = action.stage == (0 if action.kind == "forward" else pipeline.stages - 1)
                assert starts or action in arrived
            elif {("send", action), ("receive", action)} <= heads:
                arrived.add(action)
            else:
                continue
            steps.pop(0)
            moved = True
        assert moved


@pytest.mark.parametrize(("schedule", "virtual"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)])
def test_bubble_is_the_published_one(schedule, virtual):
    """(p - 1) / (v m) of the busy time: Narayanan et al. 2021, section 2.2."""
    pp, micro_batches = 4, 8
    busy = 3 * virtual * micro_batches
    end = timeline(Pipeline(schedule, pp, virtual, micro_batches))[-1].end
    assert (end - busy) / busy == pytest.approx((pp - 1) / (virtual * micro_batches))
