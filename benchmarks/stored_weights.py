"""Stored sizes, from configs alone, against the weights that vLLM logged on one card and against published indexes.

python benchmarks/stored_weights.py
"""

import csv
import json
import statistics

from published_runs import reference_folder

from shardwise.models.read import model_from_config, read_model
from shardwise.models.stored import stored_weight_bytes
from shardwise.spec.model import Model
from shardwise.spec.units import GiB


def logged_weights() -> list[tuple[str, Model, int]]:
    """Return each one-card run. Those that vLLM quantized as it loaded them say nothing of a checkpoint."""
    rows = map(json.loads, (reference_folder() / "gpu-runs" / "vllm.jsonl").read_text().splitlines())
    return [
        (row["model"], model_from_config(row["config"]), row["device_weight_bytes"])
        for row in rows
        if "device_weight_bytes" in row and "--on 1x" in row["flags"] and "--quantize" not in row["flags"]
    ]


def indexed_sizes() -> list[tuple[str, Model, int]]:
    with (reference_folder() / "configs.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["index_total_size"]]
    configs = reference_folder() / "configs"
    return [(row["name"], read_model(configs / row["directory"]), int(row["index_total_size"])) for row in rows]


def report(title: str, cases: list[tuple[str, Model, int]]) -> None:
    print(f"\n{title:52}{'ours GiB':>10}{'theirs':>9}{'error':>8}")
    errors: dict[str, list[float]] = {"all": [], "quantized": []}
    lines = set()
    for name, model, theirs in cases:
        if model.shape is None:
            lines.add(f"{name:52}{'has to be traced':>27}")
            continue
        ours = stored_weight_bytes(model, model.shape.parameters)
        lines.add(f"{name:52}{ours / GiB:10.2f}{theirs / GiB:9.2f}{ours / theirs - 1:+8.1%}")
        for group in ("all", "quantized") if model.shape.quantization else ("all",):
            errors[group].append(abs(ours / theirs - 1))
    print(*sorted(lines), sep="\n")
    for group, sizes in errors.items():
        print(f"{group}: {len(sizes)} cases, median {statistics.median(sizes):.2%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    report("Logged by vLLM on one card", logged_weights())
    report("total_size of a published index", indexed_sizes())
