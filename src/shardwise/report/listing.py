"""Renders the table of presets."""

from rich.console import RenderableType
from rich.table import Table

from shardwise.spec.commands.models import Listing
from shardwise.spec.units import format_count


def listing_view(listing: Listing) -> RenderableType:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Preset", no_wrap=True)
    for heading in ("Size", "Active", "Length"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(" Hub id", overflow="fold", style="dim")
    for model in listing.models:
        active = format_count(model.active_parameters) if model.active_parameters < model.parameters else ""
        length = f"{model.max_seq // 1024}k" if model.max_seq else ""
        table.add_row(model.name, format_count(model.parameters), active, length, " " + "".join(model.hub[:1]))
    return table
