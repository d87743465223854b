"""Renders the table of presets."""

import shlex

from rich.console import RenderableType
from rich.text import Text

from shardwise.report.llama_cpp import place_words, rate_words
from shardwise.report.sheet import Cell, Page, Sheet
from shardwise.spec.commands.models import ListedModel, Listing
from shardwise.spec.gguf import is_coarse
from shardwise.spec.units import format_count

READING_TOKENS_PER_SECOND = 10  # a little faster than people read
LONGEST_CONTEXT = 2**20  # a recurrent model has no real limit


def listing_view(listing: Listing) -> RenderableType:
    def fill(sheet: Sheet) -> None:
        if not listing.models:
            sheet.line(f"No such preset runs on {listing.on}. Add RAM to --on, like cpu:64GiB.")
            return
        heading: list[Cell] = ["Preset", "size", "active", "quant", "fits", "context", "tok/s"]
        by_size = sorted(listing.models, key=lambda model: (model.run is None, model.parameters))
        sheet.columns([heading, *(_row(model, listing) for model in by_size)], right=(1, 2, 5, 6), heading=True)
        sheet.gap()
        is_timed = any(model.run and model.run.decode_tokens_per_second for model in by_size)
        speeds = (
            "Speeds are of decoding; with RAM, a longer context slows it further."
            if is_timed
            else "For speeds, name the card: `shardwise hardware list` has the names."
        )
        has_coarse = any(model.run and is_coarse(model.run.quantize) for model in by_size)
        coarse = " Q3 and below lose noticeable quality." * has_coarse
        sheet.line(
            f"Under llama.cpp on {listing.on}, with room for {listing.context:,} tokens. {speeds}{coarse}", "dim"
        )
        if pick := next((model for model in reversed(by_size) if _is_pleasant(model)), None):
            pace = f"and {READING_TOKENS_PER_SECOND} tokens/s" if is_timed else "on the GPU"
            sheet.gap()
            sheet.line(f"The largest at 4 bits or more {pace} is {pick.name}. For its line, or another's:")
            sheet.verbatim(_plan_command(pick, listing))

    return Page(fill)


def _is_pleasant(model: ListedModel) -> bool:
    if (run := model.run) is None or is_coarse(run.quantize):
        return False
    speed = run.decode_tokens_per_second
    return not run.offloads if speed is None else speed >= READING_TOKENS_PER_SECOND


def _plan_command(model: ListedModel, listing: Listing) -> str:
    context = min(listing.context, model.max_seq or listing.context)
    return f"shardwise plan {model.name} --stack llama.cpp --on {shlex.quote(listing.on)} --max-model-len {context}"


def _row(model: ListedModel, listing: Listing) -> list[Cell]:
    active = format_count(model.active_parameters) if model.active_parameters < model.parameters else ""
    cells = [model.name, format_count(model.parameters), active]
    if (run := model.run) is None:
        return [Text(cell, "dim") for cell in (*cells, "", "no", "", "")]
    place = place_words(fits=True, offloads=run.offloads, has_gpu=listing.has_gpu)
    return [
        *cells,
        run.quantize.upper(),
        place,
        _context_words(run.max_context),
        rate_words(run.decode_tokens_per_second),
    ]


def _context_words(tokens: int) -> str:
    return str(tokens) if tokens < 1024 else f"{tokens // 1024:,}k" if tokens <= LONGEST_CONTEXT else "over 1M"
