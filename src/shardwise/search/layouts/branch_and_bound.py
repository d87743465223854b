"""Finds the fastest training layout that fits, by best-first branch and bound on an optimistic step time.

Candidates wait in a queue under a lower bound on their time. The one at the front is refined: first to its real time,
then to its memory, with recomputation and a chunked loss added only as far as it needs them. Each refinement can only
raise the bound, so the first candidate to come out finished is the best, and most are never refined.
"""

import functools
import heapq
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from shardwise.cost.timing.overlap import DATA_PARALLEL, PIPELINE_BUBBLE
from shardwise.search.advice.largest import largest
from shardwise.search.layouts.bounds import LowerBounds
from shardwise.search.layouts.candidates import HYBRID_SHARDS, VIRTUAL_STAGES, Candidates
from shardwise.search.layouts.evaluate import LayoutEvaluator, Usage
from shardwise.search.request import Request
from shardwise.spec.layout import Layout, Loss, Recompute, Shard

# Recomputing just enough blocks would fill the device to its last byte. Where the device has no margin of
# its own, this share stays free for the model's error.
PARTIAL_HEADROOM = 0.03
# In a pipeline each count of blocks means a new cut into stages, so only the most promising pipelines try it.
PARTIAL_PIPELINES = 6
EVALUATIONS_PER_RUNNER_UP = 4  # at a layout's memory, once the best is known
# Where memory is very tight the bounds say little. The search then stops after so many evaluations.
MOST_EVALUATIONS = {"full": 150, "quick": 6}
MOST_QUIETER_EVALUATIONS = 60
_MOVED_BY_TRAFFIC = (DATA_PARALLEL, PIPELINE_BUBBLE)  # a stage that waits for its gathers lengthens the bubble too
QUICK_STAGES = 16
LONG_SEQ = 2**15  # from here on, context parallelism usually wins
LEAN_FAMILIES = 4  # the ways of dividing the weights that are tried for whether anything fits at all
# A CPU's RAM is shared with all else on the machine, and its times are rough: so near the fastest, the leanest wins.
CPU_TIE = 0.02
CPU_LEAST_SAVING = 0.1

Effort = Literal["full", "quick"]  # a quick search also leaves out the refinements that gain a few percent


class Trial(NamedTuple):
    layout: Layout
    usage: Usage
    seconds: float  # for each sequence, so that layouts compare even where their global batch follows dp

    @property
    def peak_bytes(self) -> int:
        return self.usage.peak_bytes

    @property
    def fits(self) -> bool:
        return self.usage.spare_bytes >= 0


