"""Times llama.cpp's prompts and decoding as a sum of terms, each a datasheet time or a count times one constant.

GPUs in a split by layers take turns, so their times add up. `benchmarks/llama_cpp_speed.py` fits `constants.json`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardwise.cost.llama_cpp.memory import FLOAT_BYTES, LEAST_UPLOADED_BATCH, cell_bytes, micro_batch, unit_counts
from shardwise.cost.timing.constants import fitted
from shardwise.cost.timing.ranges import speed_with_range
from shardwise.spec.architecture import VENDOR
from shardwise.spec.gguf import GgufLayer, GgufModel, LayerState
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.llama_cpp import LlamaCppSetup
from shardwise.spec.prediction import Speed

FILE = Path(__file__).with_name("constants.json")
BACK_ENDS = {"nvidia": "cuda", "amd": "rocm", "apple": "metal"}
_QUANTIZED_BELOW = 1.5  # bytes a weight

# By cause, and by the name of the constant that turns the amount into seconds.
Terms = dict[tuple[str, str], float]


class Processor(NamedTuple):
    """A processor is a GPU or the host's CPU, with its datasheet rates."""

    back_end: str
    bytes_per_s: float
    shader_flops: float
    matrix_flops: float
    upload_bytes_per_s: float = 0.0


def processors(cluster: Cluster) -> tuple[list[Processor], Processor]:
    """Return the GPUs and the host. A card of unknown speed is planned for as a usual one."""
    constants, ram = fitted(FILE), next(cluster.devices("cpu"), None)
    cores = ram.cores if ram and ram.cores else constants["usual_cores"]
    cores *= max(cluster.count("cpu"), 1)
    flops = cores * constants["core_flops"]
    bandwidth = cluster.ram_bytes_per_s or constants["usual_ram_bytes_per_s"]
    if ram and ram.calibration and not cluster.ram_bytes_per_s:
        bandwidth = ram.calibration.rates[-1].memory_bytes_per_s.rates[-1] * constants["weights.cpu"]
    return [_gpu(device) for device in cluster.devices("gpu")], Processor("cpu", bandwidth, flops, flops)


def knows_speed(cluster: Cluster) -> bool:
    return all(gpu.memory_bytes_per_s and (gpu.fp32_flops or gpu.fp16_flops) for gpu in cluster.devices("gpu"))


def _gpu(device: Device) -> Processor:
    constants = fitted(FILE)
    shader = device.fp32_flops or device.fp16_flops or constants["usual_gpu_flops"]
    return Processor(
        back_end=BACK_ENDS[VENDOR.get(device.target, "nvidia")],
        bytes_per_s=device.memory_bytes_per_s or constants["usual_gpu_bytes_per_s"],
        shader_flops=shader,
        matrix_flops=device.fp16_flops or shader,
        upload_bytes_per_s=device.host_bytes_per_s or constants["usual_pcie_bytes_per_s"],
    )


class _LayerGroup(NamedTuple):
    """A group is equal units in the same place."""

    layer: GgufLayer
    processor: Processor
    experts_in_ram: bool
    is_head: bool


