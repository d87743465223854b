"""Quick, optimistic figures for a layout, which spare the search from looking closely at most of them.

They come from one replay for each way of dividing a layer, at the largest micro-batch, where kernels are at their
best. Temporaries, the head's activations and data-parallel traffic count as nothing.
"""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from shardwise.cost.holdings import holding, sharding_of
from shardwise.cost.profile import gathers_weights
from shardwise.cost.spans import INDEX
from shardwise.search.fitting import Fitter
from shardwise.spec.layout import Layout, Recompute
from shardwise.spec.schedule import Pipeline, in_flight


class _Rates(NamedTuple):
    """For one sequence through the whole model."""

    seconds: float
    saved_bytes: float  # by the blocks, for backward


class _State(NamedTuple):
    """Over all stages."""

    lasting_bytes: int  # the blocks' weights and optimizer state
    gradient_bytes: int  # and their gradients
    whole_bytes: int  # with the embedding and the head


class Floors:
    def __init__(self, fitter: Fitter, largest_batch: int) -> None:
        self.fitter = fitter
        self.batch = largest_batch
        self._rates: dict[tuple[object, ...], _Rates] = {}
        self._states: dict[tuple[object, ...], _State] = {}

    def state_bytes(self, frame: Layout) -> int:
        """Weights, gradients and optimizer state, if the stages could share them evenly."""
        return self._state(frame).whole_bytes // frame.pp

    def seconds(self, frame: Layout) -> float:
        """For each sequence: even stages that wait for nothing but the pipeline's bubble."""
        slots = 1 + (frame.pp - 1) / frame.virtual_stages / frame.grad_accum
        return slots * self._rates_of(frame, frame.recompute).seconds / (frame.dp * frame.pp)

    def recompute_seconds(self, frame: Layout, recomputes: list[Recompute]) -> float:
        """What recomputation adds to each sequence, at least, for the frame to fit. Infinite if it cannot."""
        if self.state_bytes(frame) > self.fitter.room_bytes:
            return math.inf
        # Recomputing attention alone counts as free.
        kept = self._rates_of(frame, "attention" if "attention" in recomputes else frame.recompute)
        if self._may_fit(frame, kept):
            return 0.0
        whole = self._rates_of(frame, recomputes[-1])
        if not self._may_fit(frame, whole):
            return math.inf
        room = self.fitter.room_bytes * frame.pp - self._held_bytes(frame)
        over = [max(kept.saved_bytes - room / sequences, 0) for sequences in _sequences_held(frame)]
        share = sum(min(size / (kept.saved_bytes - whole.saved_bytes), 1) for size in over) / frame.pp
        return share * max(whole.seconds - kept.seconds, 0) / (frame.dp * frame.pp)

    def saves_memory(self, frame: Layout, recompute: Recompute) -> bool:
        """Whether it frees at least a hundredth. Fused attention keeps no scores, so there is nothing to free."""
        return self._rates_of(frame, recompute).saved_bytes < 0.99 * self._rates_of(frame, frame.recompute).saved_bytes

    def _may_fit(self, frame: Layout, rates: _Rates) -> bool:
        """Whether the shares of the blocks that the ranks have room for add up to all of them."""
        held, room = self._held_bytes(frame), self.fitter.room_bytes
        return sum(room / (held + sequences * rates.saved_bytes) for sequences in _sequences_held(frame)) >= 1

    def _held_bytes(self, frame: Layout) -> int:
        """What lies beside the activations. Gradients do, once a backward pass has come before a forward one."""
        state = self._state(frame)
        steady = frame.grad_accum > frame.pp and frame.schedule == "1f1b"
        return state.lasting_bytes + state.gradient_bytes * steady

    def _reference(self, frame: Layout, recompute: Recompute) -> Layout:
        return frame.replace(batch=self.batch, pp=1, recompute=recompute)

    def _rates_of(self, frame: Layout, recompute: Recompute) -> _Rates:
        key = (frame.tp, frame.sequence_parallel, gathers_weights(self.fitter.workload, frame), frame.loss, recompute)
        if key not in self._rates:
            layout = self._reference(frame, recompute)
            saved = sum(block.forward.net[INDEX["activations"]] for block in self.fitter.profile(layout).blocks)
            self._rates[key] = _Rates(sum(self.fitter.costs(layout)) / self.batch, saved / self.batch)
        return self._rates[key]

    def _state(self, frame: Layout) -> _State:
        key = (frame.dp, frame.tp, frame.shard)
        if key not in self._states:
            workload = self.fitter.workload
            profile = self.fitter.profile(self._reference(frame, frame.recompute))
            sharding = sharding_of(workload, frame.replace(pp=1))
            blocks = [(holding(block, workload, sharding), n) for block, n in Counter(profile.blocks).items()]
            lasting = sum((held.weights + held.optimizer) * count for held, count in blocks)
            gradients = sum(held.gradients * count for held, count in blocks)
            ends = (holding(end, workload, sharding) for end in (profile.embedding, profile.head))
            rest = sum(held.weights + held.gradients + held.optimizer for held in ends)
            self._states[key] = _State(lasting, gradients, lasting + gradients + rest)
        return self._states[key]


def _sequences_held(frame: Layout) -> list[float]:
    """How many sequences' activations each rank holds at most, for each of its blocks."""
    enough = frame.grad_accum if frame.schedule == "gpipe" else min(frame.grad_accum, 4 * frame.pp)  # to fill the pipe
    pipeline = Pipeline(frame.schedule, frame.pp, frame.virtual_stages, enough)
    return [frame.batch * passes / frame.virtual_stages for passes in _passes_held(pipeline)]


@lru_cache(maxsize=1024)
def _passes_held(pipeline: Pipeline) -> list[int]:
    return [in_flight(pipeline, rank) for rank in range(pipeline.pp)]
