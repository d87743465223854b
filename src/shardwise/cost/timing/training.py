"""Predicts the time of one optimizer step under a layout, in closed form."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from shardwise.cost.buckets import bucket_load
from shardwise.cost.segments import Profile, Segment
from shardwise.cost.timing.constants import Constants, fitted
from shardwise.cost.timing.data_parallel import DataParallel, WeightSeconds, weight_seconds
from shardwise.cost.timing.network import CommGroup, group_of, node_doublings
from shardwise.cost.timing.overlap import (
    DATA_PARALLEL,
    OFFLOAD,
    OPTIMIZER,
    PART_NAMES,
    PIPELINE_BUBBLE,
    PIPELINE_TRAFFIC,
    KernelContext,
    Work,
    Worker,
    segment_work,
    worker_of,
)
from shardwise.cost.timing.roofline import kernel_style
from shardwise.cost.timing.throughput import basis_of, speeds_are_known, upload_bytes_per_s
from shardwise.spec.gradients import bucket_bytes
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout, MeshAxis
from shardwise.spec.optimizers import OPTIMIZERS
from shardwise.spec.prediction import Timing
from shardwise.spec.sharding import Sharding, sharding_of
from shardwise.spec.workload import Workload

_HOST_CLIP_PASSES = _HOST_ADD_PASSES = 3

_SegmentCounts = tuple[tuple[Segment, int], ...]  # distinct segments, and how many of each


class _StepInputs(NamedTuple):
    workload: Workload
    layout: Layout
    cluster: Cluster
    constants: Constants

    def worker(self, device: Device) -> Worker:
        layout, style = self.layout, kernel_style(self.workload)
        kind = KernelContext(self.workload.compute_dtype, style, layout.tp, layout.cp, layout.ep)
        return worker_of(device, self.cluster, kind, self.constants)

    def group(self, axis: MeshAxis) -> CommGroup:
        return group_of(self.cluster, getattr(self.layout, axis), self.layout.stride(axis), self.constants)

    def data_parallel(self, profile: Profile) -> DataParallel:
        layout, sharding = self.layout, sharding_of(self.workload, self.layout)
        has_buckets = layout.gradient_ranks > 1 and sharding.gradients == 1
        gradient_bytes = _gradient_bytes(profile, self.workload.master_weights) if has_buckets else 0
        return DataParallel(
            sharding=sharding,
            whole=group_of(self.cluster, layout.gradient_ranks, layout.tp, self.constants),
            shard=group_of(self.cluster, layout.shard_ranks, layout.tp, self.constants),
            replicate=self.group("dp_replicate"),
            forward_passes=forward_passes(profile, self.workload, layout),
            pipelined=layout.pp > 1,
            bucket_bytes=bucket_bytes(gradient_bytes // layout.stage_count),
            micro_batches=layout.grad_accum if sharding.defers_reduce else 1,
        )

    def of_experts(self, data: DataParallel) -> DataParallel | None:
        if (layout := self.layout).ep == 1:
            return None
        ranks = layout.expert_shard_ranks
        whole, shard = (
            group_of(self.cluster, n, layout.ep, self.constants) for n in (ranks * layout.dp_replicate, ranks)
        )
        return data._replace(sharding=data.sharding.of_experts, whole=whole, shard=shard)

    def overlap(self, name: str) -> float:
        """Return the fraction of traffic that overlaps compute. It is 0 on CPUs, where the same cores do both."""
        return self.constants.of(name, kernel_style(self.workload)) if self.cluster.compute_kind == "gpu" else 0.0


class _RankSeconds(NamedTuple):
    """These are the seconds that one pipeline rank spends."""

    work: Work  # for each micro-batch
    sharding: float  # for each micro-batch
    reduce: float  # for each step
    update: float
    offload: float  # for each micro-batch
    offloaded_update: float

    @property
    def micro_batch(self) -> float:
        return sum(self.work) + self.sharding + self.offload


def training_time(profile: Profile, workload: Workload, layout: Layout, cluster: Cluster) -> Timing | None:
    """Return the time of one step by cause, or None on a GPU of unknown speed."""
    if not speeds_are_known(cluster):
        return None
    return Timing(parts=step_parts(profile, workload, layout, cluster, fitted()), basis=basis_of(cluster))


def segment_seconds(segment: Segment, workload: Workload, layout: Layout, cluster: Cluster) -> float:
    """Time one micro-batch through a segment, forward and backward. This is its cost when stages are balanced."""
    worker = _StepInputs(workload, layout, cluster, fitted()).worker(cluster.main)
    forward, backward = segment_work(segment, worker)
    return sum(worker.overlapped(forward.plus(backward)))


def step_parts(
    profile: Profile, workload: Workload, layout: Layout, cluster: Cluster, constants: Constants
) -> dict[str, float]:
    inputs = _StepInputs(workload, layout, cluster, constants)
    data = inputs.data_parallel(profile)
    by_rank = _segments_by_rank(profile, layout.pp, layout.virtual_stages, layout.stages)
    stages = Counter(zip(by_rank, _devices(cluster, layout.pp, layout.ranks_per_stage), strict=True))
    ranks = [
        (max((_rank(inputs, data, profile, segments, device) for device in devices), key=_pace), count)
        for (segments, devices), count in stages.items()
    ]
    slowest = max((rank for rank, _ in ranks), key=_pace)
    handover, ties = _pipeline_traffic(inputs, data.sharding, profile)
    micro_batches, chunks = layout.grad_accum, layout.virtual_stages
    round_trip = sum((rank.micro_batch + handover) * count for rank, count in ranks)
    pace = slowest.micro_batch + handover

    parts = {name: seconds * micro_batches for name, seconds in zip(PART_NAMES, slowest.work, strict=True)}
    parts[PIPELINE_TRAFFIC] = handover * micro_batches + ties
    parts[PIPELINE_BUBBLE] = bubble_seconds(pace, round_trip, micro_batches, chunks) if layout.pp > 1 else 0.0
    parts[OFFLOAD] = slowest.offload * micro_batches + max(rank.offloaded_update for rank, _ in ranks)
    busy = sum(parts.values())
    last = max((rank for rank, _ in ranks), key=lambda rank: rank.reduce + rank.update)
    waiting = busy * constants["straggler_share"] * node_doublings(cluster) if layout.gradient_ranks > 1 else 0.0
    parts[DATA_PARALLEL] = slowest.sharding * micro_batches + last.reduce + waiting
    parts[OPTIMIZER] = last.update
    return {name: seconds for name, seconds in parts.items() if seconds > 0}


def forward_passes(profile: Profile, workload: Workload, layout: Layout) -> int:
    """Count each micro-batch's forward passes. A router loss over a batch that is cut needs the experts' load first."""
    is_cut = layout.grad_accum > 1 or layout.pp > 1
    return 2 if profile.router_loss and workload.facts.whole_batch_router_loss and is_cut else 1


def bubble_seconds(pace: float, round_trip: float, micro_batches: int, chunks: int) -> float:
    """Return the pipeline bubble, which is how long the slowest rank idles in a step.

    It takes `pace` for a micro-batch, and all ranks together take `round_trip`. It waits while the first micro-batch
    reaches it and while the last one leaves; with `chunks` stages on each rank, for a part of that. GPipe and 1F1B
    differ in memory, not in this.
    """
    filling = (round_trip - pace) / chunks
    starved = round_trip + (micro_batches - 1) * pace / chunks - micro_batches * pace  # too few to keep it busy
    return max(filling, starved, 0.0)


def _pace(rank: _RankSeconds) -> float:
    return rank.micro_batch


def _rank(
    inputs: _StepInputs, data: DataParallel, profile: Profile, segments: _SegmentCounts, device: Device
) -> _RankSeconds:
    worker, layout = inputs.worker(device), inputs.layout
    work, window = Work(host=worker.pass_host_seconds), 0.0
    experts = inputs.of_experts(data)
    totals = [0.0] * len(WeightSeconds._fields)
    unhidden = WeightSeconds()  # the embedding is gathered first and reduced last, with nothing to hide behind
    for segment, count in segments:
        forward, backward = segment_work(segment, worker)
        work = work.plus(forward, count * data.forward_passes).plus(backward, count)
        window += count * max(backward.device, backward.host)
        own = weight_seconds(segment, worker, inputs.workload, data, experts)
        totals = [total + count * seconds for total, seconds in zip(totals, own, strict=True)]
        if segment is profile.embedding:
            unhidden = own
    state = WeightSeconds(*totals)
    added = state.copies + state.accumulate * (1 - 1 / layout.grad_accum)
    work = worker.overlapped(work.plus(Work(memory=added, host=state.host)))
    hidden_sharding = inputs.overlap("sharding_overlap") * min(state.sharding - unhidden.sharding, sum(work))
    hidden_reduce = inputs.overlap("gradient_overlap.network" if data.whole.spans_nodes else "gradient_overlap") * min(
        state.reduce - unhidden.reduce, window / layout.virtual_stages
    )
    waits = _offloaded_input_seconds(segments, worker, upload_bytes_per_s(device, inputs.constants))
    moving, stepping = _offloaded_state_seconds(inputs, data.sharding, state, device, sum(work))
    return _RankSeconds(
        work=work,
        sharding=state.sharding - hidden_sharding,
        reduce=state.reduce - hidden_reduce + state.gather,
        update=sum(worker.overlapped(Work(memory=state.update, host=state.update_host))),
        offload=waits + moving,
        offloaded_update=stepping,
    )


def _offloaded_state_seconds(
    inputs: _StepInputs, sharding: Sharding, state: WeightSeconds, device: Device, busy: float
) -> tuple[float, float]:
    """Time the waits for offloaded state in each micro-batch, and the host's update with its copies in each step."""
    if not sharding.in_ram:
        return 0.0, 0.0
    cluster, constants, layout = inputs.cluster, inputs.constants, inputs.layout
    given = cluster.ram_bytes_per_s and cluster.ram_bytes_per_s * constants["ram_share"]
    ram = (given or constants["host_update_bytes_per_s"]) / min(cluster.ranks_per_node, layout.ranks)
    link = upload_bytes_per_s(device, constants) if device.kind == "gpu" else math.inf
    up, down = state.uploaded / link, state.downloaded / link
    update = (OPTIMIZERS[inputs.workload.optimizer].fused_passes + _HOST_CLIP_PASSES) * state.downloaded / ram
    if not sharding.shards_weights:
        return 0.0, down + update + up
    streams = sharding.reshards_after_forward and "weights" in sharding.in_ram
    each = down + 2 * up * streams
    each += _HOST_ADD_PASSES * state.downloaded / ram * (1 - 1 / layout.grad_accum)
    hidden = inputs.overlap("sharding_overlap") * min(each, busy)
    return each - hidden, update + up * (not streams)


