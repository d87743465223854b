"""Memory on one rank through a whole optimizer step, from the second step on, when the optimizer has its state."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.cost.optimizers import step_bytes
from shardwise.cost.segments import Profile
from shardwise.cost.spans import ZERO, Bytes, Repeats, Span, chain, change, named, plus, spike
from shardwise.cost.stage_memory import Stage
from shardwise.spec.hardware import Device, DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.prediction import DeviceMemory, Moment
from shardwise.spec.schedule import Pipeline, actions, in_flight
from shardwise.spec.workload import Workload

_TOKEN_ID_BYTES = 8
_ROUNDS_TO_SETTLE = 3  # an interleaved schedule repeats itself after this many groups of micro-batches


class _Turn(NamedTuple):
    """So many passes in a row through one of a rank's stages."""

    phase: str
    stage: Stage
    repeats: int
    fresh: bool = False
    gathered: bool = False  # the stage's pass before was a forward one

    def spans(self) -> Repeats:
        if self.phase == "forward":
            return self.stage.forward(gathered=self.gathered)
        return self.stage.backward(fresh=self.fresh, gathered=self.gathered)


class Rank:
    """One pipeline rank, with its one or more stages."""

    def __init__(self, stages: Sequence[Stage], rank: int, kind: DeviceKind) -> None:
        self.stages, self.rank, self.kind = stages, rank, kind
        self.workload, self.layout = stages[0].workload, stages[0].layout
        self.state = {
            part: sum(stage.total(part) for stage in stages) for part in ("weights", "gradients", "optimizer")
        }
        # Megatron-LM's gradient buffers never go away.
        self.keeps_gradients = self.workload.kernels == "fused" and stages[0].sharding.weights == 1

    @classmethod
    def of(cls, profile: Profile, workload: Workload, layout: Layout, kind: DeviceKind, rank: int) -> "Rank":
        blocks = layout.stage_blocks(len(profile.blocks))
        indices = range(rank, len(blocks), layout.pp)
        return cls([Stage(profile, workload, layout, index, blocks[index]) for index in indices], rank, kind)

    def resting(self, *, gradients: bool) -> Span:
        return change("weights", self.state["weights"] + self.stages[0].profile.buffer_bytes).then(
            change("optimizer", self.state["optimizer"]),
            change("gradients", self.state["gradients"] * (gradients or self.keeps_gradients)),
            change("activations", self.layout.batch * self.workload.seq * _TOKEN_ID_BYTES),
        )

    def update(self) -> Span:
        trained = [part for stage in self.stages for member in stage.members for part in member.holding.trained]
        all_bytes = sum(stage.total("updated_bytes") for stage in self.stages)
        return spike("temporaries", step_bytes(self.workload, self.kind, trained, all_bytes))

    def turns(self) -> list[_Turn]:
        """Enough of the schedule to hold its peak."""
        if self.stages[0].sharding.weights == 1:
            return self._schedule()
        turns, latest = [], dict.fromkeys(self.stages, "backward")
        for turn in self._schedule():
            turns.append(turn._replace(repeats=1, gathered=latest[turn.stage] == "forward"))
            turns += [turn._replace(repeats=turn.repeats - 1, gathered=True)] * (turn.repeats > 1)
            latest[turn.stage] = turn.phase
        return turns

    def _schedule(self) -> list[_Turn]:
        layout, fresh = self.layout, not self.keeps_gradients
        pipeline = Pipeline(
            layout.schedule if layout.pp > 1 else "1f1b", layout.pp, len(self.stages), layout.grad_accum
        )
        if layout.virtual_stages == 1 or len(self.stages) == 1:
            ahead = in_flight(pipeline._replace(virtual_stages=layout.virtual_stages), self.rank)
            ahead, stage = -(-ahead // layout.virtual_stages), self.stages[0]
            turns = [_Turn("forward", stage, ahead), _Turn("backward", stage, 1, fresh)]
            turns += [_Turn("forward", stage, 1)] * (layout.grad_accum > ahead)
            return turns + [_Turn("backward", stage, 1)] * (layout.grad_accum > 1)
        if layout.schedule != "gpipe" and layout.grad_accum > 2 * _ROUNDS_TO_SETTLE * layout.pp:
            pipeline = pipeline._replace(
                micro_batches=_ROUNDS_TO_SETTLE * layout.pp + (layout.grad_accum % layout.pp > 0)
            )
        return [
            _Turn(action.kind, self.stages[action.stage // layout.pp], 1, fresh and action.micro_batch == 0)
            for action in actions(pipeline, self.rank)
        ]

    def peaks(self) -> dict[str, Bytes]:
        """What is alive at the highest point of each phase."""
        live, peaks = self.resting(gradients=False).net, {"forward": ZERO, "backward": ZERO}
        spans: dict[tuple[str, Stage, bool, bool], Span] = {}
        for turn in self.turns():
            phase, repeats = turn.phase, turn.repeats
            key = (phase, turn.stage, turn.fresh and phase == "backward", turn.gathered)
            if key not in spans:
                spans[key] = chain(turn.spans())
            span = spans[key].repeated(repeats) if repeats > 1 else spans[key]
            if sum(live) + sum(span.peak) > sum(peaks[phase]):
                peaks[phase] = plus(live, span.peak)
            live = plus(live, span.net)
        return peaks | {"optimizer": self.resting(gradients=True).then(self.update()).peak}

    def peak(self) -> Bytes:
        return max(self.peaks().values(), key=sum)

    def timeline(self) -> list[Moment]:
        """The highest and the last point of every segment's turn."""
        live = self.resting(gradients=False).net
        moments = [Moment(phase="forward", parts=named(live))]
        for turn in self.turns():
            for span, count in turn.spans() * turn.repeats:
                for _ in range(count if span != Span() else 0):
                    moments += [Moment(phase=turn.phase, parts=named(plus(live, point))) for point in span]
                    live = plus(live, span.net)
        last = self.resting(gradients=True)
        points = (last.net, last.then(self.update()).peak, last.net, self.resting(gradients=False).net)
        return moments + [Moment(phase="optimizer", parts=named(point)) for point in points]

    def memory(self, device: Device) -> DeviceMemory:
        peaks = self.peaks()
        phase = max(peaks, key=lambda name: sum(peaks[name]))
        return DeviceMemory(
            name=device.name,
            blocks=sum(member.repeats for stage in self.stages for member in stage.blocks),
            peak_bytes=sum(peaks[phase]),
            parts=named(peaks[phase]),
            state=self.state,
            reserve_bytes=device.reserve_bytes,
            capacity_bytes=device.capacity_bytes,
            peak_phase=phase,
            phases={name: sum(peak) for name, peak in peaks.items()},
            ranks=self.layout.dp * self.layout.tp,
        )


def rank_memory(profile: Profile, workload: Workload, layout: Layout, kind: DeviceKind, rank: int) -> Span:
    return Span(Rank.of(profile, workload, layout, kind, rank).peak())


def stage_peak(
    profile: Profile, workload: Workload, layout: Layout, kind: DeviceKind, stage: int, blocks: range
) -> int:
    """The peak of a rank that held only this stage. With several stages a rank, this stage's part of it."""
    return sum(Rank([Stage(profile, workload, layout, stage, blocks)], stage % layout.pp, kind).peak())
