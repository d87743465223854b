"""Warns of flags that do not do what they seem to, and of set-ups that will disappoint."""

from collections.abc import Iterator

from shardwise.search.defaults import length_limit
from shardwise.search.request import Request
from shardwise.search.validity.runnable import unsupported_workload
from shardwise.spec.layout import Layout
from shardwise.spec.lora_targets import adaptable_layers, idle_targets
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.options import flag_of
from shardwise.spec.plan_options import UNUSED, asks_nothing
from shardwise.spec.prediction import Prediction
from shardwise.spec.workload import Workload

_TINY_LORA_SCALE = 0.25  # recipes commonly use 0.5 to 2
SERVING_BATCH = 32  # so many prompts at once are a server's load


def warnings_of(request: Request, prediction: Prediction, searched: bool) -> Iterator[Note]:
    asked, workload = request.asked, prediction.workload
    if unused := [flag_of(name) for name in UNUSED[request.task] if not asks_nothing(name, getattr(asked, name))]:
        yield warning("no-effect", f"{', '.join(unused)}: no effect on --task {request.task}")
    yield from _adapter_warnings(request, workload)
    if prediction.layout:
        yield from _layout_warnings(request, prediction.layout)
    yield from _length_warnings(request, workload)
    yield from _serving_warnings(prediction)
    if _wants_a_gguf(request, prediction):
        yield warning(
            "try-llama-cpp", "this is transformers on unquantized weights: for a GGUF quant, add --stack llama.cpp"
        )
    if asked.tokens and prediction.tokens_per_second is None:
        yield warning("no-bill", "--tokens needs a speed, and that of these devices is unknown")
    if searched:
        yield from _elsewhere_warnings(request, workload)


def _elsewhere_warnings(request: Request, workload: Workload) -> Iterator[Note]:
    """Warn, once, of a plan that shardwise cannot run."""
    if problems := list(unsupported_workload(request.model, workload, request.cluster, tp=request.settings.tp or 1)):
        other = "trainer" if request.task == "train" else "engine"
        if workload.facts.runs_here:
            reasons = "; ".join(problem.message for problem in problems)
            text = f"this plan is for another {other}, and shardwise will not run it: {reasons}"
        else:
            text = f"this plan is for another {other}, {workload.facts.release}, and shardwise will not run it"
        yield warning("does-not-run-here", text)


def _adapter_warnings(request: Request, workload: Workload) -> Iterator[Note]:
    shape, lora = request.model.shape, workload.lora
    if lora and workload.task == "train" and request.settings.lora_alpha is None and lora.scale <= _TINY_LORA_SCALE:
        remedy = f"`lora_alpha: {lora.rank}`" if request.editor else f"--lora-alpha {lora.rank}"
        text = (
            f"peft's default alpha of {lora.alpha} scales adapters of rank {lora.rank} by only {lora.scale:.3g}, "
            f"so they learn slowly; {remedy} makes the scale 1"
        )
        yield warning("small-lora-scale", text)
    if workload.task == "train" and request.asked.upcast not in (None, workload.upcast):
        yield warning("no-effect", "--upcast: no effect without quantized weights")
    if shape and workload.lora and workload.lora.targets and (idle := idle_targets(shape, workload.lora.targets)):
        names = ",".join(shape.modules.experts)
        can_adapt = any(".experts." in layer[0] for layer in adaptable_layers(shape))
        way = f"these experts go by {names}" if can_adapt else "it adapts none of these experts by name"
        yield warning("idle-targets", f"--lora-targets {','.join(idle)} train nothing, as in peft: {way}")


def _layout_warnings(request: Request, layout: Layout) -> Iterator[Note]:
    if (groups := request.asked.dp_replicate or 1) > 1 and layout.shard == "none":
        why = "each group has one rank" if layout.shard_ranks == 1 else "--shard is none"
        yield warning("nothing-sharded", f"--dp-replicate {groups} shards nothing, as {why}")
    if request.asked.defer_reduce and not layout.defer_reduce:
        yield warning("no-effect", "--defer-reduce: no effect without --grad-accum and ZeRO-2 or ZeRO-3")


def _length_warnings(request: Request, workload: Workload) -> Iterator[Note]:
    asked, shape = request.asked, request.model.shape
    limit = length_limit(request.model)
    # The default prompt is the model's limit at most, and that is no fault of the user's.
    length = workload.seq + (workload.new_tokens if asked.seq or asked.new_tokens else 0)
    if limit and length > limit:
        outcome = (
            "it has no position embeddings for the rest" if shape and shape.hard_limit else "its output may suffer"
        )
        yield warning("past-length-limit", f"{length:,} tokens are past the model's limit of {limit:,}: {outcome}")


def _wants_a_gguf(request: Request, prediction: Prediction) -> bool:
    """Say whether one prompt does not fit one device, where people turn to llama.cpp."""
    asked, shape, placement = request.asked, request.model.shape, prediction.placement
    if (
        request.task != "generate"
        or prediction.fits
        or asked.stack
        or asked.quantize
        or not shape
        or shape.quantization
    ):
        return False
    return placement is not None and placement.batch == 1 and request.cluster.count("gpu") == 1


def _serving_warnings(prediction: Prediction) -> Iterator[Note]:
    placement = prediction.placement
    if prediction.workload.task != "generate" or placement is None or placement.batch < SERVING_BATCH:
        return
    if placement.tp == 1 and len(prediction.computing) > 1:
        text = (
            "this is transformers' `generate`, split by layers, so one GPU works at a time: a serving engine such as "
            "vLLM uses them all at once. --task serve describes that"
        )
        yield warning("not-a-server", text)
    else:
        text = "This is transformers' `generate` on one batch. For many users under vLLM, ask with --task serve"
        yield assumption("not-a-server", text)
