"""Predicts the memory and time of one step of the MLP from its sizes alone."""

from typing import NamedTuple

from shardwise.bench.forecast import benchmark_prediction, linear_matmuls
from shardwise.bench.tp.grids import EXPANSION, Grid
from shardwise.cost.memory.device import highest_phase
from shardwise.cost.predictor import ModelFigures
from shardwise.cost.segments import Kernel
from shardwise.cost.spans import Span, change, spike
from shardwise.cost.timing.overlap import collective_seconds, kernels_seconds
from shardwise.parallel.multidim.products import Collective
from shardwise.spec.commands.bench import TpBenchmark
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.prediction import ModelId, Prediction
from shardwise.spec.workload import Workload

ELEMENT_BYTES = 4


class _LinearShard(NamedTuple):
    """A linear shard describes one layer on one rank: its rows and features at rest, and its shard of the weight."""

    rows: int
    inputs: int
    outputs: int
    weight_bytes: int

    @property
    def input_bytes(self) -> int:
        return self.rows * self.inputs * ELEMENT_BYTES

    @property
    def output_bytes(self) -> int:
        return self.rows * self.outputs * ELEMENT_BYTES

    @property
    def bias_bytes(self) -> int:
        return self.outputs * ELEMENT_BYTES


class _LinearCost(NamedTuple):
    memory: Span
    kernels: list[Kernel]
    collectives: list[Collective]


