"""Predicts each load that `vllm bench serve` ran, on the plan's server, and shows the two side by side."""

from collections.abc import Iterator

from shardwise.cost.vllm.predict import predict
from shardwise.cost.vllm.weights import Served
from shardwise.export.vllm import PROMPTS_A_USER, is_one_server
from shardwise.regression.predicted import against_range, beside_prediction
from shardwise.regression.reading import Recording
from shardwise.regression.vllm_bench import COMMAND
from shardwise.spec.commands.gate import Check, Difference, GateResult, GateRules
from shardwise.spec.errors import InputError
from shardwise.spec.model import Model
from shardwise.spec.vllm import VllmPlan


def vllm_beside(read: Model, model: Served, plan: VllmPlan, run: Recording, rules: GateRules) -> GateResult:
    if run.command != COMMAND:
        raise InputError(f"{run.origin} is not what `{COMMAND}` saved", f"run the `{COMMAND}` line of the plan")
    checks: list[Check] = []
    for mode, case in run.cases.items():
        load = {name: case[name] for name in ("concurrency", "seq", "new_tokens")}
        is_whole = is_one_server(plan) or load["concurrency"] == plan.concurrency
        predicted, series = (
            predict(read, model, plan.replace(**load, dp=plan.dp if is_whole else 1), plan.cluster),
            run.series[mode],
        )
        if predicted.throughput:
            checks.append(against_range(mode, predicted.throughput, series.speeds[0]))
            checks += [
                against_range(mode, getattr(predicted, name), mean, name.upper())
                for name, (mean, _) in series.latencies.items()
            ]
    paced = [Difference(name="the load", golden="a fixed number of users", run="a fixed rate")] * any(
        case["is_paced"] for case in run.cases.values()
    )
    return beside_prediction(checks, paced, rules).replace(notes=tuple(_notes(plan, run)))


def _notes(plan: VllmPlan, run: Recording) -> Iterator[str]:
    if (name := run.subject["model"]) != plan.source[0]:
        yield f"It ran {name}, and the prediction is for {plan.source[0]}."
    if failed := sum(series.failed for series in run.series.values()):
        yield f"{failed:,} requests failed, and are not in these figures."
    if any(2 * case["requests"] < PROMPTS_A_USER * case["concurrency"] for case in run.cases.values()):
        yield f"With well under {PROMPTS_A_USER} requests a user, the opening burst raises the mean TTFT."
