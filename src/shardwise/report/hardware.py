"""Renders the catalogue, this machine and its calibration."""

from collections.abc import Callable
from itertools import groupby
from typing import get_args

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from shardwise.spec.architecture import Architecture
from shardwise.spec.calibration import Calibration, Calibrations, Rates
from shardwise.spec.commands.catalogue import Catalogue, ListedDevice
from shardwise.spec.commands.detection import Detection
from shardwise.spec.units import GiB, format_bytes, format_figure, format_seconds

_LINKS = {"pcie": "PCIe", "nvlink": "NVLink", "mesh": "mesh"}


def catalogue_view(catalogue: Catalogue) -> RenderableType:
    if not catalogue.devices:
        return Text("No device passes these filters. --on gpu:SIZE describes any other card.", overflow="fold")
    figures = ("Usable\nmemory", "16-bit\nTFLOP/s", "FP8", "FP4", "Memory\nGB/s", "Link GB/s,\nor RAM")
    table = _table(Column("--on", overflow="fold"), *(Column(name, justify="right") for name in figures))
    in_order = sorted(catalogue.devices, key=lambda device: get_args(Architecture).index(device.architecture))
    for architecture, devices in groupby(in_order, key=lambda device: device.architecture):
        table.add_row()
        table.add_row(Text(f"[{architecture}]", style="bold"))
        for device in devices:
            table.add_row(*_catalogue_row(device))
    notes = (
        "Usable memory is the GPU's less the allowance. Peaks are dense (* no bf16);",
        "links are one way. Unified memory has the largest RAM sold: m4-max:64GiB has 64.",
        "--on also takes short forms (h100, 4090, 5060ti), gpu:SIZE, cpu and disk.",
        "To filter: shardwise hardware list [NAME] [--vendor V] [--min-memory SIZE]",
        f"Add your own cards in {catalogue.user_file}",
    )
    return Group(table, "", *(Text(note, style="dim", overflow="fold") for note in notes))


def _catalogue_row(device: ListedDevice) -> tuple[str, ...]:
    peaks = device.peak_flops
    link = f"{_scaled(device.link_bytes_per_s, 1e9)} {_LINKS[device.link]:7}"
    return (
        device.id,
        format_bytes(device.usable_bytes),
        _scaled(peaks.get("bf16", peaks.get("fp16")), 1e12) + ("*" if "fp16" in peaks and "bf16" not in peaks else " "),
        _scaled(peaks.get("fp8"), 1e12),
        _scaled(peaks.get("fp4"), 1e12),
        _scaled(device.memory_bytes_per_s, 1e9),
        f"{device.unified_bytes / GiB:,.0f} GiB RAM" if device.unified_bytes else link,
    )


def detection_view(found: Detection) -> RenderableType:
    table = _table("Device", Column("Name", overflow="fold"), *(Column(n, justify="right") for n in ("Free", "Total")))
    for index, gpu in enumerate(found.gpus):
        table.add_row(f"GPU {index}", gpu.name, format_bytes(gpu.free_bytes), format_bytes(gpu.total_bytes))
    cpu = found.cpu
    name = f"{cpu.name}, {cpu.cores:g} core{'' if cpu.cores == 1 else 's'}"
    if cpu.limited:
        name += " (container limits)"
    table.add_row("CPU", name, format_bytes(cpu.free_bytes), format_bytes(cpu.total_bytes))
    table.add_row("Disk", "", format_bytes(found.disk_free_bytes), format_bytes(found.disk_total_bytes))
    lines = [] if found.gpus else ["No GPU is visible."]
    lines.append(f"To describe this machine from another: --on {found.on}")
    lines += [f"{name} was calibrated on {when[:10]}." for name, when in found.calibrated.items()]
    if not found.calibrated:
        lines.append("Not calibrated: `shardwise hardware calibrate` takes under a minute.")
    return Group(table, "", *(Text(line, overflow="fold") for line in (*lines, *found.notes)))


def calibrations_view(result: Calibrations) -> RenderableType:
    lines = (*result.notes, *(f"Saved {file}" for file in result.files))
    return Group(
        Text(f"Calibrated in {format_seconds(result.seconds)}. Later predictions use these rates.", style="bold"),
        *(part for calibration in result.calibrations for part in ("", _rates_table(calibration))),
        "",
        *(Text(line, overflow="fold") for line in lines),
    )


def _rates_table(calibration: Calibration) -> Table:
    on_cpu = calibration.device_kind == "cpu"
    threads = (rates.threads for rates in calibration.rates)
    heads = (f"{count} thread{'s' if count > 1 else ''}" if on_cpu else "" for count in threads)
    table = _table(Column(Text(calibration.device), overflow="fold"), *(Column(h, justify="right") for h in heads), "")
    unit, unit_name = (1e9, "GFLOP/s") if on_cpu else (1e12, "TFLOP/s")

    def row(label: str, units: str, figure: Callable[[Rates], float]) -> None:
        table.add_row(label, *(format_figure(figure(rates)) for rates in calibration.rates), units)

    def single(label: str, units: str, figure: float) -> None:
        table.add_row(label, *[""] * (len(calibration.rates) - 1), format_figure(figure), units)

    for dtype, curve in calibration.rates[0].matmul_flops.items():
        for size in dict.fromkeys((curve.sizes[0], curve.sizes[len(curve.sizes) // 2], curve.sizes[-1])):
            figures = (format_figure(rates.matmul_flops[dtype].at(size) / unit) for rates in calibration.rates)
            table.add_row(f"{dtype} matmul, size {size:,.0f}", *figures, unit_name)
        figures = (format_figure(rates.attention_flops[dtype] / unit) for rates in calibration.rates)
        table.add_row(f"{dtype} attention", *figures, unit_name)
    row("Memory, new tensors", "GB/s", lambda rates: rates.memory_bytes_per_s.rates[-1] / 1e9)
    row("Memory, in place", "GB/s", lambda rates: rates.update_bytes_per_s / 1e9)
    row("Host time for a kernel", "microseconds", lambda rates: rates.launch_seconds * 1e6)
    if between := calibration.collectives:
        single(f"All-reduce among {between.ranks} ranks", "GB/s", between.bus_bytes_per_s / 1e9)
        single("All-reduce latency", "microseconds", between.latency_seconds * 1e6)
    if calibration.host_bytes_per_s:
        single("From RAM", "GB/s", calibration.host_bytes_per_s / 1e9)
    if calibration.disk_bytes_per_s:
        single("Disk reads", "GB/s", calibration.disk_bytes_per_s / 1e9)
    return table


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def _scaled(rate: float | None, unit: float) -> str:
    return "-" if rate is None else f"{rate / unit:,.{1 if rate < 10 * unit else 0}f}"
