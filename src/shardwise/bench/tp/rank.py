"""Runs one rank: checks every mode against the unsplit MLP, measures its memory, then times it."""

import gc
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.bench.tp.grids import Grid
from shardwise.bench.tp.mlp import Case, local, moved, part_of, split_case, whole_case
from shardwise.launcher.launch import Rank
from shardwise.meter.clock import now
from shardwise.meter.memory import MemoryMeter
from shardwise.meter.tensors import held_bytes
from shardwise.parallel.multidim.products import Collective
from shardwise.spec.commands.bench import TpBenchmark, Traffic
from shardwise.spec.errors import RunError

MAX_ERROR = 1e-5
GPU_STEPS = 2000  # as ColossalAI's benchmark
CPU_SECONDS = 3.0  # for each mode and run
LEAST_STEPS = 3
WARMUP_STEPS = {"cpu": 1, "cuda": 10}  # after the two steps that check and meter


class TpFindings(NamedTuple):
    """The findings hold what one rank measured of one mode."""

    error: float
    peak_bytes: int
    phases: dict[str, int]
    activation_bytes: int
    traffic: tuple[Traffic, Traffic]
    seconds: list[tuple[float, float]]  # forward and backward of each step


def run_rank(rank: Rank, benchmark: TpBenchmark, grids: list[Grid]) -> list[TpFindings]:
    whole = whole_case(benchmark)
    # One device has nothing to split, so there the check is of fp32 against fp64.
    exact = torch.float32 if rank.count > 1 else torch.float64
    expected = [tensor.cpu() for tensor in moved(whole, rank.device, exact).results()]
    return [_run_mode(rank, benchmark, grid, split_case(whole, grid, rank.device), expected) for grid in grids]


def _run_mode(rank: Rank, benchmark: TpBenchmark, grid: Grid, case: Case, expected: list[Tensor]) -> TpFindings:
    error = rank.highest(error_of(case, expected))
    if not error <= MAX_ERROR:
        raise RunError(
            f"{grid.mode} differs from the unsplit MLP by {error:.1e}, past {MAX_ERROR:g}, so it was not timed",
            "if TF32 is switched on in the environment, switch it off",
        )
    gc.collect()  # the last mode's tensors would count on a GPU
    meter, activation_bytes, traffic = _metered_step(case, rank.device)
    warmup = [_timed_step(case, rank) for _ in range(WARMUP_STEPS[rank.device.type])]
    steps = benchmark.steps or GPU_STEPS
    if benchmark.steps is None and rank.device.type == "cpu":
        steps = min(steps, max(LEAST_STEPS, int(CPU_SECONDS / rank.highest(sum(warmup[-1])))))
    seconds = [_timed_step(case, rank) for _ in range(steps)]
    if rank.index == 0:
        rank.emit(grid.mode)
    return TpFindings(error, meter.peak_bytes, meter.phases, activation_bytes, traffic, seconds)


def error_of(case: Case, expected: list[Tensor]) -> float:
    """Return the largest error in this rank's output and gradients, each relative to its reference's top value."""
    errors = []
    for index, (found, whole) in enumerate(zip(case.results(), expected, strict=True)):
        wanted = case.own_rows(whole) if index < 2 else whole  # the output and the input's gradient have rows
        if isinstance(found, DTensor):
            wanted = part_of(wanted, found.device_mesh, found.placements)
        errors.append((local(found).cpu() - local(wanted).cpu()).abs().max() / whole.abs().max())
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def _metered_step(case: Case, device: torch.device) -> tuple[MemoryMeter, int, tuple[Traffic, Traffic]]:
    log: list[Collective] = []
    for axis in case.axes():
        axis.log = log
    weights = list(case.model.parameters())
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with MemoryMeter(device, holding=(weights, case.inputs, case.upstream)) as meter:
        meter.mark("forward")
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = case.forward()
        activation_bytes = held_bytes(saved, weights) - held_bytes(weights)
        saved.clear()
        in_forward = len(log)
        meter.mark("backward")
        case.backward(output)
        del output
        case.clear()
    for axis in case.axes():
        axis.log = None
    return meter, activation_bytes, (_traffic(log[:in_forward]), _traffic(log[in_forward:]))


def _traffic(log: list[Collective]) -> Traffic:
    # All but a rank's own shard must cross a link once, and twice in an all-reduce.
    sent = sum((2 if kind == "all_reduce" else 1) * size * (ranks - 1) // ranks for kind, size, ranks in log)
    return Traffic(collectives=dict(Counter(collective.kind for collective in log)), sent_bytes=sent)


def _timed_step(case: Case, rank: Rank) -> tuple[float, float]:
    start = _together(rank)
    output = case.forward()
    forward_seconds = now(rank.device) - start
    start = _together(rank)
    case.backward(output)
    backward_seconds = now(rank.device) - start
    case.clear()
    return forward_seconds, backward_seconds


def _together(rank: Rank) -> float:
    """Wait for all ranks and return the time, so that a slow rank's last pass is not charged to the next."""
    if rank.count > 1:
        dist.all_reduce(torch.zeros(1, device=rank.device))
    return now(rank.device)
