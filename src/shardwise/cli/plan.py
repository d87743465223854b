"""Defines `shardwise plan`."""

import shlex

import click

from shardwise.cli.flags import Command, flag, hardware_flags, job_flag, model_flags, settings_flags
from shardwise.cli.output import Output, check_output_flag, output_flags
from shardwise.spec.outputs import PLAN
from shardwise.spec.settings import Hardware, ModelRef, Settings

EPILOG = """\b
Examples:
  shardwise plan llama-3.1-70b --task train --on 64xh100 --global-batch 512
  shardwise plan qwen3-235b-a22b --stack megatron --on 256xh100 --export job
  shardwise plan llama-3.1-8b --task train --lora 16 --on any
  shardwise plan llama-3.1-8b --on rtx-3060,cpu:32GiB --seq 8k -o plan.json
  shardwise plan axolotl.yml --on 4xa100
  shardwise plan qwen3-30b-a3b --quantize q4_k_m --on rtx-3060,cpu:32GiB
  shardwise plan llama-3.3-70b --task serve --on 8xh100 --ttft 1s --tpot 40ms

Exit status: 0 if a set-up fits, and 1 if none does."""


@click.command("plan", cls=Command, epilog=EPILOG)
@model_flags
@job_flag
@hardware_flags
@flag("--no-offload", group="Hardware", is_flag=True, help="Refuse, in place of offloading to RAM or disk.")
@settings_flags()
@flag("-o", "--output", "file", group="Output", metavar="FILE", help="Save the plan, for --plan.")
@flag(
    "--export",
    "folder",
    group="Output",
    metavar="DIR",
    help="Write the plan into DIR as the files of its --stack: the Trainer's by default.",
)
@output_flags(html=True)
def command(
    model: ModelRef,
    job: tuple[str, ...],
    hardware: Hardware,
    no_offload: bool,
    settings: Settings,
    file: str | None,
    folder: str | None,
    output: Output,
) -> int:
    """Find the fastest set-up that fits. Any flag that you give is held fixed.

    MODEL is a preset (see `shardwise models`), a Hub id, a folder, a config, a GGUF file, or a job file of Axolotl,
    LLaMA-Factory or TRL. Without --task, this plans generation, unless a flag speaks of training or serving. --on any
    lists the smallest set-ups that would do.
    """
    from shardwise.api.export import check_export_folder, export_plan
    from shardwise.api.plan_files import write_plan
    from shardwise.api.planning import plan
    from shardwise.console import say, warn
    from shardwise.export.launch import LAUNCH_SCRIPT
    from shardwise.spec.plan import PlanResult
    from shardwise.spec.stack import STACKS

    check_output_flag("file", PLAN)
    if folder is not None:
        check_export_folder(folder)
        if (name := str(folder)) in STACKS and settings.stack is None:
            warn(f"--export names the folder to write to. For {name}'s own files, add --stack {name}")
    result = plan(model, settings, hardware, offload=not no_offload, exportable=folder is not None, job=job)
    exported = export_plan(result, folder, model=model) if folder and result.fits else []  # first: it may refuse
    try:
        output.emit(result)
    finally:  # a full or broken stdout must not cost the file
        if file and result.fits:
            write_plan(result, file)
    notes = result.prediction.notes if isinstance(result, PlanResult) else ()
    elsewhere = [note.text for note in notes if note.code == "does-not-run-here"]
    for warning in result.prediction.warnings:
        if not (exported and warning in elsewhere):  # an export is meant for another tool
            warn(warning)
    if not result.fits:
        if file or folder:
            warn("nothing fits, so no plan was written")
        return 1
    if file:
        if elsewhere or not isinstance(result, PlanResult):
            say(f"Saved the plan. `shardwise estimate` shows it with --plan {shlex.quote(file)}")
        else:
            runner = {"train": "train", "generate": "generate", "forward": "measure"}[result.plan.workload.task]
            say(f"Saved the plan. `shardwise {runner}` runs it with --plan {shlex.quote(file)}")
    if exported:
        say(f"Wrote {', '.join(map(str, exported))}")
    for script in (path for path in exported if path.name == LAUNCH_SCRIPT):
        tool = STACKS[result.stack]
        say(f"With {tool.name} {tool.version} installed, start it on each host: sh {shlex.quote(str(script))}")
        say(
            "Read its first lines for the variables to set, and the arguments that name your data and the run's length."
        )
    return 0