def _offloaded_input_seconds(segments: _SegmentCounts, worker: Worker, bytes_per_s: float) -> float:
    """Time the waits for blocks' inputs. Each moves while one block runs, but for the first that comes back."""
    waits = first = 0.0
    for segment, count in segments:
        if segment.offloaded_bytes:
            first = segment.offloaded_bytes / bytes_per_s
            waits += count * sum(max(first - work.device, 0.0) for work in segment_work(segment, worker))
    return first + waits


def _pipeline_traffic(inputs: _StepInputs, sharding: Sharding, profile: Profile) -> tuple[float, float]:
    """Time a rank's sends for each micro-batch, and the sum of a tied matrix's gradients once a step."""
    layout = inputs.layout
    if layout.pp == 1:
        return 0.0, 0.0
    stages = inputs.group("pp")
    size = profile.blocks[0].output_bytes if profile.blocks else 0
    if inputs.workload.facts.scatters_pipeline_sends and not layout.sequence_parallel:
        size //= layout.tp
    one = inputs.constants["pipeline_handover_seconds"] + stages.seconds("send", size)
    if layout.virtual_stages > 1:
        one *= 1 - inputs.constants.of("handover_overlap", kernel_style(inputs.workload), default=0.0)
    tied = sum(w.count * w.itemsize for w in profile.head.weights if w.tied and w.trainable)
    tied //= sharding.optimizer if not inputs.workload.facts.gradients.flat_buffers else sharding.gradients
    return 2 * layout.virtual_stages * one, stages.seconds("send", tied) if tied else 0.0


