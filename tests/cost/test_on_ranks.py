"""Predicted memory against each real rank's allocator."""

import random

from tests.cost.cases import predicted
from tests.cost.ranks import draw_split, measured_on_ranks, rank_errors


def test_drawn_splits_match_each_rank():
    grids = [(2, 1, 1), (1, 2, 1), (1, 1, 2)] * 4
    cases = [draw_split(random.Random(f"test {seed}"), *grid) for seed, grid in enumerate(grids)]
    for case, readings in zip(cases, measured_on_ranks(cases), strict=True):
        assert max(map(abs, rank_errors(predicted(*case, "2xcpu:1GiB"), readings))) <= 0.03, case
