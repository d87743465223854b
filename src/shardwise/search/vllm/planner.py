"""Searches for the set-up with the most throughput within the limits on latency.

A figure meets a limit if the top of its range does, which leaves a margin for the error of the prediction.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from shardwise.cost.vllm.predict import ServingOutcome, outcome_of, outcome_within_states, spread
from shardwise.search.vllm.request import VllmRequest, described_setup, server_defaults, split_problem
from shardwise.spec.vllm import LoadPoint, VllmSetup

STEP_TOKENS = (1024, 2048, 8192, 16384)
MOST_SEQS = 1024
MOST_STAGES = 16
WORTHWHILE = 0.03  # the gain for which a plan leaves vLLM's default, or takes a pipeline or expert parallelism
LEAST_SEQS = 16  # so that a small burst does not queue


class Limits(NamedTuple):
    """These are the most seconds that may be predicted, so that the user's limits hold with a margin."""

    ttft: float
    tpot: float

    def excess(self, found: ServingOutcome) -> float:
        """Return the factor by which the limits would have to grow."""
        return max(found.ttft / self.ttft, found.tpot / self.tpot)


class VllmPlanner:
    def __init__(self, request: VllmRequest) -> None:
        self.request, self.model = request, request.served
        self.base = described_setup(request)
        given = {name: getattr(request.settings, name) or float("inf") for name in Limits._fields}
        self.limits = Limits(**{name: limit / spread(name, self.model.shape) for name, limit in given.items()})

    def ranked(self) -> list[ServingOutcome]:
        """Return the best set-up of each split that starts: those that carry the load first, by their speed."""
        best = [max(found, key=self.merit) for split in self.splits() if (found := list(self._loaded(split)))]
        return sorted(best, key=self.merit, reverse=True)

    def carries(self, found: ServingOutcome) -> bool:
        """Say whether the limits hold, and no request waits for room."""
        return found.is_safe and self.limits.excess(found) <= 1 and self._has_room(found)

    def merit(self, found: ServingOutcome) -> tuple[float, ...]:
        setup, usual = found.setup, self.base.prefill_chunk
        handicap = 1 + WORTHWHILE * ((setup.prefill_chunk != usual) + (setup.pp > 1) + (setup.ep > 1))
        excess = max(self.limits.excess(found), 1)
        has_room = self._has_room(found)
        # A queue speeds up the few who run. Only a limit on the first token bounds the others' wait.
        queue_is_fine = has_room or self.request.settings.ttft is not None
        return found.is_safe, queue_is_fine, -excess, has_room, found.tokens_per_second / handicap

    def fewest_gpus(self) -> ServingOutcome | None:
        """Return the set-up on the fewest of the listed GPUs that carries the load."""
        found = []
        for split in self.splits():

            def carried(replicas: int, split: VllmSetup = split) -> list[ServingOutcome]:
                return [each for each in self._loaded(split.replace(dp=replicas)) if self.carries(each)]

            counts = range(self.request.settings.dp or 1, split.dp + 1)
            if carried(split.dp):
                found += carried(counts[bisect_left(counts, True, key=lambda count: bool(carried(count)))])
        return max(found, key=lambda each: (-each.setup.gpus, self.merit(each)), default=None)

    def by_load(self, found: ServingOutcome) -> Iterator[LoadPoint]:
        """Yield what a set-up does as its users double, for as long as its cache holds them."""
        setup, users = found.setup, 1
        while (
            users <= MOST_SEQS and (loaded := self.outcome(setup, users * setup.dp)).starts and self._has_room(loaded)
        ):
            yield LoadPoint(
                layout=split_words(setup),
                concurrency=users * setup.dp,
                ttft_seconds=loaded.ttft,
                tpot_seconds=loaded.tpot,
                tokens_per_second_per_gpu=loaded.tokens_per_second / setup.gpus,
            )
            users *= 2

    def splits(self) -> Iterator[VllmSetup]:
        settings, cluster, shape = self.request.settings, self.request.cluster, self.model.shape
        gpus, has_experts = self.request.gpus, shape.has_experts
        within_node = range(1, min(gpus, cluster.ranks_per_node) + 1)
        for tp in [self.base.tp] if settings.tp or (settings.ep or 1) > 1 else within_node:
            for pp in [settings.pp] if settings.pp else _stage_counts(gpus // tp):
                for ep in [settings.ep] if settings.ep else dict.fromkeys((1, tp if has_experts else 1)):
                    split = self.base.replace(tp=tp, pp=pp, ep=ep, dp=settings.dp or max(gpus // (tp * pp), 1))
                    if not split_problem(shape, split, gpus):
                        yield split

    def outcome(self, split: VllmSetup, concurrency: int) -> ServingOutcome:
        """Predict a split under a load, with as many sequences as that needs. Fewer leave more to the cache."""
        needed = min(max(-(-concurrency // split.dp), LEAST_SEQS), MOST_SEQS, split.prefill_chunk)
        setup = split.replace(concurrency=concurrency, max_seqs=self.request.settings.max_seqs or needed)
        predicted = outcome_of if self.request.settings.max_seqs else outcome_within_states
        return predicted(self.model, setup, self.request.cluster)

    def _loaded(self, split: VllmSetup) -> Iterator[ServingOutcome]:
        """Yield a split under each token budget: with the given load, or else with the most users that it carries."""
        settings, usual = self.request.settings, server_defaults(self.request.cluster.smallest)[0]
        least = max(self.model.least_step_tokens, settings.max_seqs or 0)
        tried = sorted({max(tokens, least) for tokens in (usual, *STEP_TOKENS)})
        budgets = [split.prefill_chunk] if settings.prefill_chunk is not None else tried
        for tokens in budgets:
            chunked = split.replace(prefill_chunk=tokens)
            first = self.outcome(chunked, settings.concurrency or split.dp)
            if not first.starts:  # and a longer step takes more memory
                break
            if settings.concurrency is None and self.carries(first):
                first = self._most_users(chunked, min(first.cached_requests, settings.max_seqs or MOST_SEQS))
            yield first

    def _most_users(self, split: VllmSetup, most: int) -> ServingOutcome:
        users = bisect_left(range(1, most + 1), True, key=lambda n: not self.carries(self.outcome(split, n * split.dp)))
        return self.outcome(split, max(users, 1) * split.dp)

    def _has_room(self, found: ServingOutcome) -> bool:
        setup = found.setup
        return -(-setup.concurrency // setup.dp) <= min(found.cached_requests, setup.max_seqs)


def split_words(setup: VllmSetup) -> str:
    degrees = [f"{name} {degree}" for name in ("tp", "pp") if (degree := getattr(setup, name)) > 1]
    words = " × ".join(degrees) + ", experts divided" * (setup.ep > 1) or "1 GPU"
    return f"{setup.dp:,} replicas of {words}" if setup.dp > 1 else words


def _stage_counts(most: int) -> list[int]:
    """List the pipelines worth trying: powers of two, and any that uses all the GPUs."""
    return [count for count in range(1, min(most, MOST_STAGES) + 1) if most % count == 0 or count.bit_count() == 1]
