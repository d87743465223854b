"""Traces the training engine: the same set-up and step that `train` runs, as one rank of a fake process group."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from shardwise.cost.memory.model_state import pinned_bytes
from shardwise.engine.build import EngineConfig, build_engine
from shardwise.engine.micro_batches import Batch
from shardwise.measuring.random_model import random_tokens, skeleton
from shardwise.meter.tensors import local_tensors
from shardwise.modeling.kernels import choose_kernels
from shardwise.modeling.structure import ModelStructure
from shardwise.parallel import expert_parallel
from shardwise.parallel.activation_offload import offload_activations
from shardwise.parallel.mesh import Axis
from shardwise.spec.architecture import Target
from shardwise.spec.engine import LOSS_CHUNK_ROWS, MLP_TILE_ROWS
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.lora_targets import names_a_block
from shardwise.spec.model import Model
from shardwise.spec.optimizers import implementation
from shardwise.spec.prediction import Part
from shardwise.spec.workload import Workload
from shardwise.tracing.counts import count_parameters
from shardwise.tracing.depth import Observer, trace_at_depth
from shardwise.tracing.dispatch import torch_private
from shardwise.tracing.dispatch.flash import traceable
from shardwise.tracing.dispatch.hollow import Form, hollow_storage
from shardwise.tracing.dispatch.tracer import tracing
from shardwise.tracing.summary import UNCOUNTED, TraceRun, TraceSummary

_WARM_UP_TOKENS = 64  # for each rank of a stage's replica; the first step only has to make the optimizer's state
_STATE: tuple[Part, ...] = ("weights", "gradients", "optimizer")


class TrainingCase(NamedTuple):
    workload: Workload
    layout: Layout
    target: Target
    stage: int = 0  # the pipeline rank

    @property
    def kind(self) -> DeviceKind:
        return "cpu" if self.target == "cpu" else "gpu"


def traced_micro_batches(layout: Layout) -> int:
    """Return how many micro-batches reach the schedule's steady state, past which more add time and no memory."""
    if layout.pp == 1:
        return min(layout.grad_accum, 2)
    if layout.schedule == "gpipe":
        return layout.grad_accum
    if layout.schedule == "1f1b":
        return min(layout.grad_accum, layout.pp + 2)
    return min(layout.grad_accum, 3 * layout.pp + layout.grad_accum % layout.pp)


def trace_step(model: Model, step: TrainingCase) -> TraceSummary:
    uniform = step.layout.pp == step.layout.tp == 1 and not isinstance(step.layout.recompute, int)
    if step.workload.lora and names_a_block(step.workload.lora.targets):
        uniform = False
    return trace_at_depth(model, lambda model, watch: _trace(model, step, watch), may_shorten=uniform)


