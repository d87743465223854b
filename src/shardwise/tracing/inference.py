"""Traces a forward pass or a generation."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardwise.cost.segments import Piece
from shardwise.measuring import random_model
from shardwise.meter.tensors import held_tensors
from shardwise.modeling.blocks import weight_pieces
from shardwise.modeling.kernels import choose_kernels
from shardwise.spec.architecture import Target
from shardwise.spec.model import Model
from shardwise.spec.workload import Workload
from shardwise.tracing.counts import count_parameters
from shardwise.tracing.depth import Observer, trace_at_depth
from shardwise.tracing.dispatch.allocations import Allocation, AllocationLog
from shardwise.tracing.dispatch.flash import traceable
from shardwise.tracing.dispatch.tracer import Tracer, tracing
from shardwise.tracing.summary import LEAD_IN, UNCOUNTED, TraceRun, TraceSummary

_EARLY_TOKENS = 3  # by the third, no cache is still a view of the prompt's keys
_LATE_CHUNKS = 3  # a chunk holds more than those before it, but the last may be short


class InferenceCase(NamedTuple):
    workload: Workload
    target: Target
    batch: int
    prefill_chunk: int


def trace_inference(model: Model, case: InferenceCase) -> TraceSummary:
    summary = trace_at_depth(model, lambda model, watch: _trace(model, case, watch))
    pieces = summary.pieces
    if pieces and (missing := summary.counts["blocks"] - sum(piece.role == "block" for piece in pieces)):
        pieces = _lengthened(pieces, missing)
    return summary.replace(pieces=pieces)


def _trace(model: Model, case: InferenceCase, watch: Observer) -> TraceRun:
    workload = case.workload
    with tracing(case.target) as tracer:
        module = random_model.skeleton(model, traceable(model, workload, case.target))
        run = count_parameters(tracer, module, workload)
        random_model.fill(module, workload, torch.device("cpu"))
        choose_kernels(module, workload, case.target, emulated_batch=case.batch)
        pieces = weight_pieces(module) if run.counts["blocks"] else ()
        weight_bytes = tracer.allocations.label(held_tensors(module), "weights")
        run.state = {"weights": weight_bytes, "gradients": 0, "optimizer": 0}
        watch(tracer, module)
        turns = _watch_turns(tracer.allocations, module, pieces)
        tracer.restart()
        with _cache_labelled(tracer.allocations, module) as cache:
            if workload.task == "generate":
                run.counts["decodes"] = _generate(tracer, module, case)
            else:
                tracer.mark("forward")
                random_model.run_forward(module, random_model.random_tokens(module, case.batch, workload.seq), workload)
    run.counts["cache_bytes"] = sum(entry.size_bytes for entry in cache)
    run.pieces = _filled(pieces, tracer.allocations, turns, cache)
    return run


def _generate(tracer: Tracer, module: Any, case: InferenceCase) -> int:
    """Trace the prefill, the first decode steps and the last, and return how many decode steps were counted.

    Memory only grows between them. One more step, uncounted, leaves the KV cache at its full length.
    """
    workload = case.workload
    crossed = module.config.is_encoder_decoder
    chunks = random_model.prefill_chunks(workload.seq, 0 if crossed else case.prefill_chunk)
    reading = ["prefill"] * len(chunks)
    if len(chunks) > _LATE_CHUNKS + 1:
        chunks = [sum(chunks[:-_LATE_CHUNKS]), *chunks[-_LATE_CHUNKS:]]
        reading = [LEAD_IN, *reading[:_LATE_CHUNKS]]

    def run(length: int, chunks: list[int], phases: list[str], **options: Any) -> None:
        tracer.mark(phases[0])
        steps = workload.replace(new_tokens=len(phases) - len(chunks) + 1)
        with random_model.passes_marked(module, phases, tracer.mark):
            random_model.run_generation(
                module, random_model.random_tokens(module, case.batch, length), steps, chunks, **options
            )
        tracer.mark(UNCOUNTED)

    early = ["decode"] * (min(workload.new_tokens, _EARLY_TOKENS) - 1)
    if workload.new_tokens <= _EARLY_TOKENS:
        run(workload.seq, chunks, [*reading, *early, UNCOUNTED])
        return len(early)
    run(workload.seq, chunks, [*reading, *early])
    # As many late steps as early ones, so that their mean is that of all steps.
    late, written = [UNCOUNTED, UNCOUNTED, *early, UNCOUNTED], workload.new_tokens - _EARLY_TOKENS - 1
    if crossed:
        start = module.generation_config.decoder_start_token_id or 0
        run(workload.seq, chunks, late, decoder_input_ids=torch.full((case.batch, written + 1), start))
    else:
        run(workload.seq + written, [workload.seq + written], late)
    return 2 * len(early)


@contextlib.contextmanager
def _cache_labelled(allocations: AllocationLog, module: torch.nn.Module) -> Iterator[list[Allocation]]:
    """Label the KV cache after each pass, and yield a list that holds the allocations of the latest."""
    latest: list[Allocation] = []

    def label(_: object, inputs: object, output: Any) -> None:
        values = output.values() if isinstance(output, dict) else ()
        tensors = list(held_tensors(*(value for value in values if not isinstance(value, torch.Tensor))))
        allocations.label(tensors, "cache")
        entries = {allocations.entry_of(tensor.untyped_storage()) for tensor in tensors}
        latest[:] = [entry for entry in entries if entry and entry.part == "cache"]

    with module.register_forward_hook(label):
        yield latest


Turns = list[tuple[int, int]]  # from this time on, the piece of this index runs


def _watch_turns(allocations: AllocationLog, module: torch.nn.Module, pieces: tuple[Piece, ...]) -> Turns:
    turns = [(0, 0)]
    blocks = [(index, piece.modules[0]) for index, piece in enumerate(pieces) if piece.role == "block"]
    for index, name in [(0, ""), *blocks]:
        module.get_submodule(name).register_forward_pre_hook(
            lambda *_, i=index: turns.append((len(allocations.entries), i))
        )
    if blocks:
        last = module.get_submodule(blocks[-1][1])
        last.register_forward_hook(lambda *_: turns.append((len(allocations.entries), len(pieces) - 1)))
    return turns


def _filled(
    pieces: tuple[Piece, ...], allocations: AllocationLog, turns: Turns, cache: list[Allocation]
) -> tuple[Piece, ...]:
    """Fill in each piece's KV cache, and the most memory that is alive while it runs."""
    if not pieces:
        return ()
    times = [time for time, _ in turns]

    def owner(entry: Allocation) -> int:
        return turns[bisect_right(times, entry.born) - 1][1]

    cached = [0] * len(pieces)
    for entry in cache:
        cached[owner(entry)] += entry.size_bytes
    working = list(cached)  # a cache grows by being copied
    live, freed = 0, [0] * (len(allocations.entries) + 1)
    for entry in allocations.entries:
        live -= freed[entry.born]
        if entry.part not in ("weights", "cache"):
            live += entry.size_bytes
            freed[min(entry.died, len(allocations.entries))] += entry.size_bytes
        if entry.phase not in (UNCOUNTED, LEAD_IN):
            index = owner(entry)
            working[index] = max(working[index], live)
    return tuple(
        piece.replace(cache_bytes=kept, working_bytes=used)
        for piece, kept, used in zip(pieces, cached, working, strict=True)
    )


def _lengthened(pieces: tuple[Piece, ...], missing: int) -> tuple[Piece, ...]:
    """Extend the pieces of a shortened model to its full depth by repeating its last block."""
    end = max(index for index, piece in enumerate(pieces) if piece.role == "block")
    stack, _, number = pieces[end].modules[0].rpartition(".")
    more = (pieces[end].replace(modules=(f"{stack}.{int(number) + step}",)) for step in range(1, missing + 1))
    return (*pieces[: end + 1], *more, *pieces[end + 1 :])
