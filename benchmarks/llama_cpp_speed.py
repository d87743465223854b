"""Fits llama.cpp's time constants to published runs, and scores each device with its own runs left out of the fit.

SHARDWISE_REFERENCE_DATA=DIR python benchmarks/llama_cpp_speed.py [--write] [--worst N]

Runs with a caveat, such as an old build or the Vulkan back end, never enter a fit.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict

import numpy as np
from fitting import SCORE_HEADING, Table, score, spread
from published_runs import question, reference_folder

import shardwise
from shardwise.api.llama_cpp import source_of
from shardwise.cost.llama_cpp.time import FILE, LlamaCppTimer

PRIOR_WEIGHT = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="save the constants that are fitted to all runs")
    parser.add_argument("--worst", type=int, default=0)
    args = parser.parse_args()
    os.environ["SHARDWISE_HOME"] = tempfile.mkdtemp()
    table, runs, sizes = Table(FILE, PRIOR_WEIGHT), [], defaultdict(list)
    names = list(table.entries)
    for row in map(json.loads, (reference_folder() / "gpu-runs/llama-cpp.jsonl").read_text().splitlines()):
        answer = shardwise.estimate(row["config"], *question(row["flags"]))
        for key in row.keys() & {"weight_bytes", "kv_cache_bytes", "compute_bytes"}:
            sizes[key].append(np.log(getattr(answer, key) / row[key]))
        if row["set"] == "memory":
            continue
        setup, phase = answer.setup, "prefill" if "prefill_tokens_per_second" in row else "decode"
        timer = LlamaCppTimer(source_of(row["config"], None).at(setup.quantize), setup, answer.cluster)
        terms = timer.prompt(setup.seq) if phase == "prefill" else timer.decoding(setup.seq + setup.new_tokens / 2)
        measured = (setup.seq if phase == "prefill" else 1) / row[f"{phase}_tokens_per_second"]
        amounts = [sum(amount for (_, each), amount in terms.items() if each == name) / measured for name in names]
        runs.append(row | {"phase": phase, "kind": timer.kind, "device": answer.cluster.main.id, "amounts": amounts})
    matrix = np.array([run["amounts"] for run in runs])

    def log_errors(values: dict[str, float]) -> np.ndarray:  # of the speed
        return -np.log(matrix @ np.array([values[name] for name in names]))

    used = np.array(["caveat" not in run for run in runs])
    whole, without = table.left_out(log_errors, used, [run["device"] for run in runs])
    errors = defaultdict(list)
    for index, run in enumerate(runs):
        run["error"] = log_errors(without.get(run["device"], whole))[index]
        errors[run["phase"], run.get("caveat", run["kind"])].append(run["error"])
    print(f"{'':32}{SCORE_HEADING}")
    for key, found in sorted(sizes.items()):
        print(f"{key:32}{score(found)}")
    for (phase, kind), found in sorted(errors.items()):
        print(f"{phase:9}{kind:23}{score(found)}")
        if f"{phase}_spread.{kind}" in whole:  # a kind with few machines is no surer than CUDA
            whole[f"{phase}_spread.{kind}"] = max(
                spread(found), spread(errors[phase, "cuda"]) if kind == "offload" else 1
            )
    for run in sorted((run for run in runs if "caveat" not in run), key=lambda run: -abs(run["error"]))[: args.worst]:
        print(f"{np.expm1(run['error']):+7.0%} {run['model']} {run['flags']}")
    if args.write:
        table.write(whole)


if __name__ == "__main__":
    main()
