"""Times a list of kernels: the device's work, the host's, and how the two overlap."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from shardwise.cost.segments import Kernel, Segment
from shardwise.cost.timing.constants import Constants, fitted
from shardwise.cost.timing.network import CommGroup, group_of
from shardwise.cost.timing.roofline import KernelStyle, Speeds, speed_is_known, speeds_of
from shardwise.spec.hardware import Cluster, Device, DeviceKind
from shardwise.spec.workload import DType

# The causes of time, which are also the keys of `timing.parts` in JSON.
PIPELINE_TRAFFIC, PIPELINE_BUBBLE = "pipeline traffic", "pipeline bubble"
DATA_PARALLEL, OPTIMIZER, OFFLOAD = "data-parallel", "optimizer", "offload"
PART_NAMES = ("compute", "memory traffic", "tensor-parallel", "host", "context-parallel", "expert-parallel")


class Work(NamedTuple):
    """This record holds seconds by cause, in the order of `PART_NAMES`."""

    compute: float = 0.0
    memory: float = 0.0
    collectives: float = 0.0
    host: float = 0.0
    context: float = 0.0
    experts: float = 0.0

    @property
    def device(self) -> float:
        return self.compute + self.memory + self.collectives + self.context + self.experts

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(
            self.compute + other.compute * times,
            self.memory + other.memory * times,
            self.collectives + other.collectives * times,
            self.host + other.host * times,
            self.context + other.context * times,
            self.experts + other.experts * times,
        )


class Worker(NamedTuple):
    """A worker is one device that runs one style of kernel, with its tensor-parallel peers."""

    kind: DeviceKind
    speeds: Speeds
    peers: CommGroup
    exposed_share: float  # of tensor-parallel traffic
    collective_host_seconds: float
    resplit_seconds: float  # the host's, for a gather or scatter of sequence parallelism
    pass_host_seconds: float
    sharpness: float  # 1 where the host does the arithmetic too, and the two times add
    context_peers: CommGroup = CommGroup()
    expert_peers: CommGroup = CommGroup()
    ring_overlap: float = 0.0  # the share of the keys' way round that attention hides, as far as it lasts
    dispatch_factor: float = 1.0  # on the time that the links alone would take
    dispatch_seconds: float = 0.0  # for each all-to-all of the experts

    def work(self, kernels: Iterable[tuple[Kernel, int]]) -> Work:
        """Sum the time of `kernels`, each of which comes with the number of times that it is launched."""
        compute = memory = collectives = host = context = experts = attending = ring = 0.0
        for kernel, count in kernels:
            launches = count * kernel.launches
            if kernel.kind == "memory":
                host += launches * self.speeds.host_seconds
                memory += count * self.speeds.elementwise(kernel.moved_bytes, kernel.launches, kernel.in_place)
            elif kernel.kind in ("matmul", "attention"):
                arithmetic, traffic = (self.speeds.matmul if kernel.kind == "matmul" else self.speeds.attention)(kernel)
                compute += count * arithmetic
                memory += count * traffic
                attending += count * arithmetic * (kernel.kind == "attention")
                host += launches * self.speeds.product_host_seconds
            elif kernel.axis != "tp":
                peers = self.context_peers if kernel.axis == "cp" else self.expert_peers
                seconds = count * peers.seconds(kernel.kind, kernel.moved_bytes, kernel.launches)
                context += seconds * (kernel.axis == "cp")
                ring += seconds * (kernel.kind == "send")
                experts += (seconds * self.dispatch_factor + launches * self.dispatch_seconds) * (kernel.axis == "ep")
                host += launches * self.collective_host_seconds
            else:
                collectives += count * self.peers.seconds(kernel.kind, kernel.moved_bytes, kernel.launches)
                host += launches * (
                    self.collective_host_seconds if kernel.kind == "all_reduce" else self.resplit_seconds
                )
        context -= self.ring_overlap * min(ring, attending)
        return Work(compute, memory, collectives * self.exposed_share, host, context, experts)

    def overlapped(self, work: Work) -> Work:
        """Return the wall time, shared out by what each cause would save at the margin.

        The host queues kernels while a GPU runs earlier ones, so the slower of the two sets the pace.
        """
        device, longer = work.device, max(work.device, work.host)
        if not device or not work.host:
            return work
        on_device, on_host = (device / longer) ** self.sharpness, (work.host / longer) ** self.sharpness
        unit = longer * (on_device + on_host) ** (1 / self.sharpness - 1)
        scale = unit * on_device / device
        return Work().plus(work, scale)._replace(host=unit * on_host)


class KernelContext(NamedTuple):
    """A kernel context holds what decides the speed of a kernel, beside the device."""

    dtype: DType
    kernels: KernelStyle = "stock"
    tp: int = 1
    cp: int = 1
    ep: int = 1


@functools.lru_cache(maxsize=1024)
def worker_of(device: Device, cluster: Cluster, kind: KernelContext, constants: Constants) -> Worker:
    on_gpu = device.kind == "gpu"
    sharpness = constants["host_sharpness.coupled" if kind.tp > 1 else "host_sharpness"]
    collective = constants["host_collective_seconds"]
    experts = group_of(cluster, kind.ep, 1, constants)
    dispatch = f"dispatch_factor.{'network' if experts.spans_nodes else 'node'}"
    return Worker(
        kind=device.kind,
        speeds=speeds_of(device, kind.dtype, kind.kernels, cluster.given_peak_flops, constants),
        peers=group_of(cluster, kind.tp, 1, constants),
        exposed_share=constants.of("tensor_exposed", kind.kernels, default=1.0),
        collective_host_seconds=collective if on_gpu else 0.0,
        resplit_seconds=constants.of("host_resplit_seconds", kind.kernels, default=collective) if on_gpu else 0.0,
        pass_host_seconds=constants["host_pass_seconds"] if on_gpu else 0.0,
        sharpness=sharpness if on_gpu else 1.0,
        context_peers=group_of(cluster, kind.cp, kind.tp, constants),
        expert_peers=experts,
        dispatch_seconds=constants["dispatch_seconds"] if on_gpu else 0.0,
        ring_overlap=constants["ring_overlap"] if on_gpu else 0.0,
        dispatch_factor=constants.of(dispatch, kind.kernels) if on_gpu else 1.0,
    )


@functools.lru_cache(maxsize=16384)
def segment_work(segment: Segment, worker: Worker) -> tuple[Work, Work]:
    """Time a segment's forward kernels and its backward kernels, before host and device overlap."""
    forward, backward = _counted(segment)
    return worker.work(forward), worker.work(backward)


@functools.lru_cache(maxsize=4096)
def _counted(segment: Segment) -> tuple[tuple[tuple[Kernel, int], ...], ...]:
    return tuple(tuple(Counter(kernels).items()) for kernels in (segment.forward_kernels, segment.backward_kernels))


def kernels_seconds(kernels: Iterable[Kernel], cluster: Cluster, dtype: DType, ranks: int = 1) -> float | None:
    """Return the wall time of any kernels on `cluster.main`, with collectives among `ranks`, or None if unknown."""
    if not speed_is_known(cluster.main, cluster.given_peak_flops):
        return None
    worker = worker_of(cluster.main, cluster, KernelContext(dtype, tp=ranks), fitted())
    return sum(worker.overlapped(worker.work((kernel, 1) for kernel in kernels)))


def collective_seconds(kind: str, size_bytes: int, ranks: int, cluster: Cluster) -> float:
    """Time one `all_reduce`, `all_gather`, `reduce_scatter` or `send` among neighbouring ranks.

    `size_bytes` is the size of the whole tensor, not of a shard.
    """
    return group_of(cluster, ranks, 1, fitted()).seconds(kind, size_bytes)
