"""Published GPU runs, and how predictions are scored against them. Shared by the speed benchmark and the fit."""

import contextlib
import io
import json
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from shardwise import Hardware, InputError, Settings
from shardwise.api.requests import make_request
from shardwise.cli.main import main as shardwise
from shardwise.models.read import model_from_config
from shardwise.search.estimator import Estimator
from shardwise.spec.prediction import Prediction


class Run(NamedTuple):
    set: str
    model: str
    config: dict
    flags: str
    tokens_per_second: float
    group: str | None  # runs of one model, cluster and global batch: the choices of one plan
    rank_only: bool  # too noisy for its times to be a target
    is_recent: bool = False  # of trainers.jsonl

    @property
    def family(self) -> str:
        return self.config["model_type"].partition("_v")[0].replace("kimi_k2", "deepseek")

    @property
    def has_experts(self) -> bool:
        return any(self.config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))


def reference_folder() -> Path:
    folder = os.environ.get("SHARDWISE_REFERENCE_DATA")
    if not folder or not Path(folder, "gpu-runs").is_dir():
        print("Skipped: SHARDWISE_REFERENCE_DATA does not name the folder that holds gpu-runs/.")
        sys.exit(0)
    return Path(folder)


def ask(config: dict, flags: str, folder: Path, command: str = "estimate") -> dict | None:
    """Return the command's JSON answer, or None if it refuses the question."""
    (folder / "config.json").write_text(json.dumps(config))
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        status = shardwise([command, str(folder), *flags.split(), "--json"])
    return json.loads(out.getvalue()) if status in (0, 1) else None


def question(flags: str) -> tuple[Settings, Hardware]:
    """Turn flags into the arguments of `estimate`."""
    pairs = (flag.partition(" ") for flag in flags.removeprefix("--").split(" --"))
    values = {name.replace("-", "_"): value or True for name, _, value in pairs}
    hardware = {name: values.pop(name) for name in Hardware.__struct_fields__ if name in values}
    return Settings(**values), Hardware(**hardware)


def stack_of(flags: str) -> str:
    settings, _ = question(flags)
    return settings.stack or ("older fused" if settings.kernels == "fused" else "transformers")


def predicted(row: dict) -> Prediction | None:
    """Return the prediction of `estimate` without its search for fixes, or None if it refuses the question."""
    try:
        settings, hardware = question(row["flags"])
        model = model_from_config(row["config"])
        return Estimator().predict(make_request(model, settings, hardware, settings.task, searches=False))
    except InputError:
        return None


def read_runs() -> list[Run]:
    runs = []
    for name in ("speed", "layouts", "trainers"):
        for row in read_rows(name):
            if row.get("tokens_per_second") and not (name == "trainers" and row.get("caveat")):
                fields = (row[key] for key in ("set", "model", "config", "flags", "tokens_per_second"))
                runs.append(Run(*fields, row.get("group"), rank_only=name == "layouts", is_recent=name == "trainers"))
    return runs


def read_rows(name: str) -> list[dict]:
    return [json.loads(line) for line in (reference_folder() / "gpu-runs" / f"{name}.jsonl").read_text().splitlines()]


def pick_ratios(predicted: list[tuple[Run, float]]) -> list[float]:
    """For each group, the measured speed of the predicted winner over the best one. Ties count against us."""
    groups = defaultdict(list)
    for run, speed in predicted:
        if group := run.group or (run.is_recent and _job_of(run)):
            groups[group].append((speed, -run.tokens_per_second))
    compared = (pairs for pairs in groups.values() if len({speed for speed, _ in pairs}) > 1)
    return [max(pairs)[1] / min(measured for _, measured in pairs) for pairs in compared]


def _job_of(run: Run) -> tuple:
    """Return what a plan holds fixed."""
    settings, hardware = question(run.flags)
    batch = settings.batch * settings.grad_accum * settings.dp
    held = settings.stack, settings.seq, settings.precision, settings.fp8, settings.compile, settings.optimizer_impl
    return run.set, run.model, hardware.on, batch, settings.lora, *held


def print_scores(predicted: list[tuple[Run, float]], worst: int = 0) -> None:
    """`predicted` pairs each run with our tokens a second, which is 0 if we refused it."""
    sets = defaultdict(list)
    for run, speed in predicted:
        sets[run.set].append((run, speed))
    for kind, has_experts in (("dense", False), ("experts", True)):
        if pairs := [(run, speed) for run, speed in predicted if run.is_recent and run.has_experts == has_experts]:
            sets[f"trainers, {kind}"] = pairs
            for run, speed in pairs:
                sets[f"{stack_of(run.flags)}, {kind}"].append((run, speed))
    print(f"{'set':22}{'runs':>5}{'median':>8}{'p90':>8}{'bias':>8}{'pick mean':>11}{'worst':>8}")
    for name, pairs in sets.items():
        errors = sorted(((speed / run.tokens_per_second - 1, run) for run, speed in pairs), key=lambda e: abs(e[0]))
        sizes = [abs(error) for error, _ in errors]
        figures = (statistics.median(sizes), sizes[len(sizes) * 9 // 10], statistics.median(e for e, _ in errors))
        line = f"{name:22}{len(pairs):5}" + "".join(" " * 8 if pairs[0][0].rank_only else f"{x:8.1%}" for x in figures)
        if picks := pick_ratios(pairs):
            line += f"{statistics.mean(picks):11.1%}{min(picks):8.1%}"
        print(line)
        for error, run in errors[::-1][:worst]:
            print(f"    {error:+7.1%}  {run.model} {run.flags}")