class LlamaCppTimer:
    def __init__(self, model: GgufModel, setup: LlamaCppSetup, cluster: Cluster) -> None:
        self.model, self.setup = model, setup
        self.gpus, self.host = processors(cluster)
        counts = unit_counts(setup, list(cluster.devices("gpu")))
        places = [self.host] * (len(model.layers) + 1 - setup.gpu_layers)
        places += [gpu for gpu, count in zip(self.gpus, counts, strict=True) for _ in range(count)]
        self.crossings = max(sum(map(bool, counts)) - 1, 0) + (places[0] is not places[-1] and places[0] is self.host)
        self.groups = Counter(
            _LayerGroup(layer, place, bool(layer.expert_bytes) and (index < setup.cpu_moe or place is self.host), False)
            for index, (layer, place) in enumerate(zip(model.layers, places, strict=False))
            if layer.dense_bytes
        )
        self.groups[_LayerGroup(model.head, places[-1], False, True)] = 1

    def decoding(self, depth: float, sequences: int = 1) -> Terms:
        """Return the terms of one token for each of some sequences, whose contexts hold `depth` tokens."""
        terms: Terms = defaultdict(float)
        for group, count in self.groups.items():
            for cause, name, amount in self._decoded(group, depth, sequences):
                terms[cause, name] += count * amount
        terms["latency", "crossing_seconds"] += self.crossings
        return terms

    def prompt(self, tokens: int, depth: int = 0) -> Terms:
        """Return the terms of a prompt, which is read in micro-batches after `depth` earlier tokens."""
        size, terms = micro_batch(self.setup), defaultdict[tuple[str, str], float](float)
        for group, count in self.groups.items():
            for passes, length in ((tokens // size, size), (1, tokens % size)):
                for cause, name, amount in self._passed(group, length) if length else ():
                    terms[cause, name] += count * passes * amount
            for cause, name, amount in self._attended(group, tokens, depth):
                terms[cause, name] += count * amount
        return terms

    def speed(self, terms: Terms, tokens: int, phase: str) -> Speed:
        """Return the tokens a second, with the range that the published runs of this back end and phase span."""
        constants, causes = fitted(FILE), defaultdict[str, float](float)
        for (cause, name), amount in terms.items():
            causes[cause] += amount * constants[name]
        return speed_with_range(tokens / sum(causes.values()), causes, constants[f"{phase}_spread.{self.kind}"])

    @property
    def kind(self) -> str:
        """Return the back end, or `offload` where the CPU shares the work with a GPU."""
        if not self.gpus:
            return "cpu"
        is_shared = any(group.experts_in_ram or group.processor is self.host for group in self.groups)
        return "offload" if is_shared else self.gpus[0].back_end

    def _touched(self, tokens: int) -> float:
        """Return the share of a layer's experts that some tokens use. Routing is skewed, so they count for fewer."""
        return float(1 - (1 - self.model.active_share) ** (tokens ** fitted(FILE)["routing_exponent"]))

    def _decoded(self, group: _LayerGroup, depth: float, sequences: int) -> Iterator[tuple[str, str, float]]:
        layer, processor = group.layer, group.processor
        experts_on = self.host if group.experts_in_ram else processor
        routed = layer.expert_bytes * self._touched(sequences), layer.expert_weights * self.model.active_share
        for on, size, weights in ((processor, layer.dense_bytes, layer.dense_weights), (experts_on, *routed)):
            cause = "weights in RAM" if on is self.host else "weights"
            yield cause, f"weights.{on.back_end}", size / on.bytes_per_s
            if on is not self.host or sequences > 1:  # a CPU's share of its bandwidth covers one token's arithmetic
                yield "arithmetic", f"decode_flops.{on.back_end}", 2 * weights * sequences / on.shader_flops
        kind = "token" if group.is_head else "expert_layer" if layer.expert_bytes else "layer"
        yield "latency", f"{kind}_seconds.{processor.back_end}", 1
        if experts_on is not processor:
            yield "latency", "crossing_seconds", 2
        state = layer.state
        seen = sequences * min(depth, state.window or depth)
        read = seen * self._read_bytes(state) + sequences * 2 * FLOAT_BYTES * state.state_floats
        yield "cache", f"cache.{processor.back_end}", read / processor.bytes_per_s
        yield "cache", f"decode_attention.{processor.back_end}", seen * _pair_flops(state) / processor.shader_flops
        if self.setup.attention == "eager" and not group.is_head:
            yield "latency", f"unfused_seconds.{processor.back_end}", 1

    def _passed(self, group: _LayerGroup, tokens: int) -> Iterator[tuple[str, str, float]]:
        """Yield the terms of one micro-batch, apart from attention. Only its last token goes through the head."""
        layer, processor = group.layer, self._reader(group, tokens)
        if tokens < LEAST_UPLOADED_BATCH or group.is_head:
            yield from self._decoded(group, 0, 1 if group.is_head else tokens)
            return
        name, expert_bytes = processor.back_end, layer.expert_bytes * self._touched(tokens)
        if processor is not self.host:
            rate = processor.upload_bytes_per_s
            yield "copies over PCIe", "upload", layer.dense_bytes * (group.processor is self.host) / rate
            yield "copies over PCIe", "expert_upload", expert_bytes * group.experts_in_ram / rate
        yield "weights", f"weights.{name}", (layer.dense_bytes + expert_bytes) / processor.bytes_per_s
        dense, routed = 2 * tokens * layer.dense_weights, 2 * tokens * layer.expert_weights * self.model.active_share
        kinds = (
            ("matmul", dense, layer.dense_bytes, layer.dense_weights),
            ("expert_matmul", routed, layer.expert_bytes, layer.expert_weights),
        )
        for kind, flops, size, weights in kinds:
            is_quantized = size < _QUANTIZED_BELOW * weights
            yield "arithmetic", f"{'quantized_matmul' if is_quantized else kind}.{name}", flops / processor.matrix_flops
            yield "arithmetic", f"unpacking.{name}", is_quantized * flops / processor.shader_flops
        # An expert's last tile of tokens is part empty, and costs as much as a full one.
        yield (
            "arithmetic",
            f"tile_tokens.{name}",
            2 * layer.expert_weights * self._touched(tokens) / processor.shader_flops,
        )
        hidden = self.model.architecture.hidden
        floats = layer.mlp_width + hidden * (2 + self.model.architecture.active_experts * bool(layer.expert_bytes))
        yield "activations", f"activations.{name}", tokens * FLOAT_BYTES * floats / processor.bytes_per_s
        yield "arithmetic", f"scan.{name}", tokens * layer.state.state_floats / processor.shader_flops
        yield "latency", f"pass_seconds.{name}", 1

    def _attended(self, group: _LayerGroup, tokens: int, depth: int) -> Iterator[tuple[str, str, float]]:
        state, size = group.layer.state, min(micro_batch(self.setup), tokens)
        processor = self._reader(group, size)
        is_fused = self.setup.attention != "eager"
        seen = depth + (tokens if is_fused else tokens + size) / 2  # plain attention computes the masked half too
        pairs = tokens * (min(seen, state.window + size / 2) if state.window else seen)
        yield "attention", f"attention.{processor.back_end}", pairs * _pair_flops(state) / processor.matrix_flops
        if not is_fused:
            yield "attention", f"scores.{processor.back_end}", pairs * state.heads * FLOAT_BYTES / processor.bytes_per_s
        if processor is not group.processor:
            uploaded = pairs / size * self._read_bytes(state)
            yield "copies over PCIe", "upload", uploaded / processor.upload_bytes_per_s

    def _reader(self, group: _LayerGroup, tokens: int) -> Processor:
        """Return what runs a micro-batch through a group."""
        borrows = self.gpus and group.processor is self.host and tokens >= LEAST_UPLOADED_BATCH
        return self.gpus[0] if borrows else group.processor

    def _read_bytes(self, state: LayerState) -> int:
        borrowed = state._replace(keys=state.kv_heads * (state.key_dim + state.value_dim))
        return cell_bytes(state if state.keys else borrowed, self.setup.cache_dtype)


def seconds(terms: Terms) -> float:
    constants = fitted(FILE)
    return sum(amount * constants[name] for (_, name), amount in terms.items())


def request_seconds(model: GgufModel, setup: LlamaCppSetup, cluster: Cluster) -> float:
    """Return the time in which every slot reads its prompt and writes its answer."""
    timer = LlamaCppTimer(model, setup, cluster)
    step = timer.decoding(setup.seq + setup.new_tokens / 2, setup.batch)
    return setup.batch * seconds(timer.prompt(setup.seq)) + setup.new_tokens * seconds(step)


def _pair_flops(state: LayerState) -> int:
    return 2 * state.heads * (state.key_dim + state.value_dim)


def token_flops(layers: Sequence[GgufLayer], active_share: float, depth: int) -> int:
    """Count the matrix products of decoding one token."""
    return round(
        sum(
            2 * (layer.dense_weights + active_share * layer.expert_weights)
            + min(depth, layer.state.window or depth) * _pair_flops(layer.state)
            for layer in layers
        )
    )
