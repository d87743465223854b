"""Makes predictions for the benchmarks' models, which are not transformers' and so describe their own layers."""

from collections.abc import Sequence

from shardwise.cost.predictor import ModelFigures, make_prediction, with_time
from shardwise.cost.segments import Kernel
from shardwise.cost.timing.throughput import basis_of
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.notes import assumption
from shardwise.spec.prediction import DeviceMemory, Prediction, Timing
from shardwise.spec.workload import Workload

_WORKSPACES = assumption(
    "workspaces", "peaks leave out cuBLAS's workspaces, tens of MiB that a GPU's measured peak holds"
)


def linear_matmuls(rows: int, inputs: int, outputs: int, itemsize: int, launches: int = 1) -> list[Kernel]:
    """Return a linear layer's product of the forward pass, and then the two of the backward pass."""
    moved = launches * (rows * inputs + inputs * outputs + rows * outputs) * itemsize
    shapes = (rows, outputs, inputs), (rows, inputs, outputs), (outputs, inputs, rows)
    return [Kernel("matmul", moved, launches * 2 * m * n * k, (1, m, n, k), itemsize, launches) for m, n, k in shapes]


def benchmark_prediction(
    figures: ModelFigures,
    workload: Workload,
    layout: Layout,
    cluster: Cluster,
    devices: Sequence[DeviceMemory],
    seconds: dict[str, float] | None,
) -> Prediction:
    timing = Timing(parts=seconds, basis=basis_of(cluster)) if seconds else None
    prediction = with_time(make_prediction(figures, workload, layout, cluster, devices), timing)
    return prediction.noted(_WORKSPACES) if cluster.compute_kind == "gpu" else prediction


def prediction_notes(predicted: Prediction) -> list[str]:
    """Say what the predicted figures rest on. The views show no MFU, so its convention is left out."""
    notes = (note for note in predicted.notes if note.level == "assumption" and note.code != "mfu-convention")
    return [f"Predicted: {note.text}." for note in notes]
