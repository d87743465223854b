"""Reads what a Trainer's arguments do not say from its live model, data and accelerator."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardwise.job_files.reading import Width
from shardwise.modeling.compat import attention_implementation
from shardwise.models.read import model_from_config
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Loss
from shardwise.spec.lora_targets import unmatched_targets
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, warning
from shardwise.spec.settings import Settings

_WIDTHS: dict[torch.dtype, Width] = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_TOLERATED_SHARE = 0.01  # of the parameters, that may be trained or frozen against the description


class LiveModel(NamedTuple):
    model: Model
    settings: Settings  # those that outrank the arguments
    weights: Width | None
    is_checkpointed: bool
    notes: tuple[Note, ...]


def read_live_model(module: Any) -> LiveModel:
    """Describe a transformers model, which peft may have wrapped."""
    base = module.get_base_model() if hasattr(module, "get_base_model") else module
    if not hasattr(getattr(base, "config", None), "to_json_string"):
        raise InputError(f"a {type(base).__name__} has no transformers config")
    # FSDP2 and others make a subclass of the model's own.
    own_class = next((each for each in type(base).__mro__ if each.__module__.startswith("transformers.")), type(base))
    config = json.loads(base.config.to_json_string(use_diff=False)) | {"architectures": [own_class.__name__]}
    model = model_from_config(config, base.config.name_or_path or config["model_type"])
    if model.shape is None:
        raise InputError(f"a {own_class.__name__} has to be traced", "`shardwise estimate` does that")
    attention = attention_implementation(base.config)
    values: dict[str, Any] = {
        "attention": "eager" if attention == "eager" else "flash" if "flash" in attention else "sdpa",
        "loss": _patched_loss(base),
    }
    adapters, notes = _adapters(module, model)
    sizes = dict.fromkeys(_WIDTHS, 0)
    for parameter in base.parameters():
        if parameter.dtype in sizes:
            sizes[parameter.dtype] += _elements(parameter)
    weights = _WIDTHS[max(sizes, key=sizes.__getitem__)]
    notes += _trained_notes(base, bool(adapters))
    return LiveModel(model, Settings(**values | adapters), weights, _is_checkpointed(base), tuple(notes))


def _elements(parameter: torch.Tensor) -> int:
    return int(getattr(parameter, "ds_numel", None) or parameter.numel())  # ZeRO-3 leaves parameters empty


def _is_checkpointed(base: Any) -> bool:
    name = "is_activation_checkpointing"  # the older name warns, where there is this one
    return bool(getattr(base, name if hasattr(base, name) else "is_gradient_checkpointing", False))


def _patched_loss(base: Any) -> Loss | None:
    """Return the loss that TRL has put in the model's `forward`, which accelerate's autocast may have wrapped."""
    forward = vars(base).get("_original_forward") or vars(base).get("forward")
    if (code := getattr(forward, "__code__", None)) and "fused_lm_head" in code.co_varnames:
        return "tiled"
    return "chunked" if code and code.co_name == "_chunked_ce_forward" else None  # as in TRL 1.10


def _adapters(module: Any, model: Model) -> tuple[dict[str, Any], list[Note]]:
    if not (configs := getattr(module, "peft_config", None)):
        return {}, []
    config = next(iter(configs.values()))
    if getattr(config.peft_type, "value", config.peft_type) != "LORA":
        raise InputError(f"of peft's methods only LoRA is described, and this is a {type(config).__name__}")
    assert model.shape
    adapted = {name.rpartition(".")[2] for name, each in module.named_modules() if hasattr(each, "lora_A")}
    adapted |= {name.rpartition(".")[2] for name in getattr(config, "target_parameters", None) or ()}
    targets = sorted(adapted - set(unmatched_targets(model.shape, tuple(adapted))))
    values = {"lora": config.r, "lora_alpha": config.lora_alpha, "lora_dropout": config.lora_dropout}
    notes = [
        warning("may-need-more", f"LoRA's {key} is not modelled")
        for key in ("use_dora", "rank_pattern", "layers_to_transform")
        if getattr(config, key, None)
    ]
    return values | {"lora_targets": targets}, notes


def _trained_notes(base: Any, has_adapters: bool) -> list[Note]:
    """Warn of weights that are trained beside adapters, or frozen without any."""
    own = [each for name, each in base.named_parameters() if "lora_" not in name]
    share = sum(_elements(each) for each in own if each.requires_grad == has_adapters) / sum(map(_elements, own))
    if share < _TOLERATED_SHARE:
        return []
    fault = "trained beside the adapters, so it needs more" if has_adapters else "frozen, so it needs less"
    return [warning("partly-trained", f"{share:.0%} of the model's weights are {fault} memory than is predicted")]


def longest_sample(dataset: Any) -> int | None:
    """Return the most tokens in a sample, where that can be read without running any of the user's code."""
    if type(dataset) is list:
        rows = (row.get("input_ids") for row in dataset if isinstance(row, Mapping))
        return max((len(row) for row in rows if row is not None), default=None)
    is_table = type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] != "custom"
    if not (is_table and "input_ids" in dataset.column_names):
        return None
    import pyarrow.compute

    lengths = pyarrow.compute.list_value_length(dataset.data.column("input_ids"))
    if dataset._indices is not None:  # `select` and `filter` keep the whole table
        lengths = lengths.take(dataset._indices.column(0).combine_chunks())
    longest: int | None = pyarrow.compute.max(lengths).as_py()
    return longest


def launcher_arguments() -> dict[str, Any]:
    """Return the sharding that accelerate runs, as arguments. Its launcher can set it without the Trainer's."""
    from accelerate.state import AcceleratorState, is_initialized

    if not is_initialized():
        return {}
    state = AcceleratorState()
    if plugin := state.deepspeed_plugin:
        # The Trainer has copied its own batch in, which would not follow a fix or other devices.
        copied = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        return {"deepspeed": {key: value for key, value in plugin.deepspeed_config.items() if key not in copied}}
    if not (plugin := getattr(state, "fsdp_plugin", None)):
        return {}
    strategy = plugin.reshard_after_forward if plugin.sharding_strategy is None else plugin.sharding_strategy
    offload = plugin.cpu_offload
    config = {
        "reshard_after_forward": getattr(strategy, "name", strategy),
        "activation_checkpointing": bool(plugin.activation_checkpointing),
        "cpu_offload": bool(getattr(offload, "offload_params", "CPU" in type(offload).__name__)),
    }
    return {"fsdp": True, "fsdp_config": config}
