"""Implements `measure`, which runs a few real steps and sets them beside the prediction."""

from shardwise.api.preparing import prepare
from shardwise.api.requests import model_of, settings_of
from shardwise.api.running import guarded_run
from shardwise.search.validity.problem import raise_first
from shardwise.search.validity.runnable import length_problems
from shardwise.spec.errors import InputError, require_extra
from shardwise.spec.files import PathLike
from shardwise.spec.measurement import Measurement
from shardwise.spec.plan import Plan, PlanResult
from shardwise.spec.settings import Hardware, ModelRef, Settings
from shardwise.spec.units import parse_count

MAX_REPEATS = 10_000


def measure(
    model: PathLike | ModelRef,
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    *,
    plan: Plan | PlanResult | PathLike | None = None,
    runs: int = 1,
    steps: int = 3,
    force: bool = False,
) -> Measurement:
    """Run `model` with random weights on random tokens, and return its memory and speed beside the prediction.

    The task is training unless `settings` or `plan` says otherwise. Without a `plan`, one is made around `settings`,
    with one sequence on each device if they name no batch. Each of `runs` builds the model anew, warms up, times
    `steps` steps and then measures the memory of one more.

    Raises `InputError` for bad input, `DoesNotFitError` if it is predicted not to fit (unless `force`), and
    `RunError` if a rank fails.
    """
    runs, steps = parse_count(runs, "--runs", most=MAX_REPEATS), parse_count(steps, "--steps", most=MAX_REPEATS)
    require_extra("run", "measuring")
    settings, read = settings_of(settings), model_of(model)
    if read.shape and read.shape.quantization:
        raise InputError(
            f"random weights cannot stand in for ones that are stored as {read.shape.quantization.method}",
            "measure them with `shardwise generate`, or the unpacked model with --set quantization_config=null",
        )
    if plan is None and not (settings.batch or settings.global_batch or "batch" in read.defaults):
        settings = settings.replace(batch=1)
    prepared = prepare(read, settings, on, plan, task=None, force=force)
    raise_first(length_problems(read, prepared.plan.workload, exact=True))

    from shardwise.measuring.measure import measure_run

    with guarded_run(prepared):
        return measure_run(prepared, runs, steps)
