"""Provides parallel training for a loop of your own."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from shardwise.api.plan_files import PlanLike, check_flags, check_model, plan_from
from shardwise.api.requests import ModelLike, model_of, settings_of
from shardwise.hardware.cluster import resolve_cluster
from shardwise.search.defaults import resolve_layout, resolve_workload
from shardwise.search.validity.layout import require_valid
from shardwise.search.validity.problem import raise_first
from shardwise.search.validity.runnable import missing_packages
from shardwise.spec.engine import Pipelining, Tuning
from shardwise.spec.errors import InputError, require_extra
from shardwise.spec.hardware import Cluster, DeviceGroup
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.plan import TrainingPlan
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.workload import Workload

if TYPE_CHECKING:
    import torch

    from shardwise.engine.engine import Engine
    from shardwise.engine.optimizers import MakeOptimizer

Result = TypeVar("Result")


def launch(function: Callable[..., Result], *args: Any, on: str | Hardware | None = None) -> list[Result]:
    """Call `function(*args)` in one process for each device of `on`, and return the results in rank order.

    With several devices, `torch.distributed` is set up in each. Under torchrun this joins the ranks that it started.
    A failure on any rank ends them all, and is raised here.
    """
    require_extra("run", "launching ranks")
    from shardwise.launcher import launch as launcher

    world = launcher.torchrun_world()
    cluster = resolve_cluster(on, "train", to_run=world is None)
    count = world[1] if world and on is None else cluster.count(cluster.compute_kind)
    ranks = launcher.LaunchConfig(count=count, kind=cluster.compute_kind, keep_stdout=True)
    return launcher.launch(lambda rank: function(*args), ranks=ranks)


def parallelize(
    model: "ModelLike | torch.nn.Module",
    settings: Settings | None = None,
    *,
    plan: PlanLike | None = None,
    tuning: Tuning | None = None,
    optimizer: "MakeOptimizer | None" = None,
    from_scratch: bool = False,
) -> "Engine":
    """Split a transformers model as `settings` or `plan` say, and return this rank's engine. Call it on every rank.

    Given a name or a path, each rank reads only its own shard of the weights. A model in memory is split in place,
    starting from rank 0's weights. `optimizer` makes your own optimizer from this rank's tensors.
    """
    require_extra("run", "parallel training")
    import torch

    from shardwise.engine.build import EngineConfig, builder_in_place, engine_builder
    from shardwise.launcher.launch import own_device
    from shardwise.models.hub import fetch
    from shardwise.models.read import model_from_config

    device, settings, tuning = own_device(), settings_of(settings), tuning or Tuning()
    if isinstance(model, torch.nn.Module):
        _check_built(model, from_scratch)
        config: Any = model.config
        read = model_from_config(config.to_dict(), type(model).__name__)
        workload, layout = _split(read, settings, plan, device)
        if settings.attention or plan:
            attention = "flash_attention_2" if workload.attention == "flash" else workload.attention
            model.set_attn_implementation(attention)  # type: ignore[operator]
        setup = EngineConfig(model=read, workload=workload, layout=layout, tuning=tuning)
        return builder_in_place(model, setup, device).build(optimizer)
    read = model_of(model)
    workload, layout = _split(read, settings, plan, device)
    folder: Path | None = None if from_scratch and not read.trust_remote_code else fetch(read, weights=not from_scratch)
    weights: Path | Literal["random"] = folder if folder and not from_scratch else "random"
    setup = EngineConfig(model=read, workload=workload, layout=layout, tuning=tuning, weights=weights, folder=folder)
    return engine_builder(setup, device, verify=True).build(optimizer)


def pipeline(
    model: "torch.nn.Sequential",
    loss: "Callable[..., torch.Tensor]",
    how: Pipelining | None = None,
    *,
    tuning: Tuning | None = None,
    optimizer: "MakeOptimizer | None" = None,
) -> "Engine":
    """Split an `nn.Sequential` into pipeline stages, and return the engine that runs this rank's.

    Call it on every rank, and step with `(inputs, targets)`. `loss(outputs, targets)` returns a micro-batch's mean, as
    torch's losses do by default.
    """
    require_extra("run", "pipelining")
    from shardwise.engine.sequential import pipeline_sequential
    from shardwise.launcher.launch import own_device

    return pipeline_sequential(model, loss, how or Pipelining(), tuning or Tuning(), own_device(), optimizer)


def _check_built(model: "torch.nn.Module", from_scratch: bool) -> None:
    from transformers import PreTrainedModel

    name = type(model).__name__
    if hasattr(model, "peft_config") or getattr(model, "is_quantized", False):
        raise InputError(
            f"this {name} already has adapters or quantized weights",
            "pass the plain model, and ask for them with Settings(lora=16, quantize='nf4')",
        )
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise InputError(
            f"{name} is not a transformers language model with its head",
            "load it with AutoModelForCausalLM; for an nn.Sequential, use `shardwise.pipeline`",
        )
    if from_scratch or any(parameter.is_meta or hasattr(parameter, "to_local") for parameter in model.parameters()):
        raise InputError(
            "a model in memory must hold all its weights, and starts from them",
            "pass its name or folder to load it rank by rank, or to start from scratch",
        )


def _split(model: Model, settings: Settings, plan: PlanLike | None, device: "torch.device") -> tuple[Workload, Layout]:
    cluster = _cluster(device)
    if plan is None:
        workload = resolve_workload(model, settings, cluster, "train")
        layout = resolve_layout(model, settings, cluster)
    else:
        chosen = plan_from(plan)
        if not isinstance(chosen, TrainingPlan):
            raise InputError(f"the plan is for --task {chosen.workload.task}", "make one with --task train")
        check_model(chosen.model, model.id)
        check_flags(chosen, model, settings, Hardware())
        workload, layout = chosen.workload, chosen.layout
    require_valid(model, workload, layout, cluster, to_run=True)
    raise_first(missing_packages(workload))
    return workload, layout


def _cluster(device: "torch.device") -> Cluster:
    """Describe the running ranks as a cluster, taking each to be like this one."""
    import torch.distributed as dist

    here = resolve_cluster("cpu" if device.type == "cpu" else None, "train")
    count = dist.get_world_size() if dist.is_initialized() else 1
    return here.replace(groups=(DeviceGroup(device=here.main, count=count),))
