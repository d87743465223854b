"""Turns the records of one trace, or of two at different depths, into the figures of an answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardwise.cost.segments import Kernel, Piece
from shardwise.spec.notes import Note
from shardwise.spec.prediction import PARTS, Part
from shardwise.spec.record import Record
from shardwise.tracing.dispatch.allocations import Allocation
from shardwise.tracing.dispatch.tracer import Tracer

UNCOUNTED = ""  # the phase of set-up, and of passes that only prepare the one that matters
LEAD_IN = "lead-in"  # the early chunks of a prompt, traced as one: their work counts, and their memory does not


@dataclass
class TraceRun:
    """A trace run holds what one traced run recorded."""

    tracer: Tracer
    logit_widths: tuple[int, ...] = ()
    state: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # any that grow in step with the depth
    pieces: tuple[Piece, ...] = ()
    notes: tuple[Note, ...] = ()


class TraceSummary(Record, frozen=True, kw_only=True):
    parts: dict[str, int]  # at the peak
    peak_phase: str
    phases: dict[str, int]
    state: dict[str, int]
    counts: dict[str, int]
    flops: dict[str, int]  # by phase, without recomputation
    kernels: dict[str, Counter[Kernel]]  # by phase
    pieces: tuple[Piece, ...]
    notes: tuple[Note, ...]

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())


def summary_of(*terms: tuple[int, TraceRun]) -> TraceSummary:
    """Summarize a weighted sum of runs: one with weight 1, or two that extrapolate linearly to another depth.

    The peak is the highest of many lines in the depth, and which line that is changes with it. So each place that
    allocates is extrapolated by itself, and the highest is taken afterwards.
    """
    logs = [(weight, run.tracer.allocations) for weight, run in terms]
    heights = {
        key: sum(weight * allocations.highs[key].live_bytes for weight, allocations in logs)
        for key in logs[-1][1].highs
        if key[0] not in (UNCOUNTED, LEAD_IN) and all(key in allocations.highs for _, allocations in logs)
    }
    top = max(heights, key=heights.__getitem__)
    phases: dict[str, int] = {}
    for (phase, _), height in heights.items():
        phases[phase] = max(height, phases.get(phase, 0))
    flops: Counter[str] = Counter()
    kernels: dict[str, Counter[Kernel]] = {}
    for weight, run in terms:
        for (phase, op_cost, recomputed), count in run.tracer.calls.items():
            flops[phase] += 0 if recomputed else weight * count * op_cost.model_flops
            kernels.setdefault(phase, Counter())[op_cost.kernel] += weight * count
    last = terms[-1][1]
    return TraceSummary(
        parts=_weighted([(weight, _parts(run, run.tracer.allocations.highs[top].time)) for weight, run in terms]),
        peak_phase=top[0],
        phases=phases,
        state=_weighted([(weight, run.state) for weight, run in terms]),
        counts=_weighted([(weight, run.counts) for weight, run in terms]),
        flops=dict(flops),
        kernels={phase: +counted for phase, counted in kernels.items()},
        pieces=last.pieces,
        notes=last.notes,
    )


def _weighted(terms: Sequence[tuple[int, dict[str, int]]]) -> dict[str, int]:
    return {name: sum(weight * amounts[name] for weight, amounts in terms) for name in terms[0][1]}


def _parts(run: TraceRun, time: int) -> dict[str, int]:
    parts: dict[str, int] = dict.fromkeys(PARTS, 0)
    for entry in run.tracer.allocations.alive_at(time):
        parts[_part_of(entry, run)] += entry.size_bytes
    return parts


def _part_of(entry: Allocation, run: TraceRun) -> Part:
    if entry.part:
        return entry.part
    if entry.phase == "optimizer":
        return "temporaries"
    if entry.width in run.logit_widths:
        return "logits"
    return "temporaries" if entry.phase == "backward" and not entry.recomputed else "activations"
