"""Predicts the set-up that the flags and the defaults describe, with no search."""

from collections.abc import Sequence

from shardwise.cost import predict as described
from shardwise.cost.memory.expert_cache import as_placed
from shardwise.cost.predictor import Predictor
from shardwise.cost.segments import Piece
from shardwise.search.defaults import resolve_layout
from shardwise.search.layouts.evaluate import LayoutEvaluator
from shardwise.search.placement.device_map import fits, place, smallest_budget
from shardwise.search.request import Request
from shardwise.search.validity.layout import placement_problems, require_valid
from shardwise.search.validity.problem import raise_first
from shardwise.spec.layout import Layout, Place, Placement
from shardwise.spec.plan_options import given_fields
from shardwise.spec.prediction import Prediction


class Estimator:
    """This solver takes the flags and the defaults as they are. Only `predict` works with a slow predictor."""

    searches = False

    def __init__(self, predictor: Predictor = described, *, safe: bool = True) -> None:
        self.predictor = predictor
        self.safe = safe

    def tolerant(self) -> "Estimator":
        return Estimator(self.predictor, safe=False)

    def fits(self, request: Request) -> bool:
        if request.task == "train" or described_placement(request).device_map:
            return self.spare_bytes(request) >= 0
        return fits(self._pieces(request), request.cluster, offload=request.offload, safe=self.safe)

    def spare_bytes(self, request: Request) -> int:
        workload, cluster = request.workload, request.cluster
        if request.task == "train":
            evaluator = LayoutEvaluator(request.shape, workload, cluster, safe=self.safe)
            return evaluator.usage(described_layout(request)).spare_bytes
        if (bare := described_placement(request)).device_map:
            memory = described.inference_devices(request.shape, workload, bare, cluster)[0]
            return memory.safe_spare_bytes if self.safe else memory.spare_bytes
        needed = smallest_budget(self._pieces(request), cluster, offload=request.offload, safe=self.safe)
        return cluster.main.capacity_bytes - needed

    def predict(self, request: Request) -> Prediction:
        model, workload, cluster = request.model, request.workload, request.cluster
        if request.task == "train":
            return self.predictor.predict_training(model, workload, described_layout(request), cluster)
        bare = described_placement(request)
        places = bare.device_map or place(self._pieces(request), cluster, offload=request.offload)
        return self.predictor.predict_inference(model, workload, bare.with_weight_map(places), cluster)

    def _pieces(self, request: Request) -> Sequence[Piece]:
        bare, target = described_placement(request), request.cluster.target
        model, workload = request.model, request.workload
        pieces = self.predictor.pieces(model, workload, target, batch=bare.batch, prefill_chunk=bare.prefill_chunk)
        return as_placed(pieces, model, workload)


def described_layout(request: Request) -> Layout:
    layout = resolve_layout(request.model, request.settings, request.cluster)
    require_valid(request.model, request.workload, layout, request.cluster, to_run=False)
    return layout


def described_placement(request: Request) -> Placement:
    """Return the placement that the flags describe. Its device map is empty where devices remain to be chosen."""
    settings, cluster = request.settings, request.cluster
    tp = settings.tp or 1
    raise_first(placement_problems(request.model, request.workload, tp, cluster))
    alone = tp > 1 or sum(group.count for group in cluster.groups) == 1
    device_map: dict[str, Place] = {"": 0 if cluster.compute_kind == "gpu" else "cpu"} if alone else {}
    return Placement(device_map=device_map, **given_fields(settings, "split", request.task))
