"""Answers for llama.cpp. This module is a `Server`."""

from typing import TYPE_CHECKING

from shardwise.api.plan_files import check_model
from shardwise.api.requests import ModelLike, listed_cluster, model_of, wants_any
from shardwise.api.servers import gguf_name
from shardwise.cost.llama_cpp.predict import predict
from shardwise.export.llama_cpp import bench_command, files, server_command
from shardwise.models.gguf.source import GgufSource, config_source, file_source
from shardwise.search.llama_cpp.advice import advice
from shardwise.search.llama_cpp.answer import Placed, answer, named_quant, placement_values, solve, usual_quant
from shardwise.search.llama_cpp.request import MOST_GPUS, LlamaCppRequest
from shardwise.search.servers import fewest_of_each, refuse_other_flags
from shardwise.spec.errors import InputError
from shardwise.spec.gguf import QUANTS
from shardwise.spec.hardware import Cluster
from shardwise.spec.llama_cpp import LlamaCppPlan, LlamaCppPrediction, LlamaCppSetup
from shardwise.spec.notes import assumption
from shardwise.spec.options import as_flags
from shardwise.spec.prediction import Fix, HardwareOption
from shardwise.spec.server_plan import ServerPlanResult
from shardwise.spec.settings import Hardware, ModelRef, Settings
from shardwise.spec.stack import LLAMA_CPP

if TYPE_CHECKING:
    from shardwise.regression.reading import Recording
    from shardwise.spec.commands.gate import GateResult, GateRules

__all__ = ["beside", "estimate", "files", "plan"]


def estimate(
    model: ModelLike, settings: Settings, hardware: Hardware, cluster: Cluster | None = None
) -> LlamaCppPrediction:
    return _answered(_request(model, settings, hardware, cluster, searches=False)).prediction


def plan(model: ModelLike, settings: Settings, hardware: Hardware, *, offload: bool) -> ServerPlanResult:
    request = _request(model, settings, hardware, None, searches=True).replace(offload=offload)
    prediction, others = _answered(request)
    chosen = prediction.plan
    if prediction.setup.quantize not in request.source.files:
        prediction = prediction.noted(assumption("suggested-file", "The file's name is an example: give your own"))
    return ServerPlanResult(
        fits=prediction.fits,
        stack=prediction.stack,
        command=server_command(chosen),
        bench_command=bench_command(chosen),
        plan=chosen,
        prediction=prediction,
        alternatives=tuple(_alternative(request.source, setup, prediction.cluster) for setup in others),
        fixes=prediction.fixes,
    )


def beside(plan: LlamaCppPlan, run: "Recording", rules: "GateRules") -> "GateResult":
    from shardwise.regression.llama_cpp import bench_beside

    source = source_of(plan.model.name, plan.quantize)
    check_model(plan.model, source.id)
    return bench_beside(source.at(plan.quantize), plan, run, rules)


def source_of(model: ModelLike, quant: str | None) -> GgufSource:
    if (name := gguf_name(model)) is None:
        return config_source(model_of(model))
    if isinstance(model, ModelRef) and model.overrides:
        raise InputError("--set changes a config, and a GGUF file has none", "leave it out, or name the original model")
    return file_source(name, model.revision if isinstance(model, ModelRef) else None, quant)


def _request(
    model: ModelLike, settings: Settings, hardware: Hardware, cluster: Cluster | None, *, searches: bool
) -> LlamaCppRequest:
    if settings.quantize not in (None, *QUANTS):
        raise InputError(f"llama.cpp has no --quantize {settings.quantize}", "give a GGUF type, such as q4_k_m or q8_0")
    refuse_other_flags(settings, LLAMA_CPP.name, LlamaCppSetup.__struct_fields__)
    return LlamaCppRequest(
        settings=settings,
        hardware=hardware,
        cluster=cluster or listed_cluster(hardware, "generate"),
        searches=searches,
        source=source_of(model, settings.quantize),
    )


def _answered(request: LlamaCppRequest) -> Placed:
    options: tuple[HardwareOption, ...] = ()
    if wants_any(request.hardware):
        request, options = _on_smallest(request)
    solved = answer(request)
    return solved._replace(
        prediction=solved.prediction.replace(fixes=advice(request, solved.prediction), options=options)
    )


def _on_smallest(request: LlamaCppRequest) -> tuple[LlamaCppRequest, tuple[HardwareOption, ...]]:
    source = request.source
    quant = named_quant(request) or usual_quant(source.quants)
    request = request.changed(quantize=quant) if quant in QUANTS else request
    model = source.at(quant)

    def resident(sized: LlamaCppRequest) -> tuple[LlamaCppPrediction, str] | None:
        if sum(gpu.usable_bytes for gpu in sized.cluster.devices("gpu")) < model.weight_bytes - model.input_bytes:
            return None
        solved = solve(sized.replace(searches=False), quant)
        return (solved.prediction, _flags(source, solved.prediction.setup, sized.cluster)) if solved.is_safe else None

    found = fewest_of_each(request, lambda card: range(1, MOST_GPUS + 1 if card.scales else 2), resident)
    if not found:
        raise InputError(f"no {MOST_GPUS} GPUs of any kind hold this", "use a smaller --quantize, or list RAM in --on")
    return found[0][0], tuple(option for _, option in found)


def _alternative(source: GgufSource, setup: LlamaCppSetup, cluster: Cluster) -> Fix:
    prediction = predict(source, setup, cluster)
    values = placement_values(setup, source.id.blocks, cluster.count("gpu")) | {"prefill_chunk": setup.prefill_chunk}
    rate, flags = prediction.tokens_per_second, as_flags(values)
    return Fix(summary=flags, flags=flags, fits=True, peak_bytes=prediction.peak_bytes, tokens_per_second=rate)


def _flags(source: GgufSource, setup: LlamaCppSetup, cluster: Cluster) -> str:
    return as_flags(placement_values(setup, source.id.blocks, cluster.count("gpu")))
