"""A transformers model without its weights."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from shardwise.checkpoint.names import clean_name
from shardwise.spec.errors import InputError, shown
from shardwise.spec.model import Model

_AUTO_CLASSES = {  # in order of preference, each with its table of configs
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}
_ATTENTION = {"flash": "flash_attention_2"}
_TRUST_HINT = "read its code, then pass --trust-remote-code"


def transformers_config(model: Model, folder: Path | None = None) -> Any:
    """The config of `model`. Its own code, if it has any and is trusted, is taken from `folder`."""
    remote = "AutoConfig" in model.config.get("auto_map", {})
    if not (remote and model.trust_remote_code):
        config = config_from_dict(model.config)
    else:
        origin = str(folder or model.location)
        own = transformers.AutoConfig.from_pretrained(origin, trust_remote_code=True, revision=model.revision)
        config = type(own).from_dict(copy.deepcopy(model.config))
    config.name_or_path = str(folder or model.location or "")
    return config


def config_from_dict(config: Mapping[str, Any]) -> Any:
    """One of transformers' own configs. No code from a model's repository runs."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        if config.get("auto_map"):
            raise InputError(f"the model type {shown(kind)} needs the model's own code to run", _TRUST_HINT)
        raise InputError(
            f"transformers {transformers.__version__} does not know the model type {shown(kind)}",
            "check `model_type` in the config, or upgrade transformers",
        )
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(dict(config)))
    except Exception as error:  # its validators raise classes of their own
        reason = " ".join(str(error).split())
        raise InputError(f"transformers refuses this {kind} config: {reason}", "mend that value") from error


def model_class(config: Any, *, trust_remote_code: bool = False) -> Any:
    """The Auto class that makes a model which can generate."""
    remote = [name for name in (*_AUTO_CLASSES, "AutoModel") if name in (getattr(config, "auto_map", None) or {})]
    if remote and trust_remote_code:
        return getattr(transformers, remote[0])
    known = [name for name, table in _AUTO_CLASSES.items() if type(config) in getattr(transformers, table)]
    if getattr(config, "is_encoder_decoder", False) and "AutoModelForSeq2SeqLM" in known:
        return transformers.AutoModelForSeq2SeqLM  # BART has a causal class too, of its decoder alone
    if known:
        return getattr(transformers, known[0])
    if remote:
        raise InputError(f"the model type {shown(config.model_type)} needs the model's own code to run", _TRUST_HINT)
    raise InputError(f"a {config.model_type} model does not generate text", "give a causal or encoder-decoder model")


def build_skeleton(
    config: Any,
    *,
    dtype: torch.dtype | None = None,
    attention: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """The model with its parameters on the meta device, and tied. Buffers are real: no file holds rotary tables."""
    auto = model_class(config, trust_remote_code=trust_remote_code)
    if dtype is not None:
        options["dtype"] = dtype
    if attention is not None:
        options["attn_implementation"] = _ATTENTION.get(attention, attention)
    try:
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)
    except (ImportError, ValueError) as error:
        reason = " ".join(str(error).split())
        hint = "try `--attention eager`" if "attention" in reason.lower() else "check its config"
        raise InputError(f"transformers cannot build this {config.model_type} model: {reason}", hint) from error
    model.tie_weights()  # moving each parameter to the meta device made two of a tied pair
    return model


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that `to_empty` is about to wipe."""
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if not buffer.is_meta}


def restore_buffers(
    module: nn.Module, saved: Mapping[str, torch.Tensor], device: torch.device | str | None = None
) -> None:
    """Put back those of `saved` that `module` still has, on `device` or else where each now is."""
    by_clean_name = {clean_name(name): buffer for name, buffer in saved.items()}
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if (value := by_clean_name.get(clean_name(name))) is not None:
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, value.to(device or ("cpu" if buffer.is_meta else buffer.device)))
