"""Gives quick lower bounds on a layout's time and memory, which let the search prune most candidates.

They come from one replay for each way of dividing a layer, at the largest micro-batch, where kernels are at their
best. Temporaries, the head's activations and data-parallel traffic count as nothing.
"""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from shardwise.cost.memory.model_state import model_state
from shardwise.cost.spans import INDEX
from shardwise.search.layouts.evaluate import LayoutEvaluator
from shardwise.spec.layout import Layout, Recompute
from shardwise.spec.schedule import Pipeline, in_flight
from shardwise.spec.sharding import sharding_of


class _SequenceCost(NamedTuple):
    """This is the cost of one sequence through the whole model."""

    seconds: float
    saved_bytes: float  # by the blocks, for backward


class _StateBytes(NamedTuple):
    """These are the bytes of a rank's model state, summed over all pipeline stages."""

    lasting_bytes: int  # the blocks' weights and optimizer state
    gradient_bytes: int  # and their gradients
    whole_bytes: int  # with the embedding and the head


class LowerBounds:
    def __init__(self, evaluator: LayoutEvaluator, largest_batch: int) -> None:
        self.evaluator = evaluator
        self.batch = largest_batch
        self._costs: dict[tuple[object, ...], _SequenceCost] = {}
        self._states: dict[tuple[object, ...], _StateBytes] = {}

    def state_bytes(self, candidate: Layout) -> int:
        """Return a rank's weights, gradients and optimizer state in bytes, if stages could divide them evenly."""
        return self._state(candidate).whole_bytes // candidate.pp

    def seconds(self, candidate: Layout) -> float:
        """Return a lower bound on the time per sequence, with even stages that wait only in the pipeline bubble."""
        slots = 1 + (candidate.pp - 1) / candidate.virtual_stages / candidate.grad_accum
        return slots * self._cost_of(candidate, candidate.recompute).seconds / candidate.micro_batches_at_once

    def recompute_seconds(self, candidate: Layout, recomputes: list[Recompute]) -> float:
        """Return a lower bound on the time per sequence that activation checkpointing adds to make a candidate fit.

        It is infinite if the candidate cannot fit.
        """
        if self.state_bytes(candidate) > self.evaluator.room_bytes:
            return math.inf
        # What is milder than recomputing whole blocks counts as free.
        kept = self._cost_of(candidate, recomputes[max(len(recomputes) - 2, 0)])
        if self._may_fit(candidate, kept):
            return 0.0
        whole = self._cost_of(candidate, recomputes[-1])
        if not self._may_fit(candidate, whole):
            return math.inf
        room = self.evaluator.room_bytes * candidate.pp - self._held_bytes(candidate)
        over = [max(kept.saved_bytes - room / sequences, 0) for sequences in _sequences_held(candidate)]
        share = sum(min(size / (kept.saved_bytes - whole.saved_bytes), 1) for size in over) / candidate.pp
        return share * max(whole.seconds - kept.seconds, 0) / candidate.micro_batches_at_once

    def saves_memory(self, candidate: Layout, recompute: Recompute) -> bool:
        """Say whether `recompute` frees over 1% of the activations. Fused attention keeps no scores to free."""
        return (
            self._cost_of(candidate, recompute).saved_bytes
            < 0.99 * self._cost_of(candidate, candidate.recompute).saved_bytes
        )

    def _may_fit(self, candidate: Layout, cost: _SequenceCost) -> bool:
        """Say whether the fractions of the blocks that the ranks have room for add up to all of them."""
        held, room = self._held_bytes(candidate), self.evaluator.room_bytes
        return sum(room / (held + sequences * cost.saved_bytes) for sequences in _sequences_held(candidate)) >= 1

    def _held_bytes(self, candidate: Layout) -> int:
        """Return the bytes held beside the activations. Gradients count once a backward pass precedes a forward."""
        state = self._state(candidate)
        steady = candidate.grad_accum > candidate.pp and candidate.schedule == "1f1b"
        return state.lasting_bytes + (state.gradient_bytes if steady else 0)

    def _reference(self, candidate: Layout, recompute: Recompute) -> Layout:
        """Return a candidate with whole sequences, since dividing them only adds to their cost."""
        return candidate.replace(batch=self.batch, pp=1, dp=candidate.gradient_ranks, cp=1, recompute=recompute)

    def _cost_of(self, candidate: Layout, recompute: Recompute) -> _SequenceCost:
        key = (
            candidate.tp,
            candidate.ep,
            candidate.sequence_parallel,
            sharding_of(self.evaluator.workload, candidate).shards_weights,
            candidate.loss,
            recompute,
        )
        if key not in self._costs:
            layout = self._reference(candidate, recompute)
            saved = sum(block.forward.net[INDEX["activations"]] for block in self.evaluator.profile(layout).blocks)
            self._costs[key] = _SequenceCost(sum(self.evaluator.costs(layout)) / self.batch, saved / self.batch)
        whole, cp = self._costs[key], candidate.cp
        return whole if cp == 1 else _SequenceCost(whole.seconds / cp, whole.saved_bytes / cp)

    def _state(self, candidate: Layout) -> _StateBytes:
        key = (candidate.shard_ranks, candidate.tp, candidate.ep, candidate.shard)
        if key not in self._states:
            workload = self.evaluator.workload
            profile = self.evaluator.profile(self._reference(candidate, candidate.recompute))
            sharding = sharding_of(workload, candidate)
            blocks = [(model_state(block, workload, sharding), n) for block, n in Counter(profile.blocks).items()]
            lasting = sum((held.weights + held.optimizer) * count for held, count in blocks)
            gradients = sum(held.gradients * count for held, count in blocks)
            ends = (model_state(end, workload, sharding) for end in (profile.embedding, profile.head))
            rest = sum(held.weights + held.gradients + held.optimizer for held in ends)
            self._states[key] = _StateBytes(lasting, gradients, lasting + gradients + rest)
        return self._states[key]


def _sequences_held(candidate: Layout) -> list[float]:
    """Return the most sequences whose activations each rank holds, for each of its blocks."""
    # So many micro-batches fill the pipeline, and more hold no more.
    enough = candidate.grad_accum if candidate.schedule == "gpipe" else min(candidate.grad_accum, 4 * candidate.pp)
    pipeline = Pipeline(candidate.schedule, candidate.pp, candidate.virtual_stages, enough)
    return [candidate.batch * passes / candidate.virtual_stages for passes in _passes_held(pipeline)]


@lru_cache(maxsize=1024)
def _passes_held(pipeline: Pipeline) -> list[int]:
    return [in_flight(pipeline, rank) for rank in range(pipeline.pp)]
