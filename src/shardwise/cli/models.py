"""Defines `shardwise models`."""

import click

from shardwise.cli.flags import Command, flag, option_flags
from shardwise.cli.output import Output, output_flags
from shardwise.spec.settings import Hardware

EXAMPLES = """\b
Examples:
  shardwise models
  shardwise models qwen --on rtx-3060,cpu:32GiB
  shardwise models --on m4-pro:24GiB --max-model-len 32k"""


@click.command("models", cls=Command, epilog=EXAMPLES)
@click.argument("word", required=False, default="")
@option_flags("hardware", Hardware, without=("allocator", "gpus_per_node", "network", "peak_tflops"))
@flag("--max-model-len", "context", group="Workload", metavar="N", help="The context that must fit. Default: 8k.")
@output_flags()
def command(word: str, hardware: Hardware, context: str | None, output: Output) -> int:
    """List the presets, which need no network and no token, and how llama.cpp would run each on this machine.

    WORD keeps those whose name or Hub id has it. --on keeps those that run on other devices.
    """
    from shardwise.api.models import list_models

    output.emit(list_models(word, hardware, context=context))
    return 0
