"""Lists the training layouts that a request leaves open, and chooses the global batch that they share."""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import cast, get_args

from shardwise.cost.replay.config import share
from shardwise.search.defaults import given_layout, replicas_on, resolve_layout
from shardwise.search.request import Request
from shardwise.search.validity.axes import context_obstacle, expert_count
from shardwise.search.validity.layout import layout_problems
from shardwise.search.validity.problem import Problem, divisors, raise_first
from shardwise.search.validity.runnable import even_degrees, unsupported_layout
from shardwise.search.validity.stacks import stack_problems
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import GPUS_PER_NODE, Cluster
from shardwise.spec.layout import Layout, Loss, Recompute, Schedule, Shard
from shardwise.spec.sharding import sharding_of

# With no global batch given, each device gets about this many tokens a step: eight sequences of the default length
# on a GPU, as in transformers' Trainer, and one on a CPU.
DEVICE_TOKENS = {"gpu": 16_384, "cpu": 2_048}
MOST_DEVICE_SEQUENCES = 8
MOST_STEP_TOKENS = 2**22  # 4M tokens, the batch that Llama 2 was pre-trained with

MOST_LONG_STEP_TOKENS = 2**24  # Llama 3 kept 16M tokens a step as its sequences grew to 128k

# The fewest positions that context parallelism leaves a rank: on one node, where the space is small, and on more.
LEAST_CONTEXT_TOKENS = 256, 2048
MOST_MICRO_BATCH_TOKENS = 2**18  # kernels gain nothing from more
VIRTUAL_STAGES = (2, 4, 8)
_SHARDS: tuple[Shard, ...] = get_args(Shard)
HYBRID_SHARDS: tuple[Shard, ...] = ("gradients", "full")  # they talk in every micro-batch, so HSDP has the most to save
_SET_LATER = ("batch", "grad_accum", "shard", "defer_reduce", "sequence_parallel", "schedule", "virtual_stages")


