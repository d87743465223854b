"""Finds the fastest training layout that fits.

Layouts wait in a queue under a floor on their time. The one at the front is looked at more closely: first its real
time, then its memory, with recomputation and a chunked loss added only as far as it needs them. Each look can only
slow it down, so the first to come out finished is the best, and most are never looked at.
"""

import heapq
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, get_args

from shardwise.search.candidates import Candidates
from shardwise.search.fitting import Fitter
from shardwise.search.limits import largest
from shardwise.search.request import Request
from shardwise.spec.layout import Layout, Shard

RUNNERS_UP = 12  # layouts that fit, to find after the best
MOST_EXTRA_LOOKS = 40  # spent on finding them
# Recomputing just enough blocks would fill the device to its last byte. This share stays free, for the model's error.
PARTIAL_HEADROOM = 0.03
PARTIAL_PIPELINES = 3  # each count of blocks means a new cut into stages, so only the best few pipelines try it


class Trial(NamedTuple):
    layout: Layout
    peak_bytes: int
    fits: bool
    seconds: float  # for each sequence, so that layouts compare even where their global batch follows dp


class _Known(IntEnum):
    ALL = 0
    TIME = 1
    FLOOR = 2


class LayoutSearch:
    def __init__(self, request: Request) -> None:
        self.candidates = Candidates(request)
        self.fitter = Fitter(request.shape, request.workload, request.cluster)
        self.frames = self.candidates.frames()
        self._trials: dict[Layout, Trial] = {}
        self._partial_pipelines = PARTIAL_PIPELINES
        # Of the frames that divide the weights alike, the one that holds the fewest activations.
        self._leanest: dict[tuple[int, int, int, Shard], Layout] = {}
        for frame in sorted(self.frames, key=lambda f: (f.batch, not f.sequence_parallel, f.virtual_stages)):
            self._leanest.setdefault(_family(frame), frame)

    def spare_bytes(self) -> int:
        """What is left by the first layout found to fit, or by the one that comes closest."""
        best = None
        for frame in sorted(self._leanest.values(), key=_simplicity, reverse=True):
            trial = self._try(self._lean(frame))
            best = trial if best is None or trial.peak_bytes < best.peak_bytes else best
            if trial.fits:
                break
        assert best
        return self.fitter.room_bytes - best.peak_bytes

    def run(self) -> list[Trial]:
        """Everything tried: what fits, fastest first, and then the rest, closest first."""
        queue = [
            (self.fitter.least_seconds(frame) / frame.global_batch, _Known.FLOOR, _simplicity(frame), index)
            for index, frame in enumerate(self.frames)
        ]
        heapq.heapify(queue)
        settled: dict[int, Trial] = {}
        found: list[Trial] = []
        extra_looks = 0
        while queue and len(found) <= RUNNERS_UP and extra_looks < MOST_EXTRA_LOOKS:
            _, known, simplicity, index = heapq.heappop(queue)
            frame = self.frames[index]
            if known is _Known.ALL:
                found.append(settled[index])
            elif known is _Known.FLOOR:
                if not self._hopeless(frame):
                    seconds = self._seconds(self.fitter.balanced(frame))
                    heapq.heappush(queue, (seconds, _Known.TIME, simplicity, index))
            else:
                extra_looks += bool(found)
                if trial := min(self._fitting(frame), key=_rank, default=None):
                    settled[index] = trial
                    heapq.heappush(queue, (trial.seconds, _Known.ALL, simplicity, index))
        trials = {*settled.values(), *(trial for trial in self._trials.values() if not trial.fits)}
        return sorted(trials, key=_rank)

    def _hopeless(self, frame: Layout) -> bool:
        """Whether even the leanest frame of its family does not fit. Without accumulation it may yet need less."""
        leanest = self._leanest[_family(frame)]
        return frame.grad_accum > 1 and frame != leanest and not self._try(self._lean(leanest)).fits

    def _lean(self, frame: Layout) -> Layout:
        losses, recomputes = self.candidates.savings(frame)
        return frame.replace(loss=losses[-1], recompute=recomputes[-1])

    def _fitting(self, frame: Layout) -> Iterator[Trial]:
        """The ways to make a frame fit. None of them saves more than it has to."""
        losses, recomputes = self.candidates.savings(frame)
        for loss in losses:
            layouts = [frame.replace(loss=loss, recompute=what) for what in recomputes]
            if (first := self._try(layouts[0])).fits:
                yield first
                return
            if (last := self._try(layouts[-1])).fits:
                yield from (trial for trial in map(self._try, layouts[1:-1]) if trial.fits)
                yield self._fewest_recomputed(last)

    def _fewest_recomputed(self, whole: Trial) -> Trial:
        layout, blocks = whole.layout, len(self.fitter.shape.blocks)
        if layout.pp > 1:
            self._partial_pipelines -= 1
            if self._partial_pipelines < 0:
                return whole
        room = int(self.fitter.room_bytes * (1 - PARTIAL_HEADROOM))

        def spare(kept: int) -> int:
            return room - self.fitter.peak_bytes(self.fitter.balanced(layout.replace(recompute=blocks - kept)))

        kept = largest(spare, 1, blocks - 1)
        return min(whole, self._try(layout.replace(recompute=blocks - kept)), key=_rank) if kept else whole

    def _try(self, frame: Layout) -> Trial:
        if frame not in self._trials:
            layout, peak = self.fitter.fitted(frame)
            self._trials[frame] = Trial(layout, peak, peak <= self.fitter.room_bytes, self._seconds(layout))
        return self._trials[frame]

    def _seconds(self, layout: Layout) -> float:
        return self.fitter.seconds(layout) / layout.global_batch


def _family(frame: Layout) -> tuple[int, int, int, Shard]:
    return frame.dp, frame.tp, frame.pp, frame.shard


def _simplicity(layout: Layout) -> tuple[int, ...]:
    """Settles ties in time: the fewer moving parts, the better."""
    shard = get_args(Shard).index(layout.shard)
    savings = (layout.recompute != "none", layout.loss != "plain")
    return (*savings, layout.pp, layout.tp, shard, layout.virtual_stages, layout.sequence_parallel, -layout.batch)


def _rank(trial: Trial) -> tuple[bool, float, float, tuple[int, ...]]:
    first, second = (trial.seconds, 0) if trial.fits else (trial.peak_bytes, trial.seconds)
    return not trial.fits, first, second, _simplicity(trial.layout)
