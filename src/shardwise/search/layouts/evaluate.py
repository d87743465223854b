"""Evaluates the memory, time and stage cuts of training layouts, for one model, workload and cluster."""

from collections.abc import Iterator
from typing import NamedTuple

from shardwise.cost.memory.allowance import StepAllowance
from shardwise.cost.memory.host import host_memory
from shardwise.cost.memory.stage import StageMemory
from shardwise.cost.memory.training import RankMemory
from shardwise.cost.predict import step_allowance
from shardwise.cost.profile import training_profile
from shardwise.cost.segments import Profile, Segment
from shardwise.cost.spans import INDEX
from shardwise.cost.timing.constants import fitted
from shardwise.cost.timing.training import segment_seconds, step_parts
from shardwise.search.layouts.partition import Fits, balance, balance_within
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload


class Usage(NamedTuple):
    """A usage says how full a layout makes the devices."""

    peak_bytes: int  # of the fullest rank
    spare_bytes: int  # on the tightest, beside its allowance and, in a safe search, its margin
    fits: bool  # whether safely or not


class LayoutEvaluator:
    def __init__(self, shape: Shape, workload: Workload, cluster: Cluster, *, safe: bool = True) -> None:
        self.safe = safe
        self.shape = shape
        self.workload = workload
        self.cluster = cluster
        self.kind = cluster.compute_kind
        self.target = cluster.target
        self.room_bytes = cluster.smallest.usable_bytes  # no layout leaves more for tensors
        self._parts: dict[Layout, dict[str, float]] = {}
        self._cuts: dict[tuple[int, Profile], tuple[int, ...]] = {}

    def profile(self, layout: Layout) -> Profile:
        return training_profile(self.shape, self.workload, layout, self.target)

    def usage(self, layout: Layout) -> Usage:
        profile = self.profile(layout)
        stages = [profile.blocks[blocks.start : blocks.stop] for blocks in layout.stage_blocks(len(profile.blocks))]
        # Of the inner ranks that hold the same blocks, the earliest has the most micro-batches in flight.
        inner = {tuple(stages[rank :: layout.pp]): rank for rank in range(layout.pp - 2, 0, -1)}
        ranks = {0, layout.pp - 1, *inner.values()}
        allowance = step_allowance(self.shape, profile, self.workload, layout, self.cluster)
        peaks, spares, fits = zip(
            *(self._usage(allowance, RankMemory.of(profile, self.workload, layout, self.kind, rank)) for rank in ranks),
            strict=True,
        )
        usage = Usage(max(peaks), min(spares), all(fits))
        for host in host_memory(profile, self.workload, layout, self.cluster):
            if not host.fits:
                usage = Usage(usage.peak_bytes, min(usage.spare_bytes, host.spare_bytes), fits=False)
        return usage

    def _usage(self, allowance: StepAllowance, memory: RankMemory) -> Usage:
        parts = memory.peak()
        peak = sum(parts)
        transient = peak - parts[INDEX["weights"]] - parts[INDEX["optimizer"]]
        reserve, _, margin = allowance.of(memory.rank, peak, transient, memory.state["gradients"])
        spare = allowance.device.capacity_bytes - reserve - peak
        return Usage(peak, spare - margin if self.safe else spare, spare >= 0)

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

    def fitted(self, layout: Layout) -> tuple[Layout, Usage]:
        """Return the layout with its fastest cut that fits, or else its fastest cut, and its usage under that cut."""
        layout = self.balanced(layout)
        usage = self.usage(layout)
        if usage.spare_bytes >= 0 or layout.pp == 1 or layout.virtual_stages > 1:
            return layout, usage
        fits, middle = self._stage_fits(layout), len(self.shape.blocks) // 2 + 1
        # No cut helps if one block is too much even for the stages with the fewest micro-batches in flight.
        hopeful = any(fits(stage, range(middle, middle + 1)) for stage in (layout.pp - 2, layout.pp - 1))
        if hopeful and (cut := balance_within(self.costs(layout), layout.pp, fits)):
            layout = layout.replace(stages=self._sizes(cut))
            return layout, self.usage(layout)
        return layout, usage

    def costs(self, layout: Layout) -> list[float]:
        """Return the seconds of the embedding, each block and the head. A heavy head may get a stage to itself."""
        segments = _segments(self.profile(layout))
        seconds = {each: segment_seconds(each, self.workload, layout, self.cluster) for each in set(segments)}
        return [seconds[segment] for segment in segments]

    def _stage_fits(self, layout: Layout) -> Fits:
        profile = self.profile(layout)
        allowance = step_allowance(self.shape, profile, self.workload, layout, self.cluster)
        known: dict[tuple[int, tuple[Segment, ...]], bool] = {}

        def fits(stage: int, items: range) -> bool:
            blocks = self._blocks(items)
            key = (stage, profile.blocks[blocks.start : blocks.stop])
            if key not in known:
                alone = RankMemory([StageMemory(profile, self.workload, layout, stage, blocks)], stage, self.kind)
                known[key] = self._usage(allowance, alone).spare_bytes >= 0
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
