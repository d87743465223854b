"""Describes the language model's layers as segments, from which `cost` predicts a step's memory and time."""

from typing import NamedTuple

from shardwise.bench.forecast import benchmark_prediction, linear_matmuls
from shardwise.bench.lm.job import LmJob
from shardwise.bench.lm.loss import NARROW_CHUNK_ROWS
from shardwise.cost.memory.training import RankMemory
from shardwise.cost.predictor import ModelFigures
from shardwise.cost.segments import Kernel, Profile, Segment, Weight
from shardwise.cost.spans import Span, change, spike
from shardwise.cost.timing.overlap import OPTIMIZER, PART_NAMES, PIPELINE_BUBBLE, PIPELINE_TRAFFIC, kernels_seconds
from shardwise.cost.timing.training import training_time
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.spec.hardware import Cluster, DeviceGroup, DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.prediction import ModelId, Prediction
from shardwise.spec.workload import DTYPE_BYTES, Workload

_ID_BYTES = 8
_FP32_BYTES = 4
# Reads and writes of each logit outside the matrix products: in `bench.lm.loss`, and in `engine.losses`.
_NARROW_PASSES, _GENERAL_PASSES = 6, 12


class _Layer(NamedTuple):
    """A layer describes its memory and kernels for one micro-batch.

    `forward` includes the output, and `backward` the input's gradient, but no weight's.
    """

    parameters: int
    forward: Span
    backward: Span
    kernels: list[Kernel]  # of both passes
    keeps_input: bool = False


def _workload(job: LmJob) -> Workload:
    return Workload(task="train", seq=job.length, precision=job.precision, optimizer="adam")


def _itemsize(job: LmJob) -> int:
    return DTYPE_BYTES[_workload(job).compute_dtype]


def _hidden_bytes(job: LmJob) -> int:
    return job.rows * job.length * job.benchmark.width * _itemsize(job)


def _layers(job: LmJob, kind: DeviceKind) -> list[_Layer]:
    hidden = _hidden_bytes(job)
    made = change("activations", hidden)
    table = job.vocabulary * job.benchmark.width
    embedding = _Layer(
        table,
        made.then(spike("temporaries", hidden)),
        spike("temporaries", hidden),
        [Kernel("memory", 8 * hidden + table * _itemsize(job), launches=4)],
    )
    positions = _Layer(0, made, change("temporaries", hidden), [Kernel("memory", 2 * hidden)])
    return [embedding, positions, *[_transformer(job)] * job.benchmark.layers, _decoder(job, kind)]


