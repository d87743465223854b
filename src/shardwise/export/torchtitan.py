"""Exports a training plan as torchtitan's job config, with the script that launches it."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardwise.console import warn
from shardwise.export.launch import LAUNCH_SCRIPT, launch_script
from shardwise.export.pretraining import checked_model, lacks, shared_problems, uneven_seq_problems
from shardwise.export.torchtitan_flavors import FLAVORS, Flavor, flavor_of, other_constants
from shardwise.search.validity.problem import Problem, raise_first
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.plan import TrainingPlan
from shardwise.spec.settings import Settings
from shardwise.spec.sharding import sharding_of
from shardwise.spec.stack import TORCHTITAN
from shardwise.spec.workload import Workload

TOOL = f"torchtitan {TORCHTITAN.version}"
CONFIG_FILE = "torchtitan.toml"

_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam"}
_SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "Interleaved1F1B"}
_WITH_PIPELINES = ("llama3", "deepseek_v3")
_WITH_FLEX_ATTENTION = ("deepseek_v3", "gpt_oss")  # which it does not run under context parallelism


def held(settings: Settings) -> Settings:
    return settings


def problems(model: Model, workload: Workload, layout: Layout) -> Iterator[Problem]:
    flavor = flavor_of(model.shape) if model.shape else None
    if flavor is None:
        names = dict.fromkeys(each.name for each in FLAVORS)
        known = "; ".join(f"{name} {', '.join(f.flavor for f in FLAVORS if f.name == name)}" for name in names)
        yield Problem(
            message=f"no flavor of {TOOL} has the sizes of this {model.id.model_type} model",
            hint=f"use --stack megatron or --stack transformers, or one of these models: {known}",
        )
        return
    yield from shared_problems(TOOL, workload, layout)
    yield from _workload_problems(workload, flavor)
    yield from _flavor_problems(workload, layout, flavor)
    yield from _sharding_problems(workload, layout)
    yield from _schedule_problems(layout)
    yield from uneven_seq_problems(TOOL, workload.seq, 2 * layout.cp * layout.tp, layout)
    if isinstance(layout.recompute, int):  # it can only take every so many blocks
        yield lacks(TOOL, f"--recompute {layout.recompute}", "use --recompute selective or --recompute full")


def _workload_problems(workload: Workload, flavor: Flavor) -> Iterator[Problem]:
    has_experts = "moe_intermediate_size" in flavor.config or flavor.name in _WITH_FLEX_ATTENTION
    if workload.compute_dtype == "float16" or (workload.precision == "fp32" and has_experts):
        yield lacks(TOOL, f"--precision {workload.precision} for this model", "use --precision bf16-mixed")
    if workload.optimizer not in _OPTIMIZERS:
        yield lacks(TOOL, f"--optimizer {workload.optimizer}", "use --optimizer adamw")
    if workload.attention == "eager":
        yield lacks(TOOL, "--attention eager", "leave it out")
    if workload.compile and flavor.name == "gpt_oss":
        yield lacks(TOOL, "--compile for gpt_oss", "leave it out")


def _flavor_problems(workload: Workload, layout: Layout, flavor: Flavor) -> Iterator[Problem]:
    if layout.pp > 1 and flavor.name not in _WITH_PIPELINES:
        yield lacks(TOOL, f"--pp for {flavor.name}", "use --pp 1, or --stack megatron")
    if layout.cp > 1 and flavor.name in _WITH_FLEX_ATTENTION:
        yield lacks(TOOL, f"--cp for {flavor.name}", "use --cp 1")
    if layout.tp > 1 and workload.fp8 and flavor.name in _WITH_FLEX_ATTENTION:
        yield lacks(TOOL, f"--fp8 with --tp for {flavor.name}", "use --tp 1, or --stack megatron")
    if (kv_heads := flavor.config["num_key_value_heads"]) % layout.tp:
        yield lacks(TOOL, f"--tp {layout.tp} for {kv_heads} key/value heads", f"use at most --tp {kv_heads}")


def _sharding_problems(workload: Workload, layout: Layout) -> Iterator[Problem]:
    """Refuse what only works under FSDP, which it applies if a shard group or `cp` has several ranks."""
    if _uses_fsdp(workload, layout):
        if layout.pp == 1 and sharding_of(workload, layout).defers_reduce:
            yield lacks(TOOL, "--defer-reduce outside a pipeline", "leave it out")
        return
    fsdp = "use --shard full or --shard gradients, with --dp or --cp of 2 or more"
    is_divided = layout.ranks_per_replica > 1 or layout.ep > 1
    if layout.offloads_state:
        yield lacks(TOOL, "--offload without FSDP", fsdp)
    elif layout.cp > 1 or layout.ep > 1 or (layout.dp > 1 and is_divided):
        yield lacks(TOOL, "--shard none beside --cp, --ep, --tp or --pp", fsdp)
    elif workload.master_weights or (workload.autocast and is_divided):  # it would run in fp32, with only a warning
        yield lacks(TOOL, f"--precision {workload.precision} here, without FSDP", f"{fsdp}, or --precision bf16-true")


def _schedule_problems(layout: Layout) -> Iterator[Problem]:
    pp, count = layout.pp, layout.grad_accum
    too_few = layout.schedule == "1f1b" and count < pp
    if too_few or (layout.schedule == "interleaved" and count % max(count // pp, 1)):
        yield lacks(
            TOOL,
            f"--schedule {layout.schedule} for {count} micro-batches on --pp {pp}",
            f"make --grad-accum a multiple of {pp}, with a larger --global-batch",
        )


def _uses_fsdp(workload: Workload, layout: Layout) -> bool:
    return layout.shard_ranks > 1 and sharding_of(workload, layout).shards_weights


def differences(workload: Workload, layout: Layout) -> dict[str, str]:
    return {}  # it has each setting exactly, or not at all


def files(plan: TrainingPlan, read_model: Callable[[], Model]) -> dict[str, str]:
    model = checked_model(TOOL, plan, read_model)
    raise_first(problems(model, plan.workload, plan))
    flavor = model.shape and flavor_of(model.shape)
    assert flavor
    if constants := list(other_constants(model, flavor)):
        warn(f"torchtitan's {flavor.name} {flavor.flavor} has this model's sizes, but {'; '.join(constants)}")
    command = [f'-m torchtitan.train --job.config-file "$(dirname -- "$0")/{CONFIG_FILE}"']
    title = f"For {TOOL}. Arguments are passed on, as in --training.steps 1000 --optimizer.lr 3e-4."
    return {
        CONFIG_FILE: f"# For {TOOL}\n{_toml(job_config(plan, model, flavor))}",
        LAUNCH_SCRIPT: launch_script(plan, title, [], command),
    }


def job_config(plan: TrainingPlan, model: Model, flavor: Flavor) -> dict[str, dict[str, Any]]:
    workload = plan.workload
    config: dict[str, dict[str, Any]] = {
        "model": {"name": flavor.name, "flavor": flavor.flavor, "hf_assets_path": _assets(model)},
        "optimizer": {
            "name": _OPTIMIZERS[workload.optimizer],
            "implementation": "for-loop" if workload.optimizer_impl == "loop" else workload.optimizer_impl,
        },
        "training": {
            "dataset": "c4",  # its default is a file in its own repository
            "seq_len": workload.seq,
            # A pipeline cuts the local batch into micro-batches. Without one, the global batch sets the accumulation.
            "local_batch_size": plan.batch * (plan.grad_accum if plan.pp > 1 else 1),
            "global_batch_size": plan.global_batch,
            "dtype": "bfloat16" if workload.precision == "bf16-true" else "float32",
            "mixed_precision_param": workload.compute_dtype,
            "enable_cpu_offload": plan.offloads_state,
        },
        "parallelism": _parallelism(plan),
        "activation_checkpoint": {"mode": plan.recompute, "selective_ac_option": "op"},
        "compile": {"enable": workload.compile},
    }
    if workload.fp8:
        config["model"]["converters"] = ["quantize.linear.float8"]
        config["quantize.linear.float8"] = {
            "enable_fsdp_float8_all_gather": True,
            "precompute_float8_dynamic_scale_for_fsdp": not plan.offloads_state,  # it reduces where the weights lie
            "filter_fqns": ["output", "router.gate"],
        }
    return config


def _parallelism(plan: TrainingPlan) -> dict[str, Any]:
    shard = plan.dp_shard if _uses_fsdp(plan.workload, plan) else 1
    section: dict[str, Any] = {
        "data_parallel_replicate_degree": plan.dp // shard,
        "data_parallel_shard_degree": shard,
        # The default reshards all but the head, and nothing in a pipeline.
        "fsdp_reshard_after_forward": "default" if sharding_of(plan.workload, plan).reshards_after_forward else "never",
        "context_parallel_degree": plan.cp,
        "tensor_parallel_degree": plan.tp,
        "expert_parallel_degree": plan.ep,
        "expert_tensor_parallel_degree": 1,
        "pipeline_parallel_degree": plan.pp,
    }
    if plan.pp > 1:
        stages = [[f"layers.{index}" for index in blocks] for blocks in plan.stage_blocks(plan.model.blocks)]
        stages[0].insert(0, "tok_embeddings")
        stages[-1] += ["norm", "output"]
        section |= {
            "pipeline_parallel_schedule": _SCHEDULES[plan.schedule],
            "pipeline_parallel_microbatch_size": plan.batch,
            "module_fqns_per_model_part": stages,
        }
    return section


def _assets(model: Model) -> str:
    """Return the folder that holds the tokenizer: the model's own, or where torchtitan's download script puts it."""
    location = model.location if model.location and model.location.isprintable() else "model"
    if model.location == location and Path(location).is_dir():
        return str(Path(location).absolute())
    assets = f"./assets/hf/{location.rpartition('/')[2]}"
    warn(f"torchtitan reads the tokenizer from a folder: put it in {assets}, or pass --model.hf-assets-path")
    return assets


def _toml(config: dict[str, dict[str, Any]]) -> str:
    return "".join(
        f"\n[{name}]\n" + "".join(f"{key} = {_toml_value(value)}\n" for key, value in section.items())
        for name, section in config.items()
    )


def _toml_value(value: object) -> str:
    if isinstance(value, list) and isinstance(value[0], list):
        return "[\n" + "".join(f"  {_toml_value(row)},\n" for row in value) + "]"
    return json.dumps(value, ensure_ascii=False)  # TOML has JSON's escapes, but for surrogate pairs
