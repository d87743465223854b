"""A rank's weights and optimizer state as pieces of the unsplit model's, by its names."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.parallel.grid import Grid
from shardwise.parallel.shares import Share, local_part, region
from shardwise.parallel.update import Updater


def weights(shares: list[Share], updater: Updater, grid: Grid) -> dict[str, Tensor]:
    """Where the optimizer has an fp32 copy, that copy: it holds digits that the model's weights have lost."""
    views = {}
    for share in shares:
        target = updater.targets.get(share)
        if target and target.is_copy:
            views[share.name] = share.placed(target.tensor, grid, by_rows=updater.is_by_rows(share))
        else:
            views[share.name] = share.placed(share.local, grid, by_rows=share.fully_sharded)
    return views


def optimizer_state(updater: Updater, grid: Grid) -> dict[str, dict[str, Tensor]]:
    views: dict[str, dict[str, Tensor]] = {}
    for share, target in updater.targets.items():
        for key, value in updater.optimizer.state.get(target.tensor, {}).items():
            view = torch.as_tensor(value)
            if view.shape == target.tensor.shape:
                view = share.placed(view, grid, by_rows=updater.is_by_rows(share))
            views.setdefault(share.name, {})[key] = view
    return views


def copy_into(live: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> None:
    for key, view in live.items():
        local_part(view).copy_(local_part(loaded[key]))  # torch skips a copy onto itself


def restore_optimizer(updater: Updater, live: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
    for share, target in updater.targets.items():
        if share.name in live:
            copy_into(live[share.name], loaded[share.name])
            entry = updater.optimizer.state[target.tensor]
            for key, value in entry.items():
                if not isinstance(value, Tensor):  # bitsandbytes counts steps in a plain number
                    entry[key] = type(value)(loaded[share.name][key])


def gather(parts: list[tuple[Share, Tensor]], grid: Grid) -> dict[str, Tensor]:
    """Put the ranks' parts together on rank 0."""
    own = [
        (share.name, share.shape, share.start(grid, by_rows=share.fully_sharded), part.to("cpu", copy=True))
        for share, part in parts
        if share.fully_sharded or grid.dp.index == 0
    ]
    ranks: list[Any] = [own] * grid.world.size
    if grid.world.size > 1:
        dist.gather_object(own, ranks if grid.world.index == 0 else None)
    whole: dict[str, Tensor] = {}
    for name, shape, start, part in (piece for pieces in ranks for piece in pieces) if grid.world.index == 0 else ():
        if name not in whole:
            whole[name] = part.new_empty(shape)
        whole[name][region(start, part)] = part
    return whole
