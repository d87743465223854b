"""Settles a run's options: those given, then those of the run that is resumed, then the defaults."""

import math
from typing import Any

from shardwise.spec.commands.training import TrainConfig, TrainOptions
from shardwise.spec.errors import InputError
from shardwise.spec.plan import TrainingPlan

# Starting points, not tuned values. The first two are the defaults of TRL's supervised fine-tuning and of QLoRA's
# 7B runs (Dettmers et al., 2023); the last is that of Llama 2 7B's pre-training (Touvron et al., 2023).
FINE_TUNING_LR = 2e-5
LORA_LR = 2e-4
FROM_SCRATCH_LR = 3e-4


def resolve_train_config(
    options: TrainOptions, plan: TrainingPlan, samples: int, before: TrainConfig | None
) -> TrainConfig:
    if before is None:
        lr = FROM_SCRATCH_LR if options.from_scratch else LORA_LR if plan.workload.lora else FINE_TUNING_LR
        before = TrainConfig(steps=math.ceil(samples / plan.global_batch), lr=lr, from_scratch=options.from_scratch)
    given: dict[str, Any] = {
        name: value
        for name in TrainConfig.__struct_fields__
        if name != "from_scratch" and (value := getattr(options, name)) is not None
    }
    if options.epochs is not None:
        given["steps"] = max(1, math.ceil(round(options.epochs * samples / plan.global_batch, 6)))
    recipe = before.replace(**given)
    if recipe.min_lr > recipe.lr:
        raise InputError(
            f"--min-lr {recipe.min_lr:g} is above --lr {recipe.lr:g}", "the rate decays from --lr down to it"
        )
    if options.min_lr and recipe.decay == "constant":
        raise InputError("--min-lr has no effect while the rate is constant", "add --decay cosine or --decay linear")
    return recipe
