"""Runs data parallelism without FSDP: reduces gradients in buckets, while the backward pass goes on.

torch's DistributedDataParallel would wrap the model, which changes its names; it accumulates in the parameter's own
type, where master weights need fp32; it keeps its buckets between steps; and it knows nothing of a weight that two
pipeline stages share. Here a bucket is made in a step's last backward pass, and its gradients become views of it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.parallel.buckets import Bucket, Bundle, StageShards, buckets_of
from shardwise.parallel.flat_buffer import FlatBuffer
from shardwise.parallel.mesh import Axis, Mesh
from shardwise.parallel.param_shard import ParamShard, local_part


class GradientReducer:
    def __init__(self, stages: Sequence[StageShards], mesh: Mesh, *, widen: bool, by_rows: bool) -> None:
        """With `widen`, accumulate the gradients of 16-bit parameters in fp32.

        With `by_rows` (ZeRO-1), each replica gets the sum of its own rows only, and gathers the weights afterwards.
        """
        self.shards = [shard for stage in stages for segment in stage for shard in segment if shard.held.requires_grad]
        self.last_pass = False  # whether the running backward pass is its stage's last of the step
        self._mesh, self._widen, self._by_rows = mesh, widen, by_rows
        self._apart: dict[ParamShard, Tensor] = {}  # gradients that `.grad` cannot hold: wider ones, or some rows
        replicated = [shard for shard in self.shards if not shard.fully_sharded]  # FSDP2 reduces its own
        summed = {shard for shard in replicated if shard.holders(mesh).summing}
        to_sum = [[[shard for shard in segment if shard in summed] for segment in stage] for stage in stages]
        self._buckets = buckets_of(to_sum, self._gradient_bytes)
        self._bucket_of = {s: index for index, bucket in enumerate(self._buckets) for each in bucket for s in each}
        self._begin_step()
        if widen or self._buckets:
            for shard in replicated:
                shard.held.register_post_accumulate_grad_hook(partial(self._on_gradient, shard))

    def _begin_step(self) -> None:
        self._awaited = [{shard for bundle in bucket for shard in bundle} for bucket in self._buckets]
        self._started = 0  # buckets; all replicas must start them in one order
        self._sums: list[Any] = []
        self._within_group: list[tuple[Any, Tensor]] = []  # under HSDP: sums that have yet to cross the groups

    def of(self, shard: ParamShard) -> Tensor | None:
        """Return the gradient of `shard.local`, if it has one. Once reduced, it is that of `rows_of(shard)`."""
        gradient = self._apart.get(shard, shard.held.grad)
        return None if gradient is None else local_part(gradient)

    def rows_of(self, shard: ParamShard) -> slice | None:
        """Return the rows of `shard.local` whose gradient this replica gets, or None if it gets all."""
        owners = shard.holders(self._mesh).shard
        return owners.part(len(shard.held)) if self._by_rows and shard.held.ndim and owners.size > 1 else None

    def _dtype_of(self, shard: ParamShard) -> torch.dtype:
        return torch.float32 if self._widen else shard.held.dtype

    def _gradient_bytes(self, shard: ParamShard) -> int:
        return shard.held.numel() * self._dtype_of(shard).itemsize

    def _keep(self, shard: ParamShard, gradient: Tensor) -> None:
        if (gradient.dtype, gradient.shape) == (shard.held.dtype, shard.held.shape):
            shard.held.grad = gradient
        else:
            shard.held.grad, self._apart[shard] = None, gradient

    def _on_gradient(self, shard: ParamShard, parameter: Tensor) -> None:
        if self._widen and parameter.dtype != torch.float32 and parameter.grad is not None:
            wide = self._apart.get(shard)
            self._keep(shard, parameter.grad.float() if wide is None else wide.add_(parameter.grad))
        if self.last_pass and shard in self._bucket_of:
            self._awaited[self._bucket_of[shard]].discard(shard)
            while self._started < len(self._buckets) and not self._awaited[self._started]:
                self._start(self._buckets[self._started])

    def _start(self, bucket: Bucket) -> None:
        self._cross_groups()  # a bucket late, so that the backward pass does not wait for the sums within the group
        for bundle in bucket:
            holders, scatters = bundle[0].holders(self._mesh), self.rows_of(bundle[0]) is not None
            buffer = self._pack(bundle, holders.shard if scatters else Axis())
            first, *across = holders.summing
            work = buffer.reduce_scatter() if scatters else _start_sum(buffer.own, first)
            if across:
                self._within_group.append((work, buffer.own))
            else:
                self._sums.append(work)
        self._started += 1

    def _pack(self, bundle: Bundle, owners: Axis) -> FlatBuffer:
        buffer = FlatBuffer([self._or_zeros(shard) for shard in bundle], owners)
        for shard, gradient in zip(bundle, buffer.own_rows(), strict=True):
            self._keep(shard, gradient)  # which frees the one that was copied
        return buffer

    def _cross_groups(self) -> None:
        for work, own in self._within_group:
            _wait(work)
            self._sums.append(_start_sum(own, self._mesh.dense.replicate))
        self._within_group = []

    def _or_zeros(self, shard: ParamShard, rows: slice | None = None) -> Tensor:
        if self.of(shard) is None:
            like = shard.held if rows is None else shard.local[rows]
            self._keep(shard, torch.zeros_like(like, dtype=None if shard.fully_sharded else self._dtype_of(shard)))
        gradient = self.of(shard)
        assert gradient is not None
        return gradient

    def finish(self) -> None:
        """Complete the sums over replicas, tensor-parallel ranks and the copies of tied weights."""
        self.last_pass = False
        if self._buckets:
            self._finish_replicas()
        # FSDP2 averages over a weight's own replicas, and the loss was scaled for those of the dense weights.
        expert_factor = self._mesh.experts.replicas.size / self._mesh.dense.replicas.size
        for shard in self.shards:
            gradient = self.of(shard)
            if shard.is_expert and shard.fully_sharded and gradient is not None and expert_factor != 1:
                gradient.mul_(expert_factor)
            # Tensor-parallel peers run the same graph, so what one of them left unused, all did.
            if shard.tp_partial and gradient is not None:
                self._sum(gradient, self._mesh.tp)
            if shard.tie.size > 1:
                self._sum(self._or_zeros(shard, self.rows_of(shard)), shard.tie)

    def _sum(self, gradient: Tensor, axis: Axis) -> None:
        """Sum in place. An offloaded gradient passes through the device, whose links are the ones that we have."""
        on_device = gradient.to(self._mesh.device)
        axis.sum_(on_device)
        gradient.copy_(on_device)  # torch skips a copy onto itself

    def _finish_replicas(self) -> None:
        used = [self.of(shard) is not None for shard in self.shards]
        for bucket in self._buckets[self._started :]:
            self._start(bucket)
        self._cross_groups()
        users = torch.tensor(used, dtype=torch.int32).to(self._mesh.device, non_blocking=True)
        for axis in self._mesh.dense.summing:  # every rank uses all its experts, or none does
            axis.sum_(users)
        for work in self._sums:
            _wait(work)
        self._begin_step()
        if not all(used):  # what no replica used keeps no gradient, so the optimizer passes over it as on one device
            for shard, count in zip(self.shards, users.tolist(), strict=True):
                if not count:
                    self._drop(shard)

    def gather_weights(self) -> None:
        """Under ZeRO-1, give every replica the rows that the others have updated, in the same bundles."""
        for bundle in (bundle for bucket in reversed(self._buckets) for bundle in bucket):
            if self.rows_of(bundle[0]) is not None:
                weights = [shard.local for shard in bundle]
                buffer = FlatBuffer(weights, bundle[0].holders(self._mesh).shard)
                buffer.all_gather()
                buffer.copy_to(weights)
                del buffer  # before the next is made

    def clear(self) -> None:
        for shard in self.shards:
            self._drop(shard)

    def _drop(self, shard: ParamShard) -> None:
        shard.held.grad = None
        self._apart.pop(shard, None)


def _start_sum(tensor: Tensor, axis: Axis) -> Any:
    return dist.all_reduce(tensor, group=axis.group, async_op=True)


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()
