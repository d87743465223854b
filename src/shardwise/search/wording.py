"""Set-ups in words, and as the flags that ask for them."""

import shlex
from collections.abc import Mapping
from typing import Any

from shardwise.spec.layout import Layout, Placement
from shardwise.spec.settings import flag_of
from shardwise.spec.workload import Workload

_SHARDS = {"none": "", "optimizer": "ZeRO-1", "gradients": "ZeRO-2", "full": "ZeRO-3"}


def flags(values: Mapping[str, Any]) -> str:
    """`{"grad_accum": 4}` as `--grad-accum 4`."""
    return " ".join(_flag(name, value) for name, value in values.items())


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    text = ",".join(value) or "all-linear" if isinstance(value, tuple) else str(value)
    return f"{flag_of(name)} {shlex.quote(text)}"


def layout_values(layout: Layout) -> dict[str, Any]:
    """The settings that decide a layout. Those that have no effect on it are left out."""
    values: dict[str, Any] = {"dp": layout.dp, "tp": layout.tp, "pp": layout.pp}
    values |= {"batch": layout.batch, "grad_accum": layout.grad_accum}
    if layout.dp > 1:
        values["shard"] = layout.shard
    if layout.tp > 1:
        values["sequence_parallel"] = layout.sequence_parallel
    if layout.pp > 1:
        values["schedule"] = layout.schedule
    if layout.virtual_stages > 1:
        values["virtual_stages"] = layout.virtual_stages
    return values | {"recompute": layout.recompute, "loss": layout.loss}


def setup_values(workload: Workload, split: Layout | Placement) -> dict[str, Any]:
    """All the settings that a workload and its split stand for."""
    values: dict[str, Any] = {"seq": workload.seq, "precision": workload.precision, "attention": workload.attention}
    if isinstance(split, Layout):
        values |= {"optimizer": workload.optimizer, "optimizer_impl": workload.optimizer_impl, **layout_values(split)}
    elif workload.task == "generate":
        values |= {"batch": split.batch, "new_tokens": workload.new_tokens, "prefill_chunk": split.prefill_chunk}
    else:
        values["batch"] = split.batch
    if workload.lora:
        values |= {"lora": workload.lora.rank, "lora_targets": workload.lora.targets}
        values["lora_dropout"] = workload.lora.dropout
    return values | ({"quantize": workload.quantize} if workload.quantize else {})


def listed(values: Mapping[str, Any]) -> str:
    """`batch 1, grad-accum 4`."""
    return ", ".join(_flag(name, value).removeprefix("--") for name, value in values.items())


def split_words(layout: Layout) -> str:
    """`dp 4 × tp 2`, or nothing on one device."""
    return " × ".join(f"{name} {degree}" for name in ("dp", "tp", "pp") if (degree := getattr(layout, name)) > 1)


def layout_words(layout: Layout) -> str:
    """`dp 4 × tp 2, ZeRO-1, batch 2, recompute full`."""
    recompute = f"{layout.recompute} blocks" if isinstance(layout.recompute, int) else layout.recompute
    words = (
        split_words(layout),
        _SHARDS[layout.shard] if layout.dp > 1 else "",
        "SP" if layout.sequence_parallel else "",
        f"{layout.virtual_stages} virtual stages" if layout.virtual_stages > 1 else "",
        "gpipe" if layout.pp > 1 and layout.schedule == "gpipe" else "",
        f"batch {layout.batch}",
        f"recompute {recompute}" if layout.recompute != "none" else "",
        "chunked loss" if layout.loss == "chunked" else "",
    )
    return ", ".join(filter(None, words))
