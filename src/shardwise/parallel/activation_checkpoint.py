"""Applies activation checkpointing, trading a second forward pass for memory, to whole blocks or attention alone."""

import copy
import sys
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from shardwise.modeling import compat
from shardwise.modeling.structure import ModelStructure
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout


def apply_activation_checkpointing(structure: ModelStructure, layout: Layout) -> None:
    if layout.recompute == "attention":
        _recompute_attention(structure)
    elif layout.recompute != "none":
        _recompute_blocks(structure, layout)


def _recompute_blocks(structure: ModelStructure, layout: Layout) -> None:
    model, blocks = structure.model, structure.blocks
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} cannot recompute its blocks", "use --recompute none")
    count = layout.recomputed_blocks(len(blocks))
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable({"use_reentrant": False})
    else:
        # Older releases of transformers run a block's hooks again too, where stages and FSDP2 change its inputs.
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for block in blocks[:count]:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        count = 0
    for block in blocks[count:]:
        for module in block.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False  # type: ignore[assignment]


def _recompute_attention(structure: ModelStructure) -> None:
    attentions: list[Any] = [m for block in structure.blocks for m in block.modules() if _is_attention(m)]
    if not attentions:
        raise InputError(
            f"{type(structure.model).__name__} cannot recompute its attention alone",
            "use --recompute full, or a number of blocks",
        )
    for attention in attentions:
        name = compat.attention_implementation(attention.config)
        if name in ("eager", "sdpa"):  # flash attention never keeps its scores
            AttentionInterface.register(f"recomputed_{name}", partial(_recomputed, name))
            # A config of its own, so that the model still makes the mask that the plain function expects.
            attention.config = copy.copy(attention.config)
            compat.set_attention_implementation(attention.config, f"recomputed_{name}")


def _is_attention(module: nn.Module) -> bool:
    code = sys.modules[type(module).__module__]
    is_named = type(module).__name__.endswith("Attention")
    return is_named and hasattr(module, "config") and hasattr(code, "eager_attention_forward")


def _recomputed(name: str, module: nn.Module, *tensors: Any, **options: Any) -> Any:
    eager = sys.modules[type(module).__module__].eager_attention_forward
    attend = eager if name == "eager" else compat.attention_function(name)
    # Only the output leaves, so that nothing outside holds on to the scores.
    return checkpoint(lambda *inputs: attend(module, *inputs, **options)[0], *tensors, use_reentrant=False), None
