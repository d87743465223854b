"""Lists the changes to a request that give it more memory: a larger cap, or more of the same cards."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from shardwise.hardware.catalogue import card_by_id
from shardwise.hardware.cluster import describe
from shardwise.search.advice.changes import Change
from shardwise.search.request import Request
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import GPUS_PER_NODE, Device
from shardwise.spec.layout import Layout
from shardwise.spec.plan_options import OPTIONS, layout_values
from shardwise.spec.prediction import Prediction
from shardwise.spec.units import GiB, KiB, MiB, format_bytes

MOST_DOUBLINGS = 10
MOST_CARDS = 16_384  # the cluster that trained Llama 3.1 405B
PLANNED_DOUBLINGS = 7
COUNTS_PER_DOUBLING = 4
ROUNDED_UNITS = 20  # a size is rounded up to a unit that it holds this many times


def larger_cap(request: Request, capacity_bytes: int) -> Change | None:
    """Return the change to a larger SIZE in `--on`, where the user chose one for a CPU or a nameless GPU."""
    first, *rest = request.cluster.groups
    capped = ":" in (request.hardware.on or "").partition(",")[0]
    if not (capped and first.device.id in ("cpu", "gpu") and first.count == request.devices):
        return None
    unit = next((unit for unit in (GiB, MiB, KiB) if capacity_bytes >= ROUNDED_UNITS * unit), 1)
    device = first.device.replace(capacity_bytes=-(-capacity_bytes // unit) * unit)
    on = describe(request.cluster.replace(groups=(first.replace(device=device), *rest)))
    return Change(f"allow {format_bytes(device.capacity_bytes)}", {"on": on})


def more_ram(request: Request, current: Prediction) -> Iterator[Change]:
    """Yield the change to RAM that holds what is offloaded, in a size that is sold, if the listed RAM does not."""
    for host in current.devices:
        if host.place == "host" and not host.fits:
            size = max(1 << (host.capacity_bytes - host.spare_bytes).bit_length(), GiB)
            on = describe(request.cluster.with_devices(partial(Device.replace, capacity_bytes=size), "cpu"))
            yield Change(f"use {format_bytes(size)} of RAM", {"on": on}, adds_cards=True)


def larger_clusters(request: Request, current: Prediction, *, searches: bool) -> list[list[Change]]:
    """List the changes to more of the same GPUs, the fewest first, in runs that each end at a doubling."""
    cluster, count = request.cluster, request.devices
    if cluster.compute_kind != "gpu":
        return []
    if cluster.main.unified_bytes:
        return [[change] for change in larger_machines(cluster.main)]

    def changes(total: int) -> list[Change]:
        on = describe(cluster.with_gpus(total))
        splits = _wider_splits(request, current.layout, total, searches=searches)
        return [Change(f"use {total:,} GPUs", {"on": on, **split}, adds_cards=True) for split in splits]

    doublings = [count << doubling for doubling in range(MOST_DOUBLINGS + 1) if count << doubling <= MOST_CARDS]
    return [
        [
            change
            for total in _counts(fewer, more, min(cluster.gpus_per_node, GPUS_PER_NODE))
            for change in changes(total)
        ]
        for fewer, more in pairwise(doublings)
    ]


def planned_splits(request: Request, clusters: list[list[Change]]) -> Iterator[Change]:
    """Yield what `plan` finds on each cluster, the fewest cards first, for a job that no plainer split fits."""
    from shardwise.search.planner import Planner

    planner = Planner("quick")
    unset = request.settings.replace(**{name: None for name, option in OPTIONS.items() if option.searched})
    opened = request.replace(settings=unset.replace(batch=1))

    def on_cards(on: str) -> Request | None:
        try:
            return sized if planner.fits(sized := opened.changed(on=on)) else None
        except InputError:
            return None

    runs = [list(dict.fromkeys(step.values["on"] for step in run)) for run in clusters[:PLANNED_DOUBLINGS] if run]
    if not (runs and on_cards(runs[-1][-1])):
        return
    for on in (on for run in runs if on_cards(run[-1]) for on in run):
        if (sized := on_cards(on)) and (layout := planner.predict(sized).layout):
            yield Change(f"use {sized.devices:,} GPUs", {"on": on, **layout_values(layout)}, adds_cards=True)


def larger_machines(device: Device) -> list[Change]:
    """List the changes to the same chip with more unified memory."""
    card, own = card_by_id(device.id), device.unified_bytes or 0
    most = card.listed_bytes if card else 0
    sizes = {most, *(1 << power for power in range(own.bit_length(), most.bit_length()))}
    return [
        Change(f"use a machine with {format_bytes(size)}", {"on": f"{device.id}:{size // GiB}GiB"}, adds_cards=True)
        for size in sorted(sizes)
        if size > own
    ]


def _counts(fewer: int, more: int, per_node: int) -> list[int]:
    """List the numbers of cards above `fewer` that one could rent: any within a node, and then whole nodes."""
    step = -(-(more - fewer) // COUNTS_PER_DOUBLING // per_node) * per_node or per_node
    nodes = range((fewer // step + 1) * step, more, step)
    return sorted({*range(fewer + 1, min(more, per_node + 1, fewer + 1 + 2 * COUNTS_PER_DOUBLING)), *nodes, more})


def _wider_splits(request: Request, layout: Layout | None, total: int, *, searches: bool) -> list[dict[str, Any]]:
    """List the sets of flags that put `total` devices to use."""
    settings = request.settings
    if layout is None:
        tp = settings.tp or 1
        return [{}] if tp == 1 else [] if total % request.devices else [{"tp": tp * total // request.devices}]
    replicas: dict[str, Any] = {"dp": total // layout.ranks_per_replica} if settings.dp else {}
    if searches:
        return [replicas if settings.tp and settings.pp else {}]
    if settings.shard not in (None, "full") and (layout.pp == 1 or request.workload.facts.shards_in_pipelines):
        replicas["shard"] = "full"
    stages: dict[str, Any] = {"pp": total // layout.ranks_per_stage}
    if layout.dp > 1 and request.workload.quantize == "int8":
        stages["shard"] = "none"
    return [replicas, stages] if layout.pp < stages["pp"] <= request.model.id.blocks else [replicas]
