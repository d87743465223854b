"""Explains why each layout that was tried lost to the best one."""

from collections.abc import Sequence

from shardwise.cost.timing.throughput import speeds_are_known
from shardwise.search import wording
from shardwise.search.layouts.branch_and_bound import Trial
from shardwise.search.layouts.candidates import hybrids
from shardwise.search.layouts.evaluate import LayoutEvaluator, Usage
from shardwise.search.validity.axes import expert_count
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.options import as_flags
from shardwise.spec.plan import Alternative
from shardwise.spec.plan_options import layout_values
from shardwise.spec.prediction import Prediction
from shardwise.spec.units import format_bytes

_TIE = 0.0005  # a loss of speed that would print as 0.0%
_CAUSES = {
    "tensor-parallel": "tensor-parallel traffic",
    "context-parallel": "context-parallel traffic",
    "expert-parallel": "the experts' all-to-all",
    "data-parallel": "data-parallel traffic",
    "host": "launching kernels",
    "optimizer": "the optimizer's step",
    "offload": "copies to and from RAM",
}


def alternative(
    layout: Layout, usage: Usage, cluster: Cluster, reason: str = "", *, routed: bool = False
) -> Alternative:
    """Describe a layout that lost. `reason` is for one that fits safely, and `routed` for a mixture of experts."""
    values = layout_values(layout) | ({"dp_replicate": 1} if hybrids(layout, cluster) else {})
    if routed and layout.ranks > 1:  # left unsaid, `plan` would choose it anew
        values["ep"] = layout.ep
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
    rate, routed = chosen.tokens_per_second, expert_count(evaluator.shape) > 1
    return tuple(
        alternative(
            trial.layout,
            trial.usage,
            evaluator.cluster,
            loss_of_speed(evaluator, trial, best) if trial.fits else "",
            routed=routed,
        ).replace(tokens_per_second=rate and rate * (best.seconds / trial.seconds))
        for trial in others
    )


def loss_of_speed(evaluator: LayoutEvaluator, trial: Trial, best: Trial) -> str:
    """Say how much slower a layout is than the best, and name the part of the step that grew most."""
    slower = 1 - best.seconds / trial.seconds
    if slower <= -_TIE:
        return f"{-slower:.1%} faster, for {format_bytes(trial.peak_bytes - best.peak_bytes)} more"
    if slower < _TIE:
        return "no faster"
    if not speeds_are_known(evaluator.cluster):
        return "likely slower"
    parts, least = evaluator.step_parts(trial.layout), evaluator.step_parts(best.layout)
    scale = trial.layout.global_batch / best.layout.global_batch
    part = max(parts, key=lambda name: parts[name] - scale * least.get(name, 0))
    cause = _CAUSES.get(part, part)
    if part in ("compute", "memory traffic"):
        cause = _work_cause(trial.layout, best.layout, len(evaluator.shape.blocks))
    return f"{slower:.{1 if slower < 0.1 else 0}%} slower: {cause}"


def _work_cause(layout: Layout, best: Layout, blocks: int) -> str:
    if (layout.recomputed_blocks(blocks), layout.recompute == "full") > (
        best.recomputed_blocks(blocks),
        best.recompute == "full",
    ):
        return "more recomputation"
    if layout.loss != best.loss:
        return f"the {layout.loss} loss"
    if layout.pp > 1 and layout.stages != best.stages and layout.batch >= best.batch and layout.tp <= best.tp:
        return "less even stages"
    return "smaller kernels"
