"""Reads and edits DeepSpeed's config. `auto` leaves a value to the Trainer's arguments."""

from typing import Any, get_args

from shardwise.job_files.keys import JobKeys
from shardwise.job_files.reading import Reading, refusal
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Shard
from shardwise.spec.plan_options import ZERO_OPTIONS
from shardwise.spec.stack import DEEPSPEED

TITLE = f"DeepSpeed {DEEPSPEED.version}"
MARKS = ("zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size")
STAGES: dict[str, Shard] = {str(stage): shard for stage, shard in enumerate(get_args(Shard))}

_BATCH_KEYS = {"batch": "train_micro_batch_size_per_gpu", "grad_accum": "gradient_accumulation_steps"}
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "adagrad": "adagrad", "sgd": "sgd"}
_OFFLOADS = {"optimizer": "offload_optimizer", "weights": "offload_param"}
_OLD_OFFLOADS = {"optimizer": "cpu_offload", "weights": "cpu_offload_params"}


def read(keys: JobKeys, reading: Reading) -> None:
    reading.shard_with("deepspeed", keys)
    _read_batch(keys, reading)
    _read_precision(keys, reading)
    zero = keys.section("zero_optimization")
    if zero.word("stage") == "auto":  # accelerate's, which is 2 unless its own file says
        reading.values.setdefault("shard", "gradients")
    else:
        reading.state("shard", zero.choice("stage", STAGES, "0"), zero, "stage")
    for what, key in _OFFLOADS.items():
        device = "cpu" if zero.switch(_OLD_OFFLOADS[what]) else zero.section(key).word("device")
        read_offload(reading, what, device, f"{zero.prefix}{key}")
    for key, name in ZERO_OPTIONS.items():
        if (key := zero.spelling(key, key.removeprefix("stage3_"))) not in zero:
            continue
        if key == "overlap_comm":
            reading.values[name] = zero.switch(key) if zero.states(key) else None
        elif zero.states(key) or name in ("zero_bucket", "zero_prefetch", "zero_persistence"):
            reading.state(name, zero.get(key), zero, key)
    if name := keys.section("optimizer").word("type"):  # it takes the place of the Trainer's
        if name not in _OPTIMIZERS:
            reading.unmodelled(f"optimizer.type {name} (taken as adamw)", more=False)
        reading.values |= {"optimizer": _OPTIMIZERS.get(name, "adamw"), "optimizer_impl": "fused"}
    if keys.section("tensor_parallel").count("autotp_size", least=0) > 1:
        raise refusal(keys, "tensor_parallel", "DeepSpeed's own tensor parallelism")
    if zero.count("zero_hpz_partition_size", least=0) > 1:
        reading.leave_out(zero, more=["zero_hpz_partition_size"])
    reading.leave_out(zero, more=("mics_shard_size",) if zero.word("mics_shard_size") != "-1" else ())
    reading.leave_out(zero, less=("zero_quantized_weights", "zero_quantized_gradients", "zenflow"))
    reading.leave_out(keys, more=("data_types", "compile"), less=("sequence_parallel_size",))


def read_offload(reading: Reading, what: str, device: str, key: str) -> None:
    if device not in ("cpu", "nvme") or (what == "weights" and reading.values.get("shard") != "full"):
        return
    reading.offload(what)
    if device == "nvme":
        reading.unmodelled(f"{key} to nvme (taken as RAM)", more=False)


def _read_batch(keys: JobKeys, reading: Reading) -> None:
    stated = {name: keys.count(key) for name, key in _BATCH_KEYS.items() if keys.states(key)}
    for name, value in stated.items():
        reading.state(name, value, keys, _BATCH_KEYS[name])
    if not keys.states("train_batch_size"):
        return
    total, replicas = keys.count("train_batch_size"), reading.given.devices
    known = {name: reading.values[name] for name in _BATCH_KEYS if reading.is_stated(name)} or {"grad_accum": 1}
    unit = replicas * known.get("batch", 1) * known.get("grad_accum", 1)
    if total % unit or (len(known) == 2 and total != unit):
        raise InputError(
            f"{keys.label('train_batch_size')} is {total:,}, which is not the micro-batch × the accumulation steps × "
            f"{replicas:,} device{'s' * (replicas > 1)}",
            'write "auto" there, or list the job\'s own devices with --on',
        )
    for name in _BATCH_KEYS:
        reading.state(name, known.get(name, total // unit), keys, "train_batch_size")


def _read_precision(keys: JobKeys, reading: Reading) -> None:
    sections = {"bf16": keys.section(keys.spelling("bf16", "bfloat16")), "fp16": keys.section("fp16")}
    enabled = [name for name, section in sections.items() if section.states("enabled") and section.switch("enabled")]
    if len(enabled) > 1:
        raise InputError(f"{keys.file} enables both bf16 and fp16", "enable one of them")
    if enabled:
        reading.mixed = "bf16" if enabled == ["bf16"] else "fp16"
    elif reading.mixed is None and not any(section.word("enabled") == "auto" for section in sections.values()):
        reading.mixed = "fp32"


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
    for name, key in _BATCH_KEYS.items():
        if name in wanted and (keys.states(key) or (leads and key not in keys)):
            keys.set(key, wanted[name])
    if "devices" in wanted and keys.states("train_batch_size"):
        keys.set("train_batch_size", keys.count("train_batch_size") * wanted["devices"] // reading.given.devices)
    if (width := wanted.get("precision", "")[:4]) in ("bf16", "fp16"):
        for name in ("bf16", "fp16"):
            if keys.section(name).states("enabled") or (leads and name == width):
                keys.opened(name).set("enabled", name == width)
    if "shard" in wanted:
        keys.opened("zero_optimization").set("stage", stage_of(wanted["shard"]))
    for key, name in ZERO_OPTIONS.items():
        if name in wanted:
            zero = keys.opened("zero_optimization")
            zero.set(zero.spelling(key, key.removeprefix("stage3_")), wanted[name])
    for what, key in _OFFLOADS.items():
        if (is_wanted := reading.offload_change(wanted, what)) is not None:
            zero = keys.opened("zero_optimization")
            zero.replace(_OLD_OFFLOADS[what], is_wanted)
            zero.opened(key).set("device", "cpu" if is_wanted else "none")


def stage_of(shard: Shard) -> int:
    return get_args(Shard).index(shard)
