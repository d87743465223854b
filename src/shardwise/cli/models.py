"""Defines `shardwise models`."""

import click

from shardwise.cli.flags import Command
from shardwise.cli.output import Output, output_flags
from shardwise.spec.errors import unknown

EXAMPLES = """\b
Examples:
  shardwise models
  shardwise models qwen"""


@click.command("models", cls=Command, epilog=EXAMPLES)
@click.argument("word", required=False, default="")
@output_flags()
def command(word: str, output: Output) -> int:
    """List the presets: models that need no network and no token. WORD keeps those whose name or Hub id has it."""
    from shardwise.models.presets import presets
    from shardwise.models.read import read_model
    from shardwise.spec.commands.models import ListedModel, Listing

    rows = [
        ListedModel(
            name=name,
            model_type=shape.model_type,
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            max_seq=shape.max_seq,
            hub=preset.hub,
        )
        for name, preset in presets().items()
        if word.lower() in " ".join((name, *preset.hub)).lower() and (shape := read_model(name).shape)
    ]
    if not rows:
        raise unknown("preset", word, presets(), "`shardwise models` lists them all")
    output.emit(Listing(models=tuple(rows)))
    return 0
