"""Predicts one rank's memory through an optimizer step, from the second step on, when the optimizer has its state."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.cost.memory.device import highest_phase
from shardwise.cost.memory.optimizer import step_bytes
from shardwise.cost.memory.stage import StageMemory
from shardwise.cost.memory.zero_stage import ZeroStageMemory
from shardwise.cost.segments import Profile
from shardwise.cost.spans import ZERO, Bytes, Repeats, Span, chain, change, named, plus, spike
from shardwise.spec.hardware import Device, DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.prediction import DeviceMemory, Moment
from shardwise.spec.schedule import Pipeline, actions, in_flight
from shardwise.spec.workload import Workload

_TOKEN_ID_BYTES = 8
_ROUNDS_TO_SETTLE = 3  # an interleaved schedule repeats itself after this many groups of micro-batches


def stage_memory(profile: Profile, workload: Workload, layout: Layout, index: int, blocks: range) -> StageMemory:
    kind = ZeroStageMemory if workload.facts.gradients.zero_engine else StageMemory
    return kind(profile, workload, layout, index, blocks)


class _Passes(NamedTuple):
    """This record stands for some equal passes in a row through one of a rank's stages."""

    phase: str
    stage: StageMemory
    repeats: int
    fresh: bool = False
    gathered: bool = False  # the stage's pass before was a forward one
    last: bool = False  # the stage's last backward pass, where that differs from the others

    def spans(self) -> Repeats:
        if self.phase == "forward":
            return self.stage.forward(gathered=self.gathered)
        return self.stage.backward(fresh=self.fresh, gathered=self.gathered, last=self.last)


