"""Places a model's layers as llama.cpp does, and sizes the weights, the cache and the compute buffer of each device.

Units are what llama.cpp assigns to devices: the layers, and then the head. The GPUs take the last `gpu_layers`.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from shardwise.spec.gguf import GGML_TYPES, GgufLayer, GgufModel, LayerState
from shardwise.spec.hardware import Device
from shardwise.spec.llama_cpp import LlamaCppSetup
from shardwise.spec.prediction import DeviceMemory, MemoryPlace
from shardwise.spec.units import MiB

FLOAT_BYTES = 4  # of activations and recurrent state
CELL_PADDING = 256
LEAST_UPLOADED_BATCH = 32  # from so many tokens on, weights in RAM are copied to the first GPU
PIPELINE_COPIES = 4  # of the inputs, where several GPUs hold everything
# The margin beyond the reserve: for the back end's scratch pool, which no buffer reports, and for a compute buffer
# that comes out larger than predicted.
POOL_BYTES = 256 * MiB
COMPUTE_MARGIN = 0.35


class Held(NamedTuple):
    """This is what one device holds."""

    weight_bytes: int = 0
    cache_bytes: int = 0
    compute_bytes: int = 0
    layers: int = 0


def slot_cells(setup: LlamaCppSetup) -> int:
    return _padded(setup.max_model_len)


def micro_batch(setup: LlamaCppSetup) -> int:
    return min(setup.prefill_chunk, setup.batch * setup.max_model_len)


def cell_bytes(state: LayerState, cache_dtype: str) -> int:
    return GGML_TYPES[cache_dtype].size_bytes(state.keys + state.values)


def unit_counts(setup: LlamaCppSetup, gpus: Sequence[Device]) -> list[int]:
    """Return how many units each GPU gets. They are divided by number, whatever their sizes."""
    shares = setup.tensor_split or [gpu.capacity_bytes for gpu in gpus]
    total, counts = sum(shares), [0] * len(gpus)
    ends = [end / total for end in accumulate(shares)]
    for unit in range(setup.gpu_layers):
        counts[bisect_right(ends, unit / setup.gpu_layers)] += 1
    return counts


class Footprint:
    """A footprint sizes any run of units under one set-up. The set-up's own `tensor_split` plays no part."""

    def __init__(self, model: GgufModel, setup: LlamaCppSetup, gpus: int) -> None:
        self.model, self.setup, self.gpus = model, setup, gpus
        self.units = len(model.layers) + 1
        self.first = self.units - setup.gpu_layers  # on a GPU
        self.tokens, self.cells = micro_batch(setup), slot_cells(setup)
        # Without flash attention the values are stored transposed, and padded to those of the widest layer.
        self.least_values = max(layer.state.values for layer in model.layers) if setup.attention == "eager" else 0
        sized = {layer: (self._cache_bytes(layer.state), self._floats(layer)) for layer in set(model.layers)}
        hidden = model.architecture.hidden
        self.caches = [sized[layer][0] for layer in model.layers] + [0]
        self.floats = [sized[layer][1] for layer in model.layers] + [model.architecture.vocab + 2 * hidden]
        self.weights = [
            layer.dense_bytes + (layer.expert_bytes if index >= setup.cpu_moe else 0)
            for index, layer in enumerate((*model.layers, model.head))
        ]
        self.experts_in_ram = sum(layer.expert_bytes for layer in model.layers[: setup.cpu_moe])
        is_pipeline = gpus > 1 and not self.first and not setup.cpu_moe
        self.copied_floats = (PIPELINE_COPIES - 1) * (self.cells + hidden) if is_pipeline else 0
        self.upload_bytes = self._upload_bytes()

    @property
    def offloads(self) -> bool:
        return bool(self.gpus and (self.first or self.experts_in_ram))

    def on_gpu(self, index: int, start: int, stop: int) -> Held:
        floats = max(self.floats[start:stop]) + self.copied_floats if stop > start else 0
        compute = max(FLOAT_BYTES * self.tokens * floats, 0 if index else self.upload_bytes)
        layers = max(min(stop, self.units - 1) - start, 0)
        return Held(sum(self.weights[start:stop]), sum(self.caches[start:stop]), compute, layers)

    def on_gpus(self, counts: Sequence[int]) -> list[Held]:
        starts = list(accumulate(counts, initial=self.first))
        return [self.on_gpu(index, starts[index], starts[index + 1]) for index in range(len(counts))]

    def on_host(self) -> Held:
        model, first = self.model, self.first
        weights = model.input_bytes + self.experts_in_ram + sum(self.weights[:first])
        weights -= model.tied_bytes if first == self.units else 0  # only a GPU needs a copy of its own
        floats = max([self.cells + 2 * model.architecture.hidden + self.copied_floats, *self.floats[:first]])
        return Held(weights, sum(self.caches[:first]), FLOAT_BYTES * self.tokens * floats, min(first, self.units - 1))

    def _cache_bytes(self, state: LayerState) -> int:
        cells = _padded(min(self.cells, state.window + self.tokens)) if state.window else self.cells
        state = state._replace(values=state.values and max(state.values, self.least_values))
        return self.setup.batch * (cells * cell_bytes(state, self.setup.cache_dtype) + FLOAT_BYTES * state.state_floats)

    def _floats(self, layer: GgufLayer) -> int:
        """Return the most floats that are alive in a layer, for each token of a micro-batch."""
        state, hidden = layer.state, self.model.architecture.hidden
        routed = self.model.architecture.active_experts * hidden if layer.expert_bytes else 0
        inner = max(3 * layer.mlp_width, 2 * routed, state.heads * (2 * state.key_dim + state.value_dim))
        if not state.heads:
            return 4 * hidden + inner
        if self.setup.attention == "eager":  # every head's scores, and the mask
            return 4 * hidden + max(inner + self.cells, self.cells * (state.heads + 1))
        return 4 * hidden + max(inner, self.cells) + self.cells // 2  # the mask is made in fp32, and kept in fp16

    def _upload_bytes(self) -> int:
        """Return what the first GPU needs to run a prompt through weights that lie in RAM, a tensor at a time."""
        if not self.offloads or self.tokens < LEAST_UPLOADED_BATCH:
            return 0
        sizes = [0]
        for index, layer in enumerate((*self.model.layers, self.model.head)[: max(self.first, self.setup.cpu_moe)]):
            copied = max(layer.largest_dense_bytes, self.caches[index]) if index < self.first else 0
            sizes.append(max(copied, layer.largest_expert_bytes) + FLOAT_BYTES * self.tokens * self.floats[index])
        return max(sizes)


def margin_bytes(device: Device, held: Held) -> int:
    if device.kind != "gpu":
        return 0
    return int(COMPUTE_MARGIN * held.compute_bytes) + (POOL_BYTES if device.allowance else 0)


def safe_spare_bytes(device: Device, held: Held) -> int:
    return device.usable_bytes - held.weight_bytes - held.cache_bytes - held.compute_bytes - margin_bytes(device, held)


def memory_record(device: Device, held: Held, name: str, place: MemoryPlace) -> DeviceMemory:
    parts = {"weights": held.weight_bytes, "cache": held.cache_bytes, "activations": held.compute_bytes}
    causes = device.allowance
    return DeviceMemory(
        name=name,
        blocks=held.layers,
        peak_bytes=sum(parts.values()),
        parts=parts,
        state={"weights": held.weight_bytes, "gradients": 0, "optimizer": 0},
        reserve_bytes=device.reserve_bytes,
        capacity_bytes=device.capacity_bytes,
        allowance={"context": causes.context_bytes, "workspaces": causes.workspace_bytes} if causes else {},
        margin_bytes=margin_bytes(device, held),
        place=place,
    )


def _padded(cells: int) -> int:
    return -(-cells // CELL_PADDING) * CELL_PADDING
