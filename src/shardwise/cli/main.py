"""Runs the command line: finds the command, and turns errors into messages and exit statuses."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import click

from shardwise import __version__
from shardwise.cli.other_tools import translation
from shardwise.spec.errors import DoesNotFitError, ShardwiseError, unknown
from shardwise.spec.streams import guarded_streams, ignoring_hangup

# Each command is `command` in the module of its name, imported only when it is called.
COMMANDS = {
    "estimate": "Will it fit, and how fast will it run?",
    "plan": "Find the fastest set-up that fits",
    "models": "List the models that run here, with their quants and speeds",
    "hardware": "The device catalogue, and this machine",
    "data": "Show what training would learn from some data",
    "train": "Fine-tune or train, on one device or many",
    "generate": "Generate or chat, across GPUs, RAM and disk",
    "checkpoint": "Inspect, verify, convert and merge checkpoints",
    "measure": "Run a few real steps; measured beside predicted",
    "gate": "Say whether a run regressed",
    "bench": "The two reference benchmarks",
    "demo": "The whole loop on a built-in tiny model",
}

# Imports and the search make many small objects and few cycles, so collecting at the usual 700 only costs time.
QUICK_COMMANDS_GC_THRESHOLD = 50_000

EPILOG = """\b
Examples:
  Run a model on my machine
    shardwise models --on rtx-4080,cpu:64GiB
    shardwise plan qwen3-30b-a3b --stack llama.cpp --on m4:32GiB
  Fine-tune on one card
    shardwise plan llama-3.1-8b --lora 16 --seq 4k --on rtx-4090
  Check my Axolotl, LLaMA-Factory or TRL job
    shardwise estimate job.yml --on 4xa100
  Plan a cluster
    shardwise plan llama-3.1-70b --task train --seq 8k --on 64xh100
  Size a server
    shardwise plan qwen3-32b --concurrency 200 --tpot 50ms --on any

\b
Exit status: 0 yes, 1 no (does not fit, regressed, damaged), 2 bad input,
3 inconclusive or not comparable, 4 the run failed."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing or cmd_name.startswith("-"):
                return None
            raise unknown("command", cmd_name, COMMANDS)
        command: click.Command = import_module(f"shardwise.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, epilog=EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="shardwise", message="%(prog)s %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show a traceback on errors.")
def cli() -> None:
    """Will this transformer fit, how should it be split, and how fast will it run? Then run it."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if argv is None and sys.argv[1:2] in (["estimate"], ["plan"], ["models"]):
        # The process is ours, and ends in a moment, so a last collection is wasted too.
        gc.set_threshold(QUICK_COMMANDS_GC_THRESHOLD)
        atexit.register(gc.freeze)
    with ignoring_hangup(), guarded_streams():
        return _run(list(sys.argv[1:] if argv is None else argv))


def _run(args: list[str]) -> int:
    try:
        return int(cli.main(args, prog_name="shardwise", obj=tuple(args), standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        if isinstance(error, click.NoSuchOption) and context and (found := translation(args, context.command)):
            return _fail(2, f"shardwise has no flag {found.theirs}", f"here that is `{found.ours}`")
        return _fail(2, error.format_message(), f"see `{context.command_path if context else 'shardwise'} --help`")
    except click.Abort:
        return _fail(130, "interrupted")
    except Exception as error:
        if "--debug" in args:
            import traceback

            traceback.print_exc()
        if not isinstance(error, ShardwiseError):
            return _fail(4, f"{type(error).__name__}: {error}", "run again with --debug to see where")
        if isinstance(error, DoesNotFitError) and error.answer is not None:
            from shardwise.cli.output import emit

            emit(error.answer, as_json="--json" in args)
        return _fail(error.exit_status, error.message, error.hint)


def _fail(status: int, message: str, hint: str | None = None) -> int:
    color = False if os.environ.get("NO_COLOR") else None
    click.echo(f"{click.style('error:', fg='red', bold=True)} {message}", err=True, color=color)
    if hint:
        click.echo(f"\n{click.style('hint:', fg='cyan', bold=True)} {hint}", err=True, color=color)
    return status
