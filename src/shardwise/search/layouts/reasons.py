"""Says why a plan is as it is, by predicting it again without each of its choices."""

from collections.abc import Collection, Iterator
from math import gcd

from shardwise.search.layouts.alternatives import loss_of_speed
from shardwise.search.layouts.branch_and_bound import LayoutSearch, Trial
from shardwise.search.wording import SHARD_WORDS
from shardwise.spec.layout import Layout
from shardwise.spec.plan import Reason
from shardwise.spec.units import format_bytes

_WORTH_SAYING = 0.001


def reasons(search: LayoutSearch, best: Trial, given: Collection[str]) -> Iterator[Reason]:
    """Yield a reason for each choice that the search made, and that the user did not."""
    for name, choice, plainer in _plainer_layouts(best.layout):
        if name in given:
            continue
        if plainer is None:
            yield Reason(choice=choice, without=f"a global batch of {best.layout.global_batch:,} leaves devices idle")
        elif search.candidates.allows(plainer):
            trial = search.trial(plainer)
            if not trial.fits:
                yield Reason(choice=choice, without=f"needs {format_bytes(-trial.usage.spare_bytes)} more on a device")
            elif trial.seconds > best.seconds * (1 + _WORTH_SAYING):
                yield Reason(choice=choice, without=loss_of_speed(search.evaluator, trial, best))


def _plainer_layouts(layout: Layout) -> Iterator[tuple[str, str, Layout | None]]:
    """Yield each choice's setting, its words, and the layout without it, if the global batch allows one."""
    layout = layout.replace(stages=())
    undone = {
        "tp": layout.replace(tp=1, sequence_parallel=False),
        "cp": layout.replace(cp=1),
        "pp": layout.replace(pp=1, schedule="1f1b", virtual_stages=1),
    }
    for axis, narrower in undone.items():
        if (degree := getattr(layout, axis)) > 1:
            yield axis, f"{axis} {degree}", _with_more_replicas(narrower, degree)
    if layout.ep > 1:
        yield "ep", f"ep {layout.ep}", layout.replace(ep=1)
    if layout.virtual_stages > 1:
        yield (
            "virtual_stages",
            f"{layout.virtual_stages} virtual stages",
            layout.replace(schedule="1f1b", virtual_stages=1),
        )
    if layout.shard != "none" and not layout.offloads_state:
        yield "shard", SHARD_WORDS[layout.shard], layout.replace(shard="none", dp_replicate=1, defer_reduce=False)
    if layout.dp_replicate > 1:
        yield "dp_replicate", "HSDP", layout.replace(dp_replicate=1)
    if layout.offload:
        yield "offload", "offloading", layout.replace(offload=())
    if layout.recompute != "none" and "activations" not in layout.offload:
        yield "recompute", "recomputation", layout.replace(recompute="none")
    if layout.loss == "chunked":
        yield "loss", "chunked loss", layout.replace(loss="plain")


def _with_more_replicas(layout: Layout, factor: int) -> Layout | None:
    """Give the ranks of an axis that is gone to data parallelism, with the same global batch."""
    sequences, rest = divmod(layout.batch * layout.grad_accum, factor)
    if rest:
        return None
    batch = gcd(layout.batch, sequences)
    wider = layout.replace(dp=layout.dp * factor, batch=batch, grad_accum=sequences // batch)
    wider = wider.replace(shard="optimizer") if layout.shard_ranks == 1 and layout.shard == "none" else wider
    return wider.replace(defer_reduce=wider.defer_reduce and wider.can_defer_reduce)