class Candidates:
    """This class lists the candidate layouts of a request, and holds fixed whatever the request gives.

    Unless the request describes another trainer, shardwise can run every candidate.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.settings = request.settings
        self.workload = request.workload
        self.chooses_loss = self.workload.facts.has_chunked_loss and not self.settings.loss
        self.global_batch = choose_global_batch(request)

    def base_layouts(self) -> list[Layout]:
        """Return the valid layouts, before any saving of memory that only costs speed. Raise if there is none."""
        raise_first(stack_problems(self.workload, given_layout(self.settings), self.request.cluster))
        base_layouts = [candidate for mesh in self._meshes() for candidate in self._candidates_on(mesh)]
        if not base_layouts:
            raise self._refusal()
        meant = [candidate for candidate in base_layouts if self._puts_flags_to_use(candidate)] or base_layouts
        return self._exportable(meant) if self.request.export_rules else meant

    def _puts_flags_to_use(self, candidate: Layout) -> bool:
        """Say whether every given flag has an effect: `--shard` needs ranks to shard over, and so for tp and pp."""
        settings = self.settings
        return not (
            settings.shard not in (None, candidate.shard)
            or (candidate.dp_replicate > 1 and candidate.shard == "none" and settings.shard is None)
            or (settings.defer_reduce and not candidate.defer_reduce)
            or (candidate.tp == 1 and settings.sequence_parallel)
            or (candidate.pp == 1 and (settings.schedule not in (None, "1f1b") or (settings.virtual_stages or 1) > 1))
        )

    def savings(self, candidate: Layout) -> tuple[list[Loss], list[Recompute]]:
        """Return the losses and kinds of activation checkpointing open to a candidate, from fastest to leanest."""
        losses: list[Loss] = ["chunked"] if self.chooses_loss and candidate.loss != "chunked" else []
        is_set = self.settings.recompute or "activations" in candidate.offload
        recomputes: list[Recompute] = [] if is_set else ["attention", "selective", "full"]
        return (
            [candidate.loss, *(loss for loss in losses if self.allows(candidate.replace(loss=loss)))],
            [candidate.recompute, *(what for what in recomputes if self.allows(candidate.replace(recompute=what)))],
        )

    def recomputes_counts(self, candidate: Layout) -> bool:
        """Say whether the search may checkpoint only as many of a candidate's blocks as it must."""
        where = self.workload.facts.recomputes_counts
        has_counts = where == "anywhere" or (where == "outside-pipelines" and candidate.pp == 1)
        return has_counts and self.allows(candidate.replace(recompute=1))

    def quieter_forms(self, base: Layout) -> list[Layout]:
        """Return the forms of a ZeRO-2 or ZeRO-3 layout that trade memory for traffic: HSDP, and deferred reduction."""
        forms = [base, *([] if self.settings.dp_replicate else hybrids(base, self.request.cluster))]
        may_defer = self.settings.defer_reduce is None and self.workload.facts.can_defer_reduce
        if may_defer and base.can_defer_reduce and sharding_of(self.workload, base).shards_weights:
            forms += [form.replace(defer_reduce=True) for form in forms]
        return [form for form in forms[1:] if self.allows(form)]

    def allows(self, layout: Layout) -> bool:
        """Say whether the stack can run a whole layout, with its batch and schedule, and the export express it."""
        return self._runs(layout) and not self._export_problems(layout)

    def _export_problems(self, layout: Layout) -> list[Problem]:
        rules = self.request.export_rules
        return list(rules(self.request.model, self.workload, layout)) if rules else []

    def _exportable(self, layouts: list[Layout]) -> list[Layout]:
        """Keep what the export can express, or raise for the layout that comes closest."""
        problems = {layout: self._export_problems(layout) for layout in layouts}
        if kept := [layout for layout in layouts if not problems[layout]]:
            return kept
        raise min(problems.values(), key=len)[0].error()

    def _runs(self, layout: Layout) -> bool:
        if any(stack_problems(self.workload, layout, self.request.cluster)):
            return False
        return not self.workload.facts.runs_here or not any(
            unsupported_layout(self.request.model, self.workload, layout)
        )

    def _meshes(self) -> Iterator[Layout]:
        request, settings = self.request, self.settings
        shape, devices = request.model.shape, request.devices
        # Tensor parallelism talks in every layer, which only the links within a node can bear.
        degrees = [tp for tp in even_degrees(shape) if tp <= request.cluster.ranks_per_node] if shape else [1]
        if settings.dp and settings.pp:
            degrees = divisors(devices)
        # What is not searched stays as it was given. The rest is set further on.
        fixed = given_layout(settings.replace(**dict.fromkeys(_SET_LATER)))
        for tp in [settings.tp] if settings.tp else degrees:
            for pp in [settings.pp] if settings.pp else divisors(max(devices // tp, 1)):
                for cp in [settings.cp] if settings.cp else self._context_degrees(max(devices // (tp * pp), 1)):
                    mesh = fixed.replace(tp=tp, pp=pp, cp=cp, sequence_parallel=tp > 1)
                    mesh = mesh.replace(dp=settings.dp or max(devices // mesh.ranks_per_replica, 1))
                    for each in [mesh] if settings.ep else self._with_experts(mesh):
                        if not layout_problems(request.model, self.workload, each, request.cluster, to_run=False):
                            yield each

    def _context_degrees(self, ranks: int) -> list[int]:
        request = self.request
        if context_obstacle(request.model.shape):
            return [1]
        if self.settings.dp and self.settings.tp and self.settings.pp:
            return divisors(ranks)
        least = LEAST_CONTEXT_TOKENS[request.devices > request.cluster.ranks_per_node]
        seq, is_ring = self.workload.seq, self.workload.facts.layers.context == "ring"
        # A ring gives each rank two equal chunks, to balance causal work.
        return [cp for cp in divisors(ranks) if cp == 1 or (seq >= cp * least and not (is_ring and seq % (2 * cp)))]

    def _with_experts(self, mesh: Layout) -> list[Layout]:
        """List a mesh with each expert-parallel degree. Among many nodes, a degree that fills none gains nothing."""
        degrees = divisors(gcd(expert_count(self.request.model.shape), mesh.shard_ranks * mesh.tp))
        least = min(degrees[-1], GPUS_PER_NODE) if mesh.ranks > GPUS_PER_NODE else 1
        return [mesh.replace(ep=ep) for ep in degrees if ep == 1 or ep >= least]

    def _candidates_on(self, mesh: Layout) -> Iterator[Layout]:
        settings = self.settings
        # Context and expert parallelism are there to divide activations, so they go with sequence parallelism.
        divided = (
            [True] if max(mesh.cp, mesh.ep) > 1 and share(self.workload.seq, mesh.cp) % mesh.tp == 0 else [False, True]
        )
        divided = divided if settings.sequence_parallel is None else [settings.sequence_parallel]
        for shard, sequence_parallel in product(self._shards(mesh), divided if mesh.tp > 1 else [False]):
            split = mesh.replace(shard=shard, sequence_parallel=sequence_parallel)
            if self._runs(split):
                for batch, grad_accum in self._batches(mesh):
                    for schedule, virtual in self._schedules(mesh.pp, grad_accum):
                        whole = split.replace(
                            batch=batch, grad_accum=grad_accum, schedule=schedule, virtual_stages=virtual
                        )
                        yield whole.replace(defer_reduce=whole.can_defer_reduce) if settings.defer_reduce else whole

    def _shards(self, mesh: Layout) -> list[Shard]:
        facts = self.workload.facts
        if mesh.shard_ranks == 1 and not self.workload.zero:  # DeepSpeed's stages differ on one rank too
            return ["none"]
        opened = [cast(Shard, self.settings.shard)] if self.settings.shard else _SHARDS
        if self.workload.zero:  # an offload raises a stage that lacks it, which only its own flag may ask for
            kept = [each for each in opened if sharding_of(self.workload, mesh.replace(shard=each)).stage == each]
            return kept or list(opened if self.request.asked.offload else ())
        if self.settings.shard:
            return list(opened)
        if mesh.offloads_state and facts.gradients.offloads_by_fsdp:  # offloaded state is sharded in any case
            opened = HYBRID_SHARDS
        return [each for each in opened if mesh.pp == 1 or facts.shards_in_pipelines or each not in HYBRID_SHARDS]

    def _batches(self, mesh: Layout) -> list[tuple[int, int]]:
        batch, grad_accum, dp = self.settings.batch, self.settings.grad_accum, mesh.dp
        if self.global_batch is None:
            return [(batch or 1, grad_accum or 1)]
        if self.global_batch % dp:
            return []
        own = self.global_batch // dp
        pairs = [(size, own // size) for size in divisors(own)]
        pairs = [pair for pair in pairs if batch in (None, pair[0]) and grad_accum in (None, pair[1])]
        if mesh.cp > 1 and not (self.settings.cp or self.settings.dp):  # whole sequences to more replicas beat parts
            return [pair for pair in pairs if batch or grad_accum or gcd(pair[0], mesh.cp) == 1][:2]
        most = MOST_MICRO_BATCH_TOKENS * mesh.cp
        return pairs[:1] + [pair for pair in pairs[1:] if pair[0] * self.workload.seq <= most]

    def _schedules(self, pp: int, grad_accum: int) -> list[tuple[Schedule, int]]:
        if pp == 1:
            return [("1f1b", 1)]
        schedule, virtual = self.settings.schedule, self.settings.virtual_stages
        # GPipe has the bubble of 1F1B and holds more, so it is tried only when asked for.
        plain: list[tuple[Schedule, int]] = [("gpipe" if schedule == "gpipe" else "1f1b", 1)]
        if virtual == 1 or (schedule in ("gpipe", "1f1b") and not virtual):
            return plain
        counts = [virtual] if virtual else VIRTUAL_STAGES
        woven: list[tuple[Schedule, int]] = [
            ("interleaved", n) for n in counts if pp * n <= self.request.model.id.blocks
        ]
        if schedule or virtual:
            return woven if schedule in (None, "interleaved") else []
        return plain + (woven if grad_accum % pp == 0 else [])  # whole rounds of micro-batches, as Megatron-LM needs

    def _refusal(self) -> InputError:
        """Make the error for when no layout is left, from what is wrong with the plainest that the flags allow."""
        request, settings = self.request, self.settings
        layout = resolve_layout(request.model, settings.replace(shard=settings.shard or "none"), request.cluster)
        problems = layout_problems(request.model, self.workload, layout, request.cluster, to_run=False)
        for problem in problems or unsupported_layout(request.model, self.workload, layout):
            return problem.error()
        return InputError(
            f"no split of {request.devices:,} devices goes with these flags", "leave out some, and `plan` will choose"
        )


def hybrids(layout: Layout, cluster: Cluster) -> list[Layout]:
    """Return the HSDP forms of a ZeRO-2 or ZeRO-3 layout whose shard groups fill fewer, whole nodes."""
    if layout.shard not in HYBRID_SHARDS or layout.dp_replicate > 1 or cluster.compute_kind != "gpu":
        return []
    forms = (layout.replace(dp_replicate=groups) for groups in divisors(layout.dp)[1:])
    whole = (form for form in forms if form.shard_ranks > 1 and form.stride("dp_replicate") % form.ep == 0)
    return [form for form in whole if form.stride("dp_replicate") % cluster.ranks_per_node == 0]


def choose_global_batch(request: Request) -> int | None:
    """Choose the sequences in a step, the same for every candidate, or None where dp and the flags decide them."""
    settings, devices = request.settings, request.devices
    if settings.global_batch:
        return settings.global_batch
    if settings.batch and settings.grad_accum:
        return None
    replicas = replicas_on(settings, devices)
    if settings.batch:
        return settings.batch * replicas * (settings.pp or 1)
    if settings.grad_accum:
        return settings.grad_accum * replicas
    tokens = min(DEVICE_TOKENS[request.cluster.compute_kind], MOST_STEP_TOKENS // devices)
    sequences = min(max(tokens // request.workload.seq, 1), MOST_DEVICE_SEQUENCES)
    total = devices * (1 << sequences.bit_length() - 1)
    can_divide = not (context_obstacle(request.model.shape) or settings.dp or settings.cp == 1)
    while can_divide and total % 2 == 0 and total * request.workload.seq > MOST_LONG_STEP_TOKENS:
        total //= 2
    return total
