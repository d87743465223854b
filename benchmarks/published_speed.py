"""Speed from `shardwise estimate` against published GPU runs, with the usual rule of thumb beside it.

SHARDWISE_REFERENCE_DATA=DIR python benchmarks/published_speed.py [--worst N]
"""

import argparse
import os
import tempfile
from pathlib import Path

from published_runs import ask, print_scores, read_runs

THUMB_MFU = 0.4


def rule_of_thumb(answer: dict) -> float:
    """Training: 40% MFU, less a pipeline's bubble. Generation: one read of the weights for each token."""
    if layout := answer["layout"]:
        ranks = layout["dp"] * layout["cp"] * layout["tp"] * layout["pp"]
        bubble = (layout["pp"] - 1) / (layout["virtual_stages"] * layout["grad_accum"])
        return THUMB_MFU * ranks * answer["peak_flops"] / answer["flops_per_token"] / (1 + bubble)
    return answer["cluster"]["groups"][0]["device"]["memory_bytes_per_s"] / (2 * answer["active_parameters"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--worst", type=int, default=0, help="list so many of each set's worst runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDWISE_HOME"] = folder  # no calibration, and no devices of the user's
        answers = [(run, ask(run.config, run.flags, Path(folder))) for run in read_runs()]
    print(f"shardwise ({sum(answer is None for _, answer in answers)} refused)")
    print_scores([(run, answer["tokens_per_second"] if answer else 0) for run, answer in answers], args.worst)
    print("\nRule of thumb")
    print_scores([(run, rule_of_thumb(answer) if answer else 0) for run, answer in answers])


if __name__ == "__main__":
    main()
