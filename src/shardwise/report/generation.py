"""Shows where the model will be placed before a generation, and measured beside predicted figures after it."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from shardwise.report.measured import Row, beside, bytes_row, machine_line, seconds_row, stack_line
from shardwise.report.sheet import counted
from shardwise.spec.commands.generation import Generation, Placing
from shardwise.spec.prediction import Prediction
from shardwise.spec.units import format_bytes, format_figure, format_seconds

_READINGS = {
    "mmap": "mapped from the page cache",
    "buffered": "read through the page cache",
    "direct": "read past the page cache",
}


def placing_view(placing: Placing) -> RenderableType:
    prediction = placing.prediction
    assert prediction.placement
    workload, placement = prediction.workload, prediction.placement
    prompts = f"{placement.batch:,} × {workload.seq:,}" if placement.batch > 1 else f"{workload.seq:,}"
    chunks = f" in chunks of {placement.prefill_chunk:,}" if placement.prefill_chunk else ""
    form = ", ".join(filter(None, (workload.precision.removesuffix("-true"), workload.quantize)))
    table = Table(box=None, pad_edge=False, padding=(0, 2), header_style="dim")
    table.add_column("")
    for heading in ("blocks", "weights", "peak", "usable"):
        table.add_column(heading, justify="right", no_wrap=True)
    for device in prediction.devices:
        memory = [] if device.name == "disk" else [device.peak_bytes, device.capacity_bytes - device.reserve_bytes]
        table.add_row(Text(device.name), str(device.blocks), *map(format_bytes, (device.parts["weights"], *memory)))
    lines: list[RenderableType] = [
        Text(f"{prediction.model.name} in {form}", style="bold"),
        Text(f"Planned for {prompts} prompt tokens{chunks} and {workload.new_tokens:,} new ones."),
        Padding(table, (0, 0, 0, 2), expand=False),
    ]
    if kept := [f"{each.name} keeps {each.cached_experts:,}" for each in prediction.devices if each.cached_experts]:
        lines.append(Text(f"Experts are read as they are picked. Of the most used, {', and '.join(kept)}."))
    if (timing := prediction.timing) and timing.first_token_seconds and timing.decode_tokens_per_second:
        first, rate = format_seconds(timing.first_token_seconds), format_figure(timing.decode_tokens_per_second)
        lines.append(Text(f"Expect the first token after {first}, then {rate} tokens/s (by {timing.basis})."))
    return Group(*lines)


def generation_view(generation: Generation) -> RenderableType:
    tokens = sum(len(output.token_ids) for output in generation.outputs)
    if not generation.runs or not generation.prediction:
        return Text("Nothing was generated.")
    rate = format_figure(generation.runs[0].tokens_per_second)
    loaded = format_seconds(generation.load_seconds)
    notes = [f"Resident memory rose {format_bytes(generation.resident_bytes)} above the imports.", *generation.notes]
    if generation.reading:
        notes.append(f"Weights on disk were {_READINGS[generation.reading]}.")
    if cut := sum(output.finish_reason == "length" for output in generation.outputs):
        which = "The answer" if len(generation.outputs) == 1 else f"{cut:,} of {len(generation.outputs):,} answers"
        notes.append(f"{which} reached the limit of --new-tokens {generation.prediction.workload.new_tokens}.")
    else:
        notes.append(f"The predicted peak is for all {generation.prediction.workload.new_tokens:,} new tokens.")
    return Group(
        Text(f"Generated {counted(tokens, 'token')} at {rate} a second, after {loaded} to load.", style="bold"),
        *stack_line(generation.prediction),
        beside(_rows(generation, generation.prediction)),
        *(Text(note, style="dim") for note in notes),
        machine_line(generation.machine),
    )


def _rows(generation: Generation, prediction: Prediction) -> Iterator[Row]:
    timing = prediction.timing
    for device, peak in zip(prediction.devices, generation.runs[0].peak_bytes, strict=False):
        yield bytes_row(f"Peak memory, {device.name}", device.peak_bytes, peak)
    if generation.first_token_seconds:
        yield seconds_row("First token", timing.first_token_seconds if timing else None, generation.first_token_seconds)
    if measured := generation.decode_tokens_per_second:
        predicted = timing.decode_tokens_per_second if timing else None
        figures = (Text(format_figure(rate) if rate else "-") for rate in (predicted, measured))
        yield Text("Decoding, tokens/s"), *figures, seconds_row("", predicted, measured)[-1]
