"""Reads peft's config through an allow-list, so that an unknown variant is never merged as plain LoRA."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import peft

from shardwise.checkpoint.errors import BadFileError
from shardwise.spec.errors import InputError, shown
from shardwise.spec.record import Record

T = TypeVar("T")
Rank = Annotated[int, msgspec.Meta(gt=0)]
Alpha = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]  # which NaN and infinity are not

USE_PEFT = "merge it with peft's merge_and_unload, and give the saved model"
# These describe the run or show in the tensors. An initialisation's own settings go by `init_lora_weights`.
_NO_BEARING = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "merge_weights", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("bias", "lora_bias", "use_dora"),
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Others, such as PiSSA, OLoRA and LoftQ, train the adapter on a changed base.
_LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "nora", "mica")


class AdapterOptions(Record, frozen=True, kw_only=True):
    """These are the options of `peft.LoraConfig` that a merge follows, with peft's defaults."""

    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    fan_in_fan_out: bool = False
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str, rank: int) -> float:
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Say whether peft would put an adapter on the module of this name."""
        return bool(peft.tuners.tuners_utils.check_target_module_exists(self, module))


def _by_pattern(patterns: Mapping[str, T], module: str, default: T) -> T:
    return next((value for name, value in patterns.items() if re.fullmatch(rf"(.*\.)?({name})", module)), default)


def read_options(config: Mapping[str, Any], path: Path) -> AdapterOptions:
    """Return the options of the adapter at `path`, and refuse by name any other that is switched on."""
    given = {name: value for name, value in config.items() if value is not None}
    for name in _unmergeable(given):
        raise InputError(f"an adapter with `{name}` = {shown(given[name])} cannot be merged here", USE_PEFT)
    try:
        options = msgspec.convert(given, AdapterOptions)
        layers = [options.layers_pattern] if isinstance(options.layers_pattern, str) else options.layers_pattern
        for pattern in (*options.rank_pattern, *options.alpha_pattern, *layers):
            re.compile(pattern)
        options.targets("")
    except (msgspec.ValidationError, re.error) as error:
        raise BadFileError(path, f"the config of the adapter {path} is not valid: {error}", "mend it") from error
    return options


def _unmergeable(given: Mapping[str, Any]) -> list[str]:
    if given.get("peft_type", "LORA") != "LORA":
        return ["peft_type"]
    if str(given.get("init_lora_weights", True)).lower() not in _LEAVE_THE_BASE:
        return ["init_lora_weights"]
    known, defaults = _NO_BEARING.union(AdapterOptions.__struct_fields__), peft.LoraConfig().to_dict()
    return [
        name
        for name, value in given.items()
        if name not in known and value is not False and value not in ({}, [], defaults.get(name))
    ]
