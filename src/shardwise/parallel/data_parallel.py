"""Runs data parallelism without FSDP: all-reduces each gradient in place, while the backward pass goes on.

torch's DistributedDataParallel would wrap the model, which changes its names; it accumulates in the parameter's own
type, where master weights need fp32; and it knows nothing of a weight that two pipeline stages share.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.parallel.mesh import Mesh
from shardwise.parallel.param_shard import ParamShard, local_part


class GradientReducer:
    def __init__(self, shards: list[ParamShard], mesh: Mesh, *, widen: bool) -> None:
        """With `widen`, accumulate the gradients of 16-bit parameters in fp32."""
        self.shards = [shard for shard in shards if shard.held.requires_grad]
        self.last_pass = False  # whether the running backward pass is its stage's last of the step
        self._mesh = mesh
        self._widen = widen
        self._wide: dict[ParamShard, Tensor] = {}
        # FSDP2 reduces its own. All replicas must sum in one order: roughly that in which gradients are made.
        replicated = [shard for shard in reversed(self.shards) if not shard.fully_sharded]
        self._order = replicated if mesh.dp.size > 1 else []
        self._ready: set[ParamShard] = set()
        self._sums: list[Any] = []
        if widen or self._order:
            for shard in replicated:
                shard.held.register_post_accumulate_grad_hook(partial(self._on_gradient, shard))

    def of(self, shard: ParamShard) -> Tensor | None:
        """Return the gradient of `shard.local`, if it has one."""
        gradient = self._wide.get(shard, shard.held.grad)
        return None if gradient is None else local_part(gradient)

    def _on_gradient(self, shard: ParamShard, parameter: Tensor) -> None:
        if self._widen and parameter.dtype != torch.float32 and parameter.grad is not None:
            if shard in self._wide:
                self._wide[shard].add_(parameter.grad)
            else:
                self._wide[shard] = parameter.grad.float()
            parameter.grad = None
        if self.last_pass:
            self._ready.add(shard)
            while len(self._sums) < len(self._order) and self._order[len(self._sums)] in self._ready:
                self._start_sum(self._order[len(self._sums)])

    def _start_sum(self, shard: ParamShard) -> None:
        self._sums.append(dist.all_reduce(self._or_zeros(shard), group=self._mesh.dp.group, async_op=True))

    def _or_zeros(self, shard: ParamShard) -> Tensor:
        if self.of(shard) is None:
            if self._widen and shard.held.dtype != torch.float32:
                self._wide[shard] = torch.zeros_like(shard.held, dtype=torch.float32)
            else:
                shard.held.grad = torch.zeros_like(shard.held)
        gradient = self.of(shard)
        assert gradient is not None
        return gradient

    def finish(self) -> None:
        """Complete the sums over replicas, tensor-parallel ranks and the copies of tied weights."""
        self.last_pass = False
        if self._order:
            self._finish_replicas()
        for shard in self.shards:
            # Tensor-parallel peers run the same graph, so what one of them left unused, all did.
            if shard.tp_partial and (gradient := self.of(shard)) is not None:
                self._mesh.tp.sum_(gradient)
            if shard.tie.size > 1:
                shard.tie.sum_(self._or_zeros(shard))

    def _finish_replicas(self) -> None:
        used = [self.of(shard) is not None for shard in self._order]
        for shard in self._order[len(self._sums) :]:
            self._start_sum(shard)
        users = torch.tensor(used, dtype=torch.int32, device=self._mesh.device)
        self._mesh.dp.sum_(users)
        for work in self._sums:
            work.wait()
        self._sums.clear()
        self._ready.clear()
        if not all(used):  # what no replica used keeps no gradient, so the optimizer passes over it as on one device
            for position, shard in enumerate(self._order):
                if not used[position] and not users[position]:
                    self._drop(shard)

    def clear(self) -> None:
        for shard in self.shards:
            self._drop(shard)

    def _drop(self, shard: ParamShard) -> None:
        shard.held.grad = None
        self._wide.pop(shard, None)
