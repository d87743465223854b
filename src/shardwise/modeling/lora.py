"""Adds LoRA adapters to a model through peft, and names and initialises their weights."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise.modeling.names import without_base_layers
from shardwise.spec.errors import InputError, unknown
from shardwise.spec.lora_targets import EXPERT_NAMES, matches
from shardwise.spec.workload import Lora

# Mamba's fused kernels read these matrices without calling their modules, and these routers return several tensors.
_UNADAPTABLE = {
    **dict.fromkeys(("mamba", "mamba2", "nemotron_h"), ("out_proj", "dt_proj")),
    **dict.fromkeys(("llama4", "llama4_text", "phimoe"), ("router",)),
}


def add_lora(model: Any, lora: Lora) -> Any:
    """Put adapters into `model`, without values, and freeze the rest. Returns peft's config."""
    import peft

    targets = list(lora.targets) or "all-linear"
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        exclude_modules=unadaptable(model),
        lora_dropout=lora.dropout,
        fan_in_fan_out=transposed,
    )
    kinds = nn.Linear | Conv1D | nn.Embedding
    choices = sorted({name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, kinds)})
    try:
        adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    except ValueError as error:
        raise InputError(
            f"LoRA cannot adapt {', '.join(lora.targets) or 'this model'}: {str(error).splitlines()[0]}",
            f"choose --lora-targets from: {', '.join(choices)}",
        ) from error
    # peft passes over a target that matches nothing, as long as another matches. The plan warns of those for experts.
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    for target in lora.targets:
        found = any(matches(name, [target]) for name in adapted.base_model.targeted_module_names)
        if not (found or (target in EXPERT_NAMES and has_experts)) and target in config.target_modules:
            raise unknown("LoRA target", target, choices)
    return adapted.peft_config["default"]


def unadaptable(model: Any) -> list[str] | None:
    """Return the ends of the names of modules on which an adapter would fail, or never run."""
    model_type = model.config.model_type
    if model_type == "gemma4":  # its towers' layers have the text model's names, and a class that peft does not know
        towers = ("model.vision_tower.", "model.audio_tower.", "model.embed_vision.", "model.embed_audio.")
        return [name for name, _ in model.named_modules() if name.startswith(towers)] or None
    return list(_UNADAPTABLE.get(model_type, ())) or None


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def stored_name(name: str) -> str:
    """Return a base weight's name without peft's wrappers, or an adapter's as in peft's files, less their prefix."""
    return name.replace(".default", "") if is_adapter(name) else without_base_layers(name)


def fresh_adapter(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """Initialise a LoRA factor as peft does: one of each pair is zero, so the model begins as its base."""
    value = torch.zeros(shape, device=device)
    if ".lora_A" in name:
        nn.init.kaiming_uniform_(value, a=5**0.5)
    elif ".lora_embedding_B" in name:
        nn.init.normal_(value)
    return value
