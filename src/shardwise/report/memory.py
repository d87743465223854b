"""Draws the bars of an answer: what makes up the peak, and how full each device is."""

from rich.text import Text

from shardwise.hardware.cluster import ANY_DISK_BYTES
from shardwise.report.phrases import allowance_words, deciding_device, part_name
from shardwise.report.sheet import Cell, Sheet, bar, in_phrases
from shardwise.spec.prediction import PARTS, DeviceMemory, Prediction
from shardwise.spec.units import format_bytes

MOST_DEVICE_ROWS = 6

COLORS = {
    "weights": "blue",
    "gradients": "cyan",
    "optimizer": "magenta",
    "activations": "yellow",
    "logits": "bright_magenta",
    "cache": "bright_cyan",
    "temporaries": "bright_black",
}
_BESIDE_BAR = 19  # columns that a row's figure and the gaps take


def part_bars(device: DeviceMemory, cells: int) -> dict[str, Text]:
    """Draw a bar for each part that starts where the one before it ends, and one for the whole peak."""
    limit = device.usable_bytes
    scale = max(device.peak_bytes, limit, 1)
    bars, start = {}, 0
    for part in PARTS:
        size = device.parts.get(part, 0)
        bars[part] = bar(start, start + size, limit, scale, cells, COLORS[part])
        start += size
    return bars | {"peak": bar(0, device.peak_bytes, limit, scale, cells, "green" if device.fits else "")}


def add_breakdown(sheet: Sheet, prediction: Prediction) -> None:
    device = deciding_device(prediction)
    peak = f"peak ({device.peak_phase})" if device.peak_phase else "peak"
    bars = part_bars(device, sheet.width - _BESIDE_BAR - max(len(peak), len("temporaries")))
    rows: list[list[Cell]] = []
    for part in PARTS:
        if size := device.parts.get(part, 0):
            rows.append([part_name(part), format_bytes(size), bars[part]])
        elif later := device.state.get(part, 0):
            rows.append([part, "0 B", Text(f"{format_bytes(later)} at full size, later in the step", "dim")])
    rows.append([Text(peak, "bold"), Text(format_bytes(device.peak_bytes), "bold"), bars["peak"]])
    left = f"leaves {format_bytes(device.usable_bytes)} of {format_bytes(device.capacity_bytes)} usable (│)"
    rows.append(["allowance", format_bytes(device.reserve_bytes), Text(left, "dim")])
    sheet.columns(rows, right=(1,))
    sheet.aside(in_phrases(allowance_words(device)))


def add_devices(sheet: Sheet, prediction: Prediction) -> None:
    """Add a row for each stage or placed device. Of many, show only the tightest and those at the ends."""
    devices = prediction.devices
    if len(devices) < 2:
        return
    shown = set(range(len(devices)))
    if len(devices) > MOST_DEVICE_ROWS:
        shown = {0, 1, len(devices) - 2, len(devices) - 1, devices.index(prediction.tightest)}
    is_pipeline = prediction.layout is not None and prediction.layout.pp > 1
    rows: list[list[Cell]] = [["Stages" if is_pipeline else "Devices", "blocks", "peak", "usable", ""]]
    for index, device in enumerate(devices):
        if index in shown:
            limit = device.usable_bytes
            fill = bar(0, device.peak_bytes, limit, max(device.peak_bytes, limit, 1), sheet.width // 4, "green")
            name = f"stage {index}" if is_pipeline and device.place == "device" else device.name
            sized: list[Cell] = [format_bytes(limit), fill] if limit != ANY_DISK_BYTES else ["", ""]
            rows.append([name, str(device.blocks), format_bytes(device.peak_bytes), *sized])
        elif index - 1 in shown:
            rows.append(["...", "", "", "", ""])
    sheet.gap()
    sheet.columns(rows, right=(1, 2, 3), heading=True)
