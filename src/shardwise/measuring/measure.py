"""Runs a plan for real, on random weights and tokens: a few timed steps, and one more for memory."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from shardwise.console import progress
from shardwise.cost.memory.offload import device_places
from shardwise.cost.timing.throughput import tokens_per_step
from shardwise.engine.build import EngineConfig, build_engine
from shardwise.engine.micro_batches import Batch
from shardwise.launcher.launch import LaunchConfig, Rank, is_main, launch
from shardwise.measuring import random_model
from shardwise.measuring.placed import placed_model
from shardwise.meter import clock
from shardwise.meter.machine import describe_machine
from shardwise.meter.memory import MemoryMeter, reference_kernels
from shardwise.meter.tensors import held_bytes
from shardwise.regression.subject import subject_of
from shardwise.spec.measurement import Machine, Measurement, Run
from shardwise.spec.plan import GenerationPlan, PreparedRun, TrainingPlan

_SEED = 0


class _MemoryReading(NamedTuple):
    """A memory reading holds the bytes measured on one rank or device in one run."""

    peak_bytes: int
    phases: dict[str, int]
    state: dict[str, int]


class _Report(NamedTuple):
    """A report holds what one process measured in one run."""

    samples_seconds: tuple[float, ...]
    readings: list[_MemoryReading]
    machine: Machine
    loss: float | None = None


def measure_run(prepared: PreparedRun, runs: int, steps: int) -> Measurement:
    """Measure a plan's memory and speed `runs` times.

    Each run builds the model anew; with several runs, in processes of its own, so that they are independent.
    """
    plan, cluster = prepared.plan, prepared.plan.cluster
    training = isinstance(plan, TrainingPlan)
    ranks = LaunchConfig(
        count=plan.ranks if isinstance(plan, TrainingPlan) else 1,
        kind=cluster.compute_kind,
        threads=max(1, int(cluster.main.cores)) if cluster.main.cores else None,
        isolate=runs > 1,
    )
    work = _train if training else _infer
    with progress("Measuring", runs * (steps + 2), unit="steps", enabled=is_main()) as bar:
        reports = [launch(work, prepared, steps, ranks=ranks, on_event=lambda _: bar.advance()) for _ in range(runs)]
    made = tuple(_run(plan, each) for each in reports)
    noise = clock.noise_note([seconds for run in made for seconds in run.samples_seconds])
    names = tuple(name for report in reports[0] for name in report.machine.devices)
    return Measurement(
        command="measure",
        subject=subject_of(plan) | {"model": f"{plan.model.model_type} {plan.model.fingerprint}"},
        runs=made,
        prediction=prepared.prediction,
        machine=reports[0][0].machine.replace(devices=names),
        notes=(*_notes(prepared), *filter(None, [noise])),
    )


def _run(plan: TrainingPlan | GenerationPlan, reports: list[_Report]) -> Run:
    samples = tuple(map(max, zip(*(report.samples_seconds for report in reports), strict=True)))  # the slowest rank's
    readings = [reading for report in reports for reading in report.readings]
    return Run(
        tokens_per_second=tokens_per_step(plan.workload, plan) / statistics.median(samples),
        peak_bytes=tuple(reading.peak_bytes for reading in readings),
        loss=reports[0].loss,
        step_seconds=statistics.median(samples),
        samples_seconds=samples,
        phases=tuple(reading.phases for reading in readings),
        state=tuple(reading.state for reading in readings),
    )


def _notes(prepared: PreparedRun) -> Iterator[str]:
    plan = prepared.plan
    if isinstance(plan, GenerationPlan) and "disk" in plan.device_map.values():
        yield "Weights that are mapped from the disk count only while they run; the system's file cache does not."


def _steps(rank: Rank, step: Callable[[], object], count: int, *devices: torch.device) -> tuple[float, ...]:
    """Run one step to warm up, then `count` more, and return the seconds of those."""
    samples = []
    for _ in range(1 + count):
        rank.highest(0)  # ranks start together
        samples.append(clock.timed(step, *devices))
        if rank.index == 0:
            rank.emit(None)
    return tuple(samples[1:])


@contextlib.contextmanager
def _metered(rank: Rank, devices: list[torch.device], holding: object) -> Iterator[list[MemoryMeter]]:
    with contextlib.ExitStack() as stack:
        if rank.device.type == "cpu":
            stack.enter_context(reference_kernels())
        yield [stack.enter_context(MemoryMeter(device, holding=holding)) for device in devices]
    if rank.index == 0:
        rank.emit(None)


def _train(rank: Rank, prepared: PreparedRun, steps: int) -> _Report:
    plan = prepared.plan
    assert isinstance(plan, TrainingPlan)
    with random_model.transformers_quiet(), torch.random.fork_rng(devices=[]):
        engine = build_engine(
            EngineConfig(model=prepared.model, workload=plan.workload, layout=plan.layout), rank.device
        )
        torch.default_generator.manual_seed(_SEED)
        batch = Batch(input_ids=random_model.random_tokens(engine.model, plan.global_batch, plan.workload.seq))
        losses: list[float] = []
        samples = _steps(rank, lambda: losses.append(engine.step(batch).loss), steps, rank.device)
        state: dict[str, int] = {}
        with _metered(rank, [rank.device], (engine, batch)) as (meter,):

            def begin(phase: str) -> None:
                meter.mark(phase)
                if phase == "optimizer":
                    state.update({part: _own_bytes(held, rank.device) for part, held in engine.held_tensors().items()})

            engine.on_phase = begin
            engine.step(batch)
    reading = _MemoryReading(meter.peak_bytes, meter.phases, state)
    return _Report(samples, [reading], describe_machine([rank.device]), losses[1])  # the same step, whatever `steps`


def _own_bytes(tensors: list[torch.Tensor], device: torch.device) -> int:
    return held_bytes([tensor.detach() for tensor in tensors], device=device)  # detached: without their gradients


def _infer(rank: Rank, prepared: PreparedRun, steps: int) -> _Report:
    plan = prepared.plan
    assert isinstance(plan, GenerationPlan)
    workload = plan.workload
    places = [place for place in device_places(plan.weight_map, plan.cluster) if place != "disk"]
    devices = [torch.device("cuda", place) if isinstance(place, int) else torch.device("cpu") for place in places]
    with (
        random_model.transformers_quiet(),
        torch.random.fork_rng(devices=[]),
        placed_model(prepared, devices) as (module, mapped),
    ):
        chunks = random_model.prefill_chunks(
            workload.seq, 0 if module.config.is_encoder_decoder else plan.prefill_chunk
        )

        def step() -> None:
            tokens = random_model.random_tokens(module, plan.batch, workload.seq, devices[0])
            if workload.task == "generate":
                random_model.run_generation(module, tokens, workload, chunks)
            else:
                random_model.run_forward(module, tokens, workload)

        samples = _steps(rank, step, steps, *devices)
        weights = [held_bytes(module, device=device) for device in devices]
        phases = ["prefill"] * len(chunks) + ["decode"] if workload.task == "generate" else ["forward"]
        with _metered(rank, devices, module) as meters:

            def mark(phase: str) -> None:
                for meter in meters:
                    meter.mark(phase)

            mark(phases[0])
            with random_model.passes_marked(module, phases, mark):
                step()
    readings = []
    for meter, held in zip(meters, weights, strict=True):
        less = mapped if meter.device.type == "cpu" else 0
        by_phase = {phase: peak - less for phase, peak in meter.phases.items()}
        readings.append(_MemoryReading(meter.peak_bytes - less, by_phase, {"weights": held - less}))
    return _Report(samples, readings, describe_machine(devices))
