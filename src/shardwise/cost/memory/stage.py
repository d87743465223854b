"""Predicts memory through one micro-batch's forward and backward pass on one pipeline stage."""

from itertools import accumulate, groupby
from typing import NamedTuple

from shardwise.cost.buckets import BucketLoad, Turns, bucket_load, bucket_turns
from shardwise.cost.memory.model_state import ModelStateBytes, model_state
from shardwise.cost.segments import Profile, Segment
from shardwise.cost.spans import INDEX, Repeats, Span, change, spike
from shardwise.spec.gradients import bucket_bytes
from shardwise.spec.layout import Layout
from shardwise.spec.sharding import sharding_of
from shardwise.spec.workload import Workload

_GRADIENTS = INDEX["gradients"]


class SegmentRun(NamedTuple):
    """A segment run is some equal segments in a row."""

    segment: Segment
    repeats: int
    model_state: ModelStateBytes


class StageMemory:
    def __init__(self, profile: Profile, workload: Workload, layout: Layout, index: int, blocks: range) -> None:
        self.profile, self.workload, self.layout = profile, workload, layout
        self.sharding = sharding_of(workload, layout)
        if self.sharding.in_ram and not profile.cuda and not workload.zero:  # a CPU's memory is the RAM
            self.sharding = self.sharding._replace(in_ram=())
        self.is_first, self.is_last = index == 0, index == layout.stage_count - 1
        runs = groupby(profile.blocks[blocks.start : blocks.stop])
        self.blocks = [self._run_of(segment, len(list(run))) for segment, run in runs]
        self.before = [self._run_of(profile.embedding)] if self.is_first else []
        self.after = [self._run_of(profile.head)] if self.is_last else []
        self.runs = [*self.before, *self.blocks, *self.after]
        has_buckets = layout.gradient_ranks > 1 and self.sharding.gradients == 1 and not self.sharding.fsdp
        self._packs = has_buckets and not workload.facts.gradients.flat_buffers
        self._defers = self.sharding.defers_reduce and layout.grad_accum > 1
        self.contents = (self.is_first, self.is_last, *((run.segment, run.repeats) for run in self.blocks))
        self.last_pass_differs = self._packs or self._defers
        self.keeps_gradients = workload.facts.gradients.persistent_buffers and not self.sharding.fsdp

    def _run_of(self, segment: Segment, repeats: int = 1) -> SegmentRun:
        return SegmentRun(segment, repeats, model_state(segment, self.workload, self.sharding, self.layout.pp > 1))

    def total(self, figure: str) -> int:
        return sum(run.repeats * int(getattr(run.model_state, figure)) for run in self.runs)

    @property
    def host_bytes(self) -> int:
        return self.total("host")

    def buffers(self) -> Span:
        """Return what the stack holds between steps, beside the model state."""
        return Span()

    @property
    def _received_bytes(self) -> int:
        return 0 if self.is_first else self.profile.embedding.output_bytes

    @property
    def _unsaved_input_bytes(self) -> int:
        """Return the bytes of the input that the stage holds for backward, though its first block would let it go."""
        return 0 if self.runs and self.runs[0].segment.keeps_input else self._received_bytes

    def forward(self, *, gathered: bool = False) -> Repeats:
        """Return the spans of one forward pass.

        `gathered` says that the stage's last pass was a forward one, so FSDP2 still has the weights that it keeps.
        """
        spans = [(change("activations", self._received_bytes + self._unsaved_input_bytes), 1)]
        spans += [(run.segment.forward, 1) for run in self.before]
        spans.append((self.profile.context.forward, 1))
        if not self.sharding.fsdp:
            spans += [(run.segment.forward, run.repeats) for run in (*self.blocks, *self.after)]
        else:
            spans = self._gathering_forward(spans, gathered)
        spans.append((self.profile.context.released, 1))
        return spans + [(run.segment.released, run.repeats) for run in self.runs]

    def backward(self, *, fresh: bool, gathered: bool = True, last: bool = False) -> Repeats:
        """Return the spans of one backward pass. `fresh` says that it is the step's first, and `last` its last."""
        sent = 0 if self.is_last else self.profile.embedding.output_bytes
        spans = [(change("temporaries", 2 * sent), 1)]  # the caller holds the gradient that it received to the end
        if not self.sharding.fsdp:
            spans += self._plain_backward(fresh, last)
        else:
            spans += self._gathering_backward(fresh, gathered, last)
        spans.append((change("temporaries", -sent - self._received_bytes), 1))
        return [*spans, (change("activations", -sent - self._unsaved_input_bytes), 1)]

    def _plain_backward(self, fresh: bool, last: bool) -> Repeats:
        runs = self.runs[::-1]
        whole: list[Turns] = [[(run.repeats, None)] for run in runs]
        turns = self._bucket_turns(runs) if last and self._packs else whole
        by_run: list[Repeats] = []
        for run, own in zip(runs, turns, strict=True):
            by_run.append([])
            for count, bucket in own:
                by_run[-1] += [(run.segment.backward if fresh else run.segment.accumulating, count)] if count else []
                by_run[-1] += [(self._start_bucket(bucket), 1)] if bucket else []
        by_run.insert(len(runs) - len(self.before), [(self.profile.context.backward, 1)])
        return [span for spans in by_run for span in spans]

    def _bucket_turns(self, runs: list[SegmentRun]) -> list[Turns]:
        limit = bucket_bytes(self.total("gradients"))
        widened, pipelined = self.workload.master_weights, self.layout.pp > 1
        loads = [(bucket_load(run.segment, limit, widened=widened, pipelined=pipelined), run.repeats) for run in runs]
        return bucket_turns(loads, limit)

    def _start_bucket(self, bucket: BucketLoad) -> Span:
        """Pack a bucket's small gradients, which are then freed. Under ZeRO-1, gloo receives into a buffer."""
        receives = self.sharding.optimizer > 1 and not self.profile.cuda
        return spike("temporaries", max(bucket.small_bytes, bucket.largest_bytes) if receives else bucket.copied_bytes)

    # FSDP2. Each block is a group, and the rest of the stage is the root group. Weights are gathered into one buffer
    # and copied out of it, and gradients are copied into one buffer to be summed. A buffer lives until the next
    # group's exists, so that communication overlaps computation.

    @property
    def _root(self) -> ModelStateBytes:
        ends = [run.model_state for run in (*self.before, *self.after)]
        return ModelStateBytes(
            gradients=sum(end.gradients for end in ends),
            gathered=sum(end.gathered for end in ends),
            reduced=sum(end.reduced for end in ends),
            trained=tuple(part for end in ends for part in end.trained),
        )

    @property
    def _reshards(self) -> bool:
        return self.sharding.reshards_after_forward

    def _gathering_forward(self, opening: Repeats, gathered: bool) -> Repeats:
        buffer = 0 if gathered else self._root.gathered
        spans = [(_temporary(2 * buffer), 1), *opening]
        for run in self.blocks:
            size = 0 if gathered and not self._reshards else run.model_state.gathered
            body = _temporary(size).then(run.segment.forward, _temporary(-size if self._reshards else 0))
            spans.append((self._gather(size).then(_temporary(-buffer), body), 1))
            spans.append((self._gather(size).then(_temporary(-size), body), run.repeats - 1))
            buffer = size
        return [*spans, *((run.segment.forward, 1) for run in self.after), (_temporary(-buffer), 1)]

    def _gathering_backward(self, fresh: bool, gathered: bool, last: bool) -> Repeats:
        adds = self._defers and not fresh and not self._casts  # autograd adds to the whole gradients that are held

        def through(run: SegmentRun) -> Span:
            return run.segment.accumulating if adds else run.segment.backward

        def finish(group: ModelStateBytes, made: int, older_buffer: int, *, is_root: bool = False) -> Span:
            """Return what follows a group's backward pass, which has left `made` bytes of whole gradients."""
            held = Span()
            if self._defers:
                held, made = self._accumulate(group, made, fresh), group.reduced if self._casts else made
                if not last:
                    dropped = _temporary(-group.gathered)
                    return dropped.then(held) if fresh else held.then(dropped)
            kept = self._last_gradient_bytes(made) if is_root else 0
            return held.then(self._reduce(group, made, older_buffer, fresh or self._defers, kept))

        reduces = last or not self._defers
        fetched = [run.model_state.gathered if self._reshards or not gathered else 0 for run in self.blocks]
        if gathered:
            spans = [(self._gather(fetched[-1] if fetched else 0), 1)]
        else:  # the backward pass before has also cleared the order by which FSDP2 prefetches
            spans = [(self._gather_now(self._root.gathered), 1)]
        spans += [(through(run), 1) for run in self.after]
        buffer = 0
        for index, run in reversed(list(enumerate(self.blocks))):
            size, following = fetched[index], fetched[index - 1] if index else 0
            plan = [(size, 1), (size, run.repeats - 2), (following, 1)] if run.repeats > 1 else [(following, 1)]
            for prefetched, count in plan:
                arrive = (
                    spike("temporaries", size).then(self._gather(prefetched)) if gathered else self._gather_now(size)
                )
                made = run.segment.backward.net[_GRADIENTS]
                spans.append((arrive.then(through(run), finish(run.model_state, made, buffer)), count))
                buffer = (run.model_state.reduced or buffer) if reduces else 0
        spans += [(self.profile.context.backward, 1), *((through(run), 1) for run in self.before)]
        made = sum(run.segment.backward.net[_GRADIENTS] for run in (*self.before, *self.after))
        return [
            *spans,
            (finish(self._root, made, buffer, is_root=True), 1),
            (_temporary(-(self._root.reduced or buffer) if reduces else 0), 1),
        ]

    @property
    def _casts(self) -> bool:
        """Say whether FSDP2 gathers 16-bit weights from fp32 shards, and reduces their gradients in fp32."""
        return self.workload.autocast or self.workload.master_weights

    def _accumulate(self, group: ModelStateBytes, made_bytes: int, fresh: bool) -> Span:
        """Hold a group's 16-bit gradients back from their reduction: widen them one by one, or add them in fp32."""
        if not self._casts or not group.trained:
            return Span()
        wide = [part.elements * part.itemsize * self.sharding.gradients for part in group.trained]
        if not fresh:  # a CPU widens each before it adds
            freed = accumulate((made_bytes * size // group.reduced for size in wide), initial=0)
            copy = 0 if self.profile.cuda else max(size - gone for size, gone in zip(wide, freed, strict=False))
            return spike("temporaries", copy).then(change("gradients", -made_bytes))
        alive = made_bytes * wide[-1] // group.reduced
        return change("gradients", group.reduced - made_bytes).then(spike("gradients", alive))

    def _gather(self, size_bytes: int) -> Span:
        """Return the span of an all-gather. fp32 shards are cast first, and gloo gathers into a buffer of its own."""
        is_narrow = self.workload.master_weights and self.workload.lora  # frozen weights need no master copy
        meanwhile = (size_bytes // self.sharding.weights if self._casts and not is_narrow else 0) + (
            0 if self.profile.cuda else size_bytes
        )
        return _temporary(size_bytes).then(spike("temporaries", meanwhile))

    def _gather_now(self, size_bytes: int) -> Span:
        return self._gather(size_bytes).then(spike("temporaries", size_bytes))

    def _last_gradient_bytes(self, made_bytes: int) -> int:
        """Return the bytes of the root group's last gradient, which FSDP2 holds until the sum is made.

        In a block that gradient is only a vector, but here it is a table.
        """
        trained = self._root.trained
        return made_bytes * trained[-1].elements // sum(part.elements for part in trained) if trained else 0

    def _reduce(
        self, group: ModelStateBytes, made_bytes: int, older_buffer: int, fresh: bool, held_bytes: int = 0
    ) -> Span:
        """Drop a group's gathered weights, and reduce-scatter its whole gradients into this rank's shard."""
        dropped = _temporary(-group.gathered)
        if not group.reduced:
            return dropped
        return dropped.then(
            _temporary(-older_buffer),
            _temporary(group.reduced),
            change("gradients", held_bytes - made_bytes),
            change("gradients", group.gradients),
            spike("temporaries", 0 if self.profile.cuda else group.reduced),  # gloo all-reduces a copy
            change("gradients", -held_bytes - (0 if fresh else group.gradients)),
        )


def _temporary(size_bytes: int) -> Span:
    return change("temporaries", size_bytes)
