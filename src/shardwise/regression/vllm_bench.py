"""Reads what `vllm bench serve --save-result` writes. Each load is a mode."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.regression.reading import SPEED_RANGE, Recording, Series, is_number, nonsense
from shardwise.spec.errors import InputError
from shardwise.spec.limits import MAX_DIMENSION

COMMAND = "vllm bench serve"
LATENCIES = ("ttft", "tpot")


def is_vllm_bench(rows: Sequence[Any]) -> bool:
    return bool(rows) and all(isinstance(row, Mapping) and "output_throughput" in row for row in rows)


def read_vllm_bench(rows: Sequence[Mapping[str, Any]], origin: str) -> Recording:
    """Read the results. Of several for one load, as `--append-result` leaves them, the last counts."""
    if any(row.get("model_id") != rows[0].get("model_id") for row in rows):
        raise InputError(f"{origin} has results for several models", "keep each model's results in a file of its own")
    series: dict[str | None, Series] = {}
    cases = {}
    for row in rows:
        done = _figure(row, "completed", origin)
        prompt, output = (_figure(row, f"total_{side}_tokens", origin) / done for side in ("input", "output"))
        users = _figure(row, "max_concurrency" if row.get("max_concurrency") else "completed", origin)
        case = {"concurrency": users, "seq": prompt, "new_tokens": output}
        case = {name: min(max(round(value), 1), MAX_DIMENSION) for name, value in case.items()}
        rate = row.get("request_rate")
        # Lengths are drawn at random, so two runs of one load agree only roughly.
        lengths = "+".join(f"{float(f'{case[name]:.2g}'):.0f}" for name in ("seq", "new_tokens"))
        is_paced = is_number(rate) and math.isfinite(rate)
        mode = f"{case['concurrency']}×({lengths})" + (f" at {rate:g}/s" if is_paced else "")
        latencies = {
            name: (_figure(row, f"mean_{name}_ms", origin) / 1e3, _deviation(row, name) / 1e3 / math.sqrt(done))
            for name in LATENCIES
            if row.get(f"mean_{name}_ms")
        }
        failed = row.get("failed")
        speeds = (_figure(row, "output_throughput", origin),)
        series[mode] = Series(speeds=speeds, latencies=latencies, failed=failed if type(failed) is int else 0)
        cases[mode] = case | {"is_paced": is_paced, "requests": done}
    return Recording(
        origin=origin, series=series, command=COMMAND, subject={"model": rows[0].get("model_id")}, cases=cases
    )


def _figure(row: Mapping[str, Any], key: str, origin: str) -> float:
    if not (is_number(value := row.get(key)) and SPEED_RANGE[0] <= value <= SPEED_RANGE[1]):
        raise nonsense(key, origin, "a positive, finite number", value)
    return float(value)


def _deviation(row: Mapping[str, Any], name: str) -> float:
    value = row.get(f"std_{name}_ms")
    return float(value) if is_number(value) and 0 <= value <= SPEED_RANGE[1] else 0.0
