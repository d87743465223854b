"""Reads and edits an `fsdp_config`, as the Trainer, accelerate and Axolotl each spell it."""

from typing import Any

from shardwise.job_files.keys import JobKeys
from shardwise.job_files.reading import Reading

_FULL, _GRADIENTS = ("full_shard", "true", "1"), ("shard_grad_op", "false", "2")
_HYBRID = {"hybrid_shard": "full", "4": "full", "hybrid_shard_zero2": "gradients", "5": "gradients"}
_STRATEGIES = (
    dict.fromkeys(_FULL, "full") | dict.fromkeys(_GRADIENTS, "gradients") | {"no_shard": "none", "3": "none"} | _HYBRID
)


def _spelling(config: JobKeys, *names: str) -> str:
    return config.spelling(*names, *(f"fsdp_{name}" for name in names))


def read(keys: JobKeys, reading: Reading, words: list[str]) -> None:
    """Read the `fsdp_config` of `keys`. `words` are the older options, such as `full_shard` and `offload`."""
    reading.shard_with("fsdp", keys)
    config = keys.section("fsdp_config")
    key = _spelling(config, "sharding_strategy", "reshard_after_forward")
    default = next((word for word in words if word in _STRATEGIES), "full_shard")
    shard = config.choice(key, _STRATEGIES, default)
    if key in config:
        reading.state("shard", shard, config, key)
    reading.values.setdefault("shard", shard)
    if config.word(key, default) in _HYBRID:
        reading.values["dp_replicate"] = reading.given.nodes
    if "offload" in words or config.switch(_spelling(config, "offload_params", "cpu_offload")):
        reading.offload("optimizer", *(("weights",) if shard == "full" else ()))
    if config.switch(_spelling(config, "activation_checkpointing")):
        reading.values["recompute"] = "full"
    if config.word(policy := _spelling(config, "auto_wrap_policy")) in ("no_wrap", "size_based_wrap"):
        reading.leave_out(config, more=[policy])


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, offload_key: str, prefix: str = "") -> None:
    """Edit an `fsdp_config`, if these keys are the ones that switch FSDP on."""
    if reading.sharder != "fsdp" or not is_sharded_here(keys, reading):
        return
    if wanted.get("recompute") == "none":
        config = keys.section("fsdp_config")
        config.replace(_spelling(config, "activation_checkpointing"), False)
    if (is_wanted := reading.offload_change(wanted, "optimizer")) is not None:
        config = keys.opened("fsdp_config")
        key = _spelling(config, "offload_params", "cpu_offload")
        config.set(key if key in config else offload_key, is_wanted)
    if wanted.get("shard") not in ("full", "gradients"):
        return
    config, is_full = keys.opened("fsdp_config"), wanted["shard"] == "full"
    key = _spelling(config, "sharding_strategy", "reshard_after_forward")
    version = config.get(_spelling(config, "version")) or keys.get("fsdp_version")
    is_named = config.word(key) not in ("true", "false") if key in config else str(version) == "1"
    name = "FULL_SHARD" if is_full else "SHARD_GRAD_OP"
    config.set(key if key in config else f"{prefix}reshard_after_forward", name if is_named else is_full)


def new_config(shard: str) -> dict[str, Any]:
    return {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "reshard_after_forward": shard == "full"}


def is_sharded_here(keys: JobKeys, reading: Reading) -> bool:
    return reading.sharded_in is not None and reading.sharded_in.file == keys.file


def read_syncing(keys: JobKeys, reading: Reading) -> None:
    accumulation = keys.section("accelerator_config").section("gradient_accumulation_kwargs")
    reading.syncs_each_batch |= accumulation.switch("sync_each_batch")


def write_syncing(keys: JobKeys, wanted: dict[str, Any]) -> None:
    if "defer_reduce" in wanted:
        accumulation = keys.opened("accelerator_config").opened("gradient_accumulation_kwargs")
        accumulation.set("sync_each_batch", not wanted["defer_reduce"])


def read_degrees(
    reading: Reading, *, replicate: int = 0, shard: int = 0, tp: int = 1, cp: int = 1, ep: int = 1
) -> None:
    """Take accelerate's mesh, in which a degree of 0 is not given, and experts' ranks are not among the replicas."""
    reading.values |= {name: degree for name, degree in (("tp", tp), ("cp", cp), ("ep", ep)) if degree > 1}
    left = reading.given.devices // (tp * cp * ep)
    if shard > 1 and not replicate:
        replicate = max(left // shard, 1)
    if replicate > 1:
        reading.values["dp_replicate"] = replicate
    if not left or (shard > 1 and replicate * shard != left):  # so that the answer says how many devices it takes
        reading.values["dp"] = max(replicate, 1) * max(shard, 1) * ep
