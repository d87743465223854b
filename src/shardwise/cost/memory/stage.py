"""Predicts memory through one micro-batch's forward and backward pass on one pipeline stage."""

from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

from shardwise.cost.buckets import BucketLoad, Turns, bucket_load, bucket_turns
from shardwise.cost.memory.model_state import ModelStateBytes, model_state
from shardwise.cost.segments import Profile, Segment, Weight, dense_and_routed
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


class _Group(NamedTuple):
    """A group holds the weights that FSDP2 gathers in one collective, from so many ranks."""

    state: ModelStateBytes
    ranks: int
    made_bytes: int  # of whole gradients, by its backward pass
    weights: tuple[Weight, ...] = ()

    @property
    def buffer_bytes(self) -> int:
        return self.state.gathered if self.ranks > 1 else 0


class StageMemory:
    def __init__(self, profile: Profile, workload: Workload, layout: Layout, index: int, blocks: range) -> None:
        self.profile, self.workload, self.layout = profile, workload, layout
        self.sharding = sharding_of(workload, layout)
        self.stays_gathered = self.sharding.gathers_once and layout.grad_accum > 1  # until its last backward pass
        # A CPU's memory is the RAM, though DeepSpeed keeps its copies for offloading even there.
        if self.sharding.in_ram and not profile.cuda and not workload.facts.gradients.zero_engine:
            self.sharding = self.sharding._replace(in_ram=())
        self.is_first, self.is_last = index == 0, index == layout.stage_count - 1
        runs = groupby(profile.blocks[blocks.start : blocks.stop])
        self.blocks = [self._run_of(segment, len(list(run))) for segment, run in runs]
        self.before = [self._run_of(profile.embedding)] if self.is_first else []
        self.after = [self._run_of(profile.head)] if self.is_last else []
        self.runs = [*self.before, *self.blocks, *self.after]
        self._sums_experts = layout.dp_replicate * layout.expert_shard_ranks > 1
        has_buckets = (
            (layout.gradient_ranks > 1 or self._sums_experts)
            and self.sharding.gradients == 1
            and not self.sharding.shards_weights
        )
        self._packs = has_buckets and not workload.facts.gradients.flat_buffers
        self._defers = self.sharding.defers_reduce and layout.grad_accum > 1
        self.contents = (self.is_first, self.is_last, *((run.segment, run.repeats) for run in self.blocks))
        self.last_pass_differs = self._packs or self._defers or self.stays_gathered
        self.keeps_gradients = workload.facts.gradients.persistent_buffers and not self.sharding.shards_weights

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
        if not self.sharding.shards_weights:
            spans += [(run.segment.forward, run.repeats) for run in (*self.blocks, *self.after)]
        else:
            spans = self._gathering_forward(spans, gathered)
        spans.append((self.profile.context.released, 1))
        return spans + [(run.segment.released, run.repeats) for run in self.runs]

    def backward(self, *, fresh: bool, gathered: bool = True, last: bool = False) -> Repeats:
        """Return the spans of one backward pass. `fresh` says that it is the step's first, and `last` its last."""
        sent = 0 if self.is_last else self.profile.embedding.output_bytes
        spans = [(change("temporaries", 2 * sent), 1)]  # the caller holds the gradient that it received to the end
        if not self.sharding.shards_weights:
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
        widened, pipelined, ep = self.workload.master_weights, self.layout.pp > 1, self.layout.ep > 1
        load = partial(bucket_load, widened=widened, pipelined=pipelined, ep=ep)
        summed = [(self._summed(run.segment), run.repeats) for run in runs]
        limit = bucket_bytes(sum(count * load(segment, 0).total_bytes for segment, count in summed))
        return bucket_turns([(load(segment, limit), count) for segment, count in summed], limit)

    def _summed(self, segment: Segment) -> Segment:
        """Leave out the weights that have no replica, as under `ep` either the experts or the others may not."""
        if self._sums_experts and self.layout.gradient_ranks > 1:
            return segment
        dense, routed = dense_and_routed(segment)
        return routed if self._sums_experts else dense

    def _start_bucket(self, bucket: BucketLoad) -> Span:
        """Pack a bucket's small gradients, which are then freed. Under ZeRO-1, gloo receives into a buffer."""
        receives = self.sharding.stage == "optimizer" and not self.profile.cuda
        return spike("temporaries", max(bucket.packed_bytes, bucket.largest_bytes) if receives else bucket.copied_bytes)

    # FSDP2. Each block is a group, and the rest of the stage is the root group. Under `ep`, a block's routed experts
    # are a second one. Weights are gathered into one buffer and copied out of it, and gradients are copied into one
    # buffer to be summed. A buffer lives until the next group's exists, so that communication overlaps computation.

    @property
    def _root(self) -> _Group:
        runs = (*self.before, *self.after)
        ends = [run.model_state for run in runs]
        state = ModelStateBytes(
            gradients=sum(end.gradients for end in ends),
            gathered=sum(end.gathered for end in ends),
            reduced=sum(end.reduced for end in ends),
            trained=tuple(part for end in ends for part in end.trained),
        )
        return _Group(state, self.sharding.weights, sum(run.segment.backward.net[_GRADIENTS] for run in runs))

    def _groups(self, run: SegmentRun) -> tuple[_Group, ...]:
        sharding, made = self.sharding, run.segment.backward.net[_GRADIENTS]
        if sharding.expert_ranks is None or not dense_and_routed(run.segment)[1].weights:
            return (_Group(run.model_state, sharding.weights, made, run.segment.weights),)
        parts = dense_and_routed(run.segment)
        dense, routed = (model_state(part, self.workload, sharding) for part in parts)
        of_routed = made * routed.reduced // max(run.model_state.reduced, 1)
        return _Group(dense, sharding.weights, made - of_routed, parts[0].weights), _Group(
            routed, sharding.expert_ranks, of_routed, parts[1].weights
        )

    @property
    def _reshards(self) -> bool:
        return self.sharding.reshards_after_forward

    def _gathering_forward(self, opening: Repeats, gathered: bool) -> Repeats:
        root = self._root
        buffer = 0 if gathered else root.buffer_bytes
        spans = [(_temporary(0 if gathered else buffer + root.state.gathered), 1), *opening]
        for run in self.blocks:
            groups = () if gathered and not self._reshards else self._groups(run)
            left = _temporary(-run.model_state.gathered if self._reshards else 0)
            for count in (1, run.repeats - 1):
                steps = []
                for group in groups:
                    steps += [self._gather(group), _temporary(-buffer), self._unpack(group)]
                    buffer = group.buffer_bytes
                spans.append((Span().then(*steps, run.segment.forward, left), count))
        return [*spans, *((run.segment.forward, 1) for run in self.after), (_temporary(-buffer), 1)]

    def _gathering_backward(self, fresh: bool, gathered: bool, last: bool) -> Repeats:
        adds = self._defers and not fresh and not self._casts  # autograd adds to the whole gradients that are held

        def through(run: SegmentRun) -> Span:
            return run.segment.accumulating if adds else run.segment.backward

        def finish(group: _Group, older_buffer: int, *, is_root: bool = False) -> Span:
            """Return what follows a group's backward pass."""
            held, made = Span(), group.made_bytes
            dropped = _temporary(0 if self.stays_gathered and not last else -group.state.gathered)
            if self._defers:
                held, made = self._accumulate(group, fresh), group.state.reduced if self._casts else made
                if not last:
                    return dropped.then(held) if fresh else held.then(dropped)
            kept = _last_gradient_bytes(group.state, made) if is_root and group.ranks > 1 else 0
            return held.then(dropped, self._reduce(group, made, older_buffer, fresh or self._defers, kept))

        reduces, root = last or not self._defers, self._root
        blocks = [self._groups(run) for run in self.blocks]
        missing = [groups if self._reshards or not gathered else () for groups in blocks]
        # A lone group prefetches only the one before it. An earlier backward pass has cleared that order.
        ready = missing[-1][-1:] if gathered and missing else ()
        spans = [(self._gather(group), 1) for group in ready] if gathered else [(self._copy_out(root, False), 1)]
        spans += [(through(run), 1) for run in self.after]
        buffer = 0
        for index, run in reversed(list(enumerate(self.blocks))):
            groups, own, following = blocks[index], missing[index], missing[index - 1] if index else ()
            plan = [(own, 1), (own, run.repeats - 2), (following, 1)] if run.repeats > 1 else [(following, 1)]
            for coming, count in plan:
                steps = [self._copy_out(group, at >= len(own) - len(ready)) for at, group in enumerate(own)]
                ready = coming[-len(groups) :] if gathered else ()
                steps += [*map(self._gather, reversed(ready)), through(run), finish(groups[-1], buffer)]
                steps += [finish(group, 0) for group in groups[:-1]]
                spans.append((Span().then(*steps), count))
                buffer = (run.model_state.reduced + (0 if groups[-1].state.reduced else buffer)) if reduces else 0
        spans += [(self.profile.context.backward, 1), *((through(run), 1) for run in self.before)]
        return [
            *spans,
            (finish(root, buffer, is_root=True), 1),
            (_temporary(-(root.state.reduced or buffer) if reduces else 0), 1),
        ]

    @property
    def _casts(self) -> bool:
        """Say whether FSDP2 gathers 16-bit weights from fp32 shards, and reduces their gradients in fp32."""
        return self.workload.autocast or self.workload.master_weights

    def _accumulate(self, group: _Group, fresh: bool) -> Span:
        """Hold a group's 16-bit gradients back from their reduction: widen them one by one, or add them in fp32."""
        state, made_bytes = group.state, group.made_bytes
        if not self._casts or not state.trained:
            return Span()
        wide = [part.elements * part.itemsize * group.ranks for part in state.trained]
        if not fresh:  # a CPU widens each before it adds
            freed = accumulate((made_bytes * size // state.reduced for size in wide), initial=0)
            copy = 0 if self.profile.cuda else max(size - gone for size, gone in zip(wide, freed, strict=False))
            return spike("temporaries", copy).then(change("gradients", -made_bytes))
        alive = made_bytes * wide[-1] // state.reduced
        return change("gradients", state.reduced - made_bytes).then(spike("gradients", alive))

    def _gather(self, group: _Group) -> Span:
        """Return the span of an all-gather. Shards are cast or uploaded first, and gloo has a buffer of its own."""
        size = group.buffer_bytes
        is_narrow = self.workload.master_weights and self.workload.lora  # frozen weights need no master copy
        is_copied = (self._casts and not is_narrow) or self.sharding.in_ram
        meanwhile = (size // group.ranks if is_copied else 0) + (0 if self.profile.cuda else size)
        return _temporary(size).then(spike("temporaries", meanwhile))

    def _unpack(self, group: _Group) -> Span:
        """Return the span in which a group's weights appear. A lone rank uploads, casts and copies each in turn."""
        made, uploads = _temporary(group.state.gathered), bool(self.sharding.in_ram)
        if group.ranks > 1 or not (uploads or self._casts):
            return made
        sizes = [weight.stored_bytes for weight in group.weights]
        arriving = 3 if uploads and self._casts else 1  # an fp32 shard is twice its cast
        turns = zip(accumulate(sizes, initial=0), [0, *sizes], sizes, strict=False)
        peak = max((done + max(last + arriving * size, 2 * size) for done, last, size in turns), default=0)
        return spike("temporaries", peak).then(made)

    def _copy_out(self, group: _Group, prefetched: bool) -> Span:
        """Return the span in which a backward pass gets a group's weights, and lets their buffer go."""
        gather = Span() if prefetched else self._gather(group)
        return gather.then(self._unpack(group), _temporary(-group.buffer_bytes))

    def _reduce(self, group: _Group, made_bytes: int, older_buffer: int, fresh: bool, held_bytes: int) -> Span:
        """Reduce-scatter a group's whole gradients into this rank's shard, which goes on to RAM if it is offloaded."""
        reduced = group.state.reduced
        if not reduced:
            return Span()
        own = reduced // group.ranks
        return _temporary(-older_buffer).then(
            _temporary(reduced),
            change("gradients", held_bytes - made_bytes),
            change("gradients", own),
            spike("temporaries", 0 if self.profile.cuda or group.ranks == 1 else reduced),  # gloo all-reduces a copy
            change("gradients", (group.state.gradients if fresh else 0) - own - held_bytes),
        )


def _last_gradient_bytes(root: ModelStateBytes, made_bytes: int) -> int:
    """Return the bytes of the root group's last gradient, which FSDP2 holds until the sum is made.

    In a block that gradient is only a vector, but here it is a table.
    """
    trained = root.trained
    return made_bytes * trained[-1].elements // sum(part.elements for part in trained) if trained else 0


def _temporary(size_bytes: int) -> Span:
    return change("temporaries", size_bytes)
