"""Uses each of a rank's communicators once, while its GPU is still empty.

NCCL makes a communicator at its first use, outside torch's allocator, which gives back none of its cache for that.
Each group has one, and so has each pair of ranks that send to each other.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from shardwise.parallel.flat_buffer import FlatBuffer
from shardwise.parallel.mesh import Axis, Mesh
from shardwise.spec.gradients import BUCKET_BYTES

_FP32_BYTES = 4


def warm_up(mesh: Mesh, ties: Iterable[Axis]) -> None:
    """Every rank must call it. `ties` are the axes of the trained weights that stages share, in one order on all."""
    axes = (mesh.tp, *mesh.dense.summing, *mesh.experts.summing, *ties)
    groups = {id(axis.group): axis for axis in axes if axis.size > 1}
    for axis in groups.values():
        axis.sum_(torch.zeros(1, device=mesh.device))
        if mesh.device.type == "cuda":
            # NCCL connects each algorithm when it first picks it, by the kind of collective and its size.
            large = torch.zeros(axis.size, BUCKET_BYTES // _FP32_BYTES // axis.size, device=mesh.device)
            axis.sum_(large)
            FlatBuffer([large], axis).all_gather()
    for axis in (mesh.cp, mesh.ep):  # an all-to-all connects every pair, which a sum does not
        if axis.size > 1:
            sent = torch.zeros(axis.size, device=mesh.device)
            dist.all_to_all_single(torch.empty_like(sent), sent, group=axis.group)
    stages, token = mesh.pp, torch.zeros(1, device=mesh.device)
    for first in range(stages.size if mesh.is_ring and stages.size > 2 else stages.size - 1):
        second = (first + 1) % stages.size
        for sender, receiver in ((first, second), (second, first)):  # each direction has buffers of its own
            if stages.index == sender:
                dist.send(token, group=stages.group, group_dst=receiver)
            elif stages.index == receiver:
                dist.recv(token, group=stages.group, group_src=sender)