class LayoutSearch:
    def __init__(self, request: Request, effort: Effort = "full", *, safe: bool = True) -> None:
        self.effort = effort
        self.candidates = Candidates(request)
        self.evaluator = LayoutEvaluator(request.shape, request.workload, request.cluster, safe=safe)
        self.base_layouts = self.candidates.base_layouts()
        if effort == "quick":
            plain = [f for f in self.base_layouts if f.virtual_stages == 1 and f.sequence_parallel == (f.tp > 1)]
            plain = [candidate for candidate in plain if candidate.pp <= QUICK_STAGES]
            self.base_layouts = plain or self.base_layouts
        self.bounds = LowerBounds(self.evaluator, max(candidate.batch for candidate in self.base_layouts))
        if self.candidates.chooses_loss:
            self.base_layouts = self._with_faster_loss(self.base_layouts)
        self._tie = CPU_TIE if request.cluster.compute_kind == "cpu" else 0.0
        self._trials: dict[Layout, Trial] = {}
        self._partial_pipelines = PARTIAL_PIPELINES if effort == "full" else 0
        self._savings: dict[tuple[bool, bool, bool, Loss], tuple[list[Loss], list[Recompute]]] = {}

    def spare_bytes(self) -> int:
        """Return the memory left by the first layout found to fit. If none does, it is below zero, and rough."""
        room, leanest = self.evaluator.room_bytes, self._leanest()
        spares = []
        for candidate in leanest:
            if self.bounds.state_bytes(candidate) <= room:
                spares.append(self.evaluator.fitted(self._lean(candidate))[1].spare_bytes)
                if spares[-1] >= 0:
                    break
        return max(spares, default=room - self.bounds.state_bytes(leanest[0]))

    def run(self, runners_up: int = 0) -> list[Trial]:
        """Return all that was tried: the pick, what else fits, fastest first, and then the rest, closest first."""
        fitting: list[Trial] = []
        for group in self._groups():  # each has its own evaluations, so that more axes cannot crowd out the best
            to_beat = min((trial.seconds for trial in fitting), default=math.inf)
            self._partial_pipelines = PARTIAL_PIPELINES if self.effort == "full" else 0
            wanted = 0 if fitting else runners_up
            fitting += self._branch_and_bound(group, wanted, MOST_EVALUATIONS[self.effort], to_beat)
        if not fitting:
            for candidate in self._leanest():
                if (lean := self.trial(self._lean(candidate))).fits:
                    *_, last = self._refinements(candidate)
                    fitting.append(last if isinstance(last, Trial) else lean)
        too_large = [trial for trial in self._trials.values() if not trial.fits]
        if fitting and self.effort == "full":
            fitting += self._faster_quieter(min(trial.seconds for trial in fitting))
        trials = sorted({*fitting, *too_large}, key=_rank)
        pick = self._lean_tie(trials)
        return [pick, *(trial for trial in trials if trial is not pick)]

    def _groups(self) -> list[list[tuple[float, Layout]]]:
        """Group the candidates by whether they divide sequences and experts. The likeliest winners come first."""
        is_long = self.evaluator.workload.seq >= LONG_SEQ
        groups: dict[tuple[bool, bool], list[tuple[float, Layout]]] = {}
        for base in self.base_layouts:
            groups.setdefault((base.ep == 1, (base.cp > 1) != is_long), []).append((0.0, base))
        return [groups[key] for key in sorted(groups)]

    def _branch_and_bound(
        self, candidates: list[tuple[float, Layout]], runners_up: int, evaluations: int, to_beat: float = math.inf
    ) -> list[Trial]:
        """Return the trials that fit and are faster than `to_beat`: the best, and at least its runners-up.

        Each candidate comes with a lower bound on its time.
        """
        refinements = [self._refinements(candidate) for _, candidate in candidates]
        queue = [(bound, True, _simplicity(candidate), index) for index, (bound, candidate) in enumerate(candidates)]
        heapq.heapify(queue)
        settled: list[Trial] = []
        found, most_trials, tied_seconds = 0, len(self._trials) + evaluations, 0.0
        while queue and len(self._trials) <= most_trials and (found <= runners_up or queue[0][0] < tied_seconds):
            seconds, is_open, simplicity, index = heapq.heappop(queue)
            if not is_open:
                found += 1
                tied_seconds = tied_seconds or seconds * (1 + self._tie)
                if not self._tie:
                    most_trials = min(most_trials, len(self._trials) + runners_up * EVALUATIONS_PER_RUNNER_UP)
                continue
            refined = next(refinements[index], math.inf)
            if isinstance(refined, Trial) and refined.seconds < to_beat:
                settled.append(refined)
                heapq.heappush(queue, (refined.seconds, False, simplicity, index))
            elif not isinstance(refined, Trial) and refined < to_beat:
                heapq.heappush(queue, (max(refined, candidates[index][0]), True, simplicity, index))
        return settled

    def _faster_quieter(self, to_beat: float) -> list[Trial]:
        """Search the candidates' HSDP and deferred forms, with the best layout so far as the bound."""
        forms = []
        for base in self.base_layouts:
            quieter = self.candidates.quieter_forms(base) if base.shard in HYBRID_SHARDS else []
            if quieter and (bound := self._quieter_bound(base, to_beat)) < to_beat:
                forms += [(bound, form) for form in quieter]
        self._partial_pipelines = PARTIAL_PIPELINES
        return self._branch_and_bound(forms, 0, MOST_QUIETER_EVALUATIONS, to_beat)

    def _quieter_bound(self, base: Layout, to_beat: float) -> float:
        """Bound the time of a layout's quieter forms. They need more memory than it, and save at most its traffic."""
        if (bound := self.bounds.seconds(base)) >= to_beat:
            return math.inf
        if bound + (added := self.bounds.recompute_seconds(base, self._open_savings(base)[1])) >= to_beat:
            return math.inf
        parts = self.evaluator.step_parts(self.evaluator.balanced(base))
        unavoidable = sum(seconds for name, seconds in parts.items() if name not in _MOVED_BY_TRAFFIC)
        return unavoidable / base.global_batch + added

    def _lean_tie(self, trials: list[Trial]) -> Trial:
        """Pick the first trial, unless one that is nearly as fast needs much less memory."""
        first = trials[0]
        most_seconds, most_bytes = first.seconds * (1 + self._tie), first.peak_bytes * (1 - CPU_LEAST_SAVING)
        ties = (trial for trial in trials if trial.fits and trial.seconds < most_seconds)
        return min((tie for tie in ties if tie.peak_bytes <= most_bytes), key=lambda t: t.peak_bytes, default=first)

    def _with_faster_loss(self, base_layouts: list[Layout]) -> list[Layout]:
        """Use the chunked loss wherever it is faster. It works in place, so it may win where the plain one fits."""

        @functools.cache
        def chunked_wins(tp: int, batch: int) -> bool:
            plain = Layout(tp=tp, batch=batch)
            return self.evaluator.costs(plain.replace(loss="chunked"))[-1] < self.evaluator.costs(plain)[-1]

        chunked = (candidate.replace(loss="chunked") for candidate in base_layouts)
        return [
            other if chunked_wins(candidate.tp, candidate.batch) and self.candidates.allows(other) else candidate
            for candidate, other in zip(base_layouts, chunked, strict=True)
        ]

    def _refinements(self, candidate: Layout) -> Iterator[float | Trial]:
        """Yield ever higher lower bounds on a candidate's time, and at last its best trial that fits."""
        losses, recomputes = self._open_savings(candidate)
        yield (bound := self.bounds.seconds(candidate))
        yield bound + (added := self.bounds.recompute_seconds(candidate, recomputes))
        yield self._seconds(self.evaluator.balanced(candidate)) + added
        if not added and (plain := self.trial(candidate)).fits:
            yield plain
            return
        partial = len(recomputes) > 1 and (candidate.pp == 1 or self._partial_pipelines > 0)
        partial = partial and self.candidates.recomputes_counts(candidate)
        if added and not partial:
            yield self._seconds(self.evaluator.balanced(candidate.replace(recompute=recomputes[-1])))
        fitting: list[Trial] = []
        for loss in losses:
            *milder, leanest = (candidate.replace(loss=loss, recompute=what) for what in recomputes)
            if not added and (first := next((trial for trial in map(self.trial, milder) if trial.fits), None)):
                fitting.append(first)
                if first.layout.recompute == candidate.recompute:
                    break
            if (last := self.trial(leanest)).fits:
                fitting.append(self._fewest_recomputed(last) if partial else last)
        if fitting:
            if candidate.pp > 1:
                self._partial_pipelines -= 1
            yield min(fitting, key=_rank)

    def _open_savings(self, candidate: Layout) -> tuple[list[Loss], list[Recompute]]:
        key = (candidate.tp > 1, candidate.pp > 1, candidate.cp > 1, candidate.loss)
        if key not in self._savings:
            losses, (first, *more) = self.candidates.savings(candidate)
            useful = [what for what in more if what == "full" or self.bounds.saves_memory(candidate, what)]
            self._savings[key] = losses, [first, *useful]
        return self._savings[key]

    def _leanest(self) -> list[Layout]:
        """Return the candidates that are likeliest to fit: the leanest batch of each split with the least state."""
        base_layouts: dict[tuple[object, ...], Layout] = {}
        for candidate in sorted(self.base_layouts, key=lambda f: (f.batch, not f.sequence_parallel, f.virtual_stages)):
            base_layouts.setdefault((*candidate.mesh.values(), candidate.ep, candidate.shard), candidate)
        # Among those with much the same state, tensor and context parallelism lead: they divide activations too.
        order = sorted(
            base_layouts.values(),
            key=lambda f: (round(math.log2(self.bounds.state_bytes(f) + 1), 1), f.pp, f.dp, -f.tp, -f.ep),
        )
        undivided = [candidate for candidate in order if candidate.cp == candidate.ep == 1]
        smallest = list(dict.fromkeys(order[:LEAN_FAMILIES] + undivided[:LEAN_FAMILIES]))
        # One large micro-batch can be leaner than several small ones, as no gradients wait beside its activations.
        whole = [f.replace(batch=f.batch * f.grad_accum, grad_accum=1) for f in smallest if f.pp == 1 < f.grad_accum]
        # Autocast keeps a 16-bit copy of a stage's weights through its pass, so smaller stages can be leaner too.
        woven = [
            f.replace(schedule="interleaved", virtual_stages=VIRTUAL_STAGES[1])
            for f in smallest
            if f.pp > 1 and self.evaluator.workload.autocast
        ]
        return smallest + [candidate for candidate in whole + woven if candidate in self.base_layouts]

    def _lean(self, candidate: Layout) -> Layout:
        losses, recomputes = self._open_savings(candidate)
        return candidate.replace(loss=losses[-1], recompute=recomputes[-1])

    def _fewest_recomputed(self, whole: Trial) -> Trial:
        layout, blocks = whole.layout, len(self.evaluator.shape.blocks)
        has_margin = self.evaluator.cluster.smallest.allowance is not None
        headroom = 0 if has_margin else int(self.evaluator.room_bytes * PARTIAL_HEADROOM)

        def spare(kept: int) -> int:
            partial = self.evaluator.balanced(layout.replace(recompute=blocks - kept))
            return self.evaluator.usage(partial).spare_bytes - headroom

        kept = largest(spare, blocks // 2, blocks - 1) if whole.usage.spare_bytes > headroom else 0
        return min(whole, self.trial(layout.replace(recompute=blocks - kept)), key=_rank) if kept else whole

    def trial(self, candidate: Layout) -> Trial:
        if candidate not in self._trials:
            layout, usage = self.evaluator.fitted(candidate)
            self._trials[candidate] = Trial(layout, usage, self._seconds(layout))
        return self._trials[candidate]

    def _seconds(self, layout: Layout) -> float:
        return self.evaluator.seconds(layout) / layout.global_batch


def _simplicity(layout: Layout) -> tuple[int, ...]:
    """Return the sort key that settles ties in time: the fewer moving parts, the better."""
    shard = get_args(Shard).index(layout.shard)
    savings = (layout.recompute != "none", layout.loss != "plain")
    return (
        *savings,
        layout.pp,
        layout.cp,
        layout.tp,
        layout.ep,
        shard,
        layout.virtual_stages,
        layout.sequence_parallel,
        -layout.batch,
        layout.dp_replicate,
        layout.defer_reduce,
    )


def _rank(trial: Trial) -> tuple[bool, bool, float, float, tuple[int, ...]]:
    first, second = (trial.seconds, 0) if trial.fits else (-trial.usage.spare_bytes, trial.seconds)
    return not trial.fits, not trial.usage.fits, first, second, _simplicity(trial.layout)