class RankMemory:
    """This class predicts the memory of one pipeline rank, with its one or more stages."""

    def __init__(self, stages: Sequence[StageMemory], rank: int, kind: DeviceKind) -> None:
        self.stages, self.rank, self.kind = stages, rank, kind
        self.workload, self.layout = stages[0].workload, stages[0].layout
        self.state = {
            part: sum(stage.total(part) for stage in stages) for part in ("weights", "gradients", "optimizer")
        }
        self.keeps_gradients = stages[0].keeps_gradients

    @classmethod
    def of(cls, profile: Profile, workload: Workload, layout: Layout, kind: DeviceKind, rank: int) -> "RankMemory":
        blocks = layout.stage_blocks(len(profile.blocks))
        indices = range(rank, len(blocks), layout.pp)
        return cls([stage_memory(profile, workload, layout, index, blocks[index]) for index in indices], rank, kind)

    def resting(self, *, gradients: bool) -> Span:
        return change("weights", self.state["weights"] + self.stages[0].profile.buffer_bytes).then(
            change("optimizer", self.state["optimizer"]),
            change("gradients", self.state["gradients"] if gradients or self.keeps_gradients else 0),
            change("activations", self.layout.batch * self.workload.seq * _TOKEN_ID_BYTES),
            self.stages[0].buffers(),
        )

    def update(self) -> Span:
        first = self.stages[0]
        if isinstance(first, ZeroStageMemory) and first.stage != "none":
            return first.update(self.kind)
        if first.sharding.in_ram:
            return Span()
        trained = [part for stage in self.stages for run in stage.runs for part in run.model_state.trained]
        all_bytes = sum(stage.total("updated_bytes") for stage in self.stages)
        # DeepSpeed's stage 0 widens its 16-bit gradients all at once.
        widened = all_bytes if isinstance(first, ZeroStageMemory) and self.workload.master_weights else 0
        return spike("temporaries", widened + step_bytes(self.workload, self.kind, trained, all_bytes))

    def schedule_passes(self) -> list[_Passes]:
        """Return enough of the pipeline schedule's passes to include its peak."""
        if not self.stages[0].sharding.shards_weights:
            return self._schedule()
        schedule_passes, gathered = [], dict.fromkeys(self.stages, False)
        for passes in self._schedule():
            schedule_passes.append(passes._replace(repeats=1, gathered=gathered[passes.stage]))
            gathered[passes.stage] = passes.phase == "forward" or passes.stage.stays_gathered
            if passes.repeats > 1:
                schedule_passes.append(passes._replace(repeats=passes.repeats - 1, gathered=gathered[passes.stage]))
        return schedule_passes

    def _schedule(self) -> list[_Passes]:
        layout, fresh = self.layout, not self.keeps_gradients
        pipeline = Pipeline(
            layout.schedule if layout.pp > 1 else "1f1b", layout.pp, len(self.stages), layout.grad_accum
        )
        if layout.virtual_stages == 1 or len(self.stages) == 1:
            ahead = in_flight(pipeline._replace(virtual_stages=layout.virtual_stages), self.rank)
            ahead, stage = -(-ahead // layout.virtual_stages), self.stages[0]
            if stage.last_pass_differs:
                return self._to_the_last_pass(stage, ahead, fresh)
            schedule_passes = [_Passes("forward", stage, ahead), _Passes("backward", stage, 1, fresh)]
            if layout.grad_accum > ahead:
                schedule_passes.append(_Passes("forward", stage, 1))
            if layout.grad_accum > 1:
                schedule_passes.append(_Passes("backward", stage, 1))
            return schedule_passes
        if layout.schedule != "gpipe" and layout.grad_accum > 2 * _ROUNDS_TO_SETTLE * layout.pp:
            pipeline = pipeline._replace(
                micro_batches=_ROUNDS_TO_SETTLE * layout.pp + (1 if layout.grad_accum % layout.pp else 0)
            )
        last = pipeline.micro_batches - 1 if self.stages[0].last_pass_differs else None
        return [
            _Passes(kind, self.stages[stage // layout.pp], 1, fresh and micro_batch == 0, last=micro_batch == last)
            for kind, stage, micro_batch in actions(pipeline, self.rank)
        ]

    def _to_the_last_pass(self, stage: StageMemory, ahead: int, fresh: bool) -> list[_Passes]:
        """Return the passes that fill a stage with `ahead` micro-batches, a round of the steady state, and the rest."""
        forward, backward = _Passes("forward", stage, 1), _Passes("backward", stage, 1)
        # With one in flight, the last pass stands for the steady state's too, unless it alone reduces.
        rounds = min(self.layout.grad_accum - ahead, 2 if ahead == 1 and stage.sharding.shards_weights else 1)
        passes = [forward._replace(repeats=ahead), backward._replace(fresh=fresh), *[forward, backward] * rounds]
        if ahead > 1:
            passes += [backward._replace(repeats=ahead - 2), backward] if ahead > 2 else [backward]
        return [*passes[:-1], passes[-1]._replace(last=True)]

    def peaks(self) -> dict[str, Bytes]:
        """Return the bytes that are alive at the peak of each phase."""
        live, peaks = self.resting(gradients=False).net, {"forward": ZERO, "backward": ZERO}
        spans: dict[tuple[object, ...], Span] = {}
        for passes in self.schedule_passes():
            phase, repeats = passes.phase, passes.repeats
            is_backward = phase == "backward"
            key = (phase, passes.stage.contents, passes.gathered, is_backward and (passes.fresh, passes.last))
            if key not in spans:
                spans[key] = chain(passes.spans())
            span = spans[key].repeated(repeats) if repeats > 1 else spans[key]
            if sum(live) + sum(span.peak) > sum(peaks[phase]):
                peaks[phase] = plus(live, span.peak)
            live = plus(live, span.net)
        return self.loading() | peaks | {"optimizer": self.resting(gradients=True).then(self.update()).peak}

    def loading(self) -> dict[str, Bytes]:
        """Return the peak of a load that widens the embedding and the head to fp32 in turn, and narrows them again."""
        is_stock = not (self.workload.facts.layers.lean_backward or self.stages[0].sharding.shards_weights)
        if not (is_stock and self.workload.upcast == "loading"):
            return {}
        ends = (run.segment for stage in self.stages for run in (*stage.before, *stage.after))
        narrow = [each.stored_bytes for end in ends for each in end.weights if each.itemsize == 2 and not each.tied]
        widened = spike("temporaries", sum(narrow) + max(narrow, default=0))
        return {"loading": change("weights", self.state["weights"]).then(widened).peak}

    def peak(self) -> Bytes:
        return max(self.peaks().values(), key=sum)

    def timeline(self) -> list[Moment]:
        """Return the memory through a step, at the peak and at the end of every segment's turn."""
        live = self.resting(gradients=False).net
        moments = [
            Moment(phase=phase, parts=named(alive)) for phase, alive in (self.loading() | {"forward": live}).items()
        ]
        for passes in self.schedule_passes():
            for span, count in passes.spans() * passes.repeats:
                if span == Span():
                    continue
                for _ in range(count):
                    moments += [Moment(phase=passes.phase, parts=named(plus(live, point))) for point in span]
                    live = plus(live, span.net)
        last = self.resting(gradients=True)
        points = (last.net, last.then(self.update()).peak, last.net, self.resting(gradients=False).net)
        return moments + [Moment(phase="optimizer", parts=named(point)) for point in points]

    def memory(self, device: Device) -> DeviceMemory:
        blocks = sum(run.repeats for stage in self.stages for run in stage.blocks)
        return highest_phase(device, self.peaks(), self.state, blocks=blocks, ranks=self.layout.ranks_per_stage)
