"""Reads and edits the config of `accelerate launch`."""

from typing import Any

from shardwise.job_files import deepspeed, fsdp
from shardwise.job_files.keys import JobKeys
from shardwise.job_files.reading import Reading, refusal

TITLE = "accelerate 1.16"
MARKS = ("compute_environment", "distributed_type")

_MIXED = {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": "bf16"}  # YAML reads `no` as false
_OFFLOADS = {"optimizer": "offload_optimizer_device", "weights": "offload_param_device"}
_DEGREE = "parallelism_config_{}_size"


def read(keys: JobKeys, reading: Reading) -> None:
    if "mixed_precision" in keys and reading.mixed in (None, "fp32"):  # the Trainer's own switches come first
        reading.mixed = keys.choice("mixed_precision", _MIXED, "no")
    if keys.word("mixed_precision") == "fp8":
        reading.unmodelled("mixed_precision fp8 (taken as bf16)", more=True)
    kind = keys.word("distributed_type", "no")
    if kind == "fsdp":
        fsdp.read(keys, reading, [])
    elif kind == "deepspeed":
        _read_deepspeed(keys, reading)
    elif kind not in ("no", "false") and not kind.startswith("multi_"):
        raise refusal(keys, "distributed_type", str(keys.get("distributed_type")))
    mesh = keys.section("parallelism_config")
    replicate, shard, tp, cp, sp = (
        mesh.count(_DEGREE.format(axis)) for axis in ("dp_replicate", "dp_shard", "tp", "cp", "sp")
    )
    if mesh.values:
        is_fsdp = reading.sharder == "fsdp"
        fsdp.read_degrees(reading, replicate=replicate if is_fsdp else 1, shard=shard, tp=tp, cp=cp * sp)
    if keys.section("dynamo_config").is_on("dynamo_backend"):
        reading.values["compile"] = True
    if (processes := keys.count("num_processes", reading.given.devices)) != reading.given.devices:
        text = f"{keys.label('num_processes')} is {processes:,}, and this answer is for {reading.given.devices:,}"
        reading.warn("other-devices", f"{text}: --on lists the devices")


def _read_deepspeed(keys: JobKeys, reading: Reading) -> None:
    if reading.sharder == "deepspeed":  # DeepSpeed's own file takes the place of this section
        return
    reading.shard_with("deepspeed", keys)
    config = keys.section("deepspeed_config")
    reading.state("shard", config.choice("zero_stage", deepspeed.STAGES, "2"), config, "zero_stage")
    for what, key in _OFFLOADS.items():
        deepspeed.read_offload(reading, what, config.word(key), key)
    if config.states("gradient_accumulation_steps"):
        reading.state("grad_accum", config.get("gradient_accumulation_steps"), config, "gradient_accumulation_steps")


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
    if "devices" in wanted:
        keys.set("num_processes", wanted["devices"])
        if wanted["nodes"] != keys.count("num_machines"):
            keys.set("num_machines", wanted["nodes"])
        if keys.word("distributed_type") in ("no", "false"):
            keys.set("distributed_type", "MULTI_GPU")
    if (width := wanted.get("precision", "")[:4]) in ("bf16", "fp16") and keys.word("mixed_precision") != width:
        (keys.set if leads else keys.replace)("mixed_precision", width)
    config = keys.section("deepspeed_config")
    if "grad_accum" in wanted:
        config.replace("gradient_accumulation_steps", wanted["grad_accum"])
    if reading.sharder == "deepspeed" and fsdp.is_sharded_here(keys, reading):
        if "shard" in wanted:
            keys.opened("deepspeed_config").set("zero_stage", deepspeed.stage_of(wanted["shard"]))
        for what, key in _OFFLOADS.items():
            if (is_wanted := reading.offload_change(wanted, what)) is not None:
                keys.opened("deepspeed_config").set(key, "cpu" if is_wanted else "none")
    elif leads and reading.sharder is None and wanted.get("shard") in ("full", "gradients"):
        keys.set("distributed_type", "FSDP")
        keys.set("fsdp_config", {f"fsdp_{key}": value for key, value in fsdp.new_config(wanted["shard"]).items()})
    fsdp.write(keys, reading, wanted, prefix="fsdp_", offload_key="fsdp_offload_params")
