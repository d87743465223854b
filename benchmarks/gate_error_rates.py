"""How often the gate is wrong: a seeded simulation of its two speed rules, with a fixed floor beside them.

python benchmarks/gate_error_rates.py [--trials N] [--runs N] [--noise X]
"""

import argparse
import random
from collections import Counter
from statistics import fmean
from typing import NamedTuple

from shardwise import GateRules, gate

SPIKE = 0.5  # one run at half speed: a noisy neighbour
FLOOR = 0.99  # a threshold set just under the golden mean


class Scenario(NamedTuple):
    slowdown: float = 0.0
    spiked: str = ""  # the side that has a spike


SCENARIOS = {
    "unchanged": Scenario(),
    "unchanged, spike in the run": Scenario(spiked="run"),
    "unchanged, spike in the golden": Scenario(spiked="golden"),
    "10% slower": Scenario(0.10),
    "10% slower, spike in the run": Scenario(0.10, "run"),
    "10% slower, spike in the golden": Scenario(0.10, "golden"),
}


def verdict(rule, golden, run):
    if rule == "floor":
        return "pass" if fmean(run) >= FLOOR * fmean(golden) else "regression"
    documents = ({"runs": [{"tokens_per_second": speed} for speed in side]} for side in (golden, run))
    return gate(*documents, GateRules(rule=rule)).verdict


def rates(rule, scenario, trials, runs=10, noise=0.025):
    """The share of trials that end in each verdict. Every rule sees the same draws."""
    draw = random.Random(0)
    verdicts = Counter()
    for _ in range(trials):
        sides = {
            name: [1000 * level * draw.lognormvariate(0, noise) for _ in range(runs)]
            for name, level in (("golden", 1), ("run", 1 - scenario.slowdown))
        }
        if scenario.spiked:
            sides[scenario.spiked][0] *= SPIKE
        verdicts[verdict(rule, **sides)] += 1
    return {name: verdicts[name] / trials for name in ("pass", "inconclusive", "regression")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--noise", type=float, default=0.025)
    parser.add_argument("--quick", action="store_true", help="a tenth of the trials")
    args = parser.parse_args()
    trials = max(1, args.trials // 10) if args.quick else args.trials
    print(f"{trials:,} trials, {args.runs} runs a side, {args.noise:.1%} noise")
    print(f"{'':32}{'pass':>8}{'inconclusive':>14}{'regression':>12} | regression by sigma, by a {FLOOR:.0%} floor")
    for name, scenario in SCENARIOS.items():
        ours, sigma, floor = (
            rates(rule, scenario, trials, args.runs, args.noise) for rule in ("robust", "sigma", "floor")
        )
        print(
            f"{name:32}{ours['pass']:8.2%}{ours['inconclusive']:14.2%}{ours['regression']:12.2%} |"
            f"{sigma['regression']:20.2%}{floor['regression']:16.2%}"
        )


if __name__ == "__main__":
    main()
