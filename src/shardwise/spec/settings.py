"""What a user asks for. Fields mirror the command's flags, and None leaves a choice to us."""

import os
from collections.abc import Callable, Sequence
from typing import Any, get_args

from msgspec.structs import force_setattr

from shardwise.spec import layout, workload
from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.limits import MAX_DEVICES, MAX_LAYERS
from shardwise.spec.record import Record
from shardwise.spec.units import parse_count, parse_number, parse_tokens


class ModelRef(Record, frozen=True, kw_only=True):
    """A model with options. Wherever one is taken, a plain name or path will do."""

    name: str | os.PathLike[str]  # a preset, a Hub id, a folder or a config file
    revision: str | None = None
    overrides: dict[str, Any] = {}  # config values to change, as `--set` does
    trust_remote_code: bool = False


class Hardware(Record, frozen=True, kw_only=True):
    """Devices with options. Wherever this is taken, the plain text of `on` will do."""

    on: str | None = None  # "8xh100", "rtx-4090,cpu:64GiB,disk"; None is this machine
    num_gpus: int | None = None
    reserve: int | str | None = None
    gpus_per_node: int | None = None
    network: str | None = None  # per node: "3200Gbit/s"
    peak_tflops: float | None = None


class Settings(Record, frozen=True, kw_only=True):
    """The workload and the split. Values are checked at once, and may be spelt as on the command line (`"8k"`)."""

    task: str | None = None
    batch: int | None = None
    seq: int | None = None
    grad_accum: int | None = None
    global_batch: int | None = None
    new_tokens: int | None = None
    prefill_chunk: int | None = None
    precision: str | None = None
    optimizer: str | None = None
    optimizer_impl: str | None = None
    attention: str | None = None
    recompute: str | int | None = None
    loss: str | None = None
    lora: int | None = None
    lora_targets: Sequence[str] | None = None
    lora_dropout: float | None = None
    quantize: str | None = None
    kernels: str | None = None
    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    sequence_parallel: bool | None = None
    shard: str | None = None
    schedule: str | None = None
    virtual_stages: int | None = None
    tokens: int | None = None  # how many to train on, for days and cost
    price: float | None = None  # per GPU-hour

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            if (value := getattr(self, name)) is not None:
                force_setattr(self, name, parse(value, flag_of(name)))

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name in self.__struct_fields__ if (value := getattr(self, name)) is not None}


Parser = Callable[[Any, str], Any]


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def _choice(names: Sequence[str], aliases: dict[str, str] | None = None) -> Parser:
    def parse(value: object, flag: str) -> str:
        name = str(value).strip().lower().replace("_", "-")
        name = (aliases or {}).get(name, name)
        if name not in names:
            raise unknown(f"{flag} value", value, names)
        return name

    return parse


def _count(least: int = 1, **limit: int) -> Parser:
    return lambda value, flag: parse_count(value, flag, least=least, **limit)


def _recompute(value: object, flag: str) -> str | int:
    if str(value).strip().lstrip("+-")[:1].isdigit():
        return parse_count(value, flag, least=0, most=MAX_LAYERS) or "none"
    names = ("none", "attention", "full")
    if (name := str(value).strip().lower()) not in names:
        raise unknown(f"{flag} value", value, names, "Choose from: none, attention, full, or a number of blocks")
    return name


def _targets(value: Any, flag: str) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple | set) else str(value).replace(",", " ").split()
    names = tuple(dict.fromkeys(str(name) for name in items))
    return () if names == ("all-linear",) else names


def _dropout(value: object, flag: str) -> float:
    if (rate := parse_number(value, flag, example="0.05")) >= 1:
        raise InputError(f"{flag} must be below 1, not {shown(value)}", "write it like 0.05")
    return rate


def _switch(value: object, flag: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{flag} must be True or False, not {shown(value)}")
    return value


# A bare `bf16` or `fp16` stays as it is: its meaning depends on the task.
_PRECISION_ALIASES = {"float32": "fp32", "32": "fp32", "float": "fp32", "fp32-true": "fp32", "32-true": "fp32"} | {
    long + mode: short + mode
    for long, short in (("bfloat16", "bf16"), ("float16", "fp16"), ("half", "fp16"), ("16", "fp16"))
    for mode in ("", "-mixed", "-true", "-master")
}
_SHARDS = get_args(layout.Shard)
_SHARD_ALIASES = {"ddp": "none", "fsdp": "full"} | {
    f"{prefix}{stage}": name for stage, name in enumerate(_SHARDS) for prefix in ("", "zero", "zero-")
}

_PARSERS: dict[str, Parser] = {
    "task": _choice(get_args(workload.Task)),
    "batch": _count(),
    "seq": _count(),
    "grad_accum": _count(),
    "global_batch": _count(),
    "new_tokens": _count(),
    "prefill_chunk": _count(0),
    "precision": _choice((*get_args(workload.Precision), "bf16", "fp16"), _PRECISION_ALIASES),
    "optimizer": _choice(get_args(workload.Optimizer), {"adamw8bit": "adamw-8bit"}),
    "optimizer_impl": _choice(get_args(workload.OptimizerImpl)),
    "attention": _choice(get_args(workload.AttentionImpl), {"flash-attention-2": "flash"}),
    "recompute": _recompute,
    "loss": _choice(get_args(layout.Loss)),
    "lora": _count(),
    "lora_targets": _targets,
    "lora_dropout": _dropout,
    "quantize": _choice(get_args(workload.Quantize), {"4bit": "nf4", "4-bit": "nf4", "8bit": "int8", "8-bit": "int8"}),
    "kernels": _choice(get_args(workload.Kernels)),
    "dp": _count(most=MAX_DEVICES),
    "tp": _count(most=MAX_DEVICES),
    "pp": _count(most=MAX_LAYERS),
    "sequence_parallel": _switch,
    "shard": _choice(_SHARDS, _SHARD_ALIASES),
    "schedule": _choice(get_args(layout.Schedule)),
    "virtual_stages": _count(most=MAX_LAYERS),
    "tokens": parse_tokens,
    "price": lambda value, flag: parse_number(str(value).strip().removeprefix("$"), flag),
}
