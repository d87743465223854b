"""Fills in what a user left out: flags come first, then what the model's config implies, then our defaults."""

from typing import Any, cast

from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.settings import Settings
from shardwise.spec.workload import Lora, Precision, Task, Workload

DEFAULT_SEQ = 2048
DEFAULT_NEW_TOKENS = 256
DEFAULT_VIRTUAL_STAGES = 2

_TRAINING_ONLY = (
    *("grad_accum", "global_batch", "optimizer", "optimizer_impl", "recompute", "loss"),
    *("dp", "pp", "sequence_parallel", "shard", "schedule", "virtual_stages"),
)
_GENERATION_ONLY = ("new_tokens", "prefill_chunk")
# The settings that mean nothing to each task.
UNUSED: dict[Task, tuple[str, ...]] = {
    "train": _GENERATION_ONLY,
    "generate": _TRAINING_ONLY,
    "forward": _TRAINING_ONLY + _GENERATION_ONLY,
}


def with_model_defaults(model: Model, settings: Settings) -> Settings:
    """`settings`, with the config's own values where no flag speaks."""
    if not model.defaults:
        return settings
    merged = Settings(**model.defaults).given() | settings.given()
    if settings.global_batch:  # it outranks the factors that the config gives
        merged |= {"batch": settings.batch, "grad_accum": settings.grad_accum}
    return Settings(**merged)


def resolve_workload(model: Model, settings: Settings, cluster: Cluster, task: Task) -> Workload:
    settings = with_model_defaults(model, settings)
    names = ("attention", "quantize", "kernels", *(("optimizer", "optimizer_impl") if task == "train" else ()))
    chosen = {name: value for name, value in settings.given().items() if name in names}
    new_tokens = (settings.new_tokens or DEFAULT_NEW_TOKENS) if task == "generate" else 0
    seq = settings.seq or min(DEFAULT_SEQ, length_limit(model) or DEFAULT_SEQ)
    return Workload(
        task=task,
        seq=seq,
        new_tokens=new_tokens,
        precision=_precision(settings, cluster, task),
        lora=_lora(settings),
        **chosen,
    )


def length_limit(model: Model) -> int | None:
    """The longest sequence that the model was made for."""
    if model.shape:
        return model.shape.max_seq
    for config in (model.config.get("text_config"), model.config):
        for key in ("max_position_embeddings", "n_positions"):
            if isinstance(config, dict) and isinstance(limit := config.get(key), int) and limit > 0:
                return limit
    return None


def _precision(settings: Settings, cluster: Cluster, task: Task) -> Precision:
    training = task == "train"
    if settings.precision in ("bf16", "fp16"):
        return cast(Precision, f"{settings.precision}-{'mixed' if training else 'true'}")
    if settings.precision:
        return cast(Precision, settings.precision)
    if cluster.compute_kind == "cpu":
        return "fp32"
    has_bf16 = all(group.device.has_bf16 for group in cluster.groups if group.device.kind == "gpu")
    mode = "mixed" if training and not settings.lora else "true"
    return cast(Precision, f"{'bf16' if has_bf16 else 'fp16'}-{mode}")


def _lora(settings: Settings) -> Lora | None:
    if settings.lora:
        return Lora(rank=settings.lora, targets=tuple(settings.lora_targets or ()), dropout=settings.lora_dropout or 0)
    if settings.lora_targets or settings.lora_dropout:
        flag = "--lora-targets" if settings.lora_targets else "--lora-dropout"
        raise InputError(f"{flag} describes adapters, and no --lora asks for any", "add a rank, such as --lora 16")
    return None


def resolve_layout(model: Model, settings: Settings, cluster: Cluster) -> Layout:
    """The layout that the settings describe, with no search. Whether it is valid is for `validity` to say."""
    settings = with_model_defaults(model, settings)
    tp, pp = settings.tp or 1, settings.pp or 1
    dp = settings.dp or max(cluster.count(cluster.compute_kind) // (tp * pp), 1)
    batch, grad_accum = split_global_batch(settings, dp)
    schedule = settings.schedule or ("interleaved" if (settings.virtual_stages or 1) > 1 else "1f1b")
    chosen: dict[str, Any] = {
        "shard": (settings.shard or "full") if dp > 1 else "none",
        "recompute": settings.recompute or "none",
        "loss": settings.loss or "plain",
    }
    if pp > 1:
        stages = settings.virtual_stages or (DEFAULT_VIRTUAL_STAGES if schedule == "interleaved" else 1)
        plain = schedule == "interleaved" and stages == 1  # one stage a rank leaves nothing to interleave
        chosen |= {"schedule": "1f1b" if plain else schedule, "virtual_stages": stages}
    sequence_parallel = bool(settings.sequence_parallel) and tp > 1
    return Layout(
        dp=dp, tp=tp, pp=pp, batch=batch, grad_accum=grad_accum, sequence_parallel=sequence_parallel, **chosen
    )


def split_global_batch(settings: Settings, dp: int) -> tuple[int, int]:
    """The micro-batch and the number of them, such that batch × grad-accum × dp is the global batch."""
    batch, grad_accum, total = settings.batch, settings.grad_accum, settings.global_batch
    if total is None:
        return batch or 1, grad_accum or 1
    unit = (batch or 1) * (grad_accum or 1) * dp
    factors = " × ".join(f"{name} {n:,}" for name, n in (("batch", batch), ("grad-accum", grad_accum), ("dp", dp)) if n)
    if batch and grad_accum and unit != total:
        raise InputError(
            f"--global-batch {total} is not {factors}, which is {unit:,}",
            f"use --global-batch {unit}, or leave out --grad-accum and it will follow from the others",
        )
    if total % unit:
        near = [size for size in (total // unit * unit, (total // unit + 1) * unit) if size]
        raise InputError(
            f"--global-batch {total} does not divide by {factors}",
            "use " + " or ".join(f"--global-batch {size}" for size in near),
        )
    return (batch or total // unit, grad_accum) if grad_accum else (batch or 1, total // unit)
