"""Says what a ZeRO stage means under a stack. Memory, time, validity and the engine all ask here."""

from typing import NamedTuple

from shardwise.spec.layout import Layout, Shard
from shardwise.spec.workload import Workload


class Sharding(NamedTuple):
    """A sharding says among how many data-parallel ranks each kind of state is divided."""

    weights: int = 1
    gradients: int = 1
    optimizer: int = 1
    # FSDP or ZeRO-3 holds the weights as shards, even on one rank, and casts them as autocast or a master copy would.
    shards_weights: bool = False
    reshards_after_forward: bool = False  # FSDP drops a block's gathered weights until its backward pass
    defers_reduce: bool = False  # FSDP accumulates whole gradients, and reduces them in a step's last micro-batch
    gathers_once: bool = False  # the gathered weights stay from a step's first pass to its last
    in_ram: tuple[str, ...] = ()  # which of the three wait in the host's RAM
    expert_ranks: int | None = None  # what takes the place of those ranks for routed experts, under `--ep`
    stage: Shard = "none"

    @property
    def of_experts(self) -> "Sharding":
        """Return the sharding of routed experts."""
        return self if self.expert_ranks is None else _over(self, self.expert_ranks)._replace(expert_ranks=None)


_UNSHARDED = Sharding()


def _over(sharding: Sharding, ranks: int) -> Sharding:
    gradients = 1 if sharding.stage == "optimizer" else ranks
    return sharding._replace(weights=ranks if sharding.shards_weights else 1, gradients=gradients, optimizer=ranks)


def _zero_sharding(layout: Layout) -> Sharding:
    """Return DeepSpeed's. Only ZeRO-3 offloads weights, and stage 0 nothing, so an offload may raise the stage."""
    stage, in_ram = layout.shard, tuple(part for part in layout.offload if part != "activations")
    if "weights" in in_ram:
        stage = "full"
    elif in_ram and stage == "none":
        stage = "gradients"
    if stage == "none":
        return _UNSHARDED
    gradients = ("gradients",) if "optimizer" in in_ram and stage != "optimizer" else ()
    sharding = Sharding(
        shards_weights=stage == "full",
        reshards_after_forward=stage == "full",
        in_ram=(*in_ram, *gradients),
        stage=stage,
    )
    return _over(sharding, layout.shard_ranks)


def sharding_of(workload: Workload, layout: Layout) -> Sharding:
    facts, stage = workload.facts.gradients, layout.shard
    if facts.zero_engine:
        return _zero_sharding(layout)
    in_ram: tuple[str, ...] = ("optimizer",) if layout.offloads_state else ()
    if in_ram and facts.offloads_by_fsdp:  # what differs is whether gathered weights stay on the device
        in_ram = ("weights", "gradients", "optimizer")
        is_full = "weights" in layout.offload or (stage == "full" and layout.shard_ranks > 1)
        stage = "full" if is_full else "gradients"
    elif stage == "none" or max(layout.shard_ranks, layout.expert_shard_ranks) == 1:
        return _UNSHARDED._replace(in_ram=in_ram) if in_ram else _UNSHARDED
    shards_weights = stage in facts.weight_shard_stages
    once_a_step = layout.pp > 1 and facts.pipelines_keep_weights
    sharding = Sharding(
        shards_weights=shards_weights,
        reshards_after_forward=stage == "full" and not once_a_step,
        defers_reduce=shards_weights and (layout.defer_reduce or once_a_step),
        gathers_once=once_a_step or (bool(in_ram) and stage == "gradients" and workload.facts.runs_here),
        in_ram=in_ram,
        expert_ranks=layout.expert_shard_ranks if layout.ep > 1 else None,
        stage=stage,
    )
    return _over(sharding, layout.shard_ranks)
