"""Renders the answer of `estimate`: the verdict, the peak, the time, what would help, and what was assumed."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.text import Text

from shardwise.report import phrases
from shardwise.report.edits import diff_lines
from shardwise.report.memory import add_breakdown, add_devices, part_bars
from shardwise.report.phrases import describe_setup, verdict
from shardwise.report.sheet import Cell, Page, Sheet, in_phrases
from shardwise.spec.prediction import PARTS, BasePrediction, Fix, HardwareOption, Overview, Prediction
from shardwise.spec.units import format_bytes, format_figure

__all__ = ["describe_setup", "overview_view", "prediction_view", "verdict"]

MOST_FIXES = 6
MOST_OPTIONS = 10
OPTIONS_PER_COUNT = 3


def prediction_view(prediction: Prediction) -> RenderableType:
    def fill(sheet: Sheet) -> None:
        add_verdict(sheet, prediction)
        sheet.gap()
        if prediction.options:
            add_options(sheet, prediction)
        else:
            add_breakdown(sheet, prediction)
            add_devices(sheet, prediction)
        add_figures(sheet, prediction, "Set-up")
        add_fixes(sheet, prediction)
        add_assumptions(sheet, prediction.assumptions)

    return Page(fill)


def overview_view(overview: Overview) -> RenderableType:
    generates = overview.generate.workload.task == "generate"
    halves = {"generation" if generates else "inference": overview.generate, "training": overview.train}

    def fill(sheet: Sheet) -> None:
        for name, prediction in halves.items():
            sheet.line(verdict(prediction, name), _verdict_style(prediction))
        sheet.line(phrases.model_words(overview.train))
        stacks = {phrases.stack_words(prediction): name for name, prediction in halves.items()}
        for words, name in stacks.items():
            sheet.line(f"Stack: {words}" if len(stacks) == 1 else f"Stack: {words}, in {name}", "dim")
        sheet.gap()
        _add_both_peaks(sheet, halves)
        sheet.gap()
        for label, prediction in zip(("Generate" if generates else "Forward", "Train"), halves.values(), strict=True):
            sheet.labelled(label, *_summary(prediction))
        defaults = [
            f"{note.text} ({name})"
            for name, prediction in halves.items()
            for note in prediction.notes
            if note.code == "defaults"
        ]
        notes = (note for prediction in halves.values() for note in prediction.notes)
        others = (note.text for note in notes if note.level == "assumption" and note.code != "defaults")
        add_assumptions(sheet, [*defaults, *dict.fromkeys(others)])

    return Page(fill)


def add_verdict(sheet: Sheet, prediction: Prediction, condition: str = "") -> None:
    sheet.line(verdict(prediction) + condition, _verdict_style(prediction))
    sheet.line(f"{phrases.model_words(prediction)}: {phrases.task_words(prediction)}")
    sheet.line(f"Stack: {phrases.stack_words(prediction)}", "dim")


def add_figures(sheet: Sheet, prediction: Prediction, setup_label: str) -> None:
    sheet.gap()
    whole = setup_label == "Plan" and prediction.placement and len(prediction.devices) == 1
    setup = ("all on one device, " if whole and prediction.devices[0].ranks == 1 else "") + describe_setup(prediction)
    sheet.labelled(setup_label, in_phrases(f"{setup}; {phrases.flops_words(prediction)}"))
    speed = phrases.speed_words(prediction)
    aside = " if it fitted" if prediction.timing and not prediction.fits else ""
    sheet.labelled("Time", speed + aside, in_phrases(phrases.bottleneck_words(prediction)))
    if prediction.bill:
        sheet.labelled("Cost", phrases.bill_words(prediction.bill, prediction))
    sheet.labelled("Tight", phrases.tight_words(prediction))
    sheet.labelled("Room for", phrases.limit_words(prediction))


def add_fix_rows(sheet: Sheet, title: str, fixes: Sequence[Fix], prediction: BasePrediction) -> None:
    if shown := fixes[:MOST_FIXES]:
        sheet.gap()
        heading = [title, "peak", "speed" if any(fix.tokens_per_second for fix in shown) else "", ""]
        rows = [heading, *(_fix_row(fix, prediction) for fix in shown)]
        sheet.columns(rows, right=(1, 2), heading=True, below=[[], *map(diff_lines, shown)])
        sheet.aside(phrases.allocator_words(shown))


def add_fixes(sheet: Sheet, prediction: Prediction) -> None:
    add_fix_rows(sheet, phrases.fixes_heading(prediction), fixes := prediction.fixes, prediction)
    if not (prediction.fits or prediction.cannot_load) and (not fixes or prediction.cluster.compute_kind == "cpu"):
        sheet.gap()
        sheet.line(_elsewhere(prediction))


def add_options(sheet: Sheet, prediction: BasePrediction) -> None:
    """Add the table of `--on any`: for each number of cards, the smallest cards that suffice; or all by their cost."""
    if prediction.options[0].cost_per_hour is not None:
        costs = [(f"--on {each.on}", f"{each.cost_per_hour:,.2f}", _rate(each)) for each in prediction.options]
        sheet.columns([("Cheapest set-ups", "an hour", "tokens/s"), *costs], right=(1, 2), heading=True)
        return
    by_count = [list(equal) for _, equal in groupby(prediction.options, key=lambda option: option.count)]
    each = max(OPTIONS_PER_COUNT if len(by_count) < 4 else 2, MOST_OPTIONS // len(by_count))
    options = [option for equal in by_count for option in equal[:each]][:MOST_OPTIONS]
    rows: list[list[Cell]] = [["Smallest set-ups", "each card", "peak", "tokens/s"]]
    for option in options:
        sizes = format_bytes(option.capacity_bytes), format_bytes(option.peak_bytes)
        rows.append([f"--on {option.on}", *sizes, _rate(option)])
    sheet.columns(rows, right=(1, 2, 3), heading=True)
    if left_out := len(prediction.options) - len(options):
        sheet.line(f"  and {left_out} more in --json", "dim")


def _rate(option: HardwareOption) -> str:
    return format_figure(option.tokens_per_second) if option.tokens_per_second else "-"


def add_assumptions(sheet: Sheet, assumptions: Iterable[str]) -> None:
    sheet.gap()
    sheet.labelled("Assumed", " ".join(f"{text.rstrip('.')}." for text in assumptions), style="dim")


def _verdict_style(prediction: Prediction) -> str:
    if prediction.cannot_load or not prediction.fits:
        return "bold red"
    return "bold yellow" if prediction.tight else "bold green"


def speed_change(fix: Fix, prediction: BasePrediction) -> str:
    if not (fix.tokens_per_second and prediction.tokens_per_second):
        return ""
    ratio = fix.tokens_per_second / prediction.tokens_per_second
    return f"{ratio - 1:+z.0%}" if 0.1 <= ratio < 2 else f"×{format_figure(ratio)}"


def _fix_row(fix: Fix, prediction: BasePrediction) -> Sequence[Cell]:
    note = Text(phrases.fix_caveats(fix), "dim")
    return fix.summary if fix.diff else fix.flags, format_bytes(fix.peak_bytes), speed_change(fix, prediction), note


def _elsewhere(prediction: Prediction) -> str:
    if prediction.method == "trace":
        return "A smaller --batch or --seq, or --lora and --recompute full in training, would need less."
    return "`shardwise plan` with --on any lists the GPUs that would do."


def _add_both_peaks(sheet: Sheet, halves: dict[str, Prediction]) -> None:
    devices = [phrases.deciding_device(prediction) for prediction in halves.values()]
    bars = [part_bars(device, (sheet.width - 48) // 2) for device in devices]
    rows: list[list[Cell]] = [["", *(cell for name in halves for cell in (name, ""))]]
    for part in (*PARTS, "peak"):
        sizes = [device.parts.get(part, 0) if part in PARTS else device.peak_bytes for device in devices]
        if any(sizes):
            pairs = ((format_bytes(size) if size else "-", row[part]) for size, row in zip(sizes, bars, strict=True))
            rows.append([phrases.part_name(part), *(cell for pair in pairs for cell in pair)])
    rows.append(["allowance", *(cell for device in devices for cell in (format_bytes(device.reserve_bytes), ""))])
    sheet.columns(rows, right=(1, 3), heading=True)


def _summary(prediction: Prediction) -> list[str]:
    """Summarize the overview's inference or training prediction in a few lines."""
    setup = describe_setup(prediction)
    lines = [in_phrases(phrases.task_words(prediction) + ("" if setup == "batch 1" else f", {setup}"))]
    if prediction.options:
        smallest = [next(equal).on for _, equal in groupby(prediction.options, key=lambda option: option.count)]
        lines.append(f"smallest set-ups: {', '.join(smallest[:4])}")
    if prediction.fits:
        lines.append(phrases.speed_words(prediction) if prediction.timing else "")
        lines.append(phrases.bill_words(prediction.bill, prediction) if prediction.bill else "")
        lines += [f"safe with {fix.flags}" for fix in prediction.fixes[:1] if prediction.tight]
        return [*lines, f"room for {limits}" if (limits := phrases.limit_words(prediction)) else ""]
    kept = {fix.changes_result: fix for fix in reversed(prediction.fixes)}  # the first of either kind
    fixes = [f"fits with {fix.flags} ({format_bytes(fix.peak_bytes)})" for fix in reversed(kept.values())]
    return [*lines, *fixes, *([] if fixes and prediction.cluster.compute_kind == "gpu" else [_elsewhere(prediction)])]
