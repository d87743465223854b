"""Defines `shardwise measure`."""

import click

from shardwise.cli.flags import Command, flag, hardware_flags, model_flags, plan_flag, run_flags
from shardwise.cli.output import Output, check_output_flag, output_flags, save_measurement
from shardwise.spec.outputs import MEASUREMENT
from shardwise.spec.settings import Hardware, ModelRef, Settings

EPILOG = """\b
Examples:
  shardwise measure tiny-llama --batch 4 --seq 256
  shardwise measure tiny-llama --on 2xcpu --shard full --seq 256
  shardwise measure llama-3.2-1b --task generate --seq 1k --new-tokens 64
  shardwise measure MODEL --plan plan.json --runs 10 -o golden.json"""


@click.command("measure", cls=Command, epilog=EPILOG)
@model_flags
@plan_flag
@flag("--runs", group="Measuring", metavar="N", default="1", help="Independent repeats, for `gate`. Default: 1.")
@flag("--steps", group="Measuring", metavar="N", default="3", help="Timed steps in each run. Default: 3.")
@flag("--force", group="Measuring", is_flag=True, help="Run even if it is predicted not to fit.")
@hardware_flags
@run_flags()
@flag("-o", "--output", "file", group="Output", metavar="FILE", help="Also save the measurement, as JSON.")
@output_flags(html=True)
def command(
    model: ModelRef,
    plan_file: str | None,
    runs: int,
    steps: int,
    force: bool,
    hardware: Hardware,
    settings: Settings,
    file: str | None,
    output: Output,
) -> int:
    """Run a few real steps on random tokens, and show measured beside predicted. Needs no weights.

    The task is training, unless --task or the plan says otherwise.
    """
    from shardwise.api.measuring import measure

    check_output_flag("file", MEASUREMENT)
    measurement = measure(model, settings, hardware, plan=plan_file, runs=runs, steps=steps, force=force)

    from shardwise.launcher.rank import is_main

    if is_main():
        save_measurement(file, measurement)
        output.emit(measurement)
    return 0
