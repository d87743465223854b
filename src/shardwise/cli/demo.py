"""Defines `shardwise demo`, which runs the real commands in turn on a model small enough for any machine."""

import contextlib
import io
import json
import shlex
import textwrap

import click

from shardwise.cli.flags import Command, flag
from shardwise.cli.output import Output, output_flags
from shardwise.console import WIDTH
from shardwise.spec.drafts import scratch_folder

EPILOG = """\b
Examples:
  shardwise demo
  shardwise demo --out tour     keeps the model, the plan and the run"""

MODEL, TEXT = "tiny-llama", "text.txt"
WORK = "--task train --on 2xcpu --seq 64"
STEPS = (
    ("Will it fit?", f"estimate ./{MODEL} {WORK} --batch 4"),
    ("How should it be split?", f"plan ./{MODEL} {WORK} --global-batch 8 -o plan.json"),
    (
        "Train it on two ranks, and compare with the prediction.",
        f"train ./{MODEL} --plan plan.json --from-scratch --data {TEXT} --steps 150 --lr 5e-3 --decay cosine --out run",
    ),
    ("What has it learnt?", "generate run --prompt 'A model that does not fit' --new-tokens 45 --temperature 0"),
)


@click.command("demo", cls=Command, epilog=EPILOG)
@flag("--out", group="Output", metavar="DIR", help="A new folder to work in. Default: a temporary one.")
@output_flags()
def command(out: str | None, output: Output) -> int:
    """Estimate, plan, train on two CPU ranks and generate, with a built-in tiny model and text. Downloads nothing."""
    from shardwise.api.demo import write_demo
    from shardwise.cli.main import main

    documents = {}
    with contextlib.ExitStack() as stack:
        folder = out or stack.enter_context(scratch_folder("shardwise-demo-"))
        stack.enter_context(contextlib.chdir(write_demo(folder, model=MODEL, text=TEXT)))
        for question, line in STEPS:
            args = shlex.split(line)
            click.secho(f"\n# {question}", dim=True, err=output.as_json)
            click.secho(_as_typed(args) + "\n", bold=True, err=output.as_json)
            with contextlib.redirect_stdout(io.StringIO()) if output.as_json else contextlib.nullcontext() as printed:
                status = main([*args, "--json"] if output.as_json else args)
            if status:
                return status
            if printed:
                documents[args[0]] = json.loads(printed.getvalue())
    if output.as_json:
        output.emit(documents)
    return 0


def _as_typed(args: list[str]) -> str:
    """Format a command as it would be typed, wrapped so that each flag stays with its value."""
    glue = "\0"
    words = shlex.join(["shardwise", *args]).replace(" ", glue).replace(f"{glue}-", " -")
    lines = textwrap.wrap(f"${glue}{words}", WIDTH - 2, subsequent_indent="    ", break_on_hyphens=False)
    return " \\\n".join(lines).replace(glue, " ")
