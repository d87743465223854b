"""Translates the names that all tools built on transformers share: of optimizers, attention and dtypes."""

from shardwise.job_files.keys import JobKeys
from shardwise.job_files.reading import Reading, Width
from shardwise.spec.optimizers import OPTIMIZERS

FUSED_ADAMW = "adamw_torch_fused"  # the Trainer's default
_EIGHT_BIT = ("adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "ao_adamw_8bit", "ao_adamw_fp8")
_OPTIMIZERS: dict[str | None, tuple[str, str]] = {
    **{facts.trainer_name: (name, "foreach") for name, facts in OPTIMIZERS.items() if facts.trainer_name},
    **dict.fromkeys((*_EIGHT_BIT, OPTIMIZERS["adamw-8bit"].trainer_name), ("adamw-8bit", "fused")),
    **dict.fromkeys((FUSED_ADAMW, "adamw_apex_fused", "paged_adamw_32bit"), ("adamw", "fused")),
    "adamw_hf": ("adamw", "loop"),
    "adafactor": ("adafactor", "loop"),  # transformers' own
}
_HEAVIER = ("ademamix", "schedule_free", "grokadamw", "anyprecision", "came")  # may keep more than two moments
DTYPES: dict[str, Width] = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def read_optimizer(keys: JobKeys, key: str, reading: Reading) -> None:
    name = keys.word(key, FUSED_ADAMW)
    if name in _OPTIMIZERS:
        optimizer, impl = _OPTIMIZERS[name]
    else:
        optimizer, impl = "adamw-8bit" if "8bit" in name or "4bit" in name else "adamw", "fused"
        reading.unmodelled(f"{key} {name} (taken as {optimizer})", more=any(word in name for word in _HEAVIER))
    reading.state("optimizer", optimizer, keys, key)
    if reading.values["optimizer"] == optimizer:
        reading.values["optimizer_impl"] = impl


def write_optimizer(keys: JobKeys, key: str, wanted: dict[str, object]) -> None:
    if wanted.get("optimizer") == "adamw-8bit":
        keys.set(key, OPTIMIZERS["adamw-8bit"].trainer_name)
    elif wanted.get("optimizer_impl") == "fused" and keys.word(key) == OPTIMIZERS["adamw"].trainer_name:
        keys.set(key, FUSED_ADAMW)


def read_attention(keys: JobKeys, key: str, reading: Reading, name: str | None = None) -> None:
    """Read an `attn_implementation`, or the `name` of one that the key stands for."""
    name = name or keys.word(key, "sdpa")
    attention = "flash" if "flash" in name else name
    if attention not in ("flash", "sdpa", "eager"):
        attention = "sdpa"
        reading.unmodelled(f"{key} {keys.word(key)} (taken as sdpa)", more=False)
    reading.state("attention", attention, keys, key)


def loaded_width(keys: JobKeys, key: str, reading: Reading) -> Width:
    """Read a `dtype`, which is float32 if it is absent."""
    width: Width = keys.choice(key, {**DTYPES, "auto": _stored_width(reading)}, "float32")
    return width


def _stored_width(reading: Reading) -> Width:
    """Return the dtype that `auto` loads a model in."""
    config = reading.given.model.config if reading.given.model else {}
    holders = (config, config.get("text_config") or {})
    names = (holder.get(key) for holder in holders for key in ("dtype", "torch_dtype"))
    return next((DTYPES[name] for name in names if name in DTYPES), "bf16")  # presets leave it out
