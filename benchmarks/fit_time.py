"""Fits the time model's constants to published runs, and shows how they do on models left out of the fit.

SHARDWISE_REFERENCE_DATA=DIR python benchmarks/fit_time.py [--write] [--folds N]

It takes a few minutes, and needs scipy. Each fit begins at the `start` values of constants.json, which also serve as
weak priors, so a constant that the runs say little about stays near its start.
"""

import argparse
import csv
import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from published_runs import Run, print_scores, question, read_runs, reference_folder
from scipy.optimize import least_squares
from scipy.special import softmax

from shardwise import Hardware
from shardwise.cost.profile import training_profile
from shardwise.cost.timing.constants import FILE, Constants
from shardwise.cost.timing.inference import InferenceTimer
from shardwise.cost.timing.network import group_of
from shardwise.cost.timing.throughput import tokens_per_step
from shardwise.cost.timing.training import step_parts
from shardwise.hardware.cluster import resolve_cluster
from shardwise.models.read import model_from_config
from shardwise.search.defaults import resolve_layout, resolve_workload
from shardwise.spec.layout import Placement

TYPICAL_ERROR = 0.05  # log errors beyond this count less and less, so outliers cannot steer the fit
PRIOR_WEIGHT = 0.03
CONTENDER_SHARE = 0.7  # of a group's best speed: the layouts whose order matters to a plan
ORDER_WEIGHT = 2  # of errors relative to the other contenders, which decide a pick, over absolute ones
RECENT_WEIGHT = 0.5  # trainers.jsonl has many small sets, of single readings and tuned records
PICK_SOFTNESS = 0.02
LIMITS = {"_share": 1, "_exposed": 1, "_overlap": 0.9}  # collectives always take some cores and bandwidth from compute
ALL_REDUCE_NETWORK = "3200Gbit/s"  # of the measured B200 nodes
LEAST_ALL_REDUCE_BYTES = 2**17  # the two smaller payloads between nodes took ten times as long as larger ones

Predictor = Callable[[Constants], float]


def predictor(run: Run) -> Predictor:
    """Tokens a second as a function of the constants. All else is worked out once."""
    (settings, hardware), model = question(run.flags), model_from_config(run.config)
    cluster = resolve_cluster(hardware, settings.task)
    workload = resolve_workload(model, settings, cluster, settings.task)
    if workload.task == "train":
        layout = resolve_layout(model, settings, cluster)
        profile, tokens = (
            training_profile(model.shape, workload, layout, cluster.target),
            tokens_per_step(workload, layout),
        )
        return lambda constants: tokens / sum(step_parts(profile, workload, layout, cluster, constants).values())
    placement = Placement(device_map={"": 0}, batch=settings.batch, prefill_chunk=settings.prefill_chunk)
    request = InferenceTimer(model.shape, workload, placement, cluster)
    return lambda constants: tokens_per_step(workload, placement) / request.timing(constants).total_seconds


def solve(entries: dict, values: dict, target: str, errors: Callable[[Constants], np.ndarray]) -> dict:
    """`values`, with those that are fitted to `target` set to make the weighted log errors small."""
    names = [name for name, entry in entries.items() if entry.get("fitted_to") == target]
    start = np.log([entries[name]["start"] for name in names])
    most = np.log([next((limit for word, limit in LIMITS.items() if word in name), np.inf) for name in names])

    def chosen(logs: np.ndarray) -> dict:
        return values | dict(zip(names, np.exp(logs).tolist(), strict=True))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(Constants(chosen(logs))), PRIOR_WEIGHT * (logs - start)])

    return chosen(least_squares(residuals, start, bounds=(-np.inf, most), ftol=1e-3, max_nfev=25).x)


def robust(errors: np.ndarray) -> np.ndarray:
    """Residuals whose squares grow like the errors' absolute values."""
    return errors / (1 + (errors / TYPICAL_ERROR) ** 2) ** 0.25


def regret(predicted: np.ndarray, measured: np.ndarray) -> float:
    """The speed lost by trusting the prediction, from log speeds. A soft choice, so that it has a slope."""
    return float(softmax(predicted / PICK_SOFTNESS) @ (measured.max() - measured))


