"""Predicts what a training step keeps in the RAM of each node."""

from collections.abc import Iterator

from shardwise.cost.segments import Profile
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.prediction import DeviceMemory
from shardwise.spec.schedule import Pipeline, in_flight
from shardwise.spec.units import format_bytes


def offloaded_bytes(profile: Profile, layout: Layout, cluster: Cluster) -> int:
    """Return the pinned RAM of the fullest node. torch's pinned allocator rounds each tensor up to a power of two."""
    sizes = [block.offloaded_bytes and 1 << (block.offloaded_bytes - 1).bit_length() for block in profile.blocks]
    stages = [sum(sizes[blocks.start : blocks.stop]) for blocks in layout.stage_blocks(len(sizes))]
    pipeline = Pipeline(
        layout.schedule if layout.pp > 1 else "1f1b", layout.pp, layout.virtual_stages, layout.grad_accum
    )
    # The first ranks have the most micro-batches in flight, and share the first node.
    ranks = [rank // layout.stride("pp") for rank in range(min(cluster.ranks_per_node, layout.ranks))]
    return sum(ranks.count(rank) * in_flight(pipeline, rank) * max(stages[rank :: layout.pp]) for rank in set(ranks))


def host_memory(profile: Profile, layout: Layout, cluster: Cluster) -> tuple[DeviceMemory, ...]:
    """Return the record of a node's RAM, if the layout offloads to it and its size is listed."""
    if not (layout.offload and cluster.compute_kind == "gpu" and (ram := next(cluster.devices("cpu"), None))):
        return ()
    size = offloaded_bytes(profile, layout, cluster)
    memory = DeviceMemory(
        name=ram.name,
        blocks=0,
        peak_bytes=size,
        parts={"activations": size},
        state={"weights": 0, "gradients": 0, "optimizer": 0},
        reserve_bytes=ram.reserve_bytes,
        capacity_bytes=ram.capacity_bytes,
        place="host",
    )
    return (memory,)


def offload_notes(profile: Profile, layout: Layout, cluster: Cluster) -> Iterator[Note]:
    if not layout.offload:
        return
    if cluster.compute_kind == "cpu" or cluster.main.unified_bytes:
        yield warning("offload-saves-nothing", "--offload saves nothing here: the device's memory is the host's RAM")
    elif not cluster.count("cpu"):
        size = format_bytes(offloaded_bytes(profile, layout, cluster))
        yield assumption(
            "unchecked-ram", f"Offloading pins {size} of each node's RAM; add cpu:SIZE to --on to check it"
        )
