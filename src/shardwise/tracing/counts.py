"""Counts the parameters and blocks of a built model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardwise.modeling import compat
from shardwise.modeling.blocks import find_blocks
from shardwise.spec.errors import InputError
from shardwise.spec.notes import Note, assumption
from shardwise.spec.workload import Workload
from shardwise.tracing.dispatch.tracer import Tracer
from shardwise.tracing.summary import TraceRun

_ROUTED_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "top_k_experts")


def count_parameters(tracer: Tracer, module: Any, workload: Workload) -> TraceRun:
    """Start a trace's record with a skeleton's parameter and block counts, and the assumptions made of it."""
    text = module.config.get_text_config()
    parameters = sum(weight.numel() for weight in module.parameters())
    blocks = 0
    with contextlib.suppress(InputError):
        blocks = len(find_blocks(module))
    return TraceRun(
        tracer=tracer,
        logit_widths=(text.vocab_size,),
        counts={"parameters": parameters, "active": parameters - _idle(module, text), "blocks": blocks, "decodes": 0},
        notes=tuple(_notes(module, workload)),
    )


def _idle(module: Any, text: Any) -> int:
    """Count the parameters of the experts that a token does not visit."""
    routed = next((count for key in _ROUTED_KEYS if isinstance(count := getattr(text, key, None), int)), 0)
    if not routed:
        return 0
    idle = 0
    for name, part in module.named_modules():
        if name.rpartition(".")[2] == "experts":
            stacked = [len(weight) for weight in part.parameters(recurse=False)]
            if count := stacked[0] if stacked else len(list(part.children())):
                idle += sum(weight.numel() for weight in part.parameters()) // count * max(count - routed, 0)
    return idle


def _notes(module: Any, workload: Workload) -> Iterator[Note]:
    config = module.config
    if config.is_encoder_decoder and workload.task != "generate":
        text = "Encoder and decoder each read --seq tokens"
        yield assumption("encoder-decoder", text)
    if config.get_text_config() is not config and not config.is_encoder_decoder:
        text = "Run on text alone: the other towers are counted as weights, and get no input"
        yield assumption("text-only", text)
    if config.model_type.startswith("llama4"):
        text = "transformers runs every expert of this model on every token, and FLOPs count them all"
        yield assumption("dense-experts", text)
    attends = any("attention" in type(part).__name__.lower() for part in module.modules())
    if (
        attends
        and workload.attention != "eager"
        and compat.attention_implementation(config.get_text_config()) == "eager"
    ):
        text = "transformers runs this model with eager attention"
        yield assumption("eager-attention", text)