def fit_all_reduce(entries: dict, values: dict) -> dict:
    with (reference_folder() / "allreduce.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if int(row["payload_bytes"]) >= LEAST_ALL_REDUCE_BYTES]
    clusters = [
        resolve_cluster(Hardware(on=f"{r['gpus']}x{r['gpu']}", network=ALL_REDUCE_NETWORK), "train") for r in rows
    ]

    def errors(constants: Constants) -> np.ndarray:
        ratios = []
        for row, cluster in zip(rows, clusters, strict=True):
            ranks, size = int(row["gpus"]), int(row["payload_bytes"])
            measured = 2 * (1 - 1 / ranks) * size / (float(row["busbw_gbps"]) * 1e9)
            ratios.append(group_of(cluster, ranks, 1, constants).seconds("all_reduce", size) / measured)
        return np.log(ratios)

    values = solve(entries, values, "all-reduce", lambda constants: robust(errors(constants)))
    print(
        f"All-reduce: median error {np.median(np.abs(np.expm1(errors(Constants(values))))):.1%} on {len(rows)} points"
    )
    return values


def fit_runs(entries: dict, values: dict, cases: list[tuple[Run, Predictor]]) -> dict:
    best = defaultdict(float)
    for run, _ in cases:
        best[run.group] = max(best[run.group], run.tokens_per_second)

    def usable(run: Run) -> bool:
        """The noisy runs' trainer chose its own stages, which are not recorded, so its pipelines are left out."""
        return not run.rank_only or (
            "--pp 1 " in run.flags and run.tokens_per_second > CONTENDER_SHARE * best[run.group]
        )

    cases = [(run, predict) for run, predict in cases if usable(run)]
    sizes = Counter(run.set for run, _ in cases)
    # A set counts by the root of its size: its runs share a cluster and a trainer, so they are far from independent.
    weights = np.array([sizes[run.set] ** -0.25 * (RECENT_WEIGHT if run.is_recent else 1) for run, _ in cases])
    measured = np.log([run.tokens_per_second for run, _ in cases])
    timed = np.array([not run.rank_only for run, _ in cases])
    contenders = defaultdict(list)
    for index, (run, _) in enumerate(cases):
        if run.group and run.tokens_per_second > CONTENDER_SHARE * best[run.group]:
            contenders[run.group].append(index)

    def errors(constants: Constants) -> np.ndarray:
        logs = np.log([predict(constants) for _, predict in cases]) - measured
        orders = [ORDER_WEIGHT * robust(logs[rows] - logs[rows].mean()) * weights[rows] for rows in contenders.values()]
        regrets = [regret(logs[rows] + measured[rows], measured[rows]) for rows in contenders.values()]
        return np.concatenate([(robust(logs) * weights)[timed], *orders, np.sqrt(TYPICAL_ERROR * np.array(regrets))])

    return solve(entries, values, "runs", errors)


def held_out(entries: dict, values: dict, cases: list[tuple[Run, Predictor]], folds: int) -> list[tuple[Run, float]]:
    """Each run's prediction from a fit that saw no run of its model. A set's models go to the folds in turn.

    The models of trainers.jsonl are left out by whole families, each of which goes to the emptiest fold.
    """

    def unit(run: Run) -> str:
        return f"family {run.family}" if run.is_recent else run.model

    older = dict.fromkeys(unit(run) for run, _ in cases if not run.is_recent)
    fold_of, sizes = {name: index % folds for index, name in enumerate(older)}, [0] * folds
    for name, count in Counter(unit(run) for run, _ in cases if run.is_recent).most_common():
        fold_of[name] = sizes.index(min(sizes))
        sizes[fold_of[name]] += count
    fits = [
        Constants(fit_runs(entries, values, [case for case in cases if fold_of[unit(case[0])] != fold]))
        for fold in range(folds)
    ]
    return [(run, predict(fits[fold_of[unit(run)]])) for run, predict in cases]


def write(entries: dict, values: dict) -> None:
    rows = (
        f"  {json.dumps(name)}: {json.dumps(entry | {'value': float(f'{values[name]:.3g}')}, ensure_ascii=False)}"
        for name, entry in entries.items()
    )
    FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="save the values in constants.json")
    parser.add_argument("--folds", type=int, default=4, help="fits that each leave some models out; 0 for none")
    parser.add_argument("--worst", type=int, default=0, help="list so many runs of each set")
    args = parser.parse_args()
    entries = json.loads(FILE.read_text(encoding="utf-8"))
    starts = {name: entry.get("start", entry["value"]) for name, entry in entries.items()}
    with tempfile.TemporaryDirectory() as home:
        os.environ["SHARDWISE_HOME"] = home  # no calibration, and no devices of the user's
        cases = [(run, predictor(run)) for run in read_runs()]
        linked = fit_all_reduce(entries, starts)
        values = fit_runs(entries, linked, cases)
        for name, entry in entries.items():
            if "fitted_to" in entry:
                print(f"{name:34}{entry['start']:10.3g} ->{values[name]:10.3g}")
        print("\nFitted to all runs")
        constants = Constants(values)
        print_scores([(run, predict(constants)) for run, predict in cases], args.worst)
        if args.write:
            write(entries, values)
        if args.folds > 1:
            print(f"\nEach model left out of its fit ({args.folds} folds)", flush=True)
            print_scores(held_out(entries, linked, cases, args.folds))


if __name__ == "__main__":
    main()
