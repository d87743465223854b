"""Holds measured figures to the ranges that were predicted for them."""

from collections.abc import Sequence

from shardwise.spec.commands.gate import Check, Difference, Figure, GateResult, GateRules
from shardwise.spec.prediction import Speed
from shardwise.spec.units import format_figure


def against_range(mode: str, predicted: Speed, measured: float, name: str | None = None) -> Check:
    """Judge a speed, or the latency of some `name`. It regresses if it is worse than its whole range."""
    figure: Figure = "latency" if name else "speed"
    worst = predicted.high if figure == "latency" else predicted.low
    is_worse = measured > worst if figure == "latency" else measured < worst
    change = measured / predicted.value - 1
    span = f"{format_figure(predicted.low)} to {format_figure(predicted.high)}"
    return Check(
        figure=figure,
        verdict="regression" if is_worse else "pass",
        mode=mode,
        name=name,
        golden=predicted.value,
        run=measured,
        change=change,
        limit=worst / predicted.value - 1,
        reason=f"{change:+.1%}"
        + f", outside the predicted range of {span}" * (not predicted.low <= measured <= predicted.high),
    )


def beside_prediction(checks: Sequence[Check], differences: Sequence[Difference], rules: GateRules) -> GateResult:
    result = GateResult(
        verdict="pass", summary="no figure is worse than its predicted range", against="prediction", rules=rules
    )
    if differences:
        named = "; ".join(f"{each.name} is {each.run}, and the prediction is for {each.golden}" for each in differences)
        return result.replace(verdict="not-comparable", summary=named, differences=tuple(differences))
    if not checks or "speed" not in rules.only:
        return result.replace(verdict="inconclusive", summary="no speed was both predicted and measured")
    if worse := [f"{check.label}: {check.reason}" for check in checks if check.verdict == "regression"]:
        result = result.replace(verdict="regression", summary="; ".join(worse))
    return result.replace(checks=tuple(checks))
