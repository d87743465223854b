"""Predicts the time of a generation or a forward pass under a placement."""

from collections import Counter
from itertools import islice
from math import sqrt
from typing import NamedTuple

from shardwise.cost.memory.inference import shape_pieces
from shardwise.cost.memory.offload import (
    Streamed,
    is_streamed,
    main_place,
    places_of,
    streamed_bytes,
    streamed_expert_bytes,
)
from shardwise.cost.profile import inference_profile
from shardwise.cost.segments import Piece, Profile
from shardwise.cost.timing.constants import Constants, fitted
from shardwise.cost.timing.overlap import PART_NAMES, KernelContext, Work, segment_work, worker_of
from shardwise.cost.timing.throughput import basis_of, disk_bytes_per_s, speeds_are_known, upload_bytes_per_s
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Place, Placement
from shardwise.spec.prediction import Timing
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload

_GAUSS_POINTS = (0.5 - 0.5 / sqrt(3), 0.5 + 0.5 / sqrt(3))  # two samples give the mean of a cubic exactly

_Sample = tuple[int, int, float]


class _SampledPass(NamedTuple):
    profile: Profile
    times: float
    experts: Streamed  # those that it picks, and no cache holds


def inference_time(shape: Shape, workload: Workload, placement: Placement, cluster: Cluster) -> Timing | None:
    """Return the time of the whole request by cause, or None on a GPU of unknown speed."""
    if not speeds_are_known(cluster):
        return None
    return InferenceTimer(shape, workload, placement, cluster).timing(fitted())


class InferenceTimer:
    """This timer times one request, from a few passes that stand for all and the device that runs each segment."""

    def __init__(self, shape: Shape, workload: Workload, placement: Placement, cluster: Cluster) -> None:
        self.workload, self.cluster, self.placement = workload, cluster, placement
        target, batch, places = cluster.target, placement.batch, placement.weight_map
        table = _placed_pieces(shape, workload, placement, cluster)
        self.devices = _runners(shape, table, places, cluster)
        self.streamed = streamed_bytes(table, places, cluster)
        self.experts_share = _experts_share(table, placement)
        prefill, decode = _samples(workload, placement.prefill_chunk)
        self.prefill, self.decode = (
            [
                _SampledPass(
                    inference_profile(shape, workload, target, batch=batch, tokens=n, past=past, tp=placement.tp),
                    count,
                    streamed_expert_bytes(table, places, cluster, batch * n),
                )
                for n, past, count in samples
            ]
            for samples in (prefill, decode)
        )

    def timing(self, constants: Constants) -> Timing:
        prefill, decode = self._parts(self.prefill, constants), self._parts(self.decode, constants)
        decoded = self.placement.batch * (self.workload.new_tokens - 1)
        return Timing(
            parts={name: seconds for name in prefill if (seconds := prefill[name] + decode.get(name, 0.0)) > 0},
            basis=basis_of(self.cluster),
            first_token_seconds=sum(prefill.values()) if self.workload.task == "generate" else None,
            decode_tokens_per_second=decoded / sum(decode.values()) if self.decode else None,
        )

    def _parts(self, passes: list[_SampledPass], constants: Constants) -> dict[str, float]:
        totals = dict.fromkeys((*PART_NAMES, "offload"), 0.0)
        for profile, count, experts in passes:
            work = self._work(profile, constants)
            for name, seconds in zip(totals, self._with_offload(work, experts, constants), strict=True):
                totals[name] += count * seconds
        return totals

    def _work(self, profile: Profile, constants: Constants) -> Work:
        """Time one pass, in which the devices take turns and one host feeds them all."""
        kind = KernelContext(self.workload.compute_dtype, self.workload.facts.kernels, self.placement.tp)
        first = worker_of(self.devices[0], self.cluster, kind, constants)
        work = Work(host=first.pass_host_seconds)
        segments = (profile.embedding, *profile.blocks, profile.head)
        for (segment, device), count in Counter(zip(segments, self.devices, strict=True)).items():
            work = work.plus(segment_work(segment, worker_of(device, self.cluster, kind, constants))[0], count)
        return first.overlapped(work)

    def _with_offload(self, work: Work, experts: Streamed, constants: Constants) -> tuple[float, ...]:
        """Add the time of offloading. Reading, uploading and computing overlap, so the slowest takes the pass.

        Experts cannot be fetched before their router has run, so only their own arithmetic hides their traffic.
        """
        both = Streamed(*map(sum, zip(self.streamed, experts, strict=True)))
        traffic = self._seconds(both, constants)
        waiting = max(self._seconds(experts, constants) - self.experts_share * sum(work), 0.0)
        return (*Work(), traffic) if traffic > sum(work) + waiting else (*work, waiting)

    def _seconds(self, streamed: Streamed, constants: Constants) -> float:
        return max(
            streamed.from_disk and streamed.from_disk / disk_bytes_per_s(self.cluster, constants),
            streamed.to_gpu and streamed.to_gpu / upload_bytes_per_s(self.cluster.main, constants),
        )


