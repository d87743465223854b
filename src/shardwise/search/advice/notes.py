"""What an answer says about itself: the defaults that it took, its warnings, and the bill."""

from collections.abc import Iterator

from shardwise.cost.timing.throughput import bill
from shardwise.search import wording
from shardwise.search.defaults import UNUSED, length_limit
from shardwise.search.request import Request
from shardwise.search.validity.runnable import unsupported_workload
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import flag_of

_SEARCHED = (
    *("dp", "tp", "pp", "batch", "grad_accum", "shard", "sequence_parallel", "schedule", "virtual_stages"),
    *("recompute", "loss"),
)
_NO_EFFECT = (None, False, 1, "none", "plain")  # a flag with such a value asks for nothing


def annotated(request: Request, prediction: Prediction, *, searched: bool) -> Prediction:
    assumptions = (*_assumptions(request, prediction, searched), *request.notes, *prediction.assumptions)
    warnings = (*_warnings(request, prediction, searched), *prediction.warnings)
    settings, rate = request.settings, prediction.tokens_per_second
    return prediction.replace(
        assumptions=tuple(dict.fromkeys(assumptions)),
        warnings=tuple(dict.fromkeys(warnings)),
        bill=bill(settings.tokens, rate, _billed(request, prediction), settings.price)
        if settings.tokens and rate
        else None,
    )


def _billed(request: Request, prediction: Prediction) -> int:
    """Listed GPUs that a device map leaves idle are not paid for."""
    if (placement := prediction.placement) is None:
        return request.devices
    return max(placement.tp, len({place for place in placement.device_map.values() if isinstance(place, int)}))


def _assumptions(request: Request, prediction: Prediction, searched: bool) -> Iterator[str]:
    split = prediction.layout or prediction.placement
    assert split
    values = wording.setup_values(prediction.workload, split)
    chosen = (_SEARCHED if prediction.layout else ("prefill_chunk",)) if searched else ()
    given, asked = request.settings.given(), request.asked.given()
    following = ("batch" if "grad_accum" in given else "grad_accum",) if "global_batch" in given else ()
    if defaults := {k: v for k, v in values.items() if k not in (*given, *chosen, *following)}:
        yield f"Defaults: {wording.listed(defaults)}"
    if implied := {name: value for name, value in values.items() if name in given and name not in asked}:
        yield f"From the model's config: {wording.listed(implied)}"
    if prediction.placement and 1 < split.tp < request.devices:
        yield f"One replica runs, on {split.tp} of the {request.devices:,} devices"
    if layout := prediction.layout:
        if searched and not (given.keys() >= {"batch", "grad_accum"} or "global_batch" in given):
            yield f"A global batch of {layout.global_batch:,}, as none was given; --global-batch sets it"
        cluster = request.cluster
        if len({group.device.id for group in cluster.groups if group.device.kind == "gpu"}) > 1:
            yield "Every rank does the same work, so the smallest GPU sets the limit"
        if any(group.device.kind != cluster.compute_kind for group in cluster.groups):
            yield "Training does not offload, so only the devices that compute are used"


def _warnings(request: Request, prediction: Prediction, searched: bool) -> Iterator[str]:
    asked, workload = request.asked, prediction.workload
    if unused := [flag_of(name) for name in UNUSED[request.task] if getattr(asked, name) not in _NO_EFFECT]:
        yield f"{', '.join(unused)}: no effect on --task {request.task}"
    limit = length_limit(request.model)
    # The default prompt is the model's limit at most, and that is no fault of the user's.
    length = workload.seq + (workload.new_tokens if asked.seq or asked.new_tokens else 0)
    if limit and length > limit:
        hard = request.model.shape and request.model.shape.position_rows
        outcome = "it has no position embeddings for the rest" if hard else "its output may suffer"
        yield f"{length:,} tokens are past the model's limit of {limit:,}: {outcome}"
    if asked.tokens and prediction.tokens_per_second is None:
        yield "--tokens needs a speed, and that of these devices is unknown"
    if searched:
        for problem in unsupported_workload(request.model, workload, request.cluster):
            yield f"this plan is for another trainer, and shardwise will not run it: {problem.message}"
        if prediction.placement and prediction.placement.tp > 1:
            yield "this plan is for another engine: shardwise does not generate under --tp"
