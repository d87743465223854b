"""Defines `shardwise train`."""

import functools

import click

from shardwise.cli.data import data_flag
from shardwise.cli.flags import (
    Command,
    flag,
    hardware_flags,
    model_flags,
    option_flags,
    plan_flag,
    run_flags,
)
from shardwise.cli.output import Output, output_flags
from shardwise.spec.commands.training import TrainOptions
from shardwise.spec.settings import Hardware, ModelRef, Settings

STOPPED = 130  # as for any interrupted command, so that `train && deploy` does not go on

EPILOG = """\b
Examples:
  shardwise train Qwen/Qwen3-0.6B --data chats.jsonl --lora 16 --out run
  shardwise train Qwen/Qwen3-0.6B --data chats.jsonl --out run --resume
  shardwise train my-config --from-scratch --data ids.npy --on 2xcpu --out run

\b
Afterwards:
  shardwise generate run --chat
  shardwise checkpoint convert run merged    # LoRA merged into its base

Ctrl-C or SIGTERM saves a checkpoint and exits with status 130."""

_saving = functools.partial(flag, group="Checkpoints and logs")


@click.command("train", cls=Command, epilog=EPILOG)
@model_flags
@plan_flag
@data_flag
@_saving("--out", metavar="DIR", required=True, help="For the model, its checkpoints and its logs.")
@option_flags("options", TrainOptions)
@hardware_flags
@run_flags(without=("task", "compile", "Generation"))
@output_flags(html=True)
def command(
    *,
    model: ModelRef,
    plan_file: str | None,
    data: tuple[str, ...],
    out: str,
    options: TrainOptions,
    hardware: Hardware,
    settings: Settings,
    output: Output,
) -> int:
    """Fine-tune MODEL, or train it from scratch, on one device or many.

    MODEL is a Hub id or a folder. Whatever you leave open, such as the micro-batch, activation checkpointing and
    sharding, is planned to fit.
    """
    from shardwise.api.training import train
    from shardwise.launcher.rank import is_main

    result = train(model, data, out, options, settings=settings, on=hardware, plan=plan_file)
    if is_main():
        output.emit(result)
    return 0 if result.finished else STOPPED