def _trace(model: Model, step: TrainingCase, watch: Observer) -> TraceRun:
    workload, layout = step.workload, step.layout.replace(grad_accum=traced_micro_batches(step.layout))
    # The engine takes these two from the device that it runs on, which here is always the CPU.
    in_ram = layout.offloads_state and step.kind == "gpu"
    stepper = "cpu" if in_ram else step.kind
    workload = workload.replace(optimizer_impl=implementation(workload.optimizer, workload.optimizer_impl, stepper))
    workload = traceable(model, workload, step.target)
    chunks = mock.patch.dict(LOSS_CHUNK_ROWS, cpu=LOSS_CHUNK_ROWS[step.kind])
    tiles = mock.patch.dict(MLP_TILE_ROWS, cpu=MLP_TILE_ROWS[step.kind])
    routing = mock.patch.object(expert_parallel, "agree_on_traffic", _even_traffic)
    uploads = torch_private.fsdp_uploading() if in_ram else contextlib.nullcontext()
    with tracing(step.target) as tracer, chunks, tiles, routing, uploads, _as_rank(layout, step.stage):
        run = count_parameters(tracer, skeleton(model, workload), workload)
        run.logit_widths += tuple(-(-width // layout.tp) for width in run.logit_widths)
        setup = EngineConfig(model=model, workload=workload, layout=layout, weights="blank")
        engine = build_engine(setup, torch.device("cpu"))
        choose_kernels(engine.model, workload, step.target)
        parked: list[int] = []  # the pinned bytes of each block's input

        def park(like: torch.Tensor) -> torch.Tensor:
            parked.append(pinned_bytes(like.nbytes))
            return _in_host_ram(like)

        if "activations" in layout.offload and step.kind == "gpu":
            offload_activations(ModelStructure(engine.model, None), layout, park)
        if in_ram:
            tracer.allocations.disown(engine.model.parameters())
            for weight in engine.model.parameters():
                if weight.requires_grad and not weight.is_meta:  # FSDP2 calls it with each gradient that it has reduced
                    weight.register_post_accumulate_grad_hook(lambda w: torch_private.move_shard(w.grad, _in_host_ram))
        tracer.allocations.label(engine.model.buffers(), "weights")
        run.counts["trained"] = sum(weight.numel() for weight in engine.model.parameters() if weight.requires_grad)
        watch(tracer, engine.model)

        def batch(rows: int, length: int) -> Batch:
            # A GPU's batch lies in the host's RAM.
            with torch_private.untraced() if step.kind == "gpu" else contextlib.nullcontext():
                return Batch(input_ids=random_tokens(engine.model, rows, length))

        def begin(phase: str) -> None:
            tracer.mark(phase)
            if phase == "optimizer":
                held = engine.held_tensors()
                run.state = {part: tracer.allocations.label(held[part], part) for part in _STATE}
                if in_ram:
                    tracer.mark(UNCOUNTED)

        engine.step(batch(layout.dp * layout.batch, min(workload.seq, _WARM_UP_TOKENS * layout.tp * layout.cp)))
        run.counts["host_state_bytes"] = 0
        if in_ram:
            moments = engine.held_tensors()["optimizer"]
            tracer.allocations.disown(moments)
            run.counts["host_state_bytes"] = _host_state_bytes(engine.model.parameters(), moments)
        parked.clear()
        tokens = batch(layout.global_batch, workload.seq)
        tracer.restart()
        engine.on_phase = begin
        engine.step(tokens)
        tracer.mark(UNCOUNTED)
    run.counts["host_input_bytes"] = sum(parked) // layout.grad_accum
    return run


def _host_state_bytes(weights: Iterable[torch.Tensor], moments: Iterable[torch.Tensor]) -> int:
    """Count the RAM of a rank's offloaded state. FSDP2 pins each shard of a weight, and of its gradient."""
    pinned = sum(
        pinned_bytes(shard.nbytes) * (2 if weight.requires_grad else 1)
        for weight in weights
        for shard in local_tensors(weight)
    )
    return pinned + sum(shard.nbytes for moment in moments for shard in local_tensors(moment))


def _even_traffic(picks: torch.Tensor, own_experts: int, axis: Axis) -> expert_parallel.TokenTraffic:
    """Stand in for the exchange of counts, which hollow tensors do not have: a rank gets as many rows as it sends."""
    sizes = [len(range(peer, len(picks), axis.size)) for peer in range(axis.size)]
    return expert_parallel.TokenTraffic(sizes, sizes, torch.arange(len(picks)) % own_experts)


def _in_host_ram(like: torch.Tensor) -> torch.Tensor:
    with torch_private.untraced():
        form = Form.of(torch.empty(like.shape, dtype=like.dtype, device="meta"))
        return form.over(hollow_storage(form.storage_bytes))


@contextlib.contextmanager
def _as_rank(layout: Layout, stage: int) -> Iterator[None]:
    """Act as the first rank of a stage, which holds the largest shard of whatever does not divide evenly."""
    if layout.ranks == 1:
        yield
        return
    if dist.is_initialized():
        raise InputError(
            "a split cannot be traced inside a running process group", "make the plan first, and pass it with --plan"
        )
    with torch_private.fake_group(stage * layout.stride("pp"), layout.ranks):
        yield
