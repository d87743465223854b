"""Defines `shardwise checkpoint`."""

from typing import Any

import click

from shardwise import checkpoint
from shardwise.cli.flags import Command, flag, gathered
from shardwise.cli.output import Output, output_flags
from shardwise.spec.commands.checkpoint import ConvertOptions

EPILOG = """\b
Examples:
  shardwise checkpoint inspect run
  shardwise checkpoint verify run
  shardwise checkpoint convert run merged"""


@click.group("checkpoint", epilog=EPILOG)
def command() -> None:
    """Inspect, verify and convert checkpoints.

    PATH is a run's folder or one of its steps, a Hugging Face or peft folder, a .pt state dict, or allamo's folder or
    one of its files.
    """


@command.command(
    cls=Command,
    short_help="Show tensors, sizes, step and problems",
    epilog="""\b
Examples:
  shardwise checkpoint inspect run
  shardwise checkpoint inspect out/model_ckpt.pt --json""",
)
@click.argument("path", type=click.Path(readable=False))
@output_flags()
def inspect(path: str, output: Output) -> int:
    """Show tensors, dtypes, sizes, step and problems, from headers alone. Exits with 1 if there are problems."""
    result = checkpoint.inspect(path)
    output.emit(result)
    return int(not result.ok)


@command.command(
    cls=Command,
    short_help="Check checksums and structure",
    epilog="""\b
Examples:
  shardwise checkpoint verify run
  shardwise checkpoint verify out/model_final_ckpt.pt --digest md5""",
)
@click.argument("path", type=click.Path(readable=False))
@flag("--digest", group="Options", metavar="md5|sha256", help="Also print each file's digest.")
@output_flags()
def verify(path: str, digest: Any, output: Output) -> int:
    """Check every recorded checksum, and the structure of the rest. Exits with 1 if anything is damaged."""
    result = checkpoint.verify(path, digest=digest)
    output.emit(result)
    return int(not result.ok)


_convert_options = gathered(
    "options",
    ConvertOptions,
    ConvertOptions.__struct_fields__,
    [
        flag("--name", group="Target", metavar="X", help="For allamo's model_X.pt. Default: the source's, or ckpt."),
        flag("--config", group="Source", metavar="PATH", help="A config.json, or its folder, for bare weights."),
        flag("--base", group="Source", metavar="MODEL", help="An adapter's base, if not the one that it names."),
        flag("--merge/--no-merge", group="Source", default=True, help="Merge LoRA into its base (the default)."),
        flag("--flush/--no-flush", group="Target", default=True, help="Wait until it is on disk (the default)."),
    ],
)


@command.command(
    cls=Command,
    short_help="Write as Hugging Face or allamo: re-shard, cast, merge",
    epilog="""\b
Examples:
  shardwise checkpoint convert lora-run merged
  shardwise checkpoint convert run/step-1000 model --dtype bf16
  shardwise checkpoint convert out/model_ckpt.pt model --max-shard-size 5GB
  shardwise checkpoint convert model out --to allamo""",
)
@click.argument("source", metavar="SRC", type=click.Path(readable=False))
@click.argument("destination", metavar="DST", type=click.Path(readable=False))
@flag("--to", group="Target", metavar="hf|allamo", default="hf", help="Default: hf.")
@flag("--max-shard-size", group="Target", metavar="SIZE", default="2GB", help="Default: 2GB.")
@flag("--dtype", group="Target", metavar="fp32|bf16|fp16", help="Default: as stored.")
@_convert_options
@output_flags()
def convert(source: str, destination: str, output: Output, **target: Any) -> int:
    """Write the model in SRC to the folder DST, with any LoRA adapters merged into their base.

    SRC is never changed, and DST is whole or absent.
    """
    output.emit(checkpoint.convert(source, destination, **target))
    return 0
