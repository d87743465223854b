"""Says how each stack holds and reduces gradients."""

from typing import NamedTuple

from shardwise.spec.layout import Shard


class GradientFacts(NamedTuple):
    """These facts say how a stack holds and reduces gradients. The defaults are those of shardwise's engine."""

    fsdp_stages: tuple[Shard, ...] = ("gradients", "full")  # the ZeRO stages at which weights are sharded too
    persistent_buffers: bool = False  # gradients stay allocated between steps
    buckets: bool = False  # one collective for a block's tensors, in place of one each
    reduce_scatters_zero1: bool = False  # otherwise ZeRO-1 all-reduces whole gradients
    reduces_in_16_bits: bool = False  # sharded gradients, and those of fp16 runs
    fused_accumulation: bool = False  # the weight gradient's matmul adds into the fp32 gradient


ENGINE_GRADIENTS = GradientFacts()
TRAINER_GRADIENTS = GradientFacts()
MEGATRON_GRADIENTS = GradientFacts(
    fsdp_stages=("full",),
    persistent_buffers=True,
    buckets=True,
    reduce_scatters_zero1=True,
    reduces_in_16_bits=True,
    fused_accumulation=True,
)
