"""Renders the results of the two benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from statistics import median

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from shardwise.report.measured import comparison, machine_line
from shardwise.report.sheet import counted
from shardwise.spec.commands.bench import LmResult, ModeResult, TpResult, Traffic
from shardwise.spec.measurement import Machine
from shardwise.spec.units import format_bytes, format_figure, format_seconds


def tp_view(result: TpResult) -> RenderableType:
    names = {mode: "unsplit" if prod(found.grid) == 1 else mode for mode, found in result.modes.items()}
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("", no_wrap=True)
    for name in names.values():
        table.add_column(name, justify="right")
    for label, cell in _tp_rows(list(result.modes.values())):
        style = "dim" if label.strip() == "predicted" else None
        table.add_row(label, *map(cell, result.modes.values()), style=style)
    subject = result.subject
    sizes = f"An MLP of width {subject['hidden']:,}, on {subject['batch']:,} × {subject['seq']:,} tokens, in fp32."
    body = Padding(table, (0, 0, 0, 2), expand=False)
    return Group(_tp_headline(result, names), Text(sizes), "", body, *_closing(result.notes, result.machine))


def _tp_headline(result: TpResult, names: dict[str, str]) -> Text:
    fastest, leanest = result.modes[result.winner], result.modes[result.leanest]
    step, peak = format_seconds(fastest.step_seconds), format_bytes(leanest.peak_bytes)
    if len(result.modes) == 1:
        return Text(f"{names[result.winner]}: {step} a step, and a peak of {peak}.", style="bold")
    return Text(
        f"Fastest: {result.winner}, {step} a step. Least memory: {result.leanest}, {peak} a rank.", style="bold"
    )


def _tp_rows(modes: list[ModeResult]) -> Iterator[tuple[str, Callable[[ModeResult], str]]]:
    yield "Grid", lambda mode: "×".join(map(str, mode.grid)) + (f", dp {mode.replicas}" if mode.replicas > 1 else "")
    yield "Forward", lambda mode: format_seconds(mode.forward_seconds)
    yield "  predicted", lambda mode: _predicted_seconds(mode, "forward")
    yield "Backward", lambda mode: format_seconds(mode.backward_seconds)
    yield "  predicted", lambda mode: _predicted_seconds(mode, "backward")
    yield "Peak memory a rank", lambda mode: format_bytes(mode.peak_bytes)
    yield "  predicted", lambda mode: format_bytes(mode.prediction.peak_bytes)
    yield "  kept for backward", lambda mode: format_bytes(mode.activation_bytes)
    if any(mode.forward_traffic.collectives for mode in modes):
        yield from _traffic_rows("forward", lambda mode: mode.forward_traffic, modes)
        yield from _traffic_rows("backward", lambda mode: mode.backward_traffic, modes)
    yield "Largest error", lambda mode: f"{mode.max_error:.1e}"


def _traffic_rows(
    name: str, traffic: Callable[[ModeResult], Traffic], modes: list[ModeResult]
) -> Iterator[tuple[str, Callable[[ModeResult], str]]]:
    def count(kind: str) -> Callable[[ModeResult], str]:
        return lambda mode: str(traffic(mode).collectives.get(kind, "-"))

    yield f"Sent in {name}", lambda mode: format_bytes(traffic(mode).sent_bytes)
    for kind in dict.fromkeys(kind for mode in modes for kind in traffic(mode).collectives):
        yield f"  {kind.replace('_', '-')}s", count(kind)


def _predicted_seconds(mode: ModeResult, part: str) -> str:
    return format_seconds(mode.prediction.timing.parts[part]) if mode.prediction.timing else "-"


def lm_view(result: LmResult) -> RenderableType:
    rate = format_figure(median(run.tokens_per_second for run in result.runs))
    stages, steps = len(result.balance), len(result.losses)
    split = f"{stages} stages of {', '.join(map(str, result.balance))} layers" if stages > 1 else "one stage"
    scale = f", loss scale {result.loss_scale:g}" if result.loss_scale else ""
    table = Table("", box=None, pad_edge=False, padding=(0, 2), header_style="dim")
    table.add_column("loss", justify="right")
    table.add_column("perplexity", justify="right")
    table.add_row("Last step", f"{result.losses[-1]:.4f}")
    table.add_row("Validation", f"{result.valid_loss:.4f}", f"{result.valid_perplexity:,.1f}")
    table.add_row("Test", f"{result.test_loss:.4f}", f"{result.test_perplexity:,.1f}")
    return Group(
        Text(f"{rate} words/s, and a test perplexity of {result.test_perplexity:,.1f}.", style="bold"),
        Text(f"{counted(steps, 'step')} in {split}, with a vocabulary of {result.vocabulary:,}{scale}."),
        "",
        Padding(table, (0, 0, 0, 2), expand=False),
        "",
        comparison(result.prediction, result.runs),
        *_closing(result.notes, result.machine),
    )


def _closing(notes: Sequence[str], machine: Machine) -> list[RenderableType]:
    bullets = Table.grid(padding=(0, 1))
    for note in notes:
        bullets.add_row("-", Text(note))
    return ["", *([bullets] if notes else []), machine_line(machine)]
