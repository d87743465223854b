"""Predicts memory through the passes and the update of DeepSpeed's optimizers, on the fullest rank.

Under ZeRO-1 and ZeRO-2 that is taken to be the last, whose gradients come first, while the activations are alive.
"""

from shardwise.cost.memory.optimizer import Trained, step_bytes
from shardwise.cost.memory.stage import StageMemory
from shardwise.cost.memory.zero_buckets import (
    BucketTurn,
    backward_order,
    gathered_bytes,
    touched_elements,
    trained_sizes,
    zero_bucket_turns,
)
from shardwise.cost.segments import Profile
from shardwise.cost.spans import Repeats, Span, change, spike
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.workload import DTYPE_BYTES, Workload

_FP32, _FP64 = 4, 8  # a gradient's norm is taken of a copy in fp64
_UNSHARDED_BUCKET = 500_000_000  # elements; no key sets it


class ZeroStageMemory(StageMemory):
    def __init__(self, profile: Profile, workload: Workload, layout: Layout, index: int, blocks: range) -> None:
        super().__init__(profile, workload, layout, index, blocks)
        assert workload.zero
        self.config, self.stage, self.itemsize = workload.zero, self.sharding.stage, DTYPE_BYTES[workload.compute_dtype]
        self.offloads = "optimizer" in self.sharding.in_ram
        self.keeps_gradients, self.last_pass_differs = self.stage == "full", True
        sizes, self.ranks = trained_sizes(profile), self.sharding.optimizer
        self.trained, self.largest = sum(sizes), max(sizes, default=0)
        self.partition = -(-self.trained // self.ranks)
        self.touched_bytes = self.itemsize * touched_elements(sizes, self.ranks)
        self.turns = zero_bucket_turns(profile, self.config.reduce_bucket_size, self.ranks, self.stage == "full")

    @property
    def bucket_bytes(self) -> int:
        """Return the bytes of the reduce buckets, which have their set size however small the model."""
        count = {"none": 0, "full": 1}.get(self.stage, 2 if self.config.overlap_comm else 1)
        return count * self.config.reduce_bucket_size * self.itemsize

    @property
    def _copies_weights(self) -> bool:
        """Say whether ZeRO-3 gathers into copies. A lone rank uses its shards as they are, unless they are in RAM."""
        return self.ranks > 1 or ("weights" in self.sharding.in_ram and self.profile.cuda)

    @property
    def gathered(self) -> list[int]:
        return [size * self._copies_weights for size in gathered_bytes(self.profile, self.config)]

    @property
    def host_bytes(self) -> int:
        if not self.offloads or self.stage == "full":
            return self.total("host")
        accumulated = self.partition if self.layout.grad_accum > 1 else 0
        return self.total("host") + self.itemsize * (self.largest + accumulated)

    def buffers(self) -> Span:
        held = change("optimizer", 0 if self.profile.cuda else self.host_bytes)  # a CPU's memory is the RAM
        if self.stage != "full":
            return held.then(self._temporary(self.largest if self.offloads else 0))
        threshold = self.config.stage3_param_persistence_threshold
        persistent = sum(
            run.repeats * weight.stored_bytes
            for run in self.runs
            for weight in run.segment.weights
            if weight.count <= threshold and not weight.tied
        )
        return held.then(change("weights", persistent * self._copies_weights), change("temporaries", self.bucket_bytes))

    def _temporary(self, elements: int) -> Span:
        return change("temporaries", elements * self.itemsize)

    def _gathering_forward(self, opening: Repeats, gathered: bool) -> Repeats:
        later = [(run.segment.forward, run.repeats) for run in (*self.blocks, *self.after)]
        return [(change("temporaries", self.gathered[0]), 1), *opening, *later]

    def backward(self, *, fresh: bool, gathered: bool = True, last: bool = False) -> Repeats:
        if self.stage == "full":
            return self._sharded_backward()
        if self.stage == "gradients":
            return self._partitioning_backward(fresh, last)
        return self._whole_backward(fresh, last)

    def _passes(self, fresh: bool = False) -> list[Span]:
        """Return each segment's backward pass. Unless it is `fresh`, a gradient is freed as soon as it is made."""
        *rest, embedding = (each.backward if fresh else each.accumulating for each in backward_order(self.profile))
        return [*rest, self.profile.context.backward.then(embedding)]

    def _reducing(self, turn: BucketTurn) -> int:
        """Return the bytes that a reduction takes for a moment. gloo reduce-scatters a copy of its own."""
        by_gloo = turn.reduced if self.stage == "full" and not self.profile.cuda else 0
        return self.itemsize * (turn.copied + by_gloo)

    def _bucketed(self, extra: list[int]) -> list[Span]:
        """Return each segment's pass with the bucket's work, and then the last reduction.

        `extra` holds more bytes for each reduction. A head's gradient is reduced after its logits are gone.
        """
        spans = []
        for index, (body, turn) in enumerate(zip([*self._passes(), Span()], self.turns, strict=True)):
            waiting, reducing = self.itemsize * turn.waiting, self._reducing(turn) + extra[index]
            if index in (0, len(self.turns) - 1):
                spans.append(body.then(spike("gradients", waiting + reducing)))
            else:
                beside = reducing if index == len(self.turns) - 2 else max(waiting, reducing)
                spans.append(change("gradients", beside).then(body, change("gradients", -beside)))
        return spans

    def _sharded_backward(self) -> Repeats:
        held = [*self.gathered, 0]
        spans = self._bucketed([0] * len(held))
        changes = [change("temporaries", now - before) for before, now in zip([held[0], *held], held, strict=False)]
        return [(moved.then(span), 1) for moved, span in zip(changes, spans, strict=True)]

    def _partitioning_backward(self, fresh: bool, last: bool) -> Repeats:
        """ZeRO-2 fills a new partition in each pass, which it then adds to the first pass's."""
        norms = [_FP64 * turn.own_piece if self.offloads and last else 0 for turn in self.turns]
        spans = self._bucketed(norms)
        first = next((index for index, turn in enumerate(self.turns) if turn.reduced), 0)
        if not self.offloads:
            made = self.touched_bytes
            spans[first] = change("gradients", made).then(spans[first]) if first else self._after_head(made, spans[0])
        else:  # until a step's last pass, nothing frees an oversized gradient of the rank's own
            kept = [0 if last else self.itemsize * turn.oversized for turn in self.turns]
            spans = [span.then(change("gradients", size)) for span, size in zip(spans, kept, strict=True)]
            made = sum(kept)
        spans[0] = self._with_bucket(spans[0])
        freed = change("gradients", 0 if fresh and not self.offloads else -made)
        return [*((span, 1) for span in spans), (change("temporaries", -self.bucket_bytes).then(freed), 1)]

    def _after_head(self, made_bytes: int, head: Span) -> Span:
        waiting = self.itemsize * self.turns[0].waiting + self._reducing(self.turns[0])
        return head.then(change("gradients", made_bytes), spike("gradients", waiting))

    def _with_bucket(self, head: Span) -> Span:
        """Add the buckets to the head's pass. They are made when its gradient arrives, after the loss's is gone."""
        reduced = self.itemsize * self.turns[0].waiting + self._reducing(self.turns[0])
        made = max(
            (weight.count for weight in self.profile.head.weights if weight.trainable and not weight.tied), default=0
        )
        return head.then(
            change("temporaries", self.bucket_bytes), spike("gradients", max(reduced, made * self.itemsize))
        )

    def _whole_backward(self, fresh: bool, last: bool) -> Repeats:
        """Stages 0 and 1 keep whole gradients, and reduce them after a step's last pass."""
        spans = self._passes(fresh)
        spans.insert(1, change("temporaries", self.bucket_bytes if fresh else 0))
        if last and self.stage == "none":
            spans.append(spike("temporaries", self.itemsize * min(self.trained, _UNSHARDED_BUCKET)))
        elif last:
            own = _FP64 * min(self.largest, self.partition) if self.offloads else self.touched_bytes
            if fresh and self.config.overlap_comm and not self.offloads:  # its own moved one by one, as they came
                own = self.itemsize * min(self.largest, self.partition)
            spans += [spike("gradients", own), change("temporaries", -self.bucket_bytes)]
        return [(span, 1) for span in spans]

    def update(self, kind: DeviceKind) -> Span:
        """Return the update's span, from the gradients at their nominal size."""
        if self.offloads:
            return change("gradients", -self.total("gradients"))
        if self.stage == "full":
            piece = -(-self.largest // self.ranks)
            size = min(self.partition, self.config.sub_group_size + piece // 2) if self.config.sub_group_size else piece
            size, held, freed = max(size, piece), 0, 0
        else:
            size, piece = self.partition, min(self.largest, self.partition)
            held, freed = self.touched_bytes - self.total("gradients"), self.touched_bytes
        # The gradients are flattened and then widened, and the optimizer sees one tensor.
        flat = Trained(size, size, _FP32)
        return change("gradients", held).then(
            spike("temporaries", _FP64 * piece),
            change("temporaries", _FP32 * size),
            spike("temporaries", self.itemsize * size if self.workload.master_weights else 0),
            change("gradients", -freed),
            spike("temporaries", step_bytes(self.workload, kind, [flat], _FP32 * size)),
        )
