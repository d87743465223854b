"""Memory and time of one step of the language model, from its sizes alone."""

from typing import NamedTuple

from shardwise.bench.forecast import Subject, device_memory, matmul, prediction
from shardwise.bench.lm.job import LmJob
from shardwise.bench.lm.loss import NARROW_CHUNK_ROWS
from shardwise.cost.segments import Kernel
from shardwise.cost.spans import Span, change, spike
from shardwise.cost.timing.overlap import collective_seconds, kernels_seconds
from shardwise.spec.engine import LOSS_CHUNK_ROWS, WIDE_SLICE_ELEMENTS
from shardwise.spec.hardware import Cluster, Device, DeviceGroup, DeviceKind
from shardwise.spec.layout import Layout
from shardwise.spec.prediction import DeviceMemory, ModelId, Prediction
from shardwise.spec.schedule import Pipeline, actions
from shardwise.spec.workload import DTYPE_BYTES, Workload

_ID_BYTES = 8
_FP32_BYTES = 4
_ADAM_PASSES = 8  # the norm reads each gradient; the update reads four tensors and writes three
# Reads and writes of each logit outside the matrix products: in `bench.lm.loss`, and in `engine.losses`.
_NARROW_PASSES, _GENERAL_PASSES = 6, 12


class _Layer(NamedTuple):
    """For one micro-batch. `forward` includes the output, and `backward` the input's gradient, but no weight's."""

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
        change("temporaries", hidden),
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
        *(kernel for outputs, inputs in shapes for kernel in _linear(tokens, outputs, inputs, size)),
        Kernel("attention", 12 * hidden, 3 * 2 * tokens * job.length * width, dims, size, launches=2),
        Kernel("memory", 32 * hidden + 6 * inner, launches=14),
    ]
    parameters = sum(outputs * (inputs + 1) for outputs, inputs in shapes) + 4 * width
    return _Layer(parameters, forward, backward, kernels, keeps_input=True)


