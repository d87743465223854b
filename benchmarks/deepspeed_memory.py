"""The deepspeed stack beside three witnesses: DeepSpeed on CPU ranks, its own estimator, and published GPU runs.

    pip install --no-deps --target deepspeed-deps deepspeed==0.20.4 hjson py-cpuinfo msgpack ninja einops
    PYTHONPATH=deepspeed-deps python benchmarks/deepspeed_memory.py [ranks] [estimator] [published]

The published runs need SHARDWISE_REFERENCE_DATA, and no DeepSpeed.
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from published_runs import question, read_rows

import shardwise
from tests.cost.cases import predicted
from tests.cost.real_deepspeed import STAGES, beside_estimator, draw_case, measured_under_deepspeed

GIB = 2**30


def on_ranks(options: argparse.Namespace) -> None:
    every = []
    for ranks in options.ranks:
        draws = [(stage, index) for stage in STAGES for index in range(options.cases)]
        cases = [draw_case(random.Random(f"{options.seed} {ranks} {draw}"), ranks, draw[0]) for draw in draws]
        for case, (peak, _) in zip(cases, measured_under_deepspeed(cases), strict=True):
            every.append(error := predicted(*case, f"{ranks}xcpu:1GiB").peak_bytes / peak - 1)
            if abs(error) > 0.03:
                print(f"  over 3%: {error:+.1%}", *case)
    within, median = sum(abs(error) <= 0.03 for error in every), statistics.median(map(abs, every))
    print(f"{within} of {len(every)} within 3%, median {median:.2%}, from {min(every):+.1%} to {max(every):+.1%}")


def estimator(options: argparse.Namespace) -> None:
    print("Llama 3.1 8B on 8 GPUs, in GiB")
    for name, ours, theirs in beside_estimator():
        print(f"{name:44} ours {ours / GIB:6.1f}  DeepSpeed's {theirs / GIB:6.1f}")


def published(options: argparse.Namespace) -> None:
    errors = []
    for row in read_rows("trainers"):
        if "DeepSpeed" not in row.get("trainer", "") or row.get("caveat"):
            continue
        settings, hardware = question(row["flags"])
        stack = "deepspeed+liger" if settings.stack == "liger" else "deepspeed"
        found = shardwise.estimate(row["config"], settings.replace(stack=stack), hardware)
        verdict = "fits" if found.fits else "REFUSED"
        line = f"{row['model']:12} {hardware.on:18} {settings.shard:10} {stack:16} {verdict:8}"
        if reserved := row.get("reserved_bytes"):
            needed = found.peak_bytes + found.devices[0].reserve_bytes
            sizes = (size / GIB for size in (found.peak_bytes, needed, reserved))
            print(line, "peak {:.1f}, with allowance {:.1f}, reported {:.1f}".format(*sizes))
        else:
            errors.append(found.tokens_per_second / row["tokens_per_second"] - 1)
            print(f"{line} peak {found.peak_bytes / GIB:.1f}, speed {errors[-1]:+.0%}")
    print(f"speed of {len(errors)} runs: median error {statistics.median(map(abs, errors)):.0%}")


if __name__ == "__main__":
    witnesses = {"ranks": on_ranks, "estimator": estimator, "published": published}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("witness", nargs="*", help=f"any of {', '.join(witnesses)}; by default all")
    parser.add_argument("--cases", type=int, default=3, help="for each stage and number of ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for chosen in arguments.witness or witnesses:
        witnesses[chosen](arguments)
