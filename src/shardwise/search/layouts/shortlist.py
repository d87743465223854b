"""Plans training with a predictor that is too slow for a search."""

from shardwise.cost.predictor import Predictor
from shardwise.search.layouts.alternatives import alternative
from shardwise.search.layouts.candidates import Candidates
from shardwise.search.layouts.evaluate import Usage
from shardwise.search.request import Request
from shardwise.spec.plan import Alternative
from shardwise.spec.prediction import Prediction


def first_that_fits(request: Request, predictor: Predictor) -> tuple[Prediction, tuple[Alternative, ...]]:
    """Try up to four layouts, fastest first, until one is safe. Return the leanest of those tried, and the others."""
    candidates = Candidates(request)
    layouts = candidates.base_layouts()  # by sharding, and then by batch
    unsharded = [layout for layout in layouts if layout.shard == layouts[0].shard]
    sharded = next(layout for layout in layouts if layout.shard == layouts[-1].shard)
    leanest = sharded.replace(recompute=candidates.savings(sharded)[1][-1])
    tried: list[Prediction] = []
    for layout in dict.fromkeys((unsharded[-1], unsharded[0], sharded, leanest)):
        tried.append(predictor.predict_training(request.model, request.workload, layout, request.cluster))
        if tried[-1].fits and not tried[-1].tight:
            break
    best, *others = sorted(tried, key=lambda prediction: prediction.peak_bytes)
    return best, tuple(alternative(other.layout, _usage(other), request.cluster) for other in others if other.layout)


def _usage(prediction: Prediction) -> Usage:
    return Usage(prediction.peak_bytes, min(each.safe_spare_bytes for each in prediction.devices), prediction.fits)
