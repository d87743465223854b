"""Defines `shardwise data`."""

import click

from shardwise.cli.flags import Command, flag, model_flags, option_flags
from shardwise.cli.output import Output, output_flags
from shardwise.console import warn
from shardwise.spec.commands.data import DEFAULT_EXAMPLES
from shardwise.spec.commands.training import TrainOptions
from shardwise.spec.options import options_of
from shardwise.spec.settings import ModelRef, Settings

EPILOG = """\b
Examples:
  shardwise data Qwen/Qwen3-0.6B --data chats.jsonl --seq 1k
  shardwise data Qwen/Qwen3-0.6B --data faq.csv --columns prompt=q,completion=a"""

_READING = {"eval_data", "tokenizer", "columns", "split_turns"}

data_flag = flag(
    "--data",
    group="Data",
    metavar="PATH",
    multiple=True,
    required=True,
    help="Text, or chats as JSON Lines, JSON, CSV or Parquet; .npy token ids; a folder; or a Hub data set.",
)


@click.command("data", cls=Command, epilog=EPILOG)
@model_flags
@data_flag
@option_flags("options", TrainOptions, without=options_of(TrainOptions).keys() - _READING)
@option_flags("settings", Settings, without=options_of(Settings).keys() - {"seq"})
@flag(
    "--examples",
    group="Data",
    metavar="N",
    type=int,
    default=DEFAULT_EXAMPLES,
    help=f"How many samples to show. Default: {DEFAULT_EXAMPLES}.",
)
@output_flags()
def command(
    *, model: ModelRef, data: tuple[str, ...], options: TrainOptions, settings: Settings, examples: int, output: Output
) -> int:
    """Show what training MODEL would learn from the data. It needs no weights, and trains nothing."""
    from shardwise.api.data import preview_data

    summary = preview_data(model, data, options, settings=settings, examples=examples)
    for warning in summary.warnings:
        warn(warning)
    output.emit(summary)
    return 0
