"""Predicted peak memory against the CPU allocator, beside the usual rule of thumb.

    python benchmarks/memory.py [--cases 270] [--seed 0] [--families all|usual|unusual|TYPE,...]

Draws small models of every described family with a task, precision, attention, optimizer, recomputation and LoRA.
The unusual families are the hybrids, those with towers or sparse attention, and the rarer mixtures of experts.
With SHARDWISE_REFERENCE_DATA set, also scores the published GPU runs there.
"""

import argparse
import contextlib
import io
import json
import os
import random
import statistics
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from shardwise.cli.main import main as shardwise
from tests.cost.cases import ALL_FAMILIES, FAMILIES, UNUSUAL_FAMILIES, draw_case, measured, predicted

# Weights, gradients and two moments in training; a fifth on top of the weights otherwise.
RULE_OF_THUMB = {"train": 4.0, "forward": 1.2, "generate": 1.2}
GROUPS = {"all": ALL_FAMILIES, "usual": FAMILIES, "unusual": UNUSUAL_FAMILIES}


def summary(errors: list[float]) -> str:
    ordered = sorted(map(abs, errors))
    ninetieth = ordered[int(0.9 * len(ordered))]
    median = statistics.median(ordered)
    return f"{len(errors):4} cases  median {median:7.3%}  p90 {ninetieth:6.2%}  worst {ordered[-1]:6.2%}"


def chosen_families(text: str) -> tuple[str, ...]:
    names = GROUPS.get(text) or tuple(text.split(","))
    if unknown := [name for name in names if name not in ALL_FAMILIES]:
        raise argparse.ArgumentTypeError(f"no shapes are drawn for {', '.join(unknown)}")
    return names


def drawn(families: tuple[str, ...], cases: int, seed: int) -> None:
    ours, rule, worst = defaultdict(list), [], []
    for index in range(cases):
        case = draw_case(families[index % len(families)], random.Random(f"{seed} {index}"))
        prediction, real, task = predicted(*case), measured(*case).peak_bytes, case[1].task
        error = prediction.peak_bytes / real - 1
        ours[task].append(error)
        ours["all"].append(error)
        rule.append(RULE_OF_THUMB[task] * prediction.devices[0].state["weights"] / real - 1)
        worst.append((abs(error), f"{error:+.2%}  case {index}: {case[0]['model_type']}, {task}, {case[1].precision}"))
    for name in sorted(ours):
        print(f"{name:14}{summary(ours[name])}")
    print(f"{'rule of thumb':14}{summary(rule)}", *(line for _, line in sorted(worst)[-5:]), sep="\n")


def published(path: Path) -> None:
    errors, wrong = defaultdict(list), 0
    with tempfile.TemporaryDirectory() as folder:
        for run in map(json.loads, path.read_text().splitlines()):
            Path(folder, "config.json").write_text(json.dumps(run["config"]))
            with contextlib.redirect_stdout(io.StringIO()) as out:
                shardwise(["estimate", folder, *run["flags"].split(), "--json"])
            answer = json.loads(out.getvalue())
            wrong += answer["fits"] == run.get("out_of_memory", False)
            if "peak_bytes" in run:
                errors[run["set"]].append(answer["peak_bytes"] / run["peak_bytes"] - 1)
    print(*(f"{name:14}{summary(found)}" for name, found in errors.items()), f"wrong verdicts: {wrong}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=270)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--families", type=chosen_families, default="all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    drawn(options.families, options.cases, options.seed)
    if reference := os.environ.get("SHARDWISE_REFERENCE_DATA"):
        print("\nPublished GPU runs")
        published(Path(reference, "gpu-runs/memory.jsonl"))
