"""Implements ZeRO-2, ZeRO-3 and HSDP on torch's FSDP2 (`fully_shard`)."""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import Stage
from shardwise.spec.sharding import Sharding
from shardwise.spec.workload import Workload


def apply_fsdp(unit: nn.Module, mesh: Mesh, workload: Workload, sharding: Sharding) -> None:
    """Shard a block, or what a stage holds outside its blocks. With a replicate axis, that is HSDP."""
    policy = MixedPrecisionPolicy()
    if workload.autocast or workload.master_weights:
        policy = MixedPrecisionPolicy(getattr(torch, workload.compute_dtype), torch.float32)
    # A stage's own parameters would be gathered again at once, for backward.
    reshard = sharding.reshards_after_forward and not isinstance(unit, Stage)
    fully_shard(unit, mesh=mesh.submesh("dp_replicate", "dp_shard"), reshard_after_forward=reshard, mp_policy=policy)


def shard_dtype(tensor: Tensor, workload: Workload) -> torch.dtype:
    """Return the type that a tensor rests in. The shards are the fp32 copy, and all that is trained has one type."""
    if not tensor.requires_grad:
        return tensor.dtype
    if workload.master_weights or workload.lora:
        return torch.float32
    dtype: torch.dtype = getattr(torch, workload.weight_dtype)  # also of DeepSeek's routers, which are made in fp32
    return dtype


def fsdp_modules(stage: Stage) -> list[FSDPModule]:
    return [module for module in stage.modules() if isinstance(module, FSDPModule)]


def set_reduction(modules: list[FSDPModule], sharding: Sharding, *, last_pass: bool) -> None:
    """Say what the coming backward pass reduces.

    HSDP's all-reduce between groups, which crosses the slow links, always waits for a step's last pass.
    """
    for module in modules:
        module.set_requires_gradient_sync(last_pass or not sharding.defers_reduce, recurse=False)
        module.set_requires_all_reduce(last_pass, recurse=False)
