"""Runs the MLP of a checkpointed block in tiles along the sequence, as in Bekman et al. 2025 (arXiv:2506.13996).

The block's recomputation stops before the MLP, and each tile is then recomputed just before its own backward pass. So
tiles add no arithmetic, which a checkpoint for each tile within the block's would.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardwise.spec.engine import mlp_tiles


def tile_mlp(mlp: nn.Module, planned_rows: int, *, drops: bool) -> None:
    """`drops` says that it draws random numbers, which must be the same when a tile runs again."""
    mlp.forward = torch.compiler.disable(partial(_forward, mlp, mlp.forward, planned_rows, drops), recursive=False)


def _forward(mlp: nn.Module, whole: Callable[[Tensor], Tensor], planned_rows: int, drops: bool, x: Tensor) -> Tensor:
    positions = x.numel() // x.shape[-1]
    count = mlp_tiles(max(positions, planned_rows), "gpu" if x.is_cuda else "cpu")
    if positions < planned_rows:  # a packed row: its tiles must be no larger than those that were predicted
        count = -(-positions * count // planned_rows)
    if count == 1 or not (torch.is_grad_enabled() and x.requires_grad):
        return whole(x)
    rows = _Saved.apply(x.reshape(-1, x.shape[-1]))  # type: ignore[no-untyped-call]
    trained = [parameter for parameter in mlp.parameters() if parameter.requires_grad]
    out = _Tiled.apply(rows, whole, count, _Conditions(x.device, drops), *trained)  # type: ignore[no-untyped-call]
    return cast(Tensor, out.view(*x.shape[:-1], -1))


class _Conditions:
    """These are the autocast and the random state under which the tiles first ran."""

    def __init__(self, device: torch.device, drops: bool) -> None:
        self._device, kind = device, device.type
        self._autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._generator = torch.cuda.default_generators[device.index] if kind == "cuda" else torch.default_generator
        self._state = self._generator.get_state() if drops else None

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        if self._state is None:
            yield
            return
        later = self._generator.get_state()
        self._generator.set_state(self._state)
        try:
            yield
        finally:
            self._generator.set_state(later)

    def run(self, whole: Callable[[Tensor], Tensor], tile: Tensor) -> Tensor:
        with torch.enable_grad(), self._autocast:
            return whole(tile)


class _Saved(torch.autograd.Function):
    """This saves the tiles' input before any of them runs, and a checkpoint's recomputation ends at its last save."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *others: Any) -> Tensor:
        ctx.saver = rows.grad_fn
        ctx.whole, ctx.count, ctx.conditions, *ctx.trained = others
        return torch.cat([ctx.whole(tile) for tile in rows.detach().tensor_split(ctx.count)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows = ctx.saver.saved_tensors[0].detach()
        d_rows, sums = torch.empty_like(rows), [torch.zeros_like(parameter) for parameter in ctx.trained]
        with ctx.conditions.same_draws():
            for tile, d_tile, d_out in zip(*(t.tensor_split(ctx.count) for t in (rows, d_rows, gradient)), strict=True):
                out = ctx.conditions.run(ctx.whole, tile.requires_grad_())
                found = torch.autograd.grad(out, [tile, *ctx.trained], d_out)
                d_tile.copy_(found[0])
                for index, total in enumerate(sums, 1):
                    total.add_(found[index])
                del out, found
        return d_rows, None, None, None, *sums
