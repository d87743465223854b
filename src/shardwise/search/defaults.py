"""Fills in what a user left out: flags come first, then what the model's config implies, then our defaults."""

from typing import Any, cast

from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.options import as_flags, flag_of
from shardwise.spec.plan_options import ADAPTER_OPTIONS, ZERO_OPTIONS, given_fields, servers_with
from shardwise.spec.settings import Settings
from shardwise.spec.stack import BY_KERNELS, SHARDWISE, STACKS, Kernels, Stack, Task
from shardwise.spec.workload import Lora, Precision, Workload
from shardwise.spec.zero import AUTO, ZeroConfig, zero_config

DEFAULT_SEQ = 2048
DEFAULT_NEW_TOKENS = 256
DEFAULT_VIRTUAL_STAGES = 2
# What a search may move to RAM, where nothing else fits
OFFLOADS = (
    ("activations",),
    ("optimizer",),
    ("optimizer", "activations"),
    ("optimizer", "weights"),
    ("optimizer", "activations", "weights"),
)


def with_model_defaults(model: Model, settings: Settings) -> Settings:
    """Return `settings`, with the config's own values where no flag is given."""
    if not model.defaults:
        return settings
    merged = Settings(**model.defaults).given() | settings.given()
    if settings.global_batch:  # it outranks the factors that the config gives
        merged |= {"batch": settings.batch, "grad_accum": settings.grad_accum}
    return Settings(**merged)


def resolve_workload(
    model: Model, settings: Settings, cluster: Cluster, task: Task, *, planned: bool = False
) -> Workload:
    """Return the workload that the settings describe, with every default filled in. A planned one must run."""
    settings = with_model_defaults(model, settings)
    _refuse_servers_flags(settings)
    fields: dict[str, Any] = {"seq": default_seq(model)} | given_fields(settings, "workload", task)
    if task == "generate":
        fields.setdefault("new_tokens", DEFAULT_NEW_TOKENS)
        if planned and settings.seq is None and model.shape and model.shape.hard_limit:  # new tokens need positions
            fields["seq"], fields["new_tokens"] = default_lengths(settings, model.shape.max_seq)
    if not (settings.quantize or model.is_stored_quantized):
        fields.pop("upcast", None)
    fields |= {"task": task, "stack": _stack(settings, task), "precision": _precision(settings, cluster, task)}
    return Workload(**fields, lora=_lora(settings, task), zero=_zero(model, settings, task))


def _refuse_servers_flags(settings: Settings) -> None:
    if settings.stack and STACKS[settings.stack].server:
        raise InputError(
            f"shardwise describes {settings.stack}, and does not run it",
            f"`shardwise plan MODEL --stack {settings.stack}` prints the line that does",
        )
    if settings.task == "serve":
        raise InputError("--task serve is for vLLM", "ask `estimate` or `plan`, and leave out --stack and --kernels")
    for name, value in settings.given().items():
        if servers := servers_with(name, value):
            raise InputError(
                f"{as_flags({name: value})} goes with {' or '.join(servers)}, and not with this stack",
                f"leave it out, or ask `estimate` or `plan` with --stack {servers[0]}",
            )


def _stack(settings: Settings, task: Task) -> str:
    if settings.kernels:  # it goes with any task, to describe those kernels under transformers' loop
        return settings.stack or BY_KERNELS[cast(Kernels, settings.kernels)].name
    stack = STACKS[settings.stack] if settings.stack else SHARDWISE
    if task not in stack.tasks:
        able = [name for name, other in STACKS.items() if task in other.tasks and "@" not in name]
        raise InputError(
            f"the {stack.name} stack does not {task if task != 'forward' else 'run a forward pass alone'}",
            f"use --task {' or '.join(stack.tasks)}, or --stack {' or '.join(able)}",
        )
    return stack.name


def named_stack(settings: Settings) -> Stack:
    """Return the stack that `--stack` or `--kernels` names, or else transformers."""
    return STACKS[settings.stack] if settings.stack else BY_KERNELS[cast(Kernels, settings.kernels or "stock")]


def with_default_stack(settings: Settings, stack: Stack) -> Settings:
    """Return `settings`, with `stack` unless they name another."""
    return settings if settings.stack or settings.kernels else settings.replace(stack=stack.name)


def default_seq(model: Model) -> int:
    return min(DEFAULT_SEQ, length_limit(model) or DEFAULT_SEQ)


