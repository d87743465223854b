"""Says what a ZeRO stage means under a stack. Memory, time, validity and the engine all ask here."""

from typing import NamedTuple

from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload


class Sharding(NamedTuple):
    """A sharding says among how many data-parallel ranks each kind of state is divided."""

    weights: int = 1
    gradients: int = 1
    optimizer: int = 1
    reshards_after_forward: bool = False  # FSDP drops a block's gathered weights until its backward pass
    defers_reduce: bool = False  # FSDP accumulates whole gradients, and reduces them in a step's last micro-batch

    @property
    def fsdp(self) -> bool:
        """Say whether FSDP holds the weights. It then also does the casting that autocast or a master copy would."""
        return self.weights > 1


_UNSHARDED = Sharding()


def sharding_of(workload: Workload, layout: Layout) -> Sharding:
    ranks, stage = layout.dp_shard, layout.shard
    if ranks == 1 or stage == "none":
        return _UNSHARDED
    fsdp = stage in workload.facts.gradients.fsdp_stages
    return Sharding(
        weights=ranks if fsdp else 1,
        gradients=1 if stage == "optimizer" else ranks,
        optimizer=ranks,
        reshards_after_forward=stage == "full",
        defers_reduce=fsdp and layout.defer_reduce,
    )
