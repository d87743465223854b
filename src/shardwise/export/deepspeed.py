"""Exports a plan to DeepSpeed, under transformers' Trainer."""

import json
from collections.abc import Callable, Iterator
from typing import Any, get_args

from shardwise.export import trainer
from shardwise.search.validity.problem import Problem, raise_first
from shardwise.spec.layout import Layout, Shard
from shardwise.spec.model import Model
from shardwise.spec.plan import Plan, TrainingPlan
from shardwise.spec.settings import Settings
from shardwise.spec.sharding import sharding_of
from shardwise.spec.workload import Workload

differences = trainer.differences


def held(settings: Settings) -> Settings:
    return trainer.held(settings).replace(offload=settings.offload)


def problems(model: Model | None, workload: Workload, layout: Layout) -> Iterator[Problem]:
    yield from trainer.problems(model, workload, layout)
    if "optimizer" in layout.offload and workload.optimizer != "adamw":
        yield Problem(
            message=f"the export offloads to DeepSpeed's CPU AdamW, which is not --optimizer {workload.optimizer}",
            hint="plan again with --optimizer adamw, or without --offload optimizer",
        )


def files(plan: Plan, read_model: Callable[[], Model]) -> dict[str, str]:
    assert isinstance(plan, TrainingPlan), "the stack only trains"
    raise_first(problems(None, plan.workload, plan))
    config = deepspeed_config(plan.workload, plan.layout)
    return trainer.files(plan, read_model) | {trainer.DEEPSPEED_CONFIG: json.dumps(config, indent=2) + "\n"}


def deepspeed_config(workload: Workload, layout: Layout) -> dict[str, Any]:
    """Return the config. What is `auto` is no part of a plan, and the Trainer fills it in."""
    assert workload.zero
    sharding = sharding_of(workload, layout)
    zero: dict[str, Any] = {"stage": get_args(Shard).index(sharding.stage), **workload.zero.to_dict()}
    if sharding.stage == "full":
        del zero["overlap_comm"]  # it is on by default there, and takes no second bucket
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # or else `save_model` writes no weights
    else:
        zero = {key: zero[key] for key in ("stage", "reduce_bucket_size", "overlap_comm")}
    for part, key in (("optimizer", "offload_optimizer"), ("weights", "offload_param")):
        if part in sharding.in_ram:
            zero[key] = {"device": "cpu", "pin_memory": True}
    config = {
        "train_micro_batch_size_per_gpu": layout.batch,
        "gradient_accumulation_steps": layout.grad_accum,
        "gradient_clipping": "auto",
        "bf16": {"enabled": workload.compute_dtype == "bfloat16"},
        "fp16": {"enabled": workload.compute_dtype == "float16"},
        "zero_optimization": zero,
    }
    if "optimizer" in sharding.in_ram:  # with this section DeepSpeed builds its own AdamW for CPUs
        tuning = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        return config | {"optimizer": {"type": "AdamW", "params": tuning}}
    return config