def _placed_pieces(shape: Shape, workload: Workload, placement: Placement, cluster: Cluster) -> tuple[Piece, ...]:
    """Return the model's pieces, or none where one device holds it all and they need not be sized."""
    used = set(placement.weight_map.values())
    if len(used) <= 1 and not any(is_streamed(place, cluster) for place in used):
        return ()
    return shape_pieces(shape, workload, cluster.target, batch=placement.batch, prefill_chunk=placement.prefill_chunk)


def _runners(shape: Shape, table: tuple[Piece, ...], weight_map: dict[str, Place], cluster: Cluster) -> list[Device]:
    """Return the devices that run the embedding, each block and the head."""
    if not table:
        return [_device(next(iter(weight_map.values()), "cpu"), cluster)] * (len(shape.blocks) + 2)
    main = main_place(weight_map, cluster)
    places = [main if is_streamed(place, cluster) else place for place in places_of(table, weight_map)]
    blocks = [place for piece, place in zip(table, places, strict=True) if piece.role == "block"]
    return [_device(place, cluster) for place in (places[0], *blocks, places[-1])]


def _experts_share(table: tuple[Piece, ...], placement: Placement) -> float:
    """Return the streamed experts' share of the weights that a token is multiplied by, and so of a pass's work."""
    active = {piece.modules[0]: piece.experts.active * piece.experts.expert_bytes for piece in table if piece.experts}
    dense = sum(piece.dense_bytes for piece in table if piece.role != "embedding")
    streamed = sum(active.get(block, 0) for block in placement.dense_map)
    return streamed and streamed / (dense + sum(active.values()))


def _device(place: Place, cluster: Cluster) -> Device:
    return next(islice(cluster.devices("gpu"), place, None), cluster.main) if isinstance(place, int) else cluster.main


def _samples(workload: Workload, chunk: int) -> tuple[list[_Sample], list[_Sample]]:
    """Sample the passes of prefill and of decoding, as (new positions, cached positions, how many it stands for)."""
    chunk = min(chunk or workload.seq, workload.seq) if workload.task == "generate" else workload.seq
    whole, rest = divmod(workload.seq, chunk)
    prefill = [(chunk, index * chunk, count) for index, count in _spread(whole)]
    if rest:
        prefill.append((rest, whole * chunk, 1))
    steps = workload.new_tokens - 1 if workload.task == "generate" else 0  # prefill gives the first token
    return prefill, [(1, workload.seq + index, count) for index, count in _spread(steps)]


def _spread(count: int) -> list[tuple[int, float]]:
    """Pick indices below `count` that stand for all of them, with weights, by two-point Gauss-Legendre quadrature."""
    if count <= len(_GAUSS_POINTS):
        return [(index, 1) for index in range(count)]
    return [(int(point * count), count / len(_GAUSS_POINTS)) for point in _GAUSS_POINTS]
