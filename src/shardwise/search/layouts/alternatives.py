"""Explains why each layout that was tried lost to the best one."""

from collections.abc import Sequence

from shardwise.cost.timing.training import training_time
from shardwise.search import wording
from shardwise.search.layouts.branch_and_bound import Trial
from shardwise.search.layouts.candidates import hybrids
from shardwise.search.layouts.evaluate import LayoutEvaluator, Usage
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.options import as_flags
from shardwise.spec.plan import Alternative
from shardwise.spec.plan_options import layout_values
from shardwise.spec.prediction import Prediction, Timing
from shardwise.spec.units import format_bytes

_TIE = 0.0005  # a loss of speed that would print as 0.0%


def alternative(layout: Layout, usage: Usage, cluster: Cluster, reason: str = "") -> Alternative:
    """Describe a layout that lost. `reason` is for one that fits safely."""
    values = layout_values(layout) | ({"dp_replicate": 1} if hybrids(layout, cluster) else {})
    if layout.can_defer_reduce:
        values["defer_reduce"] = layout.defer_reduce
    if usage.spare_bytes < 0:
        lacking = f"needs {format_bytes(-usage.spare_bytes)} more"
        reason = f"tight: {lacking} to be safe" if usage.fits else lacking
    return Alternative(
        summary=wording.layout_words(layout),
        flags=as_flags(values),
        dp=layout.dp,
        dp_replicate=layout.dp_replicate,
        tp=layout.tp,
        pp=layout.pp,
        cp=layout.cp,
        ep=layout.ep,
        batch=layout.batch,
        grad_accum=layout.grad_accum,
        fits=usage.fits,
        tight=usage.fits and usage.spare_bytes < 0,
        peak_bytes=usage.peak_bytes,
        tokens_per_second=None,
        reason=reason,
    )


def alternatives(
    evaluator: LayoutEvaluator, best: Trial, others: Sequence[Trial], chosen: Prediction
) -> tuple[Alternative, ...]:
    def reason(trial: Trial) -> str:
        slower = 1 - best.seconds / trial.seconds
        if slower <= -_TIE:
            return f"{-slower:.1%} faster, for {format_bytes(trial.peak_bytes - best.peak_bytes)} more"
        if slower < _TIE:
            return "no faster"
        timing = training_time(evaluator.profile(trial.layout), evaluator.workload, trial.layout, evaluator.cluster)
        if not (timing and chosen.timing):
            return "likely slower"
        cause = _cause(trial.layout, timing, best.layout, chosen.timing)
        return f"{slower:.{1 if slower < 0.1 else 0}%} slower: {cause}"

    rate = chosen.tokens_per_second
    return tuple(
        alternative(trial.layout, trial.usage, evaluator.cluster, reason(trial) if trial.fits else "").replace(
            tokens_per_second=rate and rate * (best.seconds / trial.seconds)
        )
        for trial in others
    )


def _cause(layout: Layout, timing: Timing, best: Layout, best_timing: Timing) -> str:
    """Name the part of the step time that grew most over the best layout's."""
    scale = layout.global_batch / best.global_batch
    part = max(timing.parts, key=lambda name: timing.parts[name] - scale * best_timing.parts.get(name, 0))
    return part.replace("_", " ")
