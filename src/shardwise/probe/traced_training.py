"""Traces the training engine: the same set-up and step that `train` runs, as one rank of a fake process group."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from shardwise.cost.optimizers import implementation
from shardwise.parallel.batches import Batch
from shardwise.parallel.build import Setup, build_engine
from shardwise.probe import internals
from shardwise.probe.census import census
from shardwise.probe.depth import Watch, trace_at_depth
from shardwise.probe.figures import UNCOUNTED, Books, Figures
from shardwise.probe.flash import traceable
from shardwise.probe.passes import random_tokens, skeleton
from shardwise.probe.tracer import tracing
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.prediction import Part
from shardwise.spec.workload import Workload

_WARM_UP_TOKENS = 64  # for each tensor-parallel rank; the first step only has to make the optimizer's state
_STATE: tuple[Part, ...] = ("weights", "gradients", "optimizer")


class Step(NamedTuple):
    workload: Workload
    layout: Layout
    kind: DeviceKind
    stage: int = 0  # the pipeline rank


def traced_micro_batches(layout: Layout) -> int:
    """Enough to reach the schedule's steady state, past which more add time and no memory."""
    if layout.pp == 1:
        return min(layout.grad_accum, 2)
    if layout.schedule == "gpipe":
        return layout.grad_accum
    if layout.schedule == "1f1b":
        return min(layout.grad_accum, layout.pp + 2)
    return min(layout.grad_accum, 3 * layout.pp + layout.grad_accum % layout.pp)


def trace_step(model: Model, step: Step) -> Figures:
    uniform = step.layout.pp == step.layout.tp == 1 and not isinstance(step.layout.recompute, int)
    return trace_at_depth(model, lambda model, watch: _trace(model, step, watch), may_shorten=uniform)


def _trace(model: Model, step: Step, watch: Watch) -> Books:
    workload, layout = step.workload, step.layout.replace(grad_accum=traced_micro_batches(step.layout))
    # The engine takes these two from the device that it runs on, which here is always the CPU.
    workload = workload.replace(optimizer_impl=implementation(workload, step.kind))
    chunks = mock.patch.dict(LOSS_CHUNK_ROWS, cpu=LOSS_CHUNK_ROWS[step.kind])
    with tracing(step.kind) as tracer, chunks, _as_rank(layout, step.stage):
        books = census(tracer, skeleton(model, traceable(workload)), workload)
        books.logit_widths += tuple(-(-width // layout.tp) for width in books.logit_widths)
        setup = Setup(model=model, workload=traceable(workload), layout=layout, weights="blank")
        engine = build_engine(setup, torch.device("cpu"))
        tracer.ledger.label(engine.model.buffers(), "weights")
        books.counts["trained"] = sum(weight.numel() for weight in engine.model.parameters() if weight.requires_grad)
        watch(tracer, engine.model)

        def batch(rows: int, length: int) -> Batch:
            with internals.untraced() if step.kind == "gpu" else contextlib.nullcontext():  # it lies in the host's RAM
                return Batch(input_ids=random_tokens(engine.model, rows, length))

        def begin(phase: str) -> None:
            tracer.mark(phase)
            if phase == "optimizer":
                held = engine.held_tensors()
                books.state = {part: tracer.ledger.label(held[part], part) for part in _STATE}

        engine.step(batch(layout.dp * layout.batch, min(workload.seq, _WARM_UP_TOKENS * layout.tp)))
        tokens = batch(layout.global_batch, workload.seq)
        tracer.restart()
        engine.on_phase = begin
        engine.step(tokens)
        tracer.mark(UNCOUNTED)
    return books


@contextlib.contextmanager
def _as_rank(layout: Layout, stage: int) -> Iterator[None]:
    """As the first rank of a stage, which holds the largest share of whatever does not divide evenly."""
    if layout.ranks == 1:
        yield
        return
    if dist.is_initialized():
        raise InputError(
            "a split cannot be traced inside a running process group", "make the plan first, and pass it with --plan"
        )
    with internals.fake_group(stage * layout.dp * layout.tp, layout.ranks):
        yield
