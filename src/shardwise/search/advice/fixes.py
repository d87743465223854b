"""Finds the changes to a request that make it fit safely, and estimates each anew."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from typing import Any

from shardwise.cost.memory.offload import offloads
from shardwise.search.advice.changes import (
    Change,
    activation_offload,
    free_changes,
    major_changes,
    other_offloads,
    other_splits,
    smaller_batches,
)
from shardwise.search.advice.more_devices import larger_cap, larger_clusters, more_ram, planned_splits
from shardwise.search.advice.ranking import SAME_SPEED, Offer, offer_of, ranked
from shardwise.search.defaults import resolve_layout
from shardwise.search.request import Edited, Request, Solver
from shardwise.search.validity.runnable import unsupported_layout, unsupported_workload
from shardwise.spec.errors import InputError
from shardwise.spec.options import as_flags
from shardwise.spec.prediction import Fix, Prediction

WORTHWHILE = 0.1  # the share of the peak that a change must save to be suggested for a run that fits already
# A change joins a fix that does not need it, if it saves this share of the peak for that share of the speed at most.
BARGAIN_SAVING, BARGAIN_COST = 0.05, 0.02
MOST_CAP_ROUNDS = 12
OPTIONAL_DOUBLINGS = 3  # of the cards, where those at hand can do the job
MOST_HARMLESS = 3

Changes = tuple[Change, ...]


def find_fixes(request: Request, current: Prediction, solver: Solver, *, same_devices: bool = False) -> tuple[Fix, ...]:
    """Find the changes that make the request fit, in the order in which they are worth trying."""
    fixer = _Fixer(request, current, solver)
    found = (changes for changes in fixer.fitting() if not (same_devices and "on" in _merged(changes)))
    offers = {offer.fix.flags: offer for changes in found if (offer := fixer.estimated(changes))}
    return ranked(list(offers.values()))


def find_advice(request: Request, current: Prediction, solver: Solver) -> tuple[Fix, ...]:
    """Find the changes that would help: to fit safely, to do without offloading, or else to need less memory."""
    if current.cannot_load:
        return ()
    streams = current.placement is not None and offloads(current.placement.device_map, current.cluster)
    if current.tight or (current.fits and streams):
        return find_fixes(request.replace(offload=False), current, solver)
    if not current.fits:
        return find_fixes(request, current, solver)
    return () if solver.searches else _savings(request, current, solver)


def _savings(request: Request, current: Prediction, solver: Solver) -> tuple[Fix, ...]:
    """Find the single changes that free much memory and leave the result alone, for a run that fits already."""
    fixer, device = _Fixer(request, current, solver), current.tightest
    least = WORTHWHILE * device.peak_bytes
    changes = [change for change in fixer.free if change.part and device.parts.get(change.part, 0) > least]
    fixes = [offer.fix for change in changes if fixer.fits((change,)) and (offer := fixer.estimated((change,)))]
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
            if not (solver.searches and change.is_searched) or next(iter(change.values)) in given
        )
        self._fits: dict[tuple[str, bool], bool] = {}
        self._offers: dict[str, Offer | None] = {}
        self._requests: dict[str, Request | None] = {}
        self._edited: dict[str, Edited] = {}
        self._must_run = self._runs(request)
        self.free = tuple(change for change in self.free if self._can_be_said(change))
        # It takes the host's RAM, so it is for where nothing else will do.
        if (
            (offload := activation_offload(request, current))
            and self._can_be_said(offload)
            and not self.fits(self.free)
        ):
            self.free += (offload,)

    def _can_be_said(self, change: Change) -> bool:
        """Say whether a job file has keys for the change. Flags can say any."""
        return self.request.editor is None or self._changed((change,)) is not None

    def fitting(self) -> Iterator[Changes]:
        harmless = [self._with_bargains(changes) for changes in islice(self._fewest_free(), MOST_HARMLESS)]
        yield from (self._hastened(changes) for changes in harmless)
        yield from harmless  # for those who cannot install the kernels
        if harmless and self.current.tight:
            return
        if not harmless and self._fits_tightly(self.free):
            yield self.free
        if not (harmless or self.solver.searches):
            yield from self._first_fitting(other_splits(self.request, self.current))
            yield from self._first_fitting(other_offloads(self.request, self.current))
        yield from self._first_fitting(more_ram(self.request, self.current))
        yield from self._more_memory()
        clusters = larger_clusters(self.request, self.current, searches=self.solver.searches)
        if more := self._more_cards(clusters, needed=not harmless):
            yield self._hastened(more)
            clusters = _up_to(more[0], clusters)
        kept: list[Change] = []
        for ladder in major_changes(self.request, self.current):
            if len(ladder) == 1 and any(_includes(ladder[0], milder) for milder in kept):
                continue
            found = self._mildest(ladder, may_be_idle=bool(harmless))
            if found and not found[0].shrinks_weights:
                kept.append(found[0])
            if not (found or harmless) and len(ladder) == 1:
                found = self._with_bargains(self._last_resort(ladder[0], clusters))
            if found:
                yield self._hastened(found)

    def _first_fitting(self, steps: Iterable[Change]) -> Iterator[Changes]:
        fitting = filter(None, (self._fitting_step((step,), self.free) for step in steps))
        return (self._hastened(self._with_bargains(found)) for found in islice(fitting, 1))

    def _more_cards(self, clusters: list[list[Change]], *, needed: bool) -> Changes:
        """Find the fewest cards that fit. Unless they are `needed`, they must be few, and spare every other change."""
        if not needed:
            return self._fewest_cards((), clusters[:OPTIONAL_DOUBLINGS], ())
        found = self._fewest_cards((), clusters, self.free)
        if found or self.solver.searches or self.request.editor or self.current.layout is None:
            return found
        return next(((step,) for step in planned_splits(self.request, clusters) if self.fits((step,))), ())

    def _mildest(self, ladder: list[Change], *, may_be_idle: bool) -> Changes:
        """Return the first step that fits. If its helpers would fit without it, return the first that needs none."""
        if len(ladder) > 2 and not self.fits((ladder[-1], *self._usable((ladder[-1],), self.free))):
            return ()
        for index, step in enumerate(ladder):
            if found := self._with_bargains(self._fitting_step((step,), self.free)):
                helpers = tuple(change for change in found if change is not step)
                if step.shrinks_weights or not (may_be_idle and helpers and self.fits(helpers)):
                    return found
                return next(((each,) for each in ladder[index:] if self.fits((each,))), ())
        return ()

    def _last_resort(self, step: Change, clusters: list[list[Change]]) -> Changes:
        """Return a change that does not fit safely here, if it fits tightly, or is worth having on more cards."""
        if self._fits_tightly(everything := (step, *self._usable((step,), self.free))):
            return everything
        return self._fewest_cards((step,), clusters, self.free) if step.shrinks_weights else ()

    def _fewest_cards(self, base: Changes, clusters: list[list[Change]], helpers: Changes) -> Changes:
        """Find the first cluster that fits. Each run of clusters ends at a doubling, which is tried before the rest."""
        for run in clusters:
            largest = [step for step in run if step.values["on"] == run[-1].values["on"]]
            if any(self._enough((*base, step), helpers) for step in largest):
                return next(filter(None, (self._fitting_step((*base, step), helpers) for step in run)))
        return ()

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
        for size in range(1, len(self.free) + 1) if self.fits(self.free) or self._changed(self.free) is None else ():
            for changes in combinations(self.free, size):
                if not any(all(part in changes for part in fewer) for fewer in found) and self.fits(changes):
                    found.append(changes)
                    yield self._largest_batch(changes)

    def _fitting_step(self, step: Changes, helpers: Changes) -> Changes:
        """Return the step with only the helpers that it needs to fit, or nothing if they are not enough."""
        found = self._enough(step, helpers)
        return found and self._largest_batch(self._without_spares(found, reversed(found[len(step) :])))

    def _enough(self, step: Changes, helpers: Changes) -> Changes:
        """Return the step alone, or with all its helpers, if either fits."""
        # An estimate's try is one replay, and many steps need no help. A plan's try is a search, so it asks once.
        if not self.solver.searches and self.fits(step):
            return step
        helped = (*step, *self._usable(step, helpers))
        return helped if self.fits(helped) else ()

    def _usable(self, step: Changes, helpers: Changes) -> Changes:
        taken = _merged(step).keys()
        return tuple(each for each in helpers if taken.isdisjoint(each.values) and self._changed((*step, each)))

    def _without_spares(self, changes: Changes, spares: Iterable[Change]) -> Changes:
        for spare in spares:
            fewer = tuple(other for other in changes if other is not spare)
            changes = fewer if self.fits(fewer) else changes
        return changes

    def _with_bargains(self, changes: Changes) -> Changes:
        """Add the harmless changes that save much memory for next to no speed, and drop those that they replace."""
        # A job file's fix is the fewest edits: one more may take a package that is not installed.
        if self.solver.searches or self.request.editor or not (changes and self.fits(changes)):
            return changes
        joined = changes
        for change in self._usable(changes, self.free):
            # Only waiting for other devices can hide a second forward pass.
            is_slow = "recompute" in change.values and self.request.devices == 1
            without = self.estimated(joined)
            if is_slow or not (without and change.part in without.parts and self.fits((*joined, change))):
                continue
            if (added := self.estimated((*joined, change))) and _is_bargain(without.fix, added.fix):
                joined = (*joined, change)
        if joined is not changes:
            joined = self._without_spares(joined, [each for each in reversed(self.free) if each in changes])
        return self._in_order(joined)

    def _hastened(self, changes: Changes) -> Changes:
        """Add the fused kernels that win speed back, even where the peak does not need them."""
        for change in self._usable(changes, tuple(each for each in self.free if each.speeds_up)):
            without, added = self.estimated(changes), self.estimated((*changes, change))
            if without and added and _is_faster(without.fix, added.fix):
                changes = self._in_order((*changes, change))
        return changes

    def _in_order(self, changes: Changes) -> Changes:
        return tuple(sorted(changes, key=lambda change: self.free.index(change) if change in self.free else -1))

    def _largest_batch(self, changes: Changes) -> Changes:
        """Ease a change to a micro-batch of 1 into one to the largest micro-batch that fits."""
        batches = smaller_batches(self.request, self.current)
        if not batches or batches[-1] not in changes:
            return changes
        options = (tuple(batch if change == batches[-1] else change for change in changes) for batch in batches)
        return next(option for option in options if self.fits(option))

    def fits(self, changes: Changes, *, safe: bool = True) -> bool:
        key = as_flags(_merged(changes)), safe
        if key not in self._fits:
            request, solver = self._changed(changes), self.solver if safe else self.solver.tolerant()
            try:
                self._fits[key] = request is not None and solver.fits(request)
            except InputError:  # such as a global batch that more devices cannot share
                self._fits[key] = False
        return self._fits[key]

    def _fits_tightly(self, changes: Changes) -> bool:
        """Say whether changes that are not safe are worth offering, which they are only where nothing runs yet."""
        has_margin = any(device.margin_bytes for device in self.current.devices)
        return bool(changes) and has_margin and not self.current.fits and self.fits(changes, safe=False)

    def estimated(self, changes: Changes) -> Offer | None:
        flags = as_flags(_merged(changes))
        if flags not in self._offers:
            request = self._changed(changes)
            prediction = request and self.solver.predict(request)
            edited = self._edited.get(flags)
            fits = prediction and prediction.fits
            self._offers[flags] = offer_of(changes, flags, prediction, edited) if prediction and fits else None
        return self._offers[flags]

    def _changed(self, changes: Changes) -> Request | None:
        """Return the changed request, or None if it passes a limit or turns a runnable set-up into one that isn't."""
        flags = as_flags(values := _merged(changes))
        if flags not in self._requests:
            self._requests[flags] = self._with_values(values)
        return self._requests[flags]

    def _with_values(self, values: dict[str, Any]) -> Request | None:
        try:
            if self.request.editor is None:
                request = self.request.changed(**values)
            elif edited := self.request.editor.edited(self.request, values):
                request, self._edited[as_flags(values)] = edited.request, edited
            else:
                return None
        except InputError:
            return None
        if "stack" in values and request.workload.facts.engine_limits:  # the engine refuses what it cannot run
            refusals = unsupported_workload(
                request.model, request.workload, request.cluster, tp=request.settings.tp or 1
            )
            return request if not any(refusals) and self._runs(request) else None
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


def _up_to(last: Change, clusters: list[list[Change]]) -> list[list[Change]]:
    """Leave out the clusters that are larger than that of `last`."""
    for index, run in enumerate(clusters):
        if ends := [at + 1 for at, step in enumerate(run) if step.values["on"] == last.values["on"]]:
            return [*clusters[:index], run[: ends[-1]]]
    return clusters


def _is_faster(without: Fix, added: Fix) -> bool:
    gain = (added.tokens_per_second or 0) > (1 + SAME_SPEED) * (without.tokens_per_second or 0)
    return gain and added.tight <= without.tight


def _includes(change: Change, other: Change) -> bool:
    return other.values.items() <= change.values.items()


def _is_bargain(without: Fix, added: Fix) -> bool:
    if not (without.tokens_per_second and added.tokens_per_second):
        return False
    saves = added.peak_bytes <= (1 - BARGAIN_SAVING) * without.peak_bytes
    return saves and added.tokens_per_second >= (1 - BARGAIN_COST) * without.tokens_per_second
