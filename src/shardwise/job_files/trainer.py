"""Reads and edits transformers' `TrainingArguments`, which TRL's and LLaMA-Factory's files extend."""

from typing import Any

from shardwise.job_files import fsdp
from shardwise.job_files.keys import JobKeys
from shardwise.job_files.names import read_optimizer, write_optimizer
from shardwise.job_files.reading import Reading
from shardwise.spec.errors import InputError
from shardwise.spec.stack import TRANSFORMERS

TITLE = f"transformers {TRANSFORMERS.version}'s TrainingArguments"
MARKS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "activation_checkpointing",
    "optim",
    "output_dir",
    "learning_rate",
    "bf16",
    "fp16",
    "fsdp",
    "deepspeed",
)

_BATCH_KEYS = {"batch": ("per_device_train_batch_size", 8), "grad_accum": ("gradient_accumulation_steps", 1)}


def read(keys: JobKeys, reading: Reading) -> None:
    read_common(keys, reading)
    read_checkpointing(keys, reading, default=False)
    if keys.switch("use_liger_kernel"):
        reading.liger = True
        is_fused = keys.section("liger_kernel_config").switch("fused_linear_cross_entropy", True)
        reading.values["loss"] = "chunked" if is_fused else "plain"


def read_common(keys: JobKeys, reading: Reading, *, bf16: bool = False) -> None:
    """Read what every subclass leaves as it is. `bf16` is that key's default."""
    for name, (key, default) in _BATCH_KEYS.items():
        reading.state(name, keys.count(key, default), keys, key)
    read_optimizer(keys, "optim", reading)
    has_fp16 = keys.switch("fp16")
    has_bf16 = keys.switch("bf16", bf16 and not has_fp16)
    if has_fp16 and has_bf16:
        raise InputError(f"{keys.file} sets both `bf16` and `fp16`", "keep one of them")
    reading.mixed = "bf16" if has_bf16 else "fp16" if has_fp16 else reading.mixed or "fp32"
    if keys.switch("torch_compile"):
        reading.values["compile"] = True
    if keys.is_on("fsdp"):
        fsdp.read(keys, reading, [word.lower() for word in keys.names("fsdp")])
    fsdp.read_syncing(keys, reading)
    reading.leave_out(keys, more=("label_smoothing_factor", "parallelism_config"), less=("auto_find_batch_size",))


def _checkpointing_key(keys: JobKeys) -> str:
    return keys.spelling("gradient_checkpointing", "activation_checkpointing")  # every release takes the first


def read_checkpointing(keys: JobKeys, reading: Reading, *, default: bool) -> None:
    key = _checkpointing_key(keys)
    if reading.values.get("recompute") != "full":  # FSDP may do it
        reading.state("recompute", "full" if keys.switch(key, default) else "none", keys, key)
    options = keys.section(keys.spelling("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"))
    if keys.switch(key, default) and options.switch("offload"):
        reading.offload("activations")
    if options.count("every_n_layers") > 1:
        reading.leave_out(options, more=["every_n_layers"])


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
    write_common(keys, reading, wanted)
    write_checkpointing(keys, wanted)
    if wanted.get("loss") == "chunked":
        keys.set("use_liger_kernel", True)
        keys.section("liger_kernel_config").replace("fused_linear_cross_entropy", True)
    if (is_wanted := reading.offload_change(wanted, "activations")) is not None:
        keys.opened(f"{_checkpointing_key(keys)}_kwargs").set("offload", is_wanted)


def write_common(keys: JobKeys, reading: Reading, wanted: dict[str, Any]) -> None:
    for name, (key, _) in _BATCH_KEYS.items():
        if name in wanted:
            keys.set(key, wanted[name])
    write_optimizer(keys, "optim", wanted)
    if (width := wanted.get("precision", "")[:4]) in ("bf16", "fp16") and width != reading.mixed:
        keys.set(width, True)
        keys.replace("fp16" if width == "bf16" else "bf16", False)
    if reading.sharder is None and wanted.get("shard") in ("full", "gradients"):
        keys.set("fsdp", True)
        keys.set("fsdp_config", fsdp.new_config(wanted["shard"]))
    fsdp.write(keys, reading, wanted, offload_key="cpu_offload")
    fsdp.write_syncing(keys, wanted)


def write_checkpointing(keys: JobKeys, wanted: dict[str, Any]) -> None:
    if "recompute" in wanted:
        keys.set(_checkpointing_key(keys), wanted["recompute"] == "full")
        keys.replace("activation_checkpointing", wanted["recompute"] == "full")
