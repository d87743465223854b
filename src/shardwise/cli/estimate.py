"""Defines `shardwise estimate`."""

import click

from shardwise.cli.flags import Command, flag, hardware_flags, job_flag, model_flags, settings_flags
from shardwise.cli.output import Output, output_flags
from shardwise.spec.settings import Hardware, ModelRef, Settings

EPILOG = """\b
Examples:
  shardwise estimate llama-3.1-8b --on rtx-4090
  shardwise estimate llama-3.1-8b --task train --on rtx-4090 --lora 16 --seq 4k
  shardwise estimate llama-3.1-70b --task generate --on any --seq 32k
  shardwise estimate ./config.json --task train --on 64xh100 --tp 8 --tokens 1T
  shardwise estimate axolotl.yml --on 4xa100
  shardwise estimate qwen3-8b --job ds_config.json --on 8xh100 --seq 4k
  shardwise estimate gemma-3-27b --stack llama.cpp --on m4-max:36GiB
  shardwise estimate qwen3-32b --task serve --on 2xh100 --tp 2 --concurrency 64

Exit status: 0 if it fits, and 1 if not. Without --task, both must fit."""


@click.command("estimate", cls=Command, epilog=EPILOG)
@model_flags
@job_flag
@flag("--plan", "plan_file", group="Model", metavar="FILE", help="Estimate this plan.")
@flag("--trace", group="Model", is_flag=True, help="Run the real model without arithmetic, in place of the cost model.")
@hardware_flags
@settings_flags()
@output_flags(html=True)
def command(
    model: ModelRef,
    job: tuple[str, ...],
    plan_file: str | None,
    trace: bool,
    hardware: Hardware,
    settings: Settings,
    output: Output,
) -> int:
    """Say whether the set-up that you describe fits, how fast it runs, and what would help.

    MODEL is a preset (see `shardwise models`), a Hub id, a folder, a config, a GGUF file, or a job file of Axolotl,
    LLaMA-Factory or TRL. Without --task, this shows generation and training. --on any lists the smallest
    set-ups that would do.
    """
    from shardwise.api.planning import estimate
    from shardwise.console import warn

    answer = estimate(model, settings, hardware, plan=plan_file, trace=trace, job=job)
    output.emit(answer)
    for warning in answer.warnings:
        warn(warning)
    return 0 if answer.fits else 1
