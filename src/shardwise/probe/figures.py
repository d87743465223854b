"""From the books of one trace, or of two at different depths, to the figures of an answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardwise.cost.segments import Kernel, Piece
from shardwise.probe.ledger import Block
from shardwise.probe.tracer import Tracer
from shardwise.spec.prediction import PARTS, Part
from shardwise.spec.record import Record

UNCOUNTED = ""  # the phase of set-up, and of passes that only prepare the one that matters
LEAD_IN = "lead-in"  # the early chunks of a prompt, traced as one: their work counts, and their memory does not


@dataclass
class Books:
    """What one traced run left."""

    tracer: Tracer
    logit_widths: tuple[int, ...] = ()
    state: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # any that grow in step with the depth
    pieces: tuple[Piece, ...] = ()
    notes: tuple[str, ...] = ()


class Figures(Record, frozen=True, kw_only=True):
    parts: dict[str, int]  # at the peak
    peak_phase: str
    phases: dict[str, int]
    state: dict[str, int]
    counts: dict[str, int]
    flops: dict[str, int]  # by phase, without recomputation
    kernels: dict[str, Counter[Kernel]]  # by phase
    pieces: tuple[Piece, ...]
    notes: tuple[str, ...]

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())


def figures_of(*terms: tuple[int, Books]) -> Figures:
    """A weighted sum of runs: one with weight 1, or two that extrapolate to another depth.

    The peak is the highest of many lines in the depth, and which line that is changes with it. So each place that
    allocates is extrapolated by itself, and the highest is taken afterwards.
    """
    ledgers = [(weight, books.tracer.ledger) for weight, books in terms]
    heights = {
        key: sum(weight * ledger.highs[key].live_bytes for weight, ledger in ledgers)
        for key in ledgers[-1][1].highs
        if key[0] not in (UNCOUNTED, LEAD_IN) and all(key in ledger.highs for _, ledger in ledgers)
    }
    top = max(heights, key=heights.__getitem__)
    phases: dict[str, int] = {}
    for (phase, _), height in heights.items():
        phases[phase] = max(height, phases.get(phase, 0))
    flops: Counter[str] = Counter()
    kernels: dict[str, Counter[Kernel]] = {}
    for weight, books in terms:
        for (phase, effect, recomputed), count in books.tracer.calls.items():
            flops[phase] += 0 if recomputed else weight * count * effect.model_flops
            kernels.setdefault(phase, Counter())[effect.kernel] += weight * count
    last = terms[-1][1]
    return Figures(
        parts=_weighted([(weight, _parts(books, books.tracer.ledger.highs[top].time)) for weight, books in terms]),
        peak_phase=top[0],
        phases=phases,
        state=_weighted([(weight, books.state) for weight, books in terms]),
        counts=_weighted([(weight, books.counts) for weight, books in terms]),
        flops=dict(flops),
        kernels={phase: +counted for phase, counted in kernels.items()},
        pieces=last.pieces,
        notes=last.notes,
    )


def _weighted(terms: Sequence[tuple[int, dict[str, int]]]) -> dict[str, int]:
    return {name: sum(weight * amounts[name] for weight, amounts in terms) for name in terms[0][1]}


def _parts(books: Books, time: int) -> dict[str, int]:
    parts: dict[str, int] = dict.fromkeys(PARTS, 0)
    for block in books.tracer.ledger.alive_at(time):
        parts[_part_of(block, books)] += block.size_bytes
    return parts


def _part_of(block: Block, books: Books) -> Part:
    if block.part:
        return block.part
    if block.phase == "optimizer":
        return "temporaries"
    if block.width in books.logit_widths:
        return "logits"
    return "temporaries" if block.phase == "backward" and not block.recomputed else "activations"
