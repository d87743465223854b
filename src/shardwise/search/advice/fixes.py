"""Finds the smallest changes to a request that make it fit, and estimates each anew."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

from shardwise.cost.memory.offload import offloads
from shardwise.search.advice.changes import (
    Change,
    free_changes,
    larger_cap,
    larger_clusters,
    major_changes,
    smaller_batches,
)
from shardwise.search.defaults import resolve_layout
from shardwise.search.request import Request, Solver
from shardwise.search.validity.runnable import unsupported_layout
from shardwise.spec.errors import InputError
from shardwise.spec.options import as_flags
from shardwise.spec.prediction import Fix, Prediction

WORTHWHILE = 0.1  # the share of the peak that a change must save to be suggested for a run that fits already
MOST_CAP_ROUNDS = 12

Changes = tuple[Change, ...]


def find_fixes(request: Request, current: Prediction, solver: Solver, *, same_devices: bool = False) -> tuple[Fix, ...]:
    """Find the changes that make the request fit. Those that leave what is learnt or generated alone come first."""
    fixer = _Fixer(request, current, solver)
    found = (each for each in fixer.fitting() if not (same_devices and "on" in _merged(each)))
    fixes = {fix.flags: fix for changes in found if (fix := fixer.estimated(changes))}
    return tuple(sorted(fixes.values(), key=lambda fix: fix.changes_result))


def find_advice(request: Request, current: Prediction, solver: Solver) -> tuple[Fix, ...]:
    """Find the changes that would help: to fit at all, to do without offloading, or else to need less memory."""
    if not current.fits:
        return find_fixes(request, current, solver)
    if current.placement and offloads(current.placement.device_map, current.cluster):
        return find_fixes(request.replace(offload=False), current, solver)
    return () if solver.searches else _savings(request, current, solver)


def _savings(request: Request, current: Prediction, solver: Solver) -> tuple[Fix, ...]:
    """Find the single changes that free much memory and leave the result alone, for a run that fits already."""
    fixer, device = _Fixer(request, current, solver), current.tightest
    least = WORTHWHILE * device.peak_bytes
    changes = [change for change in fixer.free if change.part and device.parts.get(change.part, 0) > least]
    fixes = [fix for change in changes if fixer.fits((change,)) and (fix := fixer.estimated((change,)))]
    return tuple(sorted((f for f in fixes if f.peak_bytes <= current.peak_bytes - least), key=lambda f: f.peak_bytes))


class _Fixer:
    def __init__(self, request: Request, current: Prediction, solver: Solver) -> None:
        self.request = request
        self.current = current
        self.solver = solver
        given = request.settings.given()
        # What `plan` was free to choose, it has tried already.
        self.free = tuple(
            change
            for change in free_changes(request, current)
            if not solver.searches or next(iter(change.values)) in given
        )
        self._fits: dict[str, bool] = {}
        self._must_run = self._runs(request)

    def fitting(self) -> Iterator[Changes]:
        harmless = list(self._fewest_free())
        yield from harmless
        yield from self._more_memory()
        helpers = () if harmless else self.free
        clusters = larger_clusters(self.request, self.current, searches=self.solver.searches)
        for ladder in (clusters, *major_changes(self.request, self.current)):
            found = self._first_fitting(((step,) for step in ladder), helpers)
            if not (found or harmless) and len(ladder) == 1 and ladder[0].shrinks_weights:
                found = self._first_fitting(((ladder[0], step) for step in clusters), helpers)
            if found:
                yield found

    def _more_memory(self) -> Iterator[Changes]:
        """Yield the smallest memory cap that works. The reserve grows with the cap, so it takes a few rounds."""
        request, change = self.request, larger_cap(self.request, self.request.cluster.main.capacity_bytes)
        if change is None:
            return
        for _ in range(MOST_CAP_ROUNDS):
            if (spare := self.solver.spare_bytes(request)) >= 0:
                break
            change = larger_cap(self.request, request.cluster.main.capacity_bytes - spare)
            if change is None or (larger := self._changed((change,))) is None:
                return
            request = larger
        yield (change,)

    def _fewest_free(self) -> Iterator[Changes]:
        """Yield every minimal set of changes that fits, among those that leave the result alone."""
        found: list[Changes] = []
        for size in range(1, len(self.free) + 1):
            for changes in combinations(self.free, size):
                if not any(all(part in changes for part in fewer) for fewer in found) and self.fits(changes):
                    found.append(changes)
                    yield self._largest_batch(changes)

    def _first_fitting(self, ladder: Iterable[Changes], helpers: Changes) -> Changes:
        """Return the first step of the ladder that fits, with only the helpers that it needs."""
        for step in ladder:
            usable = tuple(helper for helper in helpers if self._changed((*step, helper)))
            if self.fits((*step, *usable)):
                for helper in reversed(usable):
                    fewer = tuple(other for other in usable if other is not helper)
                    usable = fewer if self.fits((*step, *fewer)) else usable
                return self._largest_batch((*step, *usable))
        return ()

    def _largest_batch(self, changes: Changes) -> Changes:
        """Ease a change to a micro-batch of 1 into one to the largest micro-batch that fits."""
        batches = smaller_batches(self.request, self.current)
        if not batches or batches[-1] not in changes:
            return changes
        options = (tuple(batch if change == batches[-1] else change for change in changes) for batch in batches)
        return next(option for option in options if self.fits(option))

    def fits(self, changes: Changes) -> bool:
        key = as_flags(_merged(changes))
        if key not in self._fits:
            request = self._changed(changes)
            try:
                self._fits[key] = request is not None and self.solver.fits(request)
            except InputError:  # such as a global batch that more devices cannot share
                self._fits[key] = False
        return self._fits[key]

    def estimated(self, changes: Changes) -> Fix | None:
        request = self._changed(changes)
        if request is None or not (prediction := self.solver.predict(request)).fits:
            return None
        return Fix(
            summary=", ".join(change.summary for change in changes),
            flags=as_flags(_merged(changes)),
            fits=True,
            peak_bytes=prediction.peak_bytes,
            tokens_per_second=prediction.tokens_per_second,
            changes_result=any(change.changes_result for change in changes),
        )

    def _changed(self, changes: Changes) -> Request | None:
        """Return the changed request, or None if it passes a limit or turns a runnable set-up into one that isn't."""
        try:
            request = self.request.changed(**_merged(changes))
        except InputError:
            return None
        return request if self.solver.searches or not self._must_run or self._runs(request) else None

    def _runs(self, request: Request) -> bool:
        if request.task != "train":
            return True
        try:
            layout = resolve_layout(request.model, request.settings, request.cluster)
        except InputError:
            return False
        return not any(unsupported_layout(request.model, request.workload, layout))


def _merged(changes: Sequence[Change]) -> dict[str, Any]:
    return {name: value for change in changes for name, value in change.values.items()}
