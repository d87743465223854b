"""Times collectives and sends, within a node and between nodes, by a latency-bandwidth (alpha-beta) model.

Ranks are numbered as `spec.layout.MESH_AXES` orders them, so a group is known by its size and its stride.
"""

import functools
from math import ceil, log2, sqrt
from typing import NamedTuple

from shardwise.cost.timing.constants import Constants
from shardwise.spec.hardware import Cluster, Device

_FULL_NODE = 8  # GPUs: what a mesh's links and a switch's gain are stated for
_FEW_NODES = 4  # so many reach the network's full rate in the published all-reduces


class CommGroup(NamedTuple):
    """A communication group is some ranks, with the latency and bandwidth of the slowest path among them."""

    ranks: int = 1
    bus_bytes_per_s: float = 1.0
    reduce_gain: float = 1.0  # of an all-reduce over a ring
    reduce_latency: float = 0.0
    ring_latency: float = 0.0  # of an all-gather or reduce-scatter
    send_latency: float = 0.0
    send_bytes_per_s: float = 1.0
    blend: float = 0.0
    spans_nodes: bool = False
    exchange_bytes_per_s: float = 1.0  # of an all-to-all, counting all that a rank holds

    def seconds(self, kind: str, size_bytes: float, launches: float = 1) -> float:
        """Time `launches` collectives on tensors that together hold `size_bytes` when unsharded."""
        if self.ranks == 1 or not launches:
            return 0.0
        if kind == "send":
            latency, transfer = self.send_latency, size_bytes / self.send_bytes_per_s
        elif kind == "all_to_all":
            latency, transfer = self.send_latency, size_bytes / self.exchange_bytes_per_s
        else:
            latency, transfer = self.ring_latency, size_bytes * (1 - 1 / self.ranks) / self.bus_bytes_per_s
            if kind == "all_reduce":
                latency, transfer = self.reduce_latency, 2 * transfer / self.reduce_gain
        latency *= launches
        return latency + transfer + self.blend * sqrt(latency * transfer)


@functools.lru_cache(maxsize=4096)
def group_of(cluster: Cluster, ranks: int, stride: int, constants: Constants) -> CommGroup:
    """Return the communication group of `ranks` ranks whose numbers lie `stride` apart."""
    if ranks == 1:
        return CommGroup()
    if cluster.compute_kind == "cpu":
        return _loopback(cluster.main, ranks, constants)
    slowest = min(
        (group.device for group in cluster.groups if group.device.kind == "gpu"),
        key=lambda device: device.link_bytes_per_s or 0,
    )
    node = cluster.ranks_per_node
    span = ranks * stride
    one_node = cluster.count("gpu") <= node or node % span == 0
    if one_node:
        return _within_node(slowest, ranks, constants)
    nodes = min(ranks, max(2, ceil(span / node)))
    inside = _within_node(slowest, max(2, min(ranks, node)), constants)
    crowding = 1 + constants["network_contention"] * max(0, log2(nodes / _FEW_NODES))
    used = node / cluster.gpus_per_node  # in a rack, each GPU has its own adapter
    network = network_bytes_per_s(cluster, constants) * used * constants["network_share"]
    hop = constants["network_hop_seconds"]
    local = max(node // stride, 1) / ranks  # the share of an all-to-all that stays within the node
    return CommGroup(
        ranks=ranks,
        # The groups that share a node share its network.
        bus_bytes_per_s=min(inside.bus_bytes_per_s, network / min(stride, node), network / crowding),
        reduce_latency=inside.reduce_latency + 2 * hop * log2(nodes),  # up and down a tree of nodes
        ring_latency=hop + (ranks - 1) * constants["network_ring_seconds"],
        send_latency=hop,
        send_bytes_per_s=min(inside.send_bytes_per_s, network / node),
        blend=inside.blend,
        spans_nodes=True,
        exchange_bytes_per_s=1 / max(local / inside.bus_bytes_per_s, (1 - local) * node * crowding / network),
    )


def node_doublings(cluster: Cluster) -> float:
    return log2(max(1, ceil(cluster.count("gpu") / cluster.ranks_per_node)))


def network_bytes_per_s(cluster: Cluster, constants: Constants) -> float:
    """Return a node's network bandwidth: the one that was given, or what nodes of this kind usually have."""
    if cluster.network_bytes_per_s:
        return cluster.network_bytes_per_s
    if cluster.main.link in (None, "pcie"):
        return constants["network_bytes_per_s"]
    return (
        constants.of("network_bytes_per_s", cluster.main.architecture or "other") * cluster.gpus_per_node / _FULL_NODE
    )


def _within_node(device: Device, ranks: int, constants: Constants) -> CommGroup:
    link, calibration = device.link or "pcie", device.calibration
    rate = device.link_bytes_per_s or constants["typical_link_bytes_per_s"]
    rate *= constants["pcie_share" if link == "pcie" else "link_share"]
    hop, gain = constants["hop_seconds"], 1.0
    if link == "nvlink" and ranks >= _FULL_NODE:
        gain = constants.of("switch_gain", device.architecture or "other", default=1.0)
    if calibration and (measured := calibration.collectives):
        hop, gain = measured.latency_seconds / (2 * (measured.ranks - 1)), 1.0
        rate = measured.bus_bytes_per_s / (_mesh_share(measured.ranks) if link == "mesh" else 1)
    return CommGroup(
        ranks=ranks,
        bus_bytes_per_s=rate * (_mesh_share(ranks) if link == "mesh" else 1),
        reduce_gain=gain,
        reduce_latency=2 * (ranks - 1) * hop,
        ring_latency=(ranks - 1) * hop,
        send_latency=hop,
        send_bytes_per_s=rate * (_mesh_share(2) if link == "mesh" else 1),
        blend=constants["latency_blend"],
        exchange_bytes_per_s=rate * (_mesh_share(ranks) if link == "mesh" else 1) / (1 - 1 / ranks),
    )


def _mesh_share(ranks: int) -> float:
    """Return the fraction of a GPU's point-to-point links that a group can use: only those to its own members."""
    return min(1.0, (ranks - 1) / (_FULL_NODE - 1))


def _loopback(device: Device, ranks: int, constants: Constants) -> CommGroup:
    rate, hop = constants["cpu_bus_bytes_per_s"], constants["cpu_hop_seconds"]
    if (calibration := device.calibration) and (measured := calibration.collectives):
        rate, hop = measured.bus_bytes_per_s, measured.latency_seconds / (2 * (measured.ranks - 1))
    share = min(1.0, device.cores or 1.0)  # the ranks' own cores do the copying
    rate, hop = rate * share, hop / share
    return CommGroup(
        ranks=ranks,
        bus_bytes_per_s=rate,
        reduce_latency=2 * (ranks - 1) * hop,
        ring_latency=(ranks - 1) * hop,
        send_latency=hop,
        send_bytes_per_s=rate,
        exchange_bytes_per_s=rate / (1 - 1 / ranks),
    )
