"""Answers for vLLM. This module is a `Server`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwise.api.plan_files import check_model
from shardwise.api.requests import ModelLike, listed_cluster, model_of, wants_any
from shardwise.export.vllm import bench_command, files, is_one_server, server_command
from shardwise.search.servers import refuse_other_flags
from shardwise.search.vllm.answer import answer
from shardwise.search.vllm.any_gpu import MOST_CARDS, choice_notes, on_best_cards
from shardwise.search.vllm.request import VllmRequest
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.prediction import Fix, HardwareOption
from shardwise.spec.server_plan import ServerPlanResult, setting_values
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.stack import VLLM
from shardwise.spec.vllm import VllmPlan, VllmPrediction, VllmSetup
from shardwise.spec.workload import SERVED_FORMATS

if TYPE_CHECKING:
    from shardwise.regression.reading import Recording
    from shardwise.spec.commands.gate import GateResult, GateRules

__all__ = ["beside", "estimate", "files", "plan"]

_AS_SERVED = {"precision": ("bf16", "fp16", "bf16-true", "fp16-true"), "attention": ("sdpa", "flash")}


def estimate(
    model: ModelLike, settings: Settings, hardware: Hardware, cluster: Cluster | None = None
) -> VllmPrediction:
    return _answered(_request(model, settings, hardware, cluster, searches=False))[0]


def plan(model: ModelLike, settings: Settings, hardware: Hardware, *, offload: bool) -> ServerPlanResult:
    prediction, alternatives = _answered(_request(model, settings, hardware, None, searches=True))
    chosen = prediction.plan
    return ServerPlanResult(
        fits=prediction.fits,
        stack=prediction.stack,
        command=server_command(chosen),
        bench_command=bench_command(chosen),
        plan=chosen,
        prediction=prediction.noted(*_launch_notes(chosen), first=True),
        alternatives=alternatives,
        fixes=prediction.fixes,
    )


def beside(plan: VllmPlan, run: "Recording", rules: "GateRules") -> "GateResult":
    from shardwise.regression.vllm import vllm_beside

    request = _request(plan.model.name, Settings(**setting_values(plan)), Hardware(), plan.cluster, searches=False)
    check_model(plan.model, request.model.id)
    return vllm_beside(request.model, request.served, plan, run, rules)


def _request(
    model: ModelLike, settings: Settings, hardware: Hardware, cluster: Cluster | None, *, searches: bool
) -> VllmRequest:
    if settings.quantize not in (None, *SERVED_FORMATS):
        raise InputError(
            f"vLLM is not described with --quantize {settings.quantize}", f"use {', '.join(SERVED_FORMATS)}"
        )
    if settings.batch not in (None, 1):
        raise InputError("vLLM makes its own batches", f"give the requests in flight as --concurrency {settings.batch}")
    settings = settings.replace(**{name: None for name, same in _AS_SERVED.items() if getattr(settings, name) in same})
    refuse_other_flags(settings, VLLM.name, (*VllmSetup.__struct_fields__, "ttft", "tpot", "price"))
    if (read := model_of(model)).shape is None:
        raise InputError(
            f"a {read.id.model_type} model is not described, so vLLM cannot be sized for it", "name a decoder"
        )
    cluster = cluster or listed_cluster(hardware, "generate")
    return VllmRequest(model=read, settings=settings, hardware=hardware, cluster=cluster, searches=searches)


def _answered(request: VllmRequest) -> tuple[VllmPrediction, tuple[Fix, ...]]:
    options: tuple[HardwareOption, ...] = ()
    if is_any := wants_any(request.hardware):
        request, options = on_best_cards(request.replace(searches=True))
    prediction, alternatives = answer(request)
    if is_any and not options:
        text = f"no card carries this load, even {MOST_CARDS} of them; the answer is for {request.hardware.on}"
        prediction = prediction.noted(warning("no-card", text))
    elif is_any:
        prediction = prediction.noted(*choice_notes(request, options), first=True)
    return prediction.replace(options=options), alternatives


def _launch_notes(plan: VllmPlan) -> Iterator[Note]:
    if not is_one_server(plan):
        text = f"the line starts one of {plan.dp:,} replicas: give each its own GPUs and port, behind a load balancer"
        yield warning("separate-servers", text)
    if plan.replica_gpus > plan.cluster.gpus_per_host:
        yield assumption("several-nodes", "A replica spans nodes: add vLLM's --nnodes, --node-rank and --master-addr")
