"""Translates between `Settings` and the records of a plan, by the `field` of each option."""

from typing import Any, get_args

from shardwise.spec.gguf import QUANTS
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.options import Option, options_of
from shardwise.spec.settings import Settings
from shardwise.spec.stack import LLAMA_CPP, VLLM, Task
from shardwise.spec.workload import SERVED_FORMATS, Workload

OPTIONS = options_of(Settings)
ADAPTER_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.field.startswith("workload.lora."))
# The option for each key of DeepSpeed's `zero_optimization`.
ZERO_OPTIONS = {
    option.field.rpartition(".")[2]: name
    for name, option in OPTIONS.items()
    if option.field.startswith("workload.zero.")
}
# The options that mean nothing to each task.
UNUSED: dict[Task, tuple[str, ...]] = {
    task: tuple(name for name, option in OPTIONS.items() if task not in option.tasks) for task in get_args(Task)
}


# Options that multiply something, so that a 1 leaves it as it is.
_FACTORS = (
    *("dp", "dp_replicate", "tp", "pp", "cp", "ep", "virtual_stages"),
    *("batch", "grad_accum", "global_batch", "concurrency"),
)


def asks_nothing(name: str, value: Any) -> bool:
    """Say whether a setting has a value that a stack or task without it can honour, such as `--pp 1`."""
    if name in _FACTORS:
        return value in (None, 1)
    return value is None or (value in (0, (), "none", "plain") and name not in ("gpu_layers", "price"))


def servers_with(name: str, value: Any) -> tuple[str, ...]:
    """Return the inference servers that take a setting, if no other stack does."""
    if name == "quantize" and value in QUANTS:
        return (LLAMA_CPP.name,)
    return (VLLM.name,) if name == "quantize" and value in SERVED_FORMATS else OPTIONS[name].servers


def given_fields(settings: Settings, record: str, task: Task) -> dict[str, Any]:
    """Return what `settings` gives for `workload`, a part of it, or `split`, under that record's field names."""
    fields = {}
    for name, value in settings.given().items():
        owner, _, field = OPTIONS[name].field.rpartition(".")
        if owner == record and task in OPTIONS[name].tasks:
            fields[field] = value
    return fields


def stored_values(workload: Workload, split: Layout | Placement) -> dict[str, Any]:
    """Return the value of every option that a plan keeps for its task. One that is not set is None."""
    records = {"workload": workload, "workload.lora": workload.lora, "workload.zero": workload.zero, "split": split}
    values = {}
    for name, option in OPTIONS.items():
        if option.field and workload.task in option.tasks:
            owner, _, field = option.field.rpartition(".")
            values[name] = None if records[owner] is None else getattr(records[owner], field)
    return values


def has_effect(option: Option, split: Layout | Placement) -> bool:
    """Say whether an option matters to this split: a schedule, for one, does not without a pipeline."""
    # DeepSpeed's stages differ on one rank too.
    if option.field == "split.shard" and getattr(split, "shard", "none") != "none":
        return True
    return not option.needs or getattr(split, option.needs, 1) > 1


def setup_values(workload: Workload, split: Layout | Placement) -> dict[str, Any]:
    """Return the settings that ask for a set-up, less those that have no effect or follow from others."""
    return {
        name: value
        for name, value in stored_values(workload, split).items()
        if name != "global_batch" and value not in (None, OPTIONS[name].unsaid) and has_effect(OPTIONS[name], split)
    }


def layout_values(layout: Layout) -> dict[str, Any]:
    """Return the settings that ask for a layout."""
    values = setup_values(Workload(task="train", seq=1, precision="fp32"), layout)
    return {name: value for name, value in values.items() if OPTIONS[name].field.startswith("split.")}
