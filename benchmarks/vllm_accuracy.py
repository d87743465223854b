"""Fits vLLM's constants to published runs, and scores each model family with its own runs left out of the fit.

SHARDWISE_REFERENCE_DATA=DIR python benchmarks/vllm_accuracy.py [--write] [--sets]

Runs with a caveat, such as one without CUDA graphs, never enter a fit.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from fitting import SCORE_HEADING, Table, score, spread
from published_runs import question, reference_folder

from shardwise.cost.timing.constants import Constants, fitted
from shardwise.cost.vllm import memory, time
from shardwise.cost.vllm.weights import Served
from shardwise.cost.vllm.work import Load, PassWork, load_of, pass_work
from shardwise.hardware.cluster import resolve_cluster
from shardwise.models.read import model_from_config
from shardwise.search.vllm.request import VllmRequest, described_setup
from shardwise.spec.hardware import Cluster
from shardwise.spec.units import GiB
from shardwise.spec.vllm import VllmSetup

MEMORY_PRIOR, TIME_PRIOR = 0.02, 0.4
FIGURES = {"tpot_seconds": "tpot", "ttft_seconds": "ttft", "tokens_per_second": "throughput"}
WEIGHTS = {"tpot": 1.0, "ttft": 0.4, "throughput": 1.0}  # the time to the first token is far noisier
LOGGED = {"cache_bytes_per_gpu": "cache_bytes", "activation_gib": "transient_bytes", "non_torch_gib": "other_bytes"}
LIMITS_MS = (10, 15, 20, 30, 50, 100)


class Run(NamedTuple):
    row: dict
    model: Served
    setup: VllmSetup
    cluster: Cluster

    @property
    def family(self) -> str:
        return self.model.shape.model_type.removesuffix("_text")

    @property
    def kind(self) -> str:
        return "experts" if self.model.shape.has_experts else "dense"

    def budgets(self, constants: Constants) -> list[memory.StageBudget]:
        return memory.stage_budgets(self.model, self.setup, self.cluster.smallest, constants)


def read_runs() -> list[Run]:
    runs = []
    for row in map(json.loads, (reference_folder() / "gpu-runs/vllm.jsonl").read_text().splitlines()):
        settings, hardware = question(row["flags"])
        inputs = {"settings": settings, "hardware": hardware, "cluster": resolve_cluster(hardware, "generate")}
        request = VllmRequest(model=model_from_config(row["config"]), searches=False, **inputs)
        runs.append(Run(row, request.served, described_setup(request), request.cluster))
    return runs


def fit_memory(runs: list[Run], write: bool) -> None:
    table = Table(memory.FILE, MEMORY_PRIOR)
    logged = [(run, key) for run in runs for key in LOGGED if key in run.row["vllm"] and "caveat" not in run.row]

    def misses(values: dict[str, float]) -> np.ndarray:
        """Return each logged size's error, in tens of GiB. The parts are fitted too, lest they trade off."""
        constants, found = Constants(values), []
        for run, key in logged:
            sizes = [getattr(budget, LOGGED[key]) for budget in run.budgets(constants)]
            size = min(sizes) if key == "cache_bytes_per_gpu" else max(sizes)
            found.append(size / GiB - run.row["vllm"][key] / (1 if key.endswith("_gib") else GiB))
        return np.array(found) / 10

    def error(run: Run, constants: Constants) -> float:
        requests = max(memory.longest_requests(run.budgets(constants), run.setup), 1e-3)
        return np.log(requests * run.setup.max_model_len / run.row["kv_cache_tokens"])

    whole, without = table.left_out(misses, np.ones(len(logged), dtype=bool), [run.family for run, _ in logged])
    errors, verdicts = defaultdict(list), defaultdict(list)
    for run in (run for run in runs if "caveat" not in run.row):
        constants = Constants(without.get(run.family, whole))
        budgets = run.budgets(constants)
        verdicts["failed" if run.row.get("out_of_memory") else "completed"].append(
            memory.longest_requests(budgets, run.setup) < 1
        )
        if "kv_cache_tokens" in run.row:
            errors["cache tokens", run.kind].append(error(run, constants))
        if "device_weight_bytes" in run.row:
            errors["weights", run.kind].append(
                np.log(max(each.weight_bytes for each in budgets) / run.row["device_weight_bytes"])
            )
    print_scores(errors)
    print(
        *(f"Refused: {sum(refused)} of {len(refused)} runs that {end}" for end, refused in verdicts.items()), sep="\n"
    )
    if write:
        table.write(whole)
        fitted.cache_clear()


