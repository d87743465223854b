from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise import InputError
from shardwise.search.layouts.partition import balance, balance_within


def every_cut(count, stages):
    for inner in combinations(range(1, count), stages - 1):
        yield [range(start, stop) for start, stop in pairwise((0, *inner, count))]


def dearest(costs, cut):
    return max(sum(costs[i] for i in items) for items in cut)


def test_a_head_that_costs_three_blocks_gets_its_own_stage():
    assert balance([1, 1, 1, 3], stages=2) == [range(3), range(3, 4)]


def test_equal_blocks_are_spread_evenly():
    assert sorted(map(len, balance([0.1] * 126, 16))) == [7] * 2 + [8] * 14


def test_more_stages_than_blocks_is_refused():
    with pytest.raises(InputError, match="2 blocks cannot fill 3 stages"):
        balance([1, 1], 3)


def test_the_deepest_model_is_cut_without_recursion():
    assert {len(items) for items in balance([1.0] * 10_000, 5_000)} == {2}


@settings(max_examples=400)
@given(st.data())
def test_the_cut_is_the_best_that_brute_force_finds_under_memory_limits(data):
    count = data.draw(st.integers(1, 9))
    stages = data.draw(st.integers(1, count))
    costs = data.draw(st.lists(st.integers(0, 20), min_size=count, max_size=count))
    sizes = data.draw(st.lists(st.integers(0, 9), min_size=count, max_size=count))
    limits = data.draw(st.lists(st.integers(3, 30), min_size=stages, max_size=stages))

    def fits(stage, items):
        return sum(sizes[i] for i in items) <= limits[stage]

    cuts = list(every_cut(count, stages))
    allowed = [cut for cut in cuts if all(fits(stage, items) for stage, items in enumerate(cut))]
    found = balance_within([cost / 10 for cost in costs], stages, fits)

    assert dearest(costs, balance(costs, stages)) == min(dearest(costs, cut) for cut in cuts)
    if allowed:
        assert found in allowed
        assert dearest(costs, found) == min(dearest(costs, cut) for cut in allowed)
    else:
        assert found is None
