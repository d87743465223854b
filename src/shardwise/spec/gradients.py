"""Says how each stack holds and reduces gradients."""

from typing import NamedTuple

from shardwise.spec.layout import Shard
from shardwise.spec.units import MiB

BUCKET_BYTES = 25 * MiB  # the default of torch's DistributedDataParallel
_BUCKETS_OF_A_SMALL_STAGE = 8


class GradientFacts(NamedTuple):
    """These facts say how a stack holds and reduces gradients. The defaults are those of shardwise's engine."""

    weight_shard_stages: tuple[Shard, ...] = ("gradients", "full")  # the ZeRO stages that shard the weights too
    persistent_buffers: bool = False  # gradients stay allocated between steps
    flat_buffers: bool = False  # a block's tensors lie side by side, so no bucket has to be packed
    copies_into_buckets: bool = False  # torch's DDP keeps buckets as large as the gradients, beside them
    reduces_in_16_bits: bool = False  # sharded gradients, and those of fp16 runs
    fused_accumulation: bool = False  # the weight gradient's matmul adds into the fp32 gradient
    pipelines_keep_weights: bool = False  # under a pipeline, FSDP gathers and reduces once a step
    offloads_by_fsdp: bool = True  # FSDP2 keeps the shards of weights and gradients in RAM with the optimizer's
    # DeepSpeed's optimizers hold the state: 16-bit gradients, buckets of a set size, and weights gathered by module.
    zero_engine: bool = False


ENGINE_GRADIENTS = GradientFacts()
TRAINER_GRADIENTS = GradientFacts(copies_into_buckets=True)
TORCHTITAN_GRADIENTS = GradientFacts(copies_into_buckets=True, pipelines_keep_weights=True)
DEEPSPEED_GRADIENTS = GradientFacts(
    weight_shard_stages=("full",), flat_buffers=True, reduces_in_16_bits=True, offloads_by_fsdp=False, zero_engine=True
)
MEGATRON_GRADIENTS = GradientFacts(
    weight_shard_stages=("full",),
    persistent_buffers=True,
    flat_buffers=True,
    reduces_in_16_bits=True,
    fused_accumulation=True,
    offloads_by_fsdp=False,
)


def bucket_bytes(stage_bytes: int) -> int:
    """Return the size of a bucket, in a pipeline stage that has so many bytes of gradients.

    A bucket takes whole blocks, in the order of the backward pass, until it has this size. A tensor that has it alone
    is reduced where it lies, and the bucket's others are packed into one buffer. A small stage has small buckets, so
    that they still overlap its backward pass, and so that no buffer doubles its gradients.
    """
    return min(BUCKET_BYTES, stage_bytes // _BUCKETS_OF_A_SMALL_STAGE)
