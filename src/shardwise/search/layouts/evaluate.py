"""Evaluates the memory, time and stage cuts of training layouts, for one model, workload and cluster."""

from collections.abc import Iterator

from shardwise.cost.memory.training import rank_memory, stage_peak
from shardwise.cost.profile import training_profile
from shardwise.cost.segments import Profile, Segment
from shardwise.cost.timing.constants import fitted
from shardwise.cost.timing.training import segment_seconds, step_parts
from shardwise.search.layouts.partition import Fits, balance, balance_within
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload


class LayoutEvaluator:
    def __init__(self, shape: Shape, workload: Workload, cluster: Cluster) -> None:
        self.shape = shape
        self.workload = workload
        self.cluster = cluster
        self.kind = cluster.compute_kind
        self.target = cluster.target
        self.room_bytes = cluster.smallest.usable_bytes
        self._parts: dict[Layout, dict[str, float]] = {}
        self._cuts: dict[tuple[int, Profile], tuple[int, ...]] = {}

    def profile(self, layout: Layout) -> Profile:
        return training_profile(self.shape, self.workload, layout, self.target)

    def peak_bytes(self, layout: Layout) -> int:
        """Return the peak memory of the fullest rank."""
        profile = self.profile(layout)
        stages = [profile.blocks[blocks.start : blocks.stop] for blocks in layout.stage_blocks(len(profile.blocks))]
        # Of the inner ranks that hold the same blocks, the earliest has the most micro-batches in flight.
        inner = {tuple(stages[rank :: layout.pp]): rank for rank in range(layout.pp - 2, 0, -1)}
        ranks = {0, layout.pp - 1, *inner.values()}
        return max(sum(rank_memory(profile, self.workload, layout, self.kind, rank).peak) for rank in ranks)

    def seconds(self, layout: Layout) -> float:
        """Return the time of one step. A typical GPU stands in for one of unknown speed, so there it only ranks."""
        return sum(self.step_parts(layout).values())

    def step_parts(self, layout: Layout) -> dict[str, float]:
        """Return the seconds of one step by cause."""
        if layout not in self._parts:
            self._parts[layout] = step_parts(self.profile(layout), self.workload, layout, self.cluster, fitted())
        return self._parts[layout]

    def balanced(self, layout: Layout) -> Layout:
        """Return the layout with its fastest cut into stages, whatever memory that takes."""
        if layout.pp == 1:
            return layout
        key = (layout.pp, self.profile(layout))
        if key not in self._cuts:
            self._cuts[key] = self._sizes(balance(self.costs(layout), layout.pp))
        return layout.replace(stages=_interleaved(self._cuts[key], layout.virtual_stages))

    def fitted(self, layout: Layout) -> tuple[Layout, int]:
        """Return the layout with its fastest cut that fits, or else its fastest cut, and the peak under that cut."""
        layout = self.balanced(layout)
        peak = self.peak_bytes(layout)
        if peak <= self.room_bytes or layout.pp == 1 or layout.virtual_stages > 1:
            return layout, peak
        fits, middle = self._stage_fits(layout), len(self.shape.blocks) // 2 + 1
        # No cut helps if one block is too much even for the stages with the fewest micro-batches in flight.
        hopeful = any(fits(stage, range(middle, middle + 1)) for stage in (layout.pp - 2, layout.pp - 1))
        if hopeful and (cut := balance_within(self.costs(layout), layout.pp, fits)):
            layout = layout.replace(stages=self._sizes(cut))
            return layout, self.peak_bytes(layout)
        return layout, peak

    def costs(self, layout: Layout) -> list[float]:
        """Return the seconds of the embedding, each block and the head. A heavy head may get a stage to itself."""
        segments = _segments(self.profile(layout))
        seconds = {each: segment_seconds(each, self.workload, layout, self.cluster) for each in set(segments)}
        return [seconds[segment] for segment in segments]

    def _stage_fits(self, layout: Layout) -> Fits:
        profile = self.profile(layout)
        known: dict[tuple[int, tuple[Segment, ...]], bool] = {}

        def fits(stage: int, items: range) -> bool:
            blocks = self._blocks(items)
            key = (stage, profile.blocks[blocks.start : blocks.stop])
            if key not in known:
                known[key] = stage_peak(profile, self.workload, layout, self.kind, stage, blocks) <= self.room_bytes
            return known[key]

        return fits

    def _blocks(self, items: range) -> range:
        return range(max(items.start - 1, 0), min(items.stop - 1, len(self.shape.blocks)))

    def _sizes(self, cut: list[range]) -> tuple[int, ...]:
        return tuple(len(self._blocks(items)) for items in cut)


def _segments(profile: Profile) -> tuple[Segment, ...]:
    return (profile.embedding, *profile.blocks, profile.head)


def _interleaved(ranks: tuple[int, ...], virtual_stages: int) -> tuple[int, ...]:
    """Deal each rank's blocks out over its virtual stages. Return (), which means even, if a rank has too few."""

    def dealt() -> Iterator[int]:
        for turn in range(virtual_stages):
            yield from (blocks // virtual_stages + (turn < blocks % virtual_stages) for blocks in ranks)

    stages = tuple(dealt())
    return () if 0 in stages[1:-1] else stages
