"""Implements `load`, which places a transformers model across GPUs, RAM and disk as a plan says."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.api.plan_files import PlanLike
from shardwise.api.preparing import as_adapted, prepare
from shardwise.api.requests import ModelLike, model_of, settings_of
from shardwise.models.hub import fetch
from shardwise.spec.errors import InputError, require_extra, shown
from shardwise.spec.model import Model
from shardwise.spec.options import flag_of
from shardwise.spec.plan import PreparedRun
from shardwise.spec.settings import Hardware, ModelRef, Settings

if TYPE_CHECKING:
    from shardwise.inference.loading import LoadedModel

_OURS_TO_DECIDE = ("device_map", "max_memory", "offload_folder", "tp_plan", "distributed_config", "state_dict")
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
_ATTENTION = {"sdpa": "sdpa", "eager": "eager", "flash_attention_2": "flash", "flash_attention_3": "flash"}


def load(
    model: ModelLike,
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    *,
    plan: PlanLike | None = None,
    offload: bool = True,
    force: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    """Load an ordinary transformers model onto the devices of `on`, and return it with its tokenizer.

    The tokenizer is None if the folder has none. Room is kept for the `batch`, `seq` and `new_tokens` of `settings`.
    What does not fit is streamed while the model runs; with `offload=False` that raises `DoesNotFitError` instead.
    `options` are those of `from_pretrained`.
    """
    require_extra("run", "shardwise.load")
    from shardwise.api.running import guarded_run
    from shardwise.inference.prequantized import require_loadable
    from shardwise.inference.prompts import load_tokenizer

    if ours := [name for name in _OURS_TO_DECIDE if name in options]:
        raise InputError(f"`{ours[0]}` would overrule the placement", 'give the devices as in on="gpu:20GiB,cpu,disk"')
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    read = as_adapted(_model_with(model, options, hub), hub)
    require_loadable(read)
    settings = _settings_with(settings_of(settings), read, options)
    prepared = prepare(read, settings, on, plan, task="generate", force=force, offload=offload)
    tokenizer = load_tokenizer(fetch(read, weights=False, **hub), trust_remote_code=read.trust_remote_code)
    with guarded_run(prepared, lasting=True):
        return load_prepared(prepared, options, hub, quiet=True).model, tokenizer


def load_prepared(
    prepared: PreparedRun, options: Mapping[str, Any], hub: Mapping[str, Any], *, quiet: bool
) -> "LoadedModel":
    """Download the weights if need be, and place them."""
    from shardwise.inference.loading import load_model
    from shardwise.inference.prequantized import require_placeable

    if prepared.plan.workload.lora:
        raise InputError("--lora describes adapters to train", "to generate with adapters, give their folder as MODEL")
    require_placeable(prepared)
    return load_model(prepared, fetch(prepared.model, weights=True, **hub), options, quiet=quiet)


def _model_with(model: ModelLike, options: dict[str, Any], hub: Mapping[str, Any]) -> Model:
    """Read the model under the `from_pretrained` options that identify it, and remove those from `options`."""
    if isinstance(model, Model) or not isinstance(model, str | os.PathLike | ModelRef):
        return model_of(model)
    ref = model if isinstance(model, ModelRef) else ModelRef(name=model)
    ref = ref.replace(**{name: options.pop(name) for name in ("revision", "trust_remote_code") if name in options})
    if subfolder := options.pop("subfolder", None):
        ref = ref.replace(name=Path(ref.name) / subfolder)
    if (config := options.pop("config", None)) is not None:
        if not hasattr(config, "to_dict"):
            raise InputError(f"`config` must be a transformers config, not {shown(config)}")
        ref = ref.replace(overrides={**config.to_dict(), **ref.overrides})
    location = None
    if hub and not Path(ref.name).expanduser().exists():
        from shardwise.models.hub import hub_file

        location = os.fspath(ref.name)
        ref = ref.replace(name=hub_file(location, "config.json", ref.revision, **hub) or location)
    read = model_of(ref)
    if changes := _config_values(read, options):
        read = model_of(ref.replace(overrides={**ref.overrides, **changes}))
    return read.replace(location=location, id=read.id.replace(name=location)) if location else read


def _config_values(model: Model, options: dict[str, Any]) -> dict[str, Any]:
    """Pop the options that override the config under `from_pretrained`, since the plan has to know of them."""
    from shardwise.modeling.skeleton import transformers_config

    names = options.keys() - {"dtype", "torch_dtype", "quantization_config", "generation_config"}
    config = transformers_config(model) if names else None
    return {name: options.pop(name) for name in sorted(names) if hasattr(config, name) or name == "block_class"}


def _settings_with(settings: Settings, model: Model, options: dict[str, Any]) -> Settings:
    """Add to `settings` the precision, attention and quantization that `from_pretrained`'s options imply."""
    implied: dict[str, Any] = {}
    if dtype := next(filter(None, [options.pop(name, None) for name in ("dtype", "torch_dtype")]), None):
        stored = model.config.get("dtype") or model.config.get("torch_dtype") or "float32"
        implied["precision"] = stored if dtype == "auto" else str(dtype).removeprefix("torch.")
    if attention := _ATTENTION.get(str(options.get("attn_implementation"))):
        implied["attention"] = attention
    for switch, method in (("load_in_4bit", "nf4"), ("load_in_8bit", "int8")):
        if getattr(options.get("quantization_config"), switch, False):
            implied["quantize"] = method
    for name, value in Settings(**implied).given().items():
        if str(getattr(settings, name) or value).removesuffix("-true") != value:
            raise InputError(
                f"the settings give {flag_of(name)} {getattr(settings, name)}, and the options {value}", "give one"
            )
    return settings.replace(**implied)
