"""Answers from a trace of the real model on fake tensors. A trace takes seconds, so little is searched."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.console import progress
from shardwise.search.estimator import described_layout, described_placement
from shardwise.search.layouts.alternatives import alternative
from shardwise.search.layouts.candidates import Candidates
from shardwise.search.placement.device_map import place
from shardwise.search.request import Request
from shardwise.spec.errors import require_extra, shown
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.model import Model
from shardwise.spec.plan import Alternative
from shardwise.spec.prediction import Prediction


def traced_estimate(request: Request) -> Prediction:
    return traced(request, described_layout(request) if request.task == "train" else described_placement(request))


def traced(request: Request, split: Layout | Placement) -> Prediction:
    """An empty device map is filled from the traced pieces."""
    model, workload, cluster = request.model, request.workload, request.cluster
    with _tracing(model):
        from shardwise.tracing import predict

        if isinstance(split, Layout):
            return predict.predict_training(model, workload, split, cluster)
        if not split.device_map:
            table = predict.pieces(
                model, workload, cluster.compute_kind, batch=split.batch, prefill_chunk=split.prefill_chunk
            )
            split = split.replace(device_map=place(table, cluster, offload=request.offload))
        return predict.predict_inference(model, workload, split, cluster)


def traced_plan(request: Request) -> tuple[Prediction, tuple[Alternative, ...]]:
    """The first that fits of a few layouts, from the fastest to the leanest."""
    if request.task != "train":
        return traced_estimate(request), ()
    candidates = Candidates(request)
    base_layouts = candidates.base_layouts()  # by sharding, and then by batch
    unsharded = [frame for frame in base_layouts if frame.shard == base_layouts[0].shard]
    sharded = next(frame for frame in base_layouts if frame.shard == base_layouts[-1].shard)
    leanest = sharded.replace(recompute=candidates.savings(sharded)[1][-1])
    tried: list[Prediction] = []
    for layout in dict.fromkeys((unsharded[-1], unsharded[0], sharded, leanest)):
        tried.append(traced(request, layout))
        if tried[-1].fits:
            break
    best, *others = sorted(tried, key=lambda prediction: prediction.peak_bytes)
    room = best.tightest.capacity_bytes - best.tightest.reserve_bytes
    return best, tuple(alternative(other.layout, other.peak_bytes, room) for other in others if other.layout)


def generates(model: Model) -> bool:
    """False for an encoder such as BERT."""
    _require_torch(model)
    from shardwise.tracing import predict

    return predict.generates(model)


def _require_torch(model: Model) -> None:
    kind = shown(model.id.model_type)
    require_extra("run", "--trace" if model.shape else f"the model type {kind} has to be traced, which")


@contextmanager
def _tracing(model: Model) -> Iterator[None]:
    _require_torch(model)
    with progress("Tracing on fake tensors"):
        yield