def _decoder(job: LmJob, kind: DeviceKind) -> _Layer:
    """Its gradients are made with the loss. The last stage's backward pass follows at once, so all is counted there."""
    width, tokens, size = job.benchmark.width, job.rows * job.length, _itemsize(job)
    parameters, hidden = job.vocabulary * (width + 1), _hidden_bytes(job)
    narrow = kind == "cpu" and size == _FP32_BYTES
    rows = min(tokens, NARROW_CHUNK_ROWS if narrow else LOSS_CHUNK_ROWS[kind])
    chunks, passes = -(-tokens // rows), _NARROW_PASSES if narrow else _GENERAL_PASSES
    kernels = [
        *_linear(rows, job.vocabulary, width, size, chunks),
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


def _linear(rows: int, outputs: int, inputs: int, size: int, launches: int = 1) -> list[Kernel]:
    shapes = (rows, outputs, inputs), (rows, inputs, outputs), (outputs, inputs, rows)
    return [matmul(m, n, k, size, launches) for m, n, k in shapes]


def layer_costs(job: LmJob, cluster: Cluster) -> list[float]:
    """Forward and backward of each layer: in seconds, or in FLOPs where the device's speed is unknown."""
    dtype = _workload(job).compute_dtype
    return [
        kernels_seconds(layer.kernels, cluster, dtype) or sum(kernel.flops for kernel in layer.kernels)
        for layer in _layers(job, cluster.compute_kind)
    ]


def predict_job(job: LmJob, cluster: Cluster) -> Prediction:
    benchmark, layers = job.benchmark, _layers(job, cluster.compute_kind)
    devices = list(cluster.devices(cluster.compute_kind))
    matrices = 4 * benchmark.width**2 + 2 * benchmark.width * benchmark.ffn + 2 * job.length * benchmark.width
    subject = Subject(
        ModelId(name="language model", model_type="sequential", blocks=len(layers), fingerprint="bench-lm"),
        _workload(job),
        Layout(pp=len(devices), batch=job.rows, grad_accum=job.micro_batches, loss="chunked", stages=job.balance),
        parameters=sum(layer.parameters for layer in layers),
        flops_per_token=6 * (benchmark.layers * matrices + benchmark.width * job.vocabulary),
    )
    memories = [_stage_memory(job, layers[job.stages[rank]], rank, device) for rank, device in enumerate(devices)]
    return prediction(subject, memories, _seconds(job, layers, cluster), cluster)


def _stage_memory(job: LmJob, layers: list[_Layer], rank: int, device: Device) -> DeviceMemory:
    size, hidden = _itemsize(job), _hidden_bytes(job)
    weights = size * sum(layer.parameters for layer in layers)
    first, last = rank == 0, rank == len(job.balance) - 1

    forward = change("activations", hidden * (not first))
    for index, layer in enumerate(layers):
        forward = forward.then(layer.forward, change("activations", -hidden * (index > 0 and not layer.keeps_input)))

    def backward(*, accumulating: bool) -> Span:
        span = change("temporaries", hidden * (not last))
        for index, layer in reversed(list(enumerate(layers))):
            gradient_bytes = layer.parameters * size
            spent = index < len(layers) - 1  # the gradient that arrived from the next stage is held to the end
            span = span.then(
                change("gradients", gradient_bytes),
                layer.backward,
                change("gradients", -gradient_bytes * accumulating),
                change("temporaries", -hidden * spent),
                change("activations", -hidden * (index > 0 and layer.keeps_input)),
            )
        return span.then(
            change("activations", -hidden * (2 - first - last)), change("temporaries", -hidden * (2 - last))
        )

    words = 2 * job.benchmark.batch * job.length * _ID_BYTES if device.kind == "cpu" else 0
    passes = change("weights", weights).then(change("optimizer", 2 * weights), change("activations", words))
    passes = passes.then(change("temporaries", hidden * (len(job.balance) > 1 and job.micro_batches > 1)))  # in transit
    first_backward, later_backward = backward(accumulating=False), backward(accumulating=True)
    for action in actions(Pipeline("1f1b", len(job.balance), 1, job.micro_batches), rank):
        back = later_backward if action.micro_batch else first_backward
        passes = passes.then(forward if action.kind == "forward" else back)
    # fp16 is updated in fp32, a slice of the weight, its gradient and both moments at a time.
    widened = 4 * _FP32_BYTES * min(WIDE_SLICE_ELEMENTS, max(layer.parameters for layer in layers))
    update = spike("temporaries", widened * (size < _FP32_BYTES))
    state = {"weights": weights, "gradients": weights, "optimizer": 2 * weights}
    return device_memory(device, {"backward": passes, "optimizer": update}, state).replace(blocks=len(layers))


def _seconds(job: LmJob, layers: list[_Layer], cluster: Cluster) -> dict[str, float] | None:
    dtype = _workload(job).compute_dtype
    passes, updates = [], []
    for stage, threads, device in zip(job.stages, job.threads, cluster.devices(cluster.compute_kind), strict=True):
        alone = cluster.replace(groups=(DeviceGroup(device=device.replace(cores=device.cores and threads)),))
        weights = _itemsize(job) * sum(layer.parameters for layer in layers[stage])
        one_pass = kernels_seconds([kernel for layer in layers[stage] for kernel in layer.kernels], alone, dtype)
        update = kernels_seconds([Kernel("memory", _ADAM_PASSES * weights)], alone, dtype)
        if one_pass is None or update is None:
            return None
        passes.append(one_pass)
        updates.append(update)
    hops = 2 * (len(passes) - 1)
    return {
        "slowest stage": job.micro_batches * max(passes),
        "pipeline bubble": sum(passes)
        - max(passes)
        + hops * collective_seconds("send", _hidden_bytes(job), 2, cluster),
        "optimizer": max(updates),
    }
