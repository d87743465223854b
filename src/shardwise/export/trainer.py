"""Exports a plan to transformers' Trainer and `from_pretrained`, and to accelerate."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from shardwise.console import warn
from shardwise.search.defaults import named_stack
from shardwise.search.validity.problem import Problem, raise_first
from shardwise.spec.allowance import EXPANDABLE_SETTING
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.optimizers import OPTIMIZERS
from shardwise.spec.plan import GenerationPlan, Plan, TrainingPlan
from shardwise.spec.settings import Settings
from shardwise.spec.sharding import sharding_of
from shardwise.spec.stack import DEEPSPEED_LIGER, LIGER, TRANSFORMERS
from shardwise.spec.workload import Workload

DEEPSPEED_CONFIG = "deepspeed.json"
_ATTENTION = {"sdpa": "sdpa", "eager": "eager", "flash": "flash_attention_2"}


def held(settings: Settings) -> Settings:
    loss = named_stack(settings).default_loss
    return Settings(tp=1, pp=1, cp=1, ep=1, loss=loss, offload=()).replace(**settings.given())


def files(plan: Plan, read_model: Callable[[], Model]) -> dict[str, str]:
    """Return the text of each file by its name, and warn where the Trainer will differ from the plan."""
    if plan.workload.facts.exporter != TRANSFORMERS.exporter and not plan.workload.zero:
        warn(f"the plan is for the {plan.workload.stack} stack, and these files are for transformers, which needs more")
    if (allowance := plan.cluster.main.allowance) and allowance.allocator == "expandable":
        warn(f"the plan counts on expandable segments: set {EXPANDABLE_SETTING} for the run")
    return _generation_files(plan) if isinstance(plan, GenerationPlan) else _training_files(plan)


def _generation_files(plan: GenerationPlan) -> dict[str, str]:
    if plan.tp > 1:
        raise InputError(f"a device map cannot express --tp {plan.tp}", "plan again without --tp")
    if plan.prefill_chunk:
        warn(f"the plan reads the prompt in chunks: pass prefill_chunk_size={plan.prefill_chunk} to `generate`")
    if plan.dense_map:
        warn(
            "accelerate cannot stream single experts, so it offloads their whole blocks; plan with --stack transformers"
        )
    if set(plan.device_map.values()) == {"disk"}:
        warn("transformers refuses a map that leaves the whole model on disk; `shardwise generate` runs it")
    keywords = _loading(plan) | {"device_map": plan.device_map}
    if "disk" in plan.device_map.values():
        keywords["offload_folder"] = "offload"
    return {"device_map.json": _json(plan.device_map), "from_pretrained.json": _json(keywords)}


def _training_files(plan: TrainingPlan) -> dict[str, str]:
    raise_first(problems(None, plan.workload, plan))
    for difference in (*differences(plan.workload, plan).values(), *_cautions(plan)):
        warn(difference)
    files = {
        "accelerate.yaml": _yaml(accelerate_config(plan)),
        "training_arguments.json": _json(training_arguments(plan)),
        "from_pretrained.json": _json(_loading(plan)),
    }
    lora = lora_config(plan)
    return files | ({"lora_config.json": _json(lora)} if lora else {})


def _loading(plan: Plan) -> dict[str, Any]:
    workload = plan.workload
    if workload.quantize:
        warn(f"the plan counts {workload.quantize} weights: pass a BitsAndBytesConfig to `from_pretrained` as well")
    if workload.upcast != "always":
        warn("the plan counts no fp32 embedding or activations: do not call peft's prepare_model_for_kbit_training")
    is_autocast = workload.master_weights and workload.task == "train" and not workload.zero
    keywords = {"dtype": "float32" if is_autocast else workload.weight_dtype}
    # Left alone, transformers takes SDPA wherever the model has it.
    return keywords | ({} if workload.attention == "sdpa" else {"attn_implementation": _ATTENTION[workload.attention]})


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"


def _yaml(config: dict[str, Any], indent: str = "") -> str:
    """Write a config as YAML. A JSON scalar is a YAML one, and its quotes keep `no` from turning into false."""
    return "".join(
        f"{indent}{key}:\n{_yaml(value, indent + '  ')}"
        if isinstance(value, dict)
        else f"{indent}{key}: {json.dumps(value)}\n"
        for key, value in config.items()
    )


def problems(model: Model | None, workload: Workload, layout: Layout) -> Iterator[Problem]:
    elsewhere = "or run this one with `shardwise train --plan`"
    if layout.tp > 1 or layout.pp > 1:
        yield Problem(
            message=f"accelerate and the Trainer cannot take this plan's tp {layout.tp} × pp {layout.pp}",
            hint=f"plan again with --tp 1 --pp 1, {elsewhere}",
        )
    for flag, degree in (("--cp", layout.cp), ("--ep", layout.ep)):
        if degree > 1:
            yield Problem(
                message=f"the export to the Trainer has no {flag} {degree}",
                hint=f"plan again with {flag} 1 or with --stack megatron, {elsewhere}",
            )
    if layout.offloads_state and layout.dp_shard == 1 and not workload.zero:
        yield Problem(
            message="the Trainer can --offload optimizer or weights only under FSDP, which takes two GPUs or more",
            hint=f"plan again without --offload or with --stack deepspeed, {elsewhere}",
        )
    if workload.fp8:
        yield Problem(message="the export to the Trainer has no --fp8", hint="use --stack torchtitan or megatron")
    if OPTIMIZERS[workload.optimizer].trainer_name is None:
        named = [name for name, facts in OPTIMIZERS.items() if facts.trainer_name]
        yield Problem(
            message=f"the Trainer has no name for --optimizer {workload.optimizer}",
            hint=f"plan again with one of: {', '.join(named)}",
        )


def accelerate_config(plan: TrainingPlan) -> dict[str, Any]:
    """Return the config for `accelerate launch --config_file`."""
    cluster = plan.cluster
    on_cpu = cluster.compute_kind == "cpu"
    replicated = "MULTI_CPU" if on_cpu else "MULTI_GPU"
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if _sharded(plan) else replicated if plan.dp > 1 else "NO",
        "mixed_precision": _mixed(plan) or "no",
        "num_processes": plan.ranks,
        "num_machines": 1 if on_cpu else -(-plan.ranks // cluster.gpus_per_host),
        "machine_rank": 0,
        "use_cpu": on_cpu,
    }
    if plan.workload.zero:  # accelerate refuses a precision beside DeepSpeed's own
        del config["mixed_precision"]
        files = {
            "deepspeed_config_file": DEEPSPEED_CONFIG,
            "zero3_init_flag": sharding_of(plan.workload, plan).shards_weights,
        }
        if config["num_machines"] > 1:
            files["deepspeed_multinode_launcher"] = "standard"
        config |= {"distributed_type": "DEEPSPEED", "deepspeed_config": files}
    if _sharded(plan):
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": sharding_of(plan.workload, plan).reshards_after_forward,
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "FULL_STATE_DICT",  # with a sharded one, `save_model` silently writes nothing
        }
        if plan.offloads_state:
            config["fsdp_config"]["fsdp_offload_params"] = True
        if plan.dp_replicate > 1:
            sizes = {"dp_replicate": plan.dp_replicate, "dp_shard": plan.dp_shard}
            config["parallelism_config"] = {f"parallelism_config_{axis}_size": size for axis, size in sizes.items()}
    return config


def training_arguments(plan: TrainingPlan) -> dict[str, Any]:
    """Return the keywords for `transformers.TrainingArguments`."""
    workload = plan.workload
    # Left alone, the Trainer keeps whole gradients on each device while it accumulates.
    reduces_each = _sharded(plan) and plan.grad_accum > 1 and not plan.defer_reduce
    fused = workload.optimizer == "adamw" and workload.optimizer_impl == "fused"
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": plan.batch,
        "gradient_accumulation_steps": plan.grad_accum,
        "gradient_checkpointing": plan.recompute != "none",  # the name that every supported transformers takes
        "optim": "adamw_torch_fused" if fused else OPTIMIZERS[workload.optimizer].trainer_name,
        "bf16": _mixed(plan) == "bf16",
        "fp16": _mixed(plan) == "fp16",
        "use_cpu": plan.cluster.compute_kind == "cpu",
    }
    if reduces_each:
        arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    if workload.compile:
        arguments["torch_compile"] = True
    if workload.zero:
        arguments["deepspeed"] = DEEPSPEED_CONFIG
    if _has_liger(workload):
        arguments["use_liger_kernel"] = True
        if plan.loss == "plain":
            arguments["liger_kernel_config"] = {"fused_linear_cross_entropy": False}
    return arguments


def lora_config(plan: TrainingPlan) -> dict[str, Any] | None:
    """Return the keywords for `peft.LoraConfig`, or None if the plan has no adapters."""
    if (lora := plan.workload.lora) is None:
        return None
    return {
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": list(lora.targets) or "all-linear",
        "lora_dropout": lora.dropout,
    }


def differences(workload: Workload, layout: Layout) -> dict[str, str]:
    found = {}
    if layout.loss != "plain" and not _has_liger(workload):
        found["loss"] = (
            f"the Trainer has no {layout.loss} loss, so it will need more memory than this plan: "
            f"plan with --loss plain, or with --stack {(DEEPSPEED_LIGER if workload.zero else LIGER).name}"
        )
    if "activations" in layout.offload:
        found["offload"] = "the Trainer offloads no activations: in TRL's SFTConfig, set activation_offloading=True"
    if layout.recompute not in ("none", "full"):
        found["recompute"] = (
            "the Trainer will recompute every block, which takes less memory than this plan and more time"
        )
    sharding = sharding_of(workload, layout)
    if sharding.optimizer > 1 and sharding.stage == "optimizer" and not workload.zero:
        found["shard"] = "accelerate has no ZeRO-1 of its own, so the export shards gradients too"
    return found


def _cautions(plan: TrainingPlan) -> Iterator[str]:
    """Yield the differences that no other layout would mend."""
    if plan.workload.zero:
        return
    allowance = plan.cluster.main.allowance
    if plan.dp > 1 and not _sharded(plan) and not (allowance and plan.workload.facts.gradients.copies_into_buckets):
        yield "torch's DistributedDataParallel keeps buckets as large as the gradients, which this plan does not count"
    if plan.workload.master_weights and not _sharded(plan):
        yield "the Trainer has no master weights, so the export uses autocast: load the model in float32"
    if _sharded(plan) and plan.cluster.compute_kind == "cpu":
        yield "accelerate runs FSDP only on GPUs: plan with --shard none for CPUs"


def _sharded(plan: TrainingPlan) -> bool:
    """Say whether the Trainer shards with FSDP."""
    return sharding_of(plan.workload, plan).optimizer > 1 and not plan.workload.zero


def _has_liger(workload: Workload) -> bool:
    return workload.facts.layers == LIGER.layers


def _mixed(plan: TrainingPlan) -> str | None:
    workload = plan.workload
    return workload.precision[:4] if workload.autocast or workload.master_weights else None