def predict_mode(benchmark: TpBenchmark, grid: Grid, cluster: Cluster) -> Prediction:
    hidden, inner = benchmark.hidden, EXPANSION * benchmark.hidden
    rows = benchmark.batch * benchmark.seq // grid.batch_parts
    outer = hidden if grid.mode == "1d" else hidden // grid.side
    weight_bytes = hidden * inner * ELEMENT_BYTES // grid.side ** {"1d": 1, "3d": 3}.get(grid.mode, 2)
    up = _LinearShard(rows, outer, inner // grid.side, weight_bytes)
    down = _LinearShard(rows, inner // grid.side, outer, weight_bytes)
    if grid.mode == "1d":
        passes = _megatron(up, grid, sums="input"), _megatron(down, grid, sums="output")
    elif grid.mode == "3d":
        passes = _cube(up, grid, cluster), _cube(down, grid, cluster)
    else:
        passes = _summa(up, grid), _summa(down, grid)
    (up_forward, up_backward), (down_forward, down_backward) = passes

    wide = up.output_bytes
    weights = 2 * weight_bytes + up.bias_bytes + down.bias_bytes
    start = change("weights", weights).then(change("activations", 2 * up.input_bytes))  # and the upstream gradient
    forward = start.then(up_forward.memory, change("activations", wide), down_forward.memory)
    backward = change("gradients", down.bias_bytes).then(
        down_backward.memory,
        change("activations", -wide),
        spike("temporaries", wide),  # GELU's gradient
        change("activations", -wide),
        change("gradients", up.bias_bytes),
        up_backward.memory,
    )
    peaks = {"forward": forward.peak, "backward": Span(forward.net, forward.net).then(backward).peak}
    state = {"weights": weights, "gradients": weights, "optimizer": 0}
    devices = [highest_phase(group.device, peaks, state, ranks=group.count) for group in cluster.groups]

    biases = [Kernel("memory", 2 * layer.output_bytes) for layer in (up, down)]
    seconds = {
        "forward": _seconds([up_forward, down_forward], [*biases, Kernel("memory", 2 * wide)], cluster),
        "backward": _seconds([up_backward, down_backward], [*biases, Kernel("memory", 3 * wide)], cluster),
    }
    model = ModelId(name="MLP", model_type="mlp", blocks=1, fingerprint=f"mlp-{hidden}")
    parameters = 2 * hidden * inner + hidden + inner
    return benchmark_prediction(
        ModelFigures(model, parameters, active_parameters=parameters, flops_per_token=12 * hidden * inner),
        Workload(task="train", seq=benchmark.seq, precision="fp32"),
        Layout(dp=grid.replicas, tp=grid.ranks // grid.replicas, batch=benchmark.batch // grid.replicas),
        cluster,
        devices,
        {name: value for name, value in seconds.items() if value},
    )


def predict_check(benchmark: TpBenchmark, cluster: Cluster) -> Prediction:
    """Predict the unsplit MLP that each rank checks its shard against."""
    return predict_mode(benchmark, Grid("1d", (1,)), cluster)


def _seconds(passes: list[_LinearCost], others: list[Kernel], cluster: Cluster) -> float | None:
    local = kernels_seconds([*others, *(kernel for each in passes for kernel in each.kernels)], cluster, "float32")
    if local is None:
        return None
    return local + sum(collective_seconds(*collective, cluster) for each in passes for collective in each.collectives)


def _products(rows: int, layer: _LinearShard, rounds: int = 1) -> tuple[list[Kernel], list[Kernel]]:
    """Return the matmul kernel of the forward pass, and the two of the backward pass."""
    forward, *backward = linear_matmuls(rows, layer.inputs, layer.outputs, ELEMENT_BYTES, rounds)
    return [forward], backward


def _megatron(layer: _LinearShard, grid: Grid, *, sums: str) -> tuple[_LinearCost, _LinearCost]:
    forward, backward = _products(layer.rows, layer)
    on_output = [Collective("all_reduce", layer.output_bytes, grid.ranks)] if sums == "output" else []
    on_input = [Collective("all_reduce", layer.input_bytes, grid.ranks)] if sums == "input" else []
    gradients = change("temporaries", layer.input_bytes).then(change("gradients", layer.weight_bytes))
    output = change("activations", layer.output_bytes)
    return _LinearCost(output, forward, on_output), _LinearCost(gradients, backward, on_input)


def _summa(layer: _LinearShard, grid: Grid) -> tuple[_LinearCost, _LinearCost]:
    forward, backward = _products(layer.rows, layer, grid.side)
    buffers = spike("temporaries", layer.input_bytes + layer.weight_bytes)
    # Each block is broadcast or reduced once. Either moves what an all-gather of that block would.
    one_round = [Collective("all_gather", size, grid.side) for size in (layer.input_bytes, layer.weight_bytes)]
    rounds = one_round * grid.side
    copies = grid.ranks // grid.side**2
    sums = [Collective("all_reduce", layer.bias_bytes, ranks) for ranks in (grid.side, copies)]
    sums.append(Collective("all_reduce", layer.weight_bytes, copies))
    gradients = change("temporaries", layer.input_bytes).then(change("gradients", layer.weight_bytes), buffers)
    return (
        _LinearCost(change("activations", layer.output_bytes).then(buffers), forward, rounds),
        _LinearCost(gradients, backward, rounds * 2 + sums),
    )


def _cube(layer: _LinearShard, grid: Grid, cluster: Cluster) -> tuple[_LinearCost, _LinearCost]:
    side = grid.side
    inputs, weight, outputs = (side * size for size in (layer.input_bytes, layer.weight_bytes, layer.output_bytes))
    copies = cluster.compute_kind == "cpu"  # gloo reduces a copy of the whole tensor

    def product(operand_bytes: int, result_bytes: int, kept: Span) -> Span:
        return change("temporaries", operand_bytes + result_bytes).then(
            change("temporaries", -operand_bytes),
            kept,
            spike("temporaries", result_bytes if copies else 0),
            change("temporaries", -result_bytes),
        )

    forward, backward = _products(side * layer.rows, layer)
    gradients = change("temporaries", outputs).then(
        product(weight, inputs, change("temporaries", layer.input_bytes)),
        product(inputs, weight, change("gradients", layer.weight_bytes)),
        change("temporaries", -outputs),
    )
    gathers = [Collective("all_gather", size, side) for size in (inputs, weight, outputs)]
    scatters = [Collective("reduce_scatter", size, side) for size in (inputs, weight, outputs)]
    bias_sums = [Collective("all_reduce", layer.bias_bytes, side)] * 2
    output = product(inputs + weight, outputs, change("activations", layer.output_bytes))
    return (
        _LinearCost(output, forward, gathers[:2] + scatters[2:]),
        _LinearCost(gradients, backward, gathers + scatters[:2] + bias_sums),
    )
