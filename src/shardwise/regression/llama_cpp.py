"""Predicts each test that `llama-bench` ran, under that test's own settings, and shows the two side by side."""

from collections.abc import Iterator, Mapping
from itertools import chain
from statistics import median
from typing import Any

from shardwise.cost.llama_cpp.time import LlamaCppTimer, knows_speed
from shardwise.regression.llama_bench import COMMAND
from shardwise.regression.predicted import against_range, beside_prediction
from shardwise.regression.reading import Recording, is_number
from shardwise.spec.commands.gate import Difference, GateResult, GateRules
from shardwise.spec.errors import InputError
from shardwise.spec.gguf import CACHE_TYPES, GgufModel
from shardwise.spec.limits import MAX_DIMENSION
from shardwise.spec.llama_cpp import LlamaCppPlan
from shardwise.spec.prediction import Speed
from shardwise.spec.settings import Settings
from shardwise.spec.units import format_bytes, format_count

SAME_MODEL = 0.12  # publishers' files of one quant differ by up to 7%, and the next quant by 15% or more


def bench_beside(model: GgufModel, plan: LlamaCppPlan, run: Recording, rules: GateRules) -> GateResult:
    if run.command != COMMAND:
        raise InputError(f"{run.origin} is not what llama-bench printed", "run the `llama-bench` line of the plan")
    found = ((*_other_model(model, case), *_undescribed(plan, case)) for case in run.cases.values())
    differences = list(dict.fromkeys(chain.from_iterable(found)))
    cases = run.cases if knows_speed(plan.cluster) and not differences else {}
    checks = [
        against_range(mode, _predicted(model, plan, case), median(run.series[mode].speeds))
        for mode, case in cases.items()
    ]
    ran_on = f"It ran on {run.device['devices']}, and the prediction is for {plan.cluster.main.name}."
    return beside_prediction(checks, differences, rules).replace(notes=(ran_on,) if run.device["devices"] else ())


def _other_model(model: GgufModel, case: Mapping[str, Any]) -> Iterator[Difference]:
    sizes = (
        ("model_n_params", "the parameter count", model.parameters, format_count),
        ("model_size", "the size", model.weight_bytes, format_bytes),
    )
    for key, name, ours, spell in sizes:
        if is_number(theirs := case.get(key)) and not (1 - SAME_MODEL) * ours <= theirs <= (1 + SAME_MODEL) * ours:
            yield Difference(name=name, golden=spell(ours), run=spell(theirs))


def _undescribed(plan: LlamaCppPlan, case: Mapping[str, Any]) -> Iterator[Difference]:
    """Yield the options of a test that no prediction follows: work moved between devices, or a cache of two types."""
    gpus = plan.cluster.count("gpu")
    described: dict[str, tuple[object, ...]] = {"no_kv_offload": (False,), "no_op_offload": (False,)} if gpus else {}
    described |= {"tensor_buft_overrides": ("none", "")} if gpus else {}
    described |= {"split_mode": ("layer", "none")} if gpus > 1 else {}
    described |= {"type_k": tuple(CACHE_TYPES), "type_v": (case.get("type_k", plan.cache_dtype),)}
    for key, values in described.items():
        if (value := case.get(key, values[0])) not in values:
            yield Difference(name=key, golden=str(values[0]), run=str(value))


def _shares(case: Mapping[str, Any], gpus: int) -> list[str] | None:
    """Return each GPU's share in a test. llama-bench leaves out the last ones if they are 0."""
    if case.get("split_mode") == "none":
        shares = [str(int(index == case.get("main_gpu", 0))) for index in range(gpus)]
    else:
        shares = [*str(case.get("tensor_split") or 0).split("/"), *"0" * gpus][:gpus]
    return shares if gpus > 1 and any(share.strip("0.") for share in shares) else None


def _predicted(model: GgufModel, plan: LlamaCppPlan, case: Mapping[str, Any]) -> Speed:
    prompt, new, depth = case["n_prompt"], case["n_gen"], case["n_depth"]
    layers, gpus = len(model.layers), plan.cluster.count("gpu")
    logical_batch = Settings(prefill_chunk=case.get("n_batch")).prefill_chunk  # which caps the micro-batch
    ran = Settings(
        gpu_layers=case.get("n_gpu_layers", plan.gpu_layers),
        cpu_moe=case.get("n_cpu_moe", 0),
        prefill_chunk=case.get("n_ubatch"),
        tensor_split=_shares(case, gpus),  # type: ignore[arg-type]
    )
    setup = plan.replace(
        max_model_len=depth + prompt + new,
        batch=1,
        gpu_layers=min(ran.gpu_layers or 0, layers + 1) if gpus else 0,
        cpu_moe=ran.cpu_moe,
        tensor_split=ran.tensor_split,
        prefill_chunk=min(ran.prefill_chunk or plan.prefill_chunk, logical_batch or MAX_DIMENSION),
        cache_dtype=case.get("type_k", plan.cache_dtype),
        attention="flash" if case.get("flash_attn", True) else "eager",
    )
    timer = LlamaCppTimer(model, setup, plan.cluster)
    terms = timer.prompt(prompt, depth) if prompt else {}
    for term, amount in timer.decoding(depth + prompt + new / 2).items():
        terms[term] = terms.get(term, 0) + new * amount
    return timer.speed(terms, prompt + new, "decode" if new else "prefill")
