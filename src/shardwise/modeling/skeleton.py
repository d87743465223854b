"""Builds skeletons: transformers models on the meta device, without their weights."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from shardwise.modeling import compat
from shardwise.modeling.names import clean_name
from shardwise.spec.errors import InputError, shown
from shardwise.spec.model import Model
from shardwise.spec.workload import Workload

_AUTO_CLASSES = {  # in order of preference, each with its table of configs
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
}
# Fills a tensor with the part of the named weight that begins at an index.
WeightSource = Callable[[str, torch.Tensor, Sequence[int]], None]

_TRUST_HINT = "read its code, then pass --trust-remote-code"


def transformers_config(model: Model, folder: Path | None = None) -> Any:
    """Return transformers' config of `model`. Its own code, if it has any and is trusted, is taken from `folder`."""
    remote = "AutoConfig" in model.config.get("auto_map", {})
    if not (remote and model.trust_remote_code):
        config = config_from_dict(model.config)
    else:
        origin = str(folder or model.location)
        own = transformers.AutoConfig.from_pretrained(origin, trust_remote_code=True, revision=model.revision)
        config = type(own).from_dict(compat.decoded_config(model.config))
    config.name_or_path = str(folder or model.location or "")
    return config


def config_from_dict(config: Mapping[str, Any]) -> Any:
    """Build one of transformers' own configs. No code from a model's repository runs."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        if config.get("auto_map"):
            raise InputError(f"the model type {shown(kind)} needs the model's own code to run", _TRUST_HINT)
        raise InputError(
            f"transformers {transformers.__version__} does not know the model type {shown(kind)}",
            "check `model_type` in the config, or upgrade transformers",
        )
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(compat.decoded_config(config))
    except Exception as error:  # its validators raise classes of their own
        reason = " ".join(str(error).split())
        raise InputError(f"transformers refuses this {kind} config: {reason}", "mend that value") from error


def model_class(config: Any, *, trust_remote_code: bool = False) -> Any:
    """Return the Auto class that makes the whole model, with its language-model head."""
    remote = [name for name in (*_AUTO_CLASSES, "AutoModel") if name in (getattr(config, "auto_map", None) or {})]
    if remote and trust_remote_code:
        return getattr(transformers, remote[0])
    known = [name for name, table in _AUTO_CLASSES.items() if type(config) in getattr(transformers, table)]
    if getattr(config, "is_encoder_decoder", False) and "AutoModelForSeq2SeqLM" in known:
        return transformers.AutoModelForSeq2SeqLM  # BART has a causal class too, of its decoder alone
    if "AutoModelForImageTextToText" in known and hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText  # the causal class would drop the vision tower
    if "AutoModelForMaskedLM" in known and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    if known:
        return getattr(transformers, known[0])
    if remote:
        raise InputError(f"the model type {shown(config.model_type)} needs the model's own code to run", _TRUST_HINT)
    raise InputError(
        f"a {config.model_type} model is not a language model", "give a causal, masked or encoder-decoder one"
    )


def build_skeleton(
    config: Any,
    *,
    dtype: torch.dtype | None = None,
    attention: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Build the model with its parameters on the meta device, and tied.

    Buffers are real, since no file holds rotary tables.
    """
    auto = model_class(config, trust_remote_code=trust_remote_code)
    if dtype is not None:
        options["dtype"] = dtype
    if attention not in (None, "sdpa"):  # left alone, transformers takes sdpa, or eager where a class has none
        options["attn_implementation"] = "flash_attention_2" if attention == "flash" else attention
    try:
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)
    except (ImportError, ValueError) as error:
        reason = " ".join(str(error).split())
        hint = "try `--attention eager`" if "attention" in reason.lower() else "check its config"
        raise InputError(f"transformers cannot build this {config.model_type} model: {reason}", hint) from error
    model.tie_weights()  # moving each parameter to the meta device made two of a tied pair
    if getattr(config, "scale_decoder_outputs", None) is False and hasattr(model, "lm_head"):
        untie(model, "lm_head.weight")  # all that T5's config keeps of `tie_word_embeddings: false`
    return model


def skeleton_for(
    model: Model,
    workload: Workload,
    folder: Path | None = None,
    *,
    dtype: torch.dtype | None = None,
    attention: str | None = None,
) -> Any:
    """Build the skeleton that a workload runs on, in its type and with its attention unless others are given."""
    if folder is None and model.location and Path(model.location, "config.json").is_file():
        folder = Path(model.location)
    return build_skeleton(
        transformers_config(model, folder),
        dtype=dtype or getattr(torch, workload.weight_dtype),
        attention=attention or workload.attention,
        trust_remote_code=model.trust_remote_code,
    )


def saved_class_skeleton(config: Any) -> Any:
    """Build the class that the config says it was saved from, which may have any head, wholly on the meta device."""
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    with torch.device("meta"):
        if isinstance(named, type) and getattr(named, "config_class", None) is type(config):
            return named(config)
        try:
            auto = model_class(config)
        except InputError:
            auto = transformers.AutoModel
        return auto.from_config(config, trust_remote_code=False)


def untie(model: nn.Module, name: str) -> None:
    """Give `name` a tensor of its own."""
    owner, _, own = name.rpartition(".")
    tied = getattr(model.get_submodule(owner), own)
    apart = tied.detach().clone()
    setattr(
        model.get_submodule(owner),
        own,
        nn.Parameter(apart, tied.requires_grad) if isinstance(tied, nn.Parameter) else apart,
    )
    getattr(model, "all_tied_weights_keys", {}).pop(name, None)


def distinct_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that a checkpoint holds, a tied one under its first name only."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers that `to_empty` is about to wipe."""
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
