"""Implements ZeRO-2, ZeRO-3, HSDP and offloaded state on torch's FSDP2 (`fully_shard`)."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from shardwise.parallel import torch_private
from shardwise.parallel.mesh import Holders, Mesh
from shardwise.parallel.pipeline.stage import Stage
from shardwise.spec.sharding import Sharding
from shardwise.spec.workload import Workload


def apply_fsdp(
    unit: nn.Module, mesh: Mesh, workload: Workload, sharding: Sharding, experts: Collection[nn.Module] = ()
) -> None:
    """Shard a block, or what a stage holds outside its blocks. A block's `experts` lie on their own mesh."""
    policy = MixedPrecisionPolicy()
    if workload.autocast or workload.master_weights:
        policy = MixedPrecisionPolicy(getattr(torch, workload.compute_dtype), torch.float32)
    # A stage's own parameters would be gathered again at once, for backward.
    reshard = sharding.reshards_after_forward and not isinstance(unit, Stage)
    offload = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if sharding.in_ram else OffloadPolicy()
    shard = partial(fully_shard, reshard_after_forward=reshard, offload_policy=offload)
    placing = None
    if experts and torch_private.HAS_MESH_PER_PARAMETER:
        weights: set[Tensor] = {weight for module in experts for weight in module.parameters()}
        placing = torch_private.placing_on(_device_mesh(mesh, mesh.experts), weights)
    else:  # a unit of their own, which must not round the routing weights that it is given
        for module in experts:
            shard(module, mesh=_device_mesh(mesh, mesh.experts), mp_policy=replace(policy, cast_forward_inputs=False))
    shard(unit, mesh=_device_mesh(mesh, mesh.dense), mp_policy=policy, shard_placement_fn=placing)


def _device_mesh(mesh: Mesh, holders: Holders) -> DeviceMesh:
    """Return the mesh to shard over. With a replicate axis, that is HSDP."""
    groups = [holders.replicate] if holders.replicate.size > 1 else []
    return mesh.device_mesh(*groups, holders.shard)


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

    HSDP's all-reduce between groups, which crosses the slow links, always waits for a step's last pass. Weights that
    are gathered from RAM stay until then too, unless they leave after every forward pass.
    """
    for module in modules:
        module.set_requires_gradient_sync(last_pass or not sharding.defers_reduce, recurse=False)
        module.set_requires_all_reduce(last_pass, recurse=False)
        module.set_reshard_after_backward(last_pass or not sharding.gathers_once, recurse=False)
