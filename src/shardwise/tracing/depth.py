"""Traces a long stack of equal blocks as two short ones, where tracing it whole would take minutes.

That is so of models that loop over positions in Python, such as Mamba.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.modeling.blocks import find_blocks
from shardwise.spec.errors import InputError
from shardwise.spec.model import Model
from shardwise.spec.notes import assumption
from shardwise.tracing.dispatch.tracer import Tracer
from shardwise.tracing.summary import TraceRun, TraceSummary, summary_of

FORWARD_BUDGET = 100_000  # operators in one forward pass: about 3 s
_DEPTHS = (2, 3)  # the first block and the last are special, so 3 is the least that has an ordinary one
_DEPTH_KEY = "num_hidden_layers"

Observer = Callable[[Tracer, torch.nn.Module], None]


class _TooLongError(Exception):
    pass


def trace_at_depth(
    model: Model, run: Callable[[Model, Observer], TraceRun], *, may_shorten: bool = True
) -> TraceSummary:
    """Trace a model whole, or at two small depths and extrapolate if that would take too long.

    `run` traces a model, and calls its second argument once that is built.
    """
    try:
        return summary_of((1, run(model, _stop_if_long if may_shorten and _DEPTH_KEY in model.config else _ignore)))
    except _TooLongError:
        pass
    depth, (short, long) = model.config[_DEPTH_KEY], _DEPTHS
    summary = summary_of(
        (long - depth, run(_shortened(model, short), _ignore)), (depth - short, run(_shortened(model, long), _ignore))
    )
    note = assumption("extrapolated", f"Traced with {short} and {long} blocks, and extrapolated to {depth}")
    return summary.replace(notes=(*summary.notes, note))


def _ignore(tracer: Tracer, module: torch.nn.Module) -> None:
    pass


def _stop_if_long(tracer: Tracer, module: Any) -> None:
    try:
        blocks = [module.get_submodule(name) for name in find_blocks(module)]
    except InputError:
        return
    builds = {(type(block), *(weight.shape for weight in block.parameters())) for block in blocks}
    kinds = set(getattr(module.config, "layer_types", None) or ())
    if len(builds) > 1 or len(kinds) > 1 or not sum(_DEPTHS) < len(blocks) == getattr(module.config, _DEPTH_KEY, 0):
        return
    started = 0

    def begin(*_: object) -> None:
        nonlocal started
        started = tracer.operators

    def end(*_: object) -> None:
        if (tracer.operators - started) * len(blocks) > FORWARD_BUDGET:
            raise _TooLongError

    blocks[0].register_forward_pre_hook(begin)
    blocks[0].register_forward_hook(end)


def _shortened(model: Model, depth: int) -> Model:
    whole = model.config[_DEPTH_KEY]
    per_block = {key: value[:depth] for key, value in model.config.items() if _has_length(value, whole)}
    return model.replace(config={**model.config, **per_block, _DEPTH_KEY: depth}, shape=None)


def _has_length(value: object, length: int) -> bool:
    return isinstance(value, list) and len(value) == length
