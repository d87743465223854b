"""Finds the fastest edits of a job file that leave what it learns alone."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple, get_args

from shardwise.search.defaults import OFFLOADS
from shardwise.search.estimator import Estimator, described_layout
from shardwise.search.request import Edited, Request
from shardwise.search.validity.problem import divisors
from shardwise.search.validity.runnable import unsupported_layout
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Shard
from shardwise.spec.prediction import Fix, Prediction

WORTH_AN_EDIT = 0.01  # of the speed, for each key that is changed


class BestEdits(NamedTuple):
    edited: Edited
    prediction: Prediction

    @property
    def fix(self) -> Fix:
        """Return the edits as a fix, which has none where the job is best as it is."""
        fix = Fix(
            summary="the fastest edits that keep the result",
            flags="",
            fits=True,
            peak_bytes=self.prediction.peak_bytes,
            tokens_per_second=self.prediction.tokens_per_second,
            tight=self.prediction.tight,
        )
        return self.edited.onto(fix)


def fastest_edits(request: Request) -> BestEdits | None:
    """Try every set of edits that keeps the global batch and the numerics. Offload only where nothing else is safe."""
    solver = Estimator(safe=False)
    best: BestEdits | None = None
    for offloads in _offload_rounds(request):
        fitting = (edited for edited in _candidates(request, offloads) if solver.fits(edited.request))
        found = [BestEdits(edited, solver.predict(edited.request)) for edited in fitting]
        best = max((*filter(None, [best]), *found), key=_merit, default=None)
        if best and not best.prediction.tight:
            break
    return best


def _merit(each: BestEdits) -> tuple[bool, float, int]:
    edits = len(each.edited.diff)
    return not each.prediction.tight, (each.prediction.tokens_per_second or 0) * (1 - WORTH_AN_EDIT) ** edits, -edits


def _offload_rounds(request: Request) -> Iterator[list[tuple[str, ...]]]:
    own = tuple(request.settings.offload or ())
    if request.asked.offload is not None:
        yield [own]
        return
    yield list(dict.fromkeys(((), own))) if request.offload else [()]
    if request.offload and request.cluster.compute_kind == "gpu" and (own or request.cluster.count("cpu")):
        yield list(OFFLOADS)


def _candidates(request: Request, offloads: list[tuple[str, ...]]) -> Iterator[Edited]:
    assert request.editor
    layout, workload, asked = described_layout(request), request.workload, request.asked
    own = layout.batch * layout.grad_accum
    sizes = [size for size in divisors(own) if asked.batch in (None, size) and asked.grad_accum in (None, own // size)]
    choices: dict[str, list[Any]] = {
        "recompute": ["none", "full"],
        "loss": ["plain", "chunked"] if layout.loss == "plain" else [],
        "shard": list(get_args(Shard)) if layout.shard_ranks > 1 or workload.zero else [],
        "defer_reduce": [False, True] if layout.shard_ranks > 1 and not workload.zero else [],
        "attention": ["eager", "sdpa"] if workload.attention == "eager" and request.shape.quirks.has_sdpa else [],
        "upcast": ["never"] if workload.upcast == "loading" else [],
        "optimizer_impl": [workload.optimizer_impl, "fused"],
    }
    opened = {
        name: dict.fromkeys((getattr(request.settings, name), *values))
        for name, values in choices.items()
        if values and getattr(asked, name) is None
    }
    must_run, seen = _runs(request), set()
    for size, offload, *values in product(sizes, offloads, *opened.values()):
        wanted = {"batch": size, "grad_accum": own // size, "offload": offload} | dict(zip(opened, values, strict=True))
        try:
            edited = request.editor.edited(request, wanted)
            if (
                edited
                and edited.flags not in seen
                and not edited.changes_result
                and (_runs(edited.request) or not must_run)
            ):
                seen.add(edited.flags)
                yield edited
        except InputError:  # such as offloaded activations without checkpointing
            continue


def _runs(request: Request) -> bool:
    """Say whether the libraries can run this layout. An invalid one raises."""
    layout = described_layout(request)
    return bool(request.workload.zero) or not any(unsupported_layout(request.model, request.workload, layout))
