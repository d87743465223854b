"""From each rank's own gradients to those of the whole batch.

DDP's wrapper does not compose with stages and tensor slices, and its buckets double the gradients' memory. Here each
gradient is summed where it lies, while the rest of the backward pass runs.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.parallel.grid import Grid
from shardwise.parallel.shares import Share, local_part
from shardwise.parallel.torch_private import has_values


class Gradients:
    def __init__(self, shares: list[Share], grid: Grid, *, widen: bool) -> None:
        """`widen`: accumulate the gradients of 16-bit parameters in fp32."""
        self.shares = [share for share in shares if share.held.requires_grad]
        self.last_pass = False  # whether the running backward pass is its stage's last of the step
        self._grid = grid
        self._widen = widen
        self._wide: dict[Share, Tensor] = {}
        # FSDP2 reduces its own. All replicas must sum in one order: roughly that in which gradients are made.
        replicated = [share for share in reversed(self.shares) if not share.fully_sharded]
        self._order = replicated if grid.dp.size > 1 else []
        self._ready: set[Share] = set()
        self._sums: list[Any] = []
        for share in replicated if widen or self._order else ():
            share.held.register_post_accumulate_grad_hook(partial(self._on_gradient, share))

    def of(self, share: Share) -> Tensor | None:
        """The gradient of `share.local`."""
        gradient = self._wide.get(share, share.held.grad)
        return None if gradient is None else local_part(gradient)

    def _on_gradient(self, share: Share, parameter: Tensor) -> None:
        if self._widen and parameter.dtype != torch.float32 and parameter.grad is not None:
            if share in self._wide:
                self._wide[share].add_(parameter.grad)
            else:
                self._wide[share] = parameter.grad.float()
            parameter.grad = None
        if self.last_pass:
            self._ready.add(share)
            while len(self._sums) < len(self._order) and self._order[len(self._sums)] in self._ready:
                self._start_sum(self._order[len(self._sums)])

    def _start_sum(self, share: Share) -> None:
        self._sums.append(dist.all_reduce(self._or_zeros(share), group=self._grid.dp.group, async_op=True))

    def _or_zeros(self, share: Share) -> Tensor:
        if self.of(share) is None:
            if self._widen and share.held.dtype != torch.float32:
                self._wide[share] = torch.zeros_like(share.held, dtype=torch.float32)
            else:
                share.held.grad = torch.zeros_like(share.held)
        gradient = self.of(share)
        assert gradient is not None
        return gradient

    def finish(self) -> None:
        """Complete the sums over replicas, tensor-parallel ranks and the copies of tied weights."""
        self.last_pass = False
        if self._order:
            self._finish_replicas()
        for share in self.shares:
            if share.tp_partial:
                self._grid.tp.sum_(self._or_zeros(share))
            if share.tie.size > 1:
                share.tie.sum_(self._or_zeros(share))

    def _finish_replicas(self) -> None:
        used = [self.of(share) is not None for share in self._order]
        for share in self._order[len(self._sums) :]:
            self._start_sum(share)
        users = torch.tensor(used, dtype=torch.int32, device=self._grid.device)
        self._grid.dp.sum_(users)
        for work in self._sums:
            work.wait()
        self._sums.clear()
        self._ready.clear()
        if not all(used):  # what no replica used keeps no gradient, so the optimizer passes over it as on one device
            for position, share in enumerate(self._order):
                if not used[position] and not (has_values(users) and users[position]):
                    self._drop(share)

    def clear(self) -> None:
        for share in self.shares:
            self._drop(share)

    def _drop(self, share: Share) -> None:
        share.held.grad = None
        self._wide.pop(share, None)
