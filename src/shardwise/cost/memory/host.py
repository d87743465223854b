"""Predicts what a training step keeps in the RAM of each node."""

from collections import Counter

from shardwise.cost.memory.model_state import pinned_bytes
from shardwise.cost.memory.training import stage_memory
from shardwise.cost.segments import Profile
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.notes import assumption, warning
from shardwise.spec.prediction import PARTS, DeviceMemory, Prediction
from shardwise.spec.schedule import Pipeline, in_flight
from shardwise.spec.units import format_bytes
from shardwise.spec.workload import Workload


def offloaded_bytes(profile: Profile, workload: Workload, layout: Layout, cluster: Cluster) -> dict[str, int]:
    """Return the RAM that the fullest node pins, by part. The model state counts as the optimizer's."""
    cuts = layout.stage_blocks(len(profile.blocks))
    sizes = [pinned_bytes(block.offloaded_bytes) for block in profile.blocks]
    inputs = [sum(sizes[blocks.start : blocks.stop]) for blocks in cuts]
    states = [stage_memory(profile, workload, layout, index, blocks).host_bytes for index, blocks in enumerate(cuts)]
    schedule = layout.schedule if layout.pp > 1 else "1f1b"
    pipeline = Pipeline(schedule, layout.pp, layout.virtual_stages, layout.grad_accum)
    per_node, per_stage = min(cluster.ranks_per_node, layout.ranks), layout.ranks_per_stage

    def of_node(first: int) -> dict[str, int]:
        ranks = Counter(rank // per_stage for rank in range(first, min(first + per_node, layout.ranks))).items()
        return {
            "optimizer": sum(count * sum(states[rank :: layout.pp]) for rank, count in ranks),
            "activations": sum(n * in_flight(pipeline, rank) * max(inputs[rank :: layout.pp]) for rank, n in ranks),
        }

    firsts = {rank * per_stage // per_node * per_node for rank in range(layout.pp)}
    return max(map(of_node, firsts), key=lambda parts: sum(parts.values()))


def host_memory(profile: Profile, workload: Workload, layout: Layout, cluster: Cluster) -> tuple[DeviceMemory, ...]:
    """Return the record of a node's RAM, if the layout offloads to it and its size is listed."""
    if not (layout.offload and cluster.compute_kind == "gpu" and cluster.count("cpu")):
        return ()
    return (_ram_memory(offloaded_bytes(profile, workload, layout, cluster), cluster),)


def with_host(prediction: Prediction, offloaded: dict[str, int]) -> Prediction:
    """Add to the prediction of a step that offloads what its fullest node pins, by part."""
    cluster = prediction.cluster
    if cluster.compute_kind == "cpu":
        text = "--offload saves nothing here: the device's memory is the host's RAM"
        return prediction.noted(warning("offload-saves-nothing", text))
    if not cluster.count("cpu"):
        size = format_bytes(sum(offloaded.values()))
        text = f"Offloading pins {size} of each node's RAM; add cpu:SIZE to --on to check it"
        return prediction.noted(assumption("unchecked-ram", text))
    ram = _ram_memory(offloaded, cluster)
    fits = prediction.fits and ram.fits
    return prediction.replace(devices=(*prediction.devices, ram), fits=fits, tight=fits and prediction.tight)


def _ram_memory(offloaded: dict[str, int], cluster: Cluster) -> DeviceMemory:
    ram = next(cluster.devices("cpu"))
    return DeviceMemory(
        name=ram.name,
        blocks=0,
        peak_bytes=sum(offloaded.values()),
        parts=dict.fromkeys(PARTS, 0) | offloaded,
        state={"weights": 0, "gradients": 0, "optimizer": 0},
        reserve_bytes=ram.reserve_bytes,
        capacity_bytes=ram.capacity_bytes,
        place="host",
    )
