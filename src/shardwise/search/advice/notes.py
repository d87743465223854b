"""Adds to an answer the defaults that it took, its warnings, and the bill."""

from collections.abc import Iterator

from shardwise.cost.timing.throughput import bill
from shardwise.search.defaults import length_limit
from shardwise.search.request import Request
from shardwise.search.validity.runnable import unsupported_workload
from shardwise.spec.lora_targets import adaptable_layers, idle_targets
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.options import as_list, flag_of
from shardwise.spec.plan_options import OPTIONS, UNUSED, setup_values
from shardwise.spec.prediction import Prediction

LORA_SCALE = "lora-scale"  # the code of a note that runs show too
_IN_HEADING = ("task", "stack", "kernels")  # an answer's first lines give these
_TINY_LORA_SCALE = 0.25  # recipes commonly use 0.5 to 2
_NO_EFFECT = (None, False, 1, "none", "plain")  # a flag with such a value asks for nothing


def annotated(request: Request, prediction: Prediction, *, searched: bool) -> Prediction:
    """Return the prediction with the notes on its request, and its bill."""
    notes = (*_assumptions(request, prediction, searched), *request.notes, *_warnings(request, prediction, searched))
    settings, rate = request.settings, prediction.tokens_per_second
    if settings.tokens and rate:
        prediction = prediction.replace(bill=bill(settings.tokens, rate, _billed(request, prediction), settings.price))
    return prediction.noted(*notes, first=True)


def _billed(request: Request, prediction: Prediction) -> int:
    """Count the devices that are paid for, which leaves out listed GPUs that a device map does not use."""
    if (placement := prediction.placement) is None:
        return request.devices
    return max(placement.tp, len({place for place in placement.device_map.values() if isinstance(place, int)}))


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
        yield assumption("from-config", f"From the model's config: {as_list(implied)}")
    if lora := prediction.workload.lora:
        yield assumption(LORA_SCALE, f"LoRA scale {lora.scale:.3g} (alpha {lora.alpha} / rank {lora.rank})")
    if prediction.placement and 1 < split.tp < request.devices:
        yield assumption("one-replica", f"One replica runs, on {split.tp} of the {request.devices:,} devices")
    if layout := prediction.layout:
        if searched and not (given.keys() >= {"batch", "grad_accum"} or "global_batch" in given):
            text = f"A global batch of {layout.global_batch:,}, as none was given; --global-batch sets it"
            yield assumption("default-global-batch", text)
        cluster = request.cluster
        if len({device.id for device in cluster.computing}) > 1:
            yield assumption("unequal-gpus", "Every rank does the same work, so the smallest GPU sets the limit")
        if any(group.device.kind != cluster.compute_kind for group in cluster.groups):
            yield assumption("no-offload", "Training does not offload, so only the devices that compute are used")


def _warnings(request: Request, prediction: Prediction, searched: bool) -> Iterator[Note]:
    asked, workload, shape = request.asked, prediction.workload, request.model.shape
    if unused := [flag_of(name) for name in UNUSED[request.task] if getattr(asked, name) not in _NO_EFFECT]:
        yield warning("no-effect", f"{', '.join(unused)}: no effect on --task {request.task}")
    lora = workload.lora
    if lora and workload.task == "train" and asked.lora_alpha is None and lora.scale <= _TINY_LORA_SCALE:
        text = (
            f"peft's default alpha of {lora.alpha} scales adapters of rank {lora.rank} by only {lora.scale:.3g}, "
            f"so they learn slowly; --lora-alpha {lora.rank} makes the scale 1"
        )
        yield warning("small-lora-scale", text)
    if shape and workload.lora and workload.lora.targets and (idle := idle_targets(shape, workload.lora.targets)):
        names = ",".join(shape.modules.experts)
        can_adapt = any(".experts." in layer[0] for layer in adaptable_layers(shape))
        way = f"these experts go by {names}" if can_adapt else "it adapts none of these experts by name"
        yield warning("idle-targets", f"--lora-targets {','.join(idle)} train nothing, as in peft: {way}")
    if (layout := prediction.layout) and (groups := asked.dp_replicate or 1) > 1 and layout.shard == "none":
        why = "each group has one rank" if layout.dp_shard == 1 else "--shard is none"
        yield warning("nothing-sharded", f"--dp-replicate {groups} shards nothing, as {why}")
    limit = length_limit(request.model)
    # The default prompt is the model's limit at most, and that is no fault of the user's.
    length = workload.seq + (workload.new_tokens if asked.seq or asked.new_tokens else 0)
    if limit and length > limit:
        outcome = (
            "it has no position embeddings for the rest" if shape and shape.hard_limit else "its output may suffer"
        )
        yield warning("past-length-limit", f"{length:,} tokens are past the model's limit of {limit:,}: {outcome}")
    if asked.tokens and prediction.tokens_per_second is None:
        yield warning("no-bill", "--tokens needs a speed, and that of these devices is unknown")
    if searched:
        other = "trainer" if request.task == "train" else "engine"
        for problem in unsupported_workload(request.model, workload, request.cluster, tp=request.settings.tp or 1):
            text = f"this plan is for another {other}, and shardwise will not run it: {problem.message}"
            yield warning("does-not-run-here", text)
