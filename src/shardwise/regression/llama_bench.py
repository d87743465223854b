"""Reads what `llama-bench -o json` prints. Each test is a mode, and its repetitions are the runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.regression.reading import MAX_RUNS, SPEED_RANGE, Recording, Series, is_number, nonsense
from shardwise.spec.errors import InputError
from shardwise.spec.limits import MAX_DIMENSION

COMMAND = "llama-bench"
_MODEL = ("model_type", "model_n_params", "model_size")
_OPTIONS = (
    "n_gpu_layers",
    "n_cpu_moe",
    "tensor_split",
    "n_ubatch",
    "n_batch",
    "type_k",
    "type_v",
    "flash_attn",
    "n_threads",
    "split_mode",
    "no_kv_offload",
    "tensor_buft_overrides",
    "model_filename",
)
# llama-bench sweeps these too. Many builds lack some, so two recordings are not compared by them.
_RARER_OPTIONS: tuple[str, ...] = (
    "devices",
    "main_gpu",
    "no_op_offload",
    "no_host",
    "use_mmap",
    "use_direct_io",
    "embeddings",
)
_RARER_OPTIONS += ("cpu_mask", "cpu_strict", "poll", "fit_target", "fit_min_ctx")


def is_llama_bench(rows: Sequence[Any]) -> bool:
    return bool(rows) and all(isinstance(row, Mapping) and "n_prompt" in row and "n_gen" in row for row in rows)


def read_llama_bench(rows: Sequence[Mapping[str, Any]], origin: str) -> Recording:
    first = rows[0]
    options = (*_MODEL[:1], *_OPTIONS, *_RARER_OPTIONS)
    swept = [key for key in options if any(row.get(key) != first.get(key) for row in rows)]
    speeds: dict[str, list[float]] = {}
    cases = {}
    for index, row in enumerate(rows):
        prompt, new, depth = (_count(row, key, f"[{index}]", origin) for key in ("n_prompt", "n_gen", "n_depth"))
        if not prompt + new:
            raise nonsense(f"[{index}].n_gen", origin, "above 0 where `n_prompt` is 0", new)
        test = "+".join(f"{name}{count}" for name, count in (("pp", prompt), ("tg", new)) if count)
        mode = " ".join((test, *([f"@ d{depth}"] if depth else []), *(f"{key}={row.get(key)}" for key in swept)))
        speeds.setdefault(mode, []).extend(_samples(row, f"[{index}].samples_ts", origin))
        cases[mode] = {**row, "n_depth": depth}
    if max(map(len, speeds.values())) > MAX_RUNS:
        raise InputError(f"{origin} has more than {MAX_RUNS:,} runs of one test", "keep the newest ones")
    return Recording(
        origin=origin,
        series={mode: Series(speeds=tuple(samples)) for mode, samples in speeds.items()},
        command=COMMAND,
        subject={} if "model_type" in swept else {key: first.get(key) for key in _MODEL},
        device={"devices": first.get("gpu_info") or first.get("cpu_info")},
        setting={key: str(first.get(key)) for key in ("build_number", "backends", *_OPTIONS) if key not in swept},
        cases=cases,
    )


def _count(row: Mapping[str, Any], key: str, place: str, origin: str) -> int:
    if type(value := row.get(key, 0)) is not int or not 0 <= value <= MAX_DIMENSION:
        raise nonsense(f"{place}.{key}", origin, "a number of tokens", value)
    return value


def _samples(row: Mapping[str, Any], place: str, origin: str) -> list[float]:
    samples = row.get("samples_ts", [row.get("avg_ts")])
    is_sound = isinstance(samples, list) and all(
        is_number(x) and SPEED_RANGE[0] <= x <= SPEED_RANGE[1] for x in samples
    )
    if not (is_sound and samples):
        raise nonsense(place, origin, "a list of positive, finite numbers", row.get("samples_ts"))
    return [float(sample) for sample in samples]
