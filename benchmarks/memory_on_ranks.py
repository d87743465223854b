"""Predicted peak memory against each real rank's allocator, under drawn splits over gloo.

python benchmarks/memory_on_ranks.py [--cases 12] [--seed 0] [--axes]
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.cost.cases import predicted
from tests.cost.ranks import AXES, draw_axes, draw_split, measured_on_ranks, rank_errors

GRIDS = [(2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 1, 4), (4, 1, 1)]


def drawn(seed, count, *, axes):
    for grid in (2, 4, 8) if axes else GRIDS:
        rngs = [random.Random(f"{seed} {grid} {index}") for index in range(count)]
        if axes:
            yield f"{grid} ranks", [draw_axes(rng, grid, AXES[at % len(AXES)]) for at, rng in enumerate(rngs)]
        else:
            yield "dp {} × tp {} × pp {}".format(*grid), [draw_split(rng, *grid) for rng in rngs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=12, help="for each grid")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--axes", action="store_true", help="draw --cp, --ep and offloaded state, on 2, 4 and 8 ranks")
    options = parser.parse_args()
    every = []
    for name, cases in drawn(options.seed, options.cases, axes=options.axes):
        errors = []
        for case, readings in zip(cases, measured_on_ranks(cases), strict=True):
            found = rank_errors(predicted(*case, f"{case[2].ranks}xcpu:1GiB"), readings)
            errors += map(abs, found)
            if max(map(abs, found)) > 0.03:
                print("  over 3%:", *(f"{error:+.1%}" for error in found), case[0]["model_type"], *case[1:])
        every += errors
        print(name, f" median {statistics.median(errors):.2%}  worst {max(errors):.2%}", flush=True)
    within = sum(error <= 0.03 for error in every)
    print(f"{within} of {len(every)} ranks within 3%, median {statistics.median(every):.2%}, worst {max(every):.2%}")
