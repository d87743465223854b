"""Shows measured beside predicted figures: memory for each rank, part by part, then speed."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from shardwise.report.phrases import stack_words
from shardwise.spec.measurement import Machine, Measurement, Run
from shardwise.spec.prediction import DeviceMemory, Prediction
from shardwise.spec.units import byte_unit, format_bytes, format_figure, format_seconds

Row = tuple[Text, ...]

CLOSE = 0.05  # an error up to this is shown as a match
_STATE_LABELS = {"weights": "weights", "gradients": "gradients", "optimizer": "optimizer state"}


def measurement_view(measurement: Measurement) -> RenderableType:
    parts: list[RenderableType] = []
    if measurement.runs:
        parts += [_headline(measurement.prediction, measurement.runs), *stack_line(measurement.prediction), Text()]
        parts += [comparison(measurement.prediction, measurement.runs), Text()]
    parts += [Text(note, style="yellow") for note in measurement.notes]
    return Group(*parts, machine_line(measurement.machine))


def stack_line(prediction: Prediction | None) -> list[Text]:
    return [Text(f"Stack: {stack_words(prediction)}", style="dim")] if prediction else []


def comparison(prediction: Prediction | None, runs: Sequence[Run]) -> RenderableType:
    """Tabulate measured beside predicted memory and speed. Of several runs, take the top peak and median speed."""
    rows = (*_memory_rows(prediction, runs), *_speed_rows(prediction, runs)) if runs else ()
    return beside(rows, predicted=prediction is not None)


def beside(rows: Iterable[Row], *, predicted: bool = True) -> RenderableType:
    """Tabulate rows from `bytes_row` and `seconds_row`."""
    table = Table(box=None, pad_edge=False, padding=(0, 2), header_style="dim")
    table.add_column("", overflow="fold")
    for heading in ("predicted", "measured", "error") if predicted else ("measured",):
        table.add_column(heading, justify="right", no_wrap=True)
    for label, *cells in rows:
        table.add_row(label, *(cells if predicted else cells[1:2]))
    return Padding(table, (0, 0, 0, 2), expand=False)


def machine_line(machine: Machine) -> Text:
    names = ", ".join(dict.fromkeys(machine.devices))
    versions = [f"{name} {machine.versions[name]}" for name in ("torch", "transformers") if name in machine.versions]
    facts = [fact for fact in (names, machine.cores and f"{machine.cores} cores", *versions) if fact]
    return Text(f"On {', '.join(map(str, facts))}." if facts else "", style="dim")


def highest_peaks(runs: Sequence[Run]) -> list[int]:
    return [max(peaks) for peaks in zip(*(run.peak_bytes for run in runs), strict=False)]


def expected_devices(prediction: Prediction | None, count: int) -> list[DeviceMemory | None]:
    """Return the predicted memory of each measured rank or device, or None where there is none."""
    measured = () if prediction is None else prediction.computing if prediction.layout else prediction.devices
    devices: list[DeviceMemory | None] = list(measured)
    if len(devices) < count:
        devices = [device for device in measured for _ in range(device.ranks)]
    return (devices + [None] * count)[:count]


def _headline(prediction: Prediction | None, runs: Sequence[Run]) -> Text:
    rate = f"{format_figure(statistics.median(run.tokens_per_second for run in runs))} tokens/s"
    if not (peaks := highest_peaks(runs)):
        return Text(f"Measured {rate}.", style="bold")
    rank = peaks.index(max(peaks))
    device = expected_devices(prediction, len(peaks))[rank]
    aside = f" ({format_bytes(device.peak_bytes)} predicted)" if device else ""
    return Text(f"Measured a peak of {format_bytes(peaks[rank])}{aside}, at {rate}.", style="bold")


def _memory_rows(prediction: Prediction | None, runs: Sequence[Run]) -> Iterator[Row]:
    peaks = highest_peaks(runs)
    shown = None
    for rank, (peak, device) in enumerate(zip(peaks, expected_devices(prediction, len(peaks)), strict=True)):
        placed = device is not None and prediction is not None and prediction.placement is not None
        name = device.name if device and placed else f"rank {rank}"
        label = Text("Peak memory" + (f", {name}" if len(peaks) > 1 else ""), style="bold")
        yield bytes_row(label, device.peak_bytes if device else None, peak)
        run = max(runs, key=lambda run: run.peak_bytes[rank])
        state, phases = (each[rank] if rank < len(each) else {} for each in (run.state, run.phases))
        if shown == (shown := (id(device), state, phases)):
            continue  # the same parts as the rank above
        for part, size in state.items():
            predicted = device.state.get(part) if device else None
            if size or predicted:
                yield bytes_row(f"  {_STATE_LABELS.get(part, part)}", predicted, size)
        for phase, size in phases.items():
            yield bytes_row(f"  peak in {phase}", device.phases.get(phase) if device else None, size)


def _speed_rows(prediction: Prediction | None, runs: Sequence[Run]) -> Iterator[Row]:
    rates = [run.tokens_per_second for run in runs]
    expected = prediction.tokens_per_second if prediction else None
    rate = statistics.median(rates)
    yield (
        Text("Tokens/s" + (f", median of {len(runs)} runs" if len(runs) > 1 else ""), style="bold"),
        Text(format_figure(expected) if expected else "-"),
        Text(format_figure(rate)),
        _error(expected, rate),
    )
    if len(runs) > 1:
        yield Text("  range"), Text(), Text(f"{format_figure(min(rates))} to {format_figure(max(rates))}"), Text()
    if steps := [run.step_seconds for run in runs if run.step_seconds]:
        expected = prediction.step_seconds if prediction else None
        step = statistics.median(steps)
        label = "one generation" if prediction and prediction.workload.task == "generate" else "one step"
        yield seconds_row(f"  {label}", expected, step)


def seconds_row(label: str, predicted: float | None, measured: float) -> Row:
    figures = [Text("-" if seconds is None else format_seconds(seconds)) for seconds in (predicted, measured)]
    return Text(label), *figures, _error(predicted, measured)


def bytes_row(label: str | Text, predicted: int | None, measured: int) -> Row:
    unit, size = byte_unit(max(predicted or 0, measured))
    digits = 0 if size == 1 else 2
    figures = [Text("-" if n is None else f"{n / size:,.{digits}f} {unit}") for n in (predicted, measured)]
    return Text.assemble(label), *figures, _error(predicted, measured)


def _error(predicted: float | None, measured: float) -> Text:
    if predicted is None or measured <= 0:
        return Text()
    error = predicted / measured - 1
    return Text(f"{error:+z.1%}", style="green" if abs(error) <= CLOSE else "yellow")
