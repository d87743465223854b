import random
import runpy
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.regression.shift import pairs_in_tail, relative_shift

simulation = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "gate_error_rates.py")
SCENARIOS, rates = simulation["SCENARIOS"], simulation["rates"]

speeds = st.lists(st.floats(1, 1e6), min_size=3, max_size=12)


@pytest.mark.parametrize(("first", "second"), [(3, 3), (3, 9), (5, 5), (7, 4), (8, 8)])
def test_the_tail_is_that_of_every_order_counted(first, second):
    least = first * (first - 1) // 2
    statistics = sorted(sum(places) - least for places in combinations(range(first + second), first))
    cut = pairs_in_tail(first, second)
    assert sum(u <= cut for u in statistics) <= len(statistics) / 20 < sum(u <= cut + 1 for u in statistics)


def test_the_tail_is_the_published_one():
    # Mann-Whitney critical values, one-sided at 5%.
    assert [pairs_in_tail(n, n) for n in (10, 15, 20)] == [27, 72, 138]


@pytest.mark.parametrize("runs", [10, 60])  # counted exactly, and approximated
def test_the_interval_covers_the_true_change_nine_times_in_ten_under_skewed_noise(runs):
    draw = random.Random(1)

    def covered():
        golden, run = ([level / (1 + draw.expovariate(20)) for _ in range(runs)] for level in (100, 93))
        low, high = relative_shift(golden, run).interval
        return low <= -0.07 <= high

    assert 0.86 <= sum(covered() for _ in range(400)) / 400 <= 0.95


@given(speeds, speeds, st.floats(0.5, 2))
def test_scaling_the_run_scales_the_change_and_its_interval(golden, run, factor):
    change, (low, high) = relative_shift(golden, run)
    scaled, interval = relative_shift(golden, [speed * factor for speed in reversed(run)])
    assert low <= change <= high
    assert [1 + value for value in (scaled, *interval)] == pytest.approx(
        [factor * (1 + v) for v in (change, low, high)]
    )


@pytest.mark.parametrize("name", SCENARIOS)
def test_error_rates_with_ten_runs_a_side(name):
    found = rates("robust", SCENARIOS[name], trials=1000)
    if SCENARIOS[name].slowdown:
        assert found["regression"] >= 0.95
    else:
        assert found["regression"] <= 0.01
        assert found["pass"] >= 0.90