def default_lengths(settings: Settings, limit: int | None) -> tuple[int, int]:
    """Return the lengths of the prompt and the answer. Those that are not given shrink to go into the context."""
    room = settings.max_model_len or limit or DEFAULT_SEQ + DEFAULT_NEW_TOKENS
    left = room - (settings.seq or room // 2)
    is_filled = left == 0 and settings.max_model_len
    new_tokens = settings.new_tokens or (
        left if 0 < left < DEFAULT_NEW_TOKENS else 1 if is_filled else DEFAULT_NEW_TOKENS
    )
    return settings.seq or max(min(DEFAULT_SEQ, room - new_tokens), 1), new_tokens


def length_limit(model: Model) -> int | None:
    """Return the longest sequence that the model was made for, if its config says."""
    if model.shape:
        return model.shape.max_seq
    for config in (model.config.get("text_config"), model.config):
        for key in ("max_position_embeddings", "n_positions"):
            if isinstance(config, dict) and isinstance(limit := config.get(key), int) and limit > 0:
                return limit
    return None


def _precision(settings: Settings, cluster: Cluster, task: Task) -> Precision:
    training = task == "train"
    if named_stack(settings).gradients.zero_engine and settings.precision in ("bf16", "fp16"):
        return cast(Precision, f"{settings.precision}-master")
    if settings.precision in ("bf16", "fp16"):
        return cast(Precision, f"{settings.precision}-{'mixed' if training else 'true'}")
    if settings.precision:
        return cast(Precision, settings.precision)
    if cluster.compute_kind == "cpu":
        return "fp32"
    has_bf16 = all(group.device.has_bf16 for group in cluster.groups if group.device.kind == "gpu")
    stack = named_stack(settings)
    mode = stack.default_mixing if training and (stack.gradients.zero_engine or not settings.lora) else "true"
    return cast(Precision, f"{'bf16' if has_bf16 else 'fp16'}-{mode}")


def _lora(settings: Settings, task: Task) -> Lora | None:
    if settings.lora:
        return Lora(**given_fields(settings, "workload.lora", task))
    for name in ADAPTER_OPTIONS:
        if getattr(settings, name):
            message = f"{flag_of(name)} describes adapters, and no --lora asks for any"
            raise InputError(message, "add a rank, such as --lora 16")
    return None


def _zero(model: Model, settings: Settings, task: Task) -> ZeroConfig | None:
    if not (given := given_fields(settings, "workload.zero", task)):
        return None
    flag = flag_of(ZERO_OPTIONS[next(iter(given))])
    if not named_stack(settings).gradients.zero_engine:
        raise InputError(
            f"{flag} goes with DeepSpeed, and not with this stack", "add --stack deepspeed, or leave it out"
        )
    if model.shape is None and AUTO in given.values():
        raise InputError(f"auto needs the hidden size of a {model.id.model_type} model", "give a number")
    return zero_config(given, model.shape.hidden if model.shape else 0)


def given_layout(settings: Settings) -> Layout:
    """Return a layout with the values that the settings give, and the record's own defaults for the rest."""
    fields = given_fields(settings, "split", "train")
    fields.pop("global_batch", None)
    if "activations" in fields.get("offload", ()):  # only a checkpointed block's input can leave
        fields.setdefault("recompute", "full")
    if settings.stack:
        fields.setdefault("loss", STACKS[settings.stack].default_loss)
        fields.setdefault("sequence_parallel", "tp alone" not in STACKS[settings.stack].features)
    return Layout(**fields)


def replicas_on(settings: Settings, devices: int) -> int:
    """Return `--dp`, or else the replicas that so many devices hold."""
    return settings.dp or max(devices // given_layout(settings).ranks_per_replica, 1)


def least_devices(settings: Settings, task: Task) -> int:
    """Return how many devices the degrees in the settings take."""
    if task != "train":
        return settings.tp or 1
    return given_layout(settings).replace(dp=settings.dp or settings.dp_replicate or 1).ranks


def resolve_layout(model: Model, settings: Settings, cluster: Cluster) -> Layout:
    """Return the layout that the settings describe, with no search. Whether it is valid is for `validity` to say."""
    settings = with_model_defaults(model, settings)
    dp = replicas_on(settings, cluster.count(cluster.compute_kind))
    batch, grad_accum = split_global_batch(settings, dp)
    layout = given_layout(settings).replace(dp=dp, batch=batch, grad_accum=grad_accum)
    schedule, stages = "1f1b", 1
    if layout.pp > 1:
        schedule = settings.schedule or ("interleaved" if layout.virtual_stages > 1 else "1f1b")
        stages = settings.virtual_stages or (DEFAULT_VIRTUAL_STAGES if schedule == "interleaved" else 1)
        if schedule == "interleaved" and stages == 1:  # one stage a rank leaves nothing to interleave
            schedule = "1f1b"
    if layout.shard_ranks > 1:
        layout = layout.replace(shard=settings.shard or "full")
    elif not named_stack(settings).gradients.zero_engine:  # whose stages differ on one rank too
        layout = layout.replace(shard="none")
    return layout.replace(
        stages=stages_with_ends(model.id.blocks, layout.pp * stages) if named_stack(settings).counts_ends else (),
        defer_reduce=layout.defer_reduce and layout.can_defer_reduce,
        sequence_parallel=layout.sequence_parallel and layout.tp > 1,
        schedule=schedule,
        virtual_stages=stages,
    )


def stages_with_ends(blocks: int, count: int) -> tuple[int, ...]:
    """Cut blocks that do not divide evenly, with the embedding and the loss as one more each. So 126 go into 128."""
    if blocks % count == 0 or count > blocks + 2:
        return ()
    size, extra = divmod(blocks + 2, count)
    return tuple(size + (index < extra) - (index in (0, count - 1)) for index in range(count))


def split_global_batch(settings: Settings, dp: int) -> tuple[int, int]:
    """Return the micro-batch size and gradient accumulation such that batch × grad-accum × dp is the global batch."""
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