def fit_time(runs: list[Run], write: bool, by_set: bool) -> None:
    table = Table(time.FILE, TIME_PRIOR)
    works, variants = zip(*(pass_work(run.model, run.setup, run.cluster) for run in runs), strict=True)
    work = PassWork(*np.array(works, dtype=float).T)
    load = Load(*np.array([load_of(run.setup, run.budgets(fitted(memory.FILE))) for run in runs], dtype=float).T)
    names = {
        name: np.unique([f"{name}.{each[name]}" for each in variants], return_inverse=True) for name in variants[0]
    }
    replicas = np.array([run.setup.busy_replicas for run in runs])
    cases = [
        (index, figure, run.row[key])
        for key, figure in FIGURES.items()
        for index, run in enumerate(runs)
        if key in run.row
    ]
    places = np.array([list(WEIGHTS).index(figure) * len(runs) + index for index, figure, _ in cases])
    measured, weights = np.array([case[2] for case in cases]), np.array([WEIGHTS[case[1]] for case in cases])

    def log_errors(values: dict[str, float]) -> np.ndarray:
        rates = values | {
            name: np.array([values[each] for each in known])[which] for name, (known, which) in names.items()
        }
        found = time.latency(work, load, rates)
        figures = sum(found.tpot.values()), sum(found.ttft.values()), replicas * found.tokens_per_second
        return np.log(np.concatenate(figures)[places] / measured)

    used = np.array(["caveat" not in runs[index].row for index, _, _ in cases])
    whole, without = table.left_out(
        lambda values: weights * log_errors(values), used, [runs[index].family for index, _, _ in cases]
    )
    held_out = {family: log_errors(values) for family, values in without.items()}
    errors, predicted = defaultdict(list), {}
    for place, (index, figure, value) in enumerate(cases):
        run = runs[index]
        error = held_out[run.family][place]
        predicted[index, figure] = value * np.exp(error)
        groups = [run.row["caveat"][:22]] if "caveat" in run.row else [run.kind, "all"]
        for group in groups + [f"{run.row['model'][:16]} {run.cluster.main.id[:8]}"] * by_set:
            errors[figure, group].append(error)
    print_scores(errors)
    for name in (name for name in whole if "_spread." in name):
        figure, kind = name.split("_spread.")
        whole[name] = spread(errors.get((figure, kind)) or errors["tpot", kind])
    print_picks(runs, predicted, whole)
    if write:
        table.write(whole)


def print_picks(runs: list[Run], predicted: dict, values: dict[str, float]) -> None:
    """Among the measured set-ups of one model, card and lengths, pick the most tokens for each GPU under a limit."""
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        if "tpot_seconds" in run.row and "caveat" not in run.row:
            groups[run.row["model"], run.cluster.main.id, run.setup.seq, run.setup.new_tokens].append((index, run))

    def efficiency(run: Run, ttft: float, tpot: float) -> float:
        return run.setup.concurrency * run.setup.new_tokens / (ttft + run.setup.new_tokens * tpot) / run.setup.gpus

    broken, shares, missed = 0, [], 0
    for members in (members for members in groups.values() if len(members) > 2):
        real = {index: efficiency(run, run.row["ttft_seconds"], run.row["tpot_seconds"]) for index, run in members}
        ours = {index: efficiency(run, predicted[index, "ttft"], predicted[index, "tpot"]) for index, run in members}
        for limit in (milliseconds / 1e3 for milliseconds in LIMITS_MS):
            allowed = [
                index for index, run in members if predicted[index, "tpot"] * values[f"tpot_spread.{run.kind}"] <= limit
            ]
            best = max((real[index] for index, run in members if run.row["tpot_seconds"] <= limit), default=0)
            if (pick := max(allowed, key=ours.get, default=None)) is None:
                missed += bool(best)
            elif runs[pick].row["tpot_seconds"] > limit:
                broken += 1
            else:
                shares.append(real[pick] / best)
    picks = broken + len(shares)
    print(f"Picks under a limit on time per token: {broken} of {picks} break it ({broken / picks:.1%}).")
    print(f"The others reach {np.mean(shares):.0%} of the best throughput (median {np.median(shares):.0%}).")
    print(f"In {missed} more cases nothing is picked, though a set-up met the limit.")


def print_scores(errors: dict) -> None:
    print(f"\n{'':40}{SCORE_HEADING}")
    for (figure, group), found in sorted(errors.items()):
        print(f"{figure:14}{group:26}{score(found)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="save the constants that are fitted to all runs")
    parser.add_argument("--sets", action="store_true", help="also score each model on each card")
    args = parser.parse_args()
    os.environ["SHARDWISE_HOME"] = tempfile.mkdtemp()
    runs = read_runs()
    fit_memory(runs, args.write)
    fit_time([run for run in runs if run.row["set"] != "memory"], args.write, args.sets)


if __name__ == "__main__":
    main()
