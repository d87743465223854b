"""Finds the best set-up that a request leaves open."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from shardwise.cost import predict
from shardwise.cost.memory.expert_cache import as_placed
from shardwise.cost.memory.inference import shape_pieces
from shardwise.cost.segments import Piece
from shardwise.search.defaults import OFFLOADS
from shardwise.search.estimator import Estimator, described_placement
from shardwise.search.layouts.alternatives import alternatives
from shardwise.search.layouts.branch_and_bound import Effort, LayoutSearch, Trial
from shardwise.search.layouts.reasons import reasons
from shardwise.search.placement.device_map import choose_placement, prefill_chunks
from shardwise.search.request import Request
from shardwise.spec.errors import InputError
from shardwise.spec.plan import Alternative, Reason
from shardwise.spec.prediction import Prediction

RUNNERS_UP = 8


class Comparison(NamedTuple):
    prediction: Prediction
    alternatives: tuple[Alternative, ...] = ()
    reasons: tuple[Reason, ...] = ()


class Planner:
    searches = True

    def __init__(self, effort: Effort = "full", *, safe: bool = True) -> None:
        self.effort = effort
        self.safe = safe

    def tolerant(self) -> "Planner":
        return Planner(self.effort, safe=False)

    def fits(self, request: Request) -> bool:
        return (
            self.spare_bytes(request) >= 0
            if request.task == "train"
            else Estimator(safe=self.safe).fits(_chunked(request))
        )

    def spare_bytes(self, request: Request) -> int:
        if request.task == "train":
            spares = []
            for search in _searches(request, self.effort, safe=self.safe):
                spares.append(search.spare_bytes())
                if spares[-1] >= 0:
                    break
            return max(spares)
        return Estimator(safe=self.safe).spare_bytes(_chunked(request))

    def predict(self, request: Request) -> Prediction:
        if request.task == "train":
            best = self._search(request)[1][0]
            return predict.predict_training(request.model, request.workload, best.layout, request.cluster)
        return _best_placement(request)

    def compare(self, request: Request) -> Comparison:
        """Return the prediction of the best set-up, the layouts that lost to it, and why it is as it is."""
        if request.task != "train":
            return Comparison(_best_placement(request))
        search, (best, *others) = self._search(request, RUNNERS_UP)
        prediction = predict.predict_training(request.model, request.workload, best.layout, request.cluster)
        lost = alternatives(search.evaluator, best, others, prediction)
        return Comparison(prediction, lost, tuple(reasons(search, best, request.settings.given())) if best.fits else ())

    def _search(self, request: Request, runners_up: int = 0) -> tuple[LayoutSearch, list[Trial]]:
        """Offload only where nothing else fits, and then as fast as can be."""
        found = []
        for search in _searches(request, self.effort, safe=True):
            found.append((search, search.run(runners_up)))
            if found[0][1][0].fits:
                break
        fitting = [pair for pair in found if pair[1][0].fits] or [pair for pair in found if pair[1][0].usage.fits][:1]
        return min(fitting or found[:1], key=lambda pair: pair[1][0].seconds)


def _searches(request: Request, effort: Effort, *, safe: bool) -> Iterator[LayoutSearch]:
    """Yield the request's search, and then one for each kind of offloading, if it lists RAM and leaves that open."""
    yield LayoutSearch(request, effort, safe=safe)
    settings, cluster = request.settings, request.cluster
    if request.offload and settings.offload is None and cluster.compute_kind == "gpu" and cluster.count("cpu"):
        for offload in OFFLOADS:
            with suppress(InputError):  # the stack or the other flags rule it out
                yield LayoutSearch(request.changed(offload=offload), effort, safe=safe)


def _chunked(request: Request) -> Request:
    """Return the request with the prefill chunk that needs the least memory, unless one is given."""
    chunk = request.settings.prefill_chunk
    return request.changed(prefill_chunk=prefill_chunks(request.workload)[-1] if chunk is None else chunk)


def _best_placement(request: Request) -> Prediction:
    workload, cluster = request.workload, request.cluster
    bare = described_placement(request)
    if bare.tp > 1:
        return Estimator().predict(request)

    def pieces_for(chunk: int) -> Sequence[Piece]:
        pieces = shape_pieces(request.shape, workload, cluster.target, batch=bare.batch, prefill_chunk=chunk)
        return as_placed(pieces, request.model, workload)

    chunk = None if request.settings.prefill_chunk is None else bare.prefill_chunk
    best = choose_placement(
        pieces_for, workload, cluster, batch=bare.batch, prefill_chunk=chunk, offload=request.offload
    )
    placement = bare.with_weight_map(best.weight_map).replace(prefill_chunk=best.prefill_chunk)
    return predict.predict_inference(request.model, workload, placement, cluster)
