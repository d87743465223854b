"""Defines `shardwise hardware`, which lists the catalogue, and detects and calibrates this machine."""

from typing import get_args

import click

from shardwise.cli.flags import Command, flag
from shardwise.cli.output import Output, output_flags
from shardwise.spec.architecture import Architecture, Vendor

EPILOG = """\b
Examples:
  shardwise hardware list
  shardwise hardware list --vendor amd --min-memory 24GiB
  shardwise hardware detect --json
  shardwise hardware calibrate"""


@click.group("hardware", epilog=EPILOG)
def command() -> None:
    """The device catalogue, and this machine."""


@command.command("list", cls=Command, short_help="The GPUs that --on can name")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@flag("--vendor", group="Filters", metavar="|".join(get_args(Vendor)))
@flag("--architecture", group="Filters", metavar="NAME", help=f"One of {', '.join(get_args(Architecture))}.")
@flag("--min-memory", group="Filters", metavar="SIZE", help="As cards are sold, such as 24GiB.")
@output_flags()
def list_command(
    names: tuple[str, ...], vendor: str | None, architecture: str | None, min_memory: str | None, output: Output
) -> int:
    """The GPUs that --on can name, with usable memory, dense peaks, bandwidth and links.

    NAME is a word of a name, or its start, such as rtx-50, h100 or m4.
    --json adds every peak, the short names and the source of each figure.
    """
    from shardwise.api.hardware import list_hardware

    output.emit(list_hardware(*names, vendor=vendor, architecture=architecture, min_memory=min_memory))
    return 0


@command.command("detect", cls=Command, short_help="This machine, as a run would see it")
@output_flags()
def detect_command(output: Output) -> int:
    """This machine as a run would see it: free memory, CUDA_VISIBLE_DEVICES and container limits."""
    from shardwise.api.hardware import detect_hardware

    output.emit(detect_hardware())
    return 0


@command.command("calibrate", cls=Command, short_help="Measure this machine, for better times")
@flag("--disk", group="Options", metavar="DIR", help="A folder on the disk that holds weights. Default: the cache.")
@flag("--seconds", group="Options", metavar="N", type=float, default=20, help="Spent on timing kernels. Default: 20.")
@output_flags()
def calibrate_command(disk: str | None, seconds: float, output: Output) -> int:
    """Measure matmuls, memory, disk, collectives and launch overhead, in under a minute.

    Later predictions use the rates, and say so. Run it on an idle machine; delete the files that it names to undo it.
    """
    from shardwise.api.hardware import calibrate_hardware

    output.emit(calibrate_hardware(disk=disk, seconds=seconds))
    return 0
