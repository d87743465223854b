"""Renders the table of presets."""

from rich.console import RenderableType
from rich.text import Text

from shardwise.report.llama_cpp import place_words, rate_words
from shardwise.report.sheet import Cell, Page, Sheet
from shardwise.spec.commands.models import ListedModel, Listing
from shardwise.spec.units import format_count


def listing_view(listing: Listing) -> RenderableType:
    def fill(sheet: Sheet) -> None:
        if not listing.models:
            sheet.line(f"No such preset runs on {listing.on}. Add RAM to --on, like cpu:64GiB.")
            return
        heading: list[Cell] = ["Preset", "size", "active", "quant", "fits", "context", "tokens/s"]
        rows = [_row(model, listing) for model in sorted(listing.models, key=lambda model: model.run is None)]
        sheet.columns([heading, *rows], right=(1, 2, 5, 6), heading=True)
        sheet.gap()
        sheet.line(
            f"Under llama.cpp on {listing.on}, with room for {listing.context:,} tokens. Speeds are of decoding; "
            "with RAM, a longer context slows it further. "
            "`shardwise plan PRESET --stack llama.cpp` gives the line to run; --json has the Hub ids.",
            "dim",
        )

    return Page(fill)


def _row(model: ListedModel, listing: Listing) -> list[Cell]:
    active = format_count(model.active_parameters) if model.active_parameters < model.parameters else ""
    cells = [model.name, format_count(model.parameters), active]
    if (run := model.run) is None:
        return [Text(cell, "dim") for cell in (*cells, "", "no", "", "")]
    place = place_words(fits=True, offloads=run.offloads, has_gpu=listing.has_gpu)
    context = f"{run.max_context // 1024:,}k" if run.max_context >= 1024 else str(run.max_context)
    return [*cells, run.quantize.upper(), place, context, rate_words(run.decode_tokens_per_second)]
