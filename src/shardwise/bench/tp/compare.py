"""Runs the modes side by side, and says what the comparison is worth."""

from collections.abc import Iterator, Sequence
from statistics import median

from shardwise.bench.devices import first_devices, machine_of, require_fit
from shardwise.bench.forecast import prediction_notes
from shardwise.bench.tp.grids import Grid, choose_grids, dividing_flags, undivided
from shardwise.bench.tp.predict import predict_check, predict_mode
from shardwise.bench.tp.rank import TpFindings, run_rank
from shardwise.console import progress
from shardwise.launcher.launch import LaunchConfig, is_main, launch
from shardwise.meter.clock import noise_note
from shardwise.regression.shift import relative_shift
from shardwise.spec.commands.bench import ModeResult, TpBenchmark, TpResult
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster
from shardwise.spec.measurement import Run
from shardwise.spec.prediction import Prediction

_COMPARED_STEPS = 200  # of each mode, spread over its runs, to tell a win from noise


def compare_modes(benchmark: TpBenchmark, cluster: Cluster) -> TpResult:
    kind = cluster.compute_kind
    wanted = choose_grids(cluster.count(kind), tuple(benchmark.modes))
    skipped = {grid.mode: reason for grid in wanted if (reason := undivided(grid, benchmark))}
    grids = [grid for grid in wanted if grid.mode not in skipped]
    sizes = dividing_flags(wanted, benchmark)
    if skipped and (benchmark.modes or not grids):
        raise InputError("; ".join(skipped.values()), f"use {sizes}")
    notes = [f"Skipped: {reason}. With {sizes} every mode runs." for reason in skipped.values()]
    ranks = grids[0].ranks
    notes += _device_notes(cluster, ranks)
    cluster = first_devices(cluster, ranks)
    predictions = [predict_mode(benchmark, grid, cluster) for grid in grids]
    for prediction in (*predictions, predict_check(benchmark, cluster)):
        require_fit(prediction, "use a smaller --bs, --seq-len or --hid-dim: each rank also runs the unsplit MLP once")

    launches = []
    with progress("Timing", benchmark.runs * len(grids), unit="modes", enabled=is_main()) as bar:
        for _ in range(benchmark.runs):  # fresh processes, so that runs share no luck
            job = LaunchConfig(count=ranks, kind=kind, isolate=True)
            launches.append(launch(run_rank, benchmark, grids, ranks=job, on_event=lambda _: bar.advance()))
    modes = {
        grid.mode: _mode_result(benchmark, grid, prediction, [[rank[i] for rank in run] for run in launches])
        for i, (grid, prediction) in enumerate(zip(grids, predictions, strict=True))
    }
    by_speed = sorted(modes, key=lambda mode: modes[mode].step_seconds)
    return TpResult(
        subject={"batch": benchmark.batch, "seq": benchmark.seq, "hidden": benchmark.hidden, "ranks": ranks},
        modes=modes,
        winner=by_speed[0],
        leanest=min(modes, key=lambda mode: modes[mode].peak_bytes),
        skipped=skipped,
        cluster=cluster,
        machine=machine_of(cluster),
        notes=(*notes, *_fairness_notes(modes, by_speed, cluster), *prediction_notes(predictions[0])),
    )


def _mode_result(
    benchmark: TpBenchmark, grid: Grid, prediction: Prediction, runs: list[list[TpFindings]]
) -> ModeResult:
    steps = [step for ranks in runs for step in _slowest(ranks)]
    everyone = [findings for ranks in runs for findings in ranks]
    return ModeResult(
        grid=grid.shape,
        replicas=grid.replicas,
        forward_seconds=median(forward for forward, _ in steps),
        backward_seconds=median(backward for _, backward in steps),
        max_error=max(findings.error for findings in everyone),
        activation_bytes=max(findings.activation_bytes for findings in everyone),
        forward_traffic=everyone[0].traffic[0],
        backward_traffic=everyone[0].traffic[1],
        runs=tuple(_run(ranks, benchmark.batch * benchmark.seq) for ranks in runs),
        prediction=prediction,
    )


def _slowest(ranks: Sequence[TpFindings]) -> list[tuple[float, float]]:
    """Return each step's forward and backward seconds on the slowest rank, since a pass ends with its last rank."""
    steps = zip(*(findings.seconds for findings in ranks), strict=True)
    return [(max(forward for forward, _ in step), max(backward for _, backward in step)) for step in steps]


def _run(ranks: Sequence[TpFindings], tokens: int) -> Run:
    samples = tuple(forward + backward for forward, backward in _slowest(ranks))
    return Run(
        tokens_per_second=tokens / median(samples),
        peak_bytes=tuple(findings.peak_bytes for findings in ranks),
        step_seconds=median(samples),
        samples_seconds=samples,
        phases=tuple(findings.phases for findings in ranks),
    )


def _device_notes(cluster: Cluster, ranks: int) -> Iterator[str]:
    devices = cluster.count(cluster.compute_kind)
    if devices == 1:
        yield (
            "One device has nothing to split, so only the unsplit baseline ran. 1D needs 2 devices, 2D needs 4, and "
            "2.5D and 3D need 8; --on 8xcpu runs them all on CPU processes."
        )
    elif ranks < devices:
        yield f"{ranks} of the {devices} devices were used: all modes run on the same ranks, and their grids need that."


def _fairness_notes(modes: dict[str, ModeResult], by_speed: list[str], cluster: Cluster) -> Iterator[str]:
    ranks = cluster.count(cluster.compute_kind)
    if "2d" in modes and "2.5d" in modes and modes["2d"].grid == modes["2.5d"].grid[1:]:
        yield "2D with replicas moves the same bytes as 2.5D: it only sums its gradients later."
    if cluster.compute_kind == "cpu" and ranks > 1:
        yield "gloo copies through sockets on the cores that compute, which penalises modes with many collectives."
        if "3d" in modes:
            yield "gloo's reduce-scatter sends twice the bytes shown, as an all-reduce does, which penalises 3D."
    if (share := cluster.main.cores) and share < 1:
        cores = round(share * ranks)
        yield (
            f"{ranks} ranks took turns on {cores} core{'' if cores == 1 else 's'}: times show "
            "each mode's total work and waiting, not its scaling. Memory and bytes are not affected."
        )
    samples = {mode: [step for run in modes[mode].runs for step in run.samples_seconds] for mode in by_speed}
    if len(by_speed) > 1:
        first, second = (samples[mode][:: 1 + len(samples[mode]) // _COMPARED_STEPS] for mode in by_speed[:2])
        interval = relative_shift(first, second).interval
        if interval is None or interval[0] <= 0:
            yield f"{by_speed[0]}'s lead over {by_speed[1]} is within the noise of these steps."
    if note := next(filter(None, map(noise_note, samples.values())), None):
        yield note
