"""Set-ups that fill a card, at `max_batch` or as planned, replayed through a model of CUDA's caching allocator.

python benchmarks/allocator_model.py [--seed N] [--count N]
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from shardwise.hardware.cluster import describe
from tests.fit.caching_allocator import peak_live
from tests.fit.setups import draw_setup, outcome, record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--count", type=int, default=40)
    args = parser.parse_args()
    os.environ["SHARDWISE_HOME"] = tempfile.mkdtemp()
    rng, results = random.Random(args.seed), defaultdict(list)
    while len(results["all"]) < args.count:
        if (drawn := draw_setup(rng)) is None:
            continue
        name, prediction = drawn
        lifetimes, device = record(name, prediction), prediction.devices[0]
        used, workload = outcome(prediction, lifetimes), prediction.workload
        unused = used and 1 - used / device.capacity_bytes
        for key in ("all", workload.stack, "as planned" if prediction.max_batch is None else "at max_batch"):
            results[key].append((unused, peak_live(lifetimes) / device.capacity_bytes))
        split = prediction.layout or prediction.placement
        case = (
            f"{name} on {describe(prediction.cluster)}, {workload.stack} {workload.task} {split.batch} x {workload.seq}"
        )
        verdict = "OUT OF MEMORY" if used is None else f"{unused:6.1%} unused"
        print(f"{case:75}{peak_live(lifetimes) / device.peak_bytes - 1:+7.1%} over the peak {verdict}", flush=True)
    print(f"\n{'':14}{'set-ups':>8}{'out of memory':>15}{'median unused':>15}{'median tensors':>16}")
    for key, rows in results.items():
        ran = [unused for unused, _ in rows if unused is not None]
        tensors = statistics.median(share for _, share in rows)
        print(f"{key:14}{len(rows):8}{len(rows) - len(ran):15}{statistics.median(ran):15.1%}{tensors:16.1%}")


if __name__ == "__main__":
    main()
