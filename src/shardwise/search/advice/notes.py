"""Adds to an answer the defaults that it took, its warnings, its stored size and the bill."""

from collections.abc import Iterator

from shardwise.cost.timing.throughput import bill
from shardwise.hardware.notes import memory_notes
from shardwise.models.stored import stored_weight_bytes
from shardwise.search.advice.warnings import warnings_of
from shardwise.search.request import Request
from shardwise.spec.allowance import EXPANDABLE_SETTING
from shardwise.spec.notes import Note, assumption
from shardwise.spec.options import as_list
from shardwise.spec.plan_options import OPTIONS, setup_values
from shardwise.spec.prediction import Prediction

LORA_SCALE = "lora-scale"  # the code of a note that runs show too
_IN_HEADING = ("task", "stack", "kernels")  # an answer's first lines give these


def annotated(request: Request, prediction: Prediction, *, searched: bool) -> Prediction:
    """Return the prediction with the notes on its request, and its bill."""
    notes = (*_assumptions(request, prediction, searched), *request.notes, *warnings_of(request, prediction, searched))
    settings, rate = request.settings, prediction.tokens_per_second
    if settings.tokens and rate:
        prediction = prediction.replace(
            bill=bill(settings.tokens, rate, _billed(request, prediction), settings.one_price)
        )
    weight_bytes = stored_weight_bytes(request.model, prediction.parameters)
    return prediction.replace(weight_bytes=weight_bytes).noted(*notes, first=True)


def _billed(request: Request, prediction: Prediction) -> int:
    """Count the devices that are paid for, which leaves out listed GPUs that a device map does not use."""
    if (placement := prediction.placement) is None:
        return request.devices
    return max(placement.tp, len({place for place in placement.weight_map.values() if isinstance(place, int)}))


def _assumptions(request: Request, prediction: Prediction, searched: bool) -> Iterator[Note]:
    split = prediction.layout or prediction.placement
    assert split
    unlisted = _IN_HEADING if prediction.layout else (*_IN_HEADING, "tp")
    values = {name: value for name, value in setup_values(prediction.workload, split).items() if name not in unlisted}
    chosen = [name for name, option in OPTIONS.items() if searched and option.searched]
    if searched and prediction.placement:
        chosen.remove("batch")  # in generation that is the number of prompts
    given, asked = request.settings.given(), request.asked.given()
    following = ("batch" if "grad_accum" in given else "grad_accum",) if "global_batch" in given else ()
    if defaults := {k: v for k, v in values.items() if k not in (*given, *chosen, *following)}:
        yield assumption("defaults", f"Defaults: {as_list(defaults)}")
    if implied := {name: value for name, value in values.items() if name in given and name not in asked}:
        yield assumption("from-config", f"From {request.origin}: {as_list(implied)}")
    if lora := prediction.workload.lora:
        yield assumption(LORA_SCALE, f"LoRA scale {lora.scale:.3g} (alpha {lora.alpha} / rank {lora.rank})")
    yield from memory_notes(request.cluster)
    yield from _allocator_notes(prediction)
    if prediction.placement and 1 < split.tp < request.devices:
        yield assumption("one-replica", f"One replica runs, on {split.tp} of the {request.devices:,} devices")
    if layout := prediction.layout:
        if searched and not (given.keys() >= {"batch", "grad_accum"} or "global_batch" in given):
            text = f"A global batch of {layout.global_batch:,}, as none was given; --global-batch sets it"
            yield assumption("default-global-batch", text)
        cluster = request.cluster
        if len({device.id for device in cluster.computing}) > 1:
            yield assumption("unequal-gpus", "Every rank does the same work, so the smallest GPU sets the limit")
        if not layout.offload and any(group.device.kind != cluster.compute_kind for group in cluster.groups):
            yield assumption("no-offload", "Nothing is offloaded, so only the devices that compute are used")


def _allocator_notes(prediction: Prediction) -> Iterator[Note]:
    """Name the allocator where it is not the one that the stack has of its own accord."""
    allowance, own = prediction.cluster.main.allowance, prediction.workload.facts.expandable_segments
    if allowance is None or (allowance.allocator == "expandable") == own or prediction.cluster.target == "apple":
        return
    if own:
        yield assumption("allocator", "No expandable segments: the platform lacks them, or the allocator is configured")
    else:
        yield assumption("allocator", f"The run has {EXPANDABLE_SETTING} set")
