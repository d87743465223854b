"""Presents a rank's weights and optimizer state as shards of the unsplit model's, under its names."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engine.update import Updater
from shardwise.launcher.rank import host_group
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.param_shard import ParamShard, local_part, region


def weights(shards: list[ParamShard], updater: Updater, mesh: Mesh) -> dict[str, Tensor]:
    """Return a view of each shard, or of its fp32 master copy, which holds digits that 16-bit weights have lost."""
    views = {}
    for shard in shards:
        target = updater.targets.get(shard)
        if target and target.is_copy:
            views[shard.name] = shard.placed(target.tensor, mesh, by_rows=updater.is_by_rows(shard))
        else:
            views[shard.name] = shard.placed(shard.local, mesh, by_rows=shard.fully_sharded)
    return views


def optimizer_state(updater: Updater, mesh: Mesh) -> dict[str, dict[str, Tensor]]:
    views: dict[str, dict[str, Tensor]] = {}
    for shard, target in updater.targets.items():
        for key, value in updater.optimizer.state.get(target.tensor, {}).items():
            view = torch.as_tensor(value)
            if view.shape == target.tensor.shape:
                view = shard.placed(view, mesh, by_rows=updater.is_by_rows(shard))
            views.setdefault(shard.name, {})[key] = view
    return views


def copy_into(live: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> None:
    for key, view in live.items():
        local_part(view).copy_(local_part(loaded[key]))  # torch skips a copy onto itself


def restore_optimizer(updater: Updater, live: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
    for shard, target in updater.targets.items():
        if shard.name in live:
            copy_into(live[shard.name], loaded[shard.name])
            entry = updater.optimizer.state[target.tensor]
            for key, value in entry.items():
                if not isinstance(value, Tensor):  # bitsandbytes counts steps in a plain number
                    entry[key] = type(value)(loaded[shard.name][key])


def gather(parts: list[tuple[ParamShard, Tensor, bool]], mesh: Mesh) -> dict[str, Tensor]:
    """Put the ranks' parts together on rank 0. Each says whether data parallelism has cut its rows."""
    own = [
        (shard.name, shard.shape, start, piece.to("cpu", copy=True))
        for shard, part, by_rows in parts
        if shard.holders(mesh).is_first(by_rows=by_rows)
        for piece, start in shard.pieces(part, mesh, by_rows=by_rows)
    ]
    ranks: list[Any] = [own] * mesh.ranks
    if mesh.ranks > 1:
        dist.gather_object(own, ranks if mesh.rank == 0 else None, group=host_group())
    if mesh.rank != 0:
        return {}
    whole: dict[str, Tensor] = {}
    for name, shape, start, part in (piece for pieces in ranks for piece in pieces):
        if name not in whole:
            whole[name] = part.new_empty(shape)
        whole[name][region(start, part)] = part
    return whole
