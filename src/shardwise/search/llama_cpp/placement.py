"""Finds the fastest placement that fits: the layers on each GPU, the experts in RAM, and the micro-batch."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

from shardwise.cost.llama_cpp.memory import CELL_PADDING, Footprint, safe_spare_bytes, unit_counts
from shardwise.cost.llama_cpp.predict import host_of
from shardwise.cost.llama_cpp.time import request_seconds
from shardwise.search.advice.largest import largest
from shardwise.search.llama_cpp.request import LlamaCppRequest, cache_problem, described_setup
from shardwise.spec.gguf import GgufModel
from shardwise.spec.hardware import Cluster
from shardwise.spec.limits import MAX_DIMENSION
from shardwise.spec.llama_cpp import LlamaCppSetup

LARGER_MICRO_BATCHES = (1024, 2048, 4096)
SMALLER_MICRO_BATCHES = (256, 128)
SMALLER_CACHES = ("q8_0", "q4_0")
WORTHWHILE = 0.02  # the gain for which a plan leaves llama.cpp's default


def placed(request: LlamaCppRequest, quant: str) -> list[LlamaCppSetup]:
    """Return set-ups that fit safely, the best first. There are none if nothing fits."""
    setup, settings = described_setup(request, quant), request.settings
    placer = _Placer(request, request.source.at(quant))
    caches = SMALLER_CACHES if request.searches and settings.cache_dtype is None else ()
    for cache in (setup.cache_dtype, *caches):
        changed = setup.replace(cache_dtype=cache)
        if not cache_problem(request.source.architecture, changed) and (found := placer.ranked(changed)):
            return found
    return []


def spare_bytes(model: GgufModel, setup: LlamaCppSetup, cluster: Cluster) -> int:
    """Return the memory left on the tightest device, beyond its margin."""
    gpus = list(cluster.devices("gpu"))
    footprint = Footprint(model, setup, len(gpus))
    held = [*footprint.on_gpus(unit_counts(setup, gpus)), footprint.on_host()]
    return min(map(safe_spare_bytes, [*gpus, host_of(cluster)], held))


def longest_context(model: GgufModel, setup: LlamaCppSetup, cluster: Cluster) -> int:
    """Return the longest context for each slot that fits safely, all else equal, up to the model's limit."""
    most = max(model.architecture.max_seq or MAX_DIMENSION, setup.max_model_len)

    def spare(steps: int) -> int:
        return spare_bytes(model, setup.replace(max_model_len=steps * CELL_PADDING), cluster)

    return min(CELL_PADDING * largest(spare, -(-setup.max_model_len // CELL_PADDING), -(-most // CELL_PADDING)), most)


def longest_placed_anew(request: LlamaCppRequest, setup: LlamaCppSetup, known: int) -> int:
    """Return the longest context that fits safely once more is left in RAM. One of `known` tokens does as it is."""
    model = request.source.at(setup.quantize)
    placer, most = _Placer(request, model), max(model.architecture.max_seq or MAX_DIMENSION, known)
    free = described_setup(request, setup.quantize).replace(
        cache_dtype=setup.cache_dtype, prefill_chunk=setup.prefill_chunk
    )

    def overflows(length: int) -> bool:
        return next(placer.placements(free.replace(max_model_len=length)), None) is None

    if most == known or not overflows(most):
        return most
    lengths = range(known + CELL_PADDING, most, CELL_PADDING)
    return known + CELL_PADDING * bisect_left(lengths, True, key=overflows)


class _Placer:
    def __init__(self, request: LlamaCppRequest, model: GgufModel) -> None:
        self.request, self.model = request, model
        self.gpus = list(request.cluster.devices("gpu"))
        self.seconds = partial(request_seconds, model, cluster=request.cluster)

    def ranked(self, setup: LlamaCppSetup) -> list[LlamaCppSetup]:
        found = list(self.placements(setup))
        if self.request.searches and self.request.settings.prefill_chunk is None:
            stays = bool(found) and not Footprint(self.model, found[0], len(self.gpus)).offloads
            gains = self.gpus and (self.model.architecture.experts or not stays)  # dense layers fill a GPU already
            sizes = [size for size in LARGER_MICRO_BATCHES if gains and size < 2 * setup.seq]
            for size in (*sizes, *(() if stays else SMALLER_MICRO_BATCHES)):
                found += self.placements(setup.replace(prefill_chunk=size))
        if len(found) < 2:
            return found
        handicap = {True: 1, False: 1 + WORTHWHILE}
        return sorted(found, key=lambda each: self.seconds(each) * handicap[each.prefill_chunk == setup.prefill_chunk])

    def placements(self, setup: LlamaCppSetup) -> Iterator[LlamaCppSetup]:
        """Yield all on the GPUs if that fits. Otherwise yield the fewest experts in RAM, and the fewest layers."""
        if whole := self._split(setup):
            yield whole
            return
        settings, layers = self.request.settings, len(self.model.layers)
        if not (self.gpus and self.request.may_offload):
            return
        moves_experts = self.model.architecture.experts and settings.cpu_moe is None
        starts = [setup]
        if moves_experts:
            moved = [setup.replace(cpu_moe=count) for count in range(1, layers + 1)]
            if least := self._first(moved):
                yield least
            else:
                starts.append(moved[-1])
        for start in starts if settings.gpu_layers is None else ():
            if least := self._first([start.replace(gpu_layers=count) for count in range(layers, -1, -1)]):
                yield least

    def _first(self, setups: Sequence[LlamaCppSetup]) -> LlamaCppSetup | None:
        """Return the first of set-ups that leave ever more in RAM which the GPUs have room for, if the RAM has too."""
        index = bisect_left(setups, True, key=self._gpus_hold)
        return self._split(setups[index]) if index < len(setups) else None

    def _gpus_hold(self, setup: LlamaCppSetup) -> bool:
        footprint = Footprint(self.model, setup, len(self.gpus))
        if setup.tensor_split or len(self.gpus) < 2:
            return self._hold(footprint, unit_counts(setup, self.gpus))
        return self._filled(footprint, [footprint.units] * len(self.gpus)) is not None

    def _split(self, setup: LlamaCppSetup) -> LlamaCppSetup | None:
        """Return the set-up with a split over the GPUs that fits, if there is one."""
        footprint = Footprint(self.model, setup, len(self.gpus))
        if safe_spare_bytes(host_of(self.request.cluster), footprint.on_host()) < 0:
            return None
        own = unit_counts(setup, self.gpus)
        is_held = setup.tensor_split or len(self.gpus) < 2 or not setup.gpu_layers
        if (is_held or not self.request.searches) and self._hold(footprint, own):
            return setup
        if is_held or (fastest := self._fastest(footprint)) is None:
            return None
        # Cards of one speed share the layers by their memory, which leaves each the most room.
        shares = tuple(gpu.usable_bytes * bool(count) for gpu, count in zip(self.gpus, fastest, strict=True))
        even = unit_counts(setup.replace(tensor_split=shares), self.gpus)
        speeds = {gpu.memory_bytes_per_s for gpu, count in zip(self.gpus, fastest, strict=True) if count}
        return setup.replace(tensor_split=tuple(even if len(speeds) == 1 and self._hold(footprint, even) else fastest))

    def _fastest(self, footprint: Footprint) -> list[int] | None:
        """Give the slowest GPU the fewest units that it can do with, then the next slowest, and so on."""
        limits = [footprint.units] * len(self.gpus)
        if self._filled(footprint, limits) is None:
            return None
        by_speed = sorted(
            range(len(limits)), key=lambda i: (self.gpus[i].memory_bytes_per_s or 0, self.gpus[i].capacity_bytes, -i)
        )
        for index in by_speed[:-1]:

            def works(limit: int, index: int = index) -> bool:
                return self._filled(footprint, [*limits[:index], limit, *limits[index + 1 :]]) is not None

            limits[index] = bisect_left(range(footprint.units), True, key=works)
        return self._filled(footprint, limits)

    def _filled(self, footprint: Footprint, limits: Sequence[int]) -> list[int] | None:
        """Fill the GPUs in order, each up to its limit of units. Return their counts, or None if units are left."""
        start, counts = footprint.first, []
        for index, (gpu, limit) in enumerate(zip(self.gpus, limits, strict=True)):

            def overflows(stop: int, index: int = index, start: int = start) -> bool:
                return safe_spare_bytes(self.gpus[index], footprint.on_gpu(index, start, stop)) < 0

            count = bisect_left(range(start, min(start + limit, footprint.units) + 1), True, key=overflows) - 1
            if count < 0 or gpu.usable_bytes < 0:
                return None
            counts.append(count)
            start += count
        return counts if start == footprint.units else None

    def _hold(self, footprint: Footprint, counts: Sequence[int]) -> bool:
        return all(spare >= 0 for spare in map(safe_spare_bytes, self.gpus, footprint.on_gpus(counts)))
