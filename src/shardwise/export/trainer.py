"""A plan in the words of transformers and accelerate."""

from collections.abc import Iterator
from typing import Any

from shardwise.spec.errors import InputError
from shardwise.spec.plan import TrainingPlan

_OPTIMIZERS = {
    "adamw": "adamw_torch",
    "sgd": "sgd",
    "rmsprop": "rmsprop",
    "adagrad": "adagrad",
    "adafactor": "adafactor",
    "adamw-8bit": "adamw_bnb_8bit",
}
# Under FSDP2: whether a block's weights are dropped again after its forward pass.
_RESHARDS = {"optimizer": False, "gradients": False, "full": True}


def require_data_parallel(plan: TrainingPlan) -> None:
    if plan.tp > 1 or plan.pp > 1:
        raise InputError(
            f"accelerate and the Trainer cannot take this plan's tp {plan.tp} × pp {plan.pp}",
            "plan again with --tp 1 --pp 1, or run this one with `shardwise train --plan`",
        )
    if plan.workload.optimizer not in _OPTIMIZERS:
        raise InputError(
            f"the Trainer has no name for --optimizer {plan.workload.optimizer}",
            f"plan again with one of: {', '.join(_OPTIMIZERS)}",
        )


def accelerate_config(plan: TrainingPlan) -> dict[str, Any]:
    """For `accelerate launch --config_file`."""
    cluster = plan.cluster
    on_cpu = cluster.compute_kind == "cpu"
    replicated = "MULTI_CPU" if on_cpu else "MULTI_GPU"
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if _sharded(plan) else replicated if plan.dp > 1 else "NO",
        "mixed_precision": _mixed(plan) or "no",
        "num_processes": plan.dp,
        "num_machines": 1 if on_cpu else -(-plan.dp // cluster.gpus_per_node),
        "machine_rank": 0,
        "use_cpu": on_cpu,
    }
    if _sharded(plan):
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": _RESHARDS[plan.shard],
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }
    return config


def training_arguments(plan: TrainingPlan) -> dict[str, Any]:
    """Keywords for `transformers.TrainingArguments`."""
    workload = plan.workload
    fused = workload.optimizer == "adamw" and workload.optimizer_impl == "fused"
    return {
        "per_device_train_batch_size": plan.batch,
        "gradient_accumulation_steps": plan.grad_accum,
        "gradient_checkpointing": plan.recompute != "none",  # the name that every supported transformers takes
        "optim": "adamw_torch_fused" if fused else _OPTIMIZERS[workload.optimizer],
        "bf16": _mixed(plan) == "bf16",
        "fp16": _mixed(plan) == "fp16",
        "use_cpu": plan.cluster.compute_kind == "cpu",
    }


def lora_config(plan: TrainingPlan) -> dict[str, Any] | None:
    """Keywords for `peft.LoraConfig`."""
    if (lora := plan.workload.lora) is None:
        return None
    return {"r": lora.rank, "target_modules": list(lora.targets) or "all-linear", "lora_dropout": lora.dropout}


def differences(plan: TrainingPlan) -> Iterator[str]:
    """Where the Trainer will not do just what the plan says."""
    if plan.loss == "chunked":
        yield "the Trainer has no chunked loss, so it will need more memory than this plan: plan with --loss plain"
    if plan.recompute not in ("none", "full"):
        yield "the Trainer will recompute every block, which takes less memory than this plan and more time"
    if plan.dp > 1 and plan.shard == "optimizer":
        yield "accelerate has no ZeRO-1 of its own, so the export shards gradients too"
    if plan.dp > 1 and plan.shard == "none":
        yield "torch's DistributedDataParallel keeps buckets as large as the gradients, which this plan does not count"
    if _sharded(plan) and plan.grad_accum > 1:
        yield "while it accumulates, the Trainer keeps whole gradients on each device, which this plan does not count"
    if plan.workload.master_weights and not _sharded(plan):
        yield "the Trainer has no master weights, so the export uses autocast: load the model in float32"
    if _sharded(plan) and plan.cluster.compute_kind == "cpu":
        yield "accelerate runs FSDP only on GPUs: plan with --shard none for CPUs"


def _sharded(plan: TrainingPlan) -> bool:
    return plan.dp > 1 and plan.shard != "none"


def _mixed(plan: TrainingPlan) -> str | None:
    workload = plan.workload
    return workload.precision[:4] if workload.autocast or workload.master_weights else None