def _transformer(job: LmJob) -> _Layer:
    width, ffn, heads = job.benchmark.width, job.benchmark.ffn, job.benchmark.heads
    tokens, size, hidden = job.rows * job.length, _itemsize(job), _hidden_bytes(job)
    inner, statistics = tokens * ffn * size, tokens * (heads + 4) * _FP32_BYTES
    # Kept: queries, keys, values, their mix, a sum and its norm; ReLU's output; a sum and its norm, the output.
    forward = change("activations", 6 * hidden + inner + statistics).then(
        spike("temporaries", inner), change("activations", 2 * hidden)
    )
    backward = change("temporaries", hidden).then(  # the residual's gradient, which becomes the input's
        change("activations", -hidden),
        spike("temporaries", 2 * inner),
        change("activations", -2 * hidden - inner),
        spike("temporaries", 4 * hidden),  # attention's four gradients
        change("activations", -4 * hidden - statistics),
    )
    shapes = [(3 * width, width), (width, width), (ffn, width), (width, ffn)]
    dims = (job.rows * heads, job.length, job.length, width // heads)
    kernels = [
        *(kernel for outputs, inputs in shapes for kernel in linear_matmuls(tokens, inputs, outputs, size)),
        Kernel("attention", 12 * hidden, 3 * 2 * tokens * job.length * width, dims, size, launches=2),
        Kernel("memory", 32 * hidden + 6 * inner, launches=14),
    ]
    parameters = sum(outputs * (inputs + 1) for outputs, inputs in shapes) + 4 * width
    return _Layer(parameters, forward, backward, kernels, keeps_input=True)


def _decoder(job: LmJob, kind: DeviceKind) -> _Layer:
    """Describe the decoder, whose gradients are made with the loss.

    The last stage's backward pass follows at once, so all its memory is counted there.
    """
    width, tokens, size = job.benchmark.width, job.rows * job.length, _itemsize(job)
    parameters, hidden = job.vocabulary * (width + 1), _hidden_bytes(job)
    narrow = kind == "cpu" and size == _FP32_BYTES
    rows = min(tokens, NARROW_CHUNK_ROWS if narrow else LOSS_CHUNK_ROWS[kind])
    chunks, passes = -(-tokens // rows), _NARROW_PASSES if narrow else _GENERAL_PASSES
    kernels = [
        *linear_matmuls(rows, width, job.vocabulary, size, chunks),
        Kernel("memory", passes * tokens * job.vocabulary * _FP32_BYTES, launches=passes * chunks),
    ]
    logit_bytes = _FP32_BYTES
    if size < _FP32_BYTES:  # fp16 waits for the loss scale, and so works the logits out twice
        kernels += [kernels[0], kernels[-1]]
        logit_bytes += size
    copies = hidden + 2 * parameters * size if narrow else 0  # inputs and table with the bias; a chunk's gradient
    walk = change("temporaries", hidden + copies).then(
        spike("logits", rows * job.vocabulary * logit_bytes), change("temporaries", -copies)
    )
    return _Layer(parameters, Span(), walk, kernels, keeps_input=True)


def layer_costs(job: LmJob, cluster: Cluster) -> list[float]:
    """Return each layer's forward and backward cost: in seconds, or in FLOPs if the device's speed is unknown."""
    dtype = _workload(job).compute_dtype
    return [
        kernels_seconds(layer.kernels, cluster, dtype) or sum(kernel.flops for kernel in layer.kernels)
        for layer in _layers(job, cluster.compute_kind)
    ]


def predict_job(job: LmJob, cluster: Cluster) -> Prediction:
    benchmark, workload, kind = job.benchmark, _workload(job), cluster.compute_kind
    layers, devices = _layers(job, kind), list(cluster.devices(kind))
    profile = _profile(job, layers, kind)
    shown = Layout(pp=len(devices), batch=job.rows, grad_accum=job.micro_batches, loss="chunked", stages=job.balance)
    blocks = list(job.balance)  # a layout's stages do not count the embedding and the head
    blocks[0] -= 1
    blocks[-1] -= 1
    layout = shown.replace(stages=tuple(blocks))
    memories = [
        RankMemory.of(profile, workload, layout, kind, rank).memory(device).replace(blocks=job.balance[rank])
        for rank, device in enumerate(devices)
    ]
    matrices = 4 * benchmark.width**2 + 2 * benchmark.width * benchmark.ffn + 2 * job.length * benchmark.width
    parameters = sum(layer.parameters for layer in layers)
    figures = ModelFigures(
        ModelId(name="language model", model_type="sequential", blocks=len(layers), fingerprint="bench-lm"),
        parameters,
        active_parameters=parameters,
        flops_per_token=6 * (benchmark.layers * matrices + benchmark.width * job.vocabulary),
    )
    return benchmark_prediction(figures, workload, shown, cluster, memories, _seconds(job, profile, layout, cluster))


def _profile(job: LmJob, layers: list[_Layer], kind: DeviceKind) -> Profile:
    last = len(layers) - 1
    embedding, *blocks, head = (_segment(job, layer, index > 0, index < last) for index, layer in enumerate(layers))
    batch_ids = 2 * job.benchmark.batch * job.length * _ID_BYTES  # inputs and targets, which every CPU rank holds
    return Profile(
        embedding=embedding,
        blocks=tuple(blocks),
        head=head,
        buffer_bytes=batch_ids if kind == "cpu" else 0,
        cuda=kind == "gpu",
    )


def _segment(job: LmJob, layer: _Layer, has_input: bool, has_output: bool) -> Segment:
    itemsize, hidden = _itemsize(job), _hidden_bytes(job)
    weight_bytes = layer.parameters * itemsize
    drop_input = change("activations", -hidden) if has_input else Span()
    drop_gradient = change("temporaries", -hidden) if has_output else Span()
    made = change("gradients", weight_bytes).then(layer.backward)
    freed = drop_gradient.then(drop_input) if layer.keeps_input else drop_gradient
    return Segment(
        weights=(Weight(layer.parameters, layer.parameters, weight_bytes, True, itemsize),) if weight_bytes else (),
        forward=layer.forward if layer.keeps_input else layer.forward.then(drop_input),
        forward_kernels=tuple(layer.kernels),  # of both passes, which no figure here tells apart
        backward=made.then(freed),
        accumulating=made.then(change("gradients", -weight_bytes), freed),
        output_bytes=hidden,
        keeps_input=layer.keeps_input,
    )


def _seconds(job: LmJob, profile: Profile, layout: Layout, cluster: Cluster) -> dict[str, float] | None:
    stages = zip(cluster.devices(cluster.compute_kind), job.threads, strict=True)
    groups = tuple(DeviceGroup(device=device.replace(cores=device.cores and threads)) for device, threads in stages)
    if (timing := training_time(profile, _workload(job), layout, cluster.replace(groups=groups))) is None:
        return None
    stage = sum(timing.parts.get(name, 0.0) for name in PART_NAMES)
    waiting = sum(timing.parts.get(name, 0.0) for name in (PIPELINE_BUBBLE, PIPELINE_TRAFFIC))
    return {"slowest stage": stage, PIPELINE_BUBBLE: waiting, OPTIMIZER: timing.parts[OPTIMIZER]}