@functools.lru_cache(maxsize=4096)
def _gradient_bytes(profile: Profile, widened: bool) -> int:
    segments = Counter((profile.embedding, *profile.blocks, profile.head))
    return sum(n * bucket_load(each, 0, widened=widened, pipelined=False).total_bytes for each, n in segments.items())


@functools.lru_cache(maxsize=4096)
def _segments_by_rank(profile: Profile, pp: int, chunks: int, stages: tuple[int, ...]) -> tuple[_SegmentCounts, ...]:
    """Return the segments that each pipeline rank holds, with their counts."""
    held: list[Counter[Segment]] = [Counter() for _ in range(pp)]
    held[0][profile.embedding] += 1
    held[-1][profile.head] += 1
    ranges = Layout(pp=pp, virtual_stages=chunks, stages=stages).stage_blocks(len(profile.blocks))
    for stage, blocks in enumerate(ranges):
        held[stage % pp].update(profile.blocks[blocks.start : blocks.stop])
    return tuple(tuple(segments.items()) for segments in held)


@functools.lru_cache(maxsize=1024)
def _devices(cluster: Cluster, pp: int, width: int) -> tuple[tuple[Device, ...], ...]:
    """Return the distinct devices of each pipeline rank, which takes the next `width` of those listed."""
    spans, start = [], 0
    for group in cluster.groups:
        if group.device.kind == cluster.compute_kind:
            spans.append((start, start + group.count, group.device))
            start += group.count
    return tuple(
        tuple(device for first, stop, device in spans if first < (rank + 1) * width and stop > rank * width)
        or (cluster.main,)
        for rank in range(pp)
    )
