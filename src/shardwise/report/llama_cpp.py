"""Words the answer for llama.cpp."""

from rich.text import Text

from shardwise.cost.llama_cpp.predict import UNLISTED_RAM
from shardwise.report.phrases import size_pair
from shardwise.report.server import ServerWords, cause_words
from shardwise.report.sheet import Cell, bar
from shardwise.spec.llama_cpp import LlamaCppPrediction, Rung
from shardwise.spec.prediction import DeviceMemory, Speed
from shardwise.spec.units import format_bytes, format_figure, format_seconds

_BESIDE_BAR = 68  # columns that the table of memory takes without its bars


def words(prediction: LlamaCppPrediction, width: int) -> ServerWords:
    setup, aside = prediction.setup, "" if prediction.fits else " if it fitted"
    size = format_bytes(prediction.weight_bytes)
    slots = f" in each of {setup.batch} slots" if setup.batch > 1 else ""
    facts = {"Set-up": _setup_words(prediction)}
    if prediction.prefill and prediction.decode:
        first = format_seconds(setup.seq / prediction.prefill.value)
        facts["Prompt"] = _speed_words(prediction.prefill, f", so {first} for {setup.seq:,} tokens{aside}")
        facts["Decoding"] = _speed_words(prediction.decode, f" at a depth of {setup.seq:,}{aside}")
    else:
        facts["Time"] = "unknown for a card of unknown speed"
    if setup.batch > 1 and prediction.tokens_per_second:
        facts["In all"] = (
            f"{format_figure(prediction.tokens_per_second)} new tokens/s with every slot busy, prompts included"
        )
    if prediction.tight:
        device = _deciding(prediction)
        spare, margin = format_bytes(device.spare_bytes), format_bytes(device.margin_bytes)
        facts["Tight"] = f"{spare} is spare, and scratch memory can take {margin} more"
    if longest := prediction.max_context:
        why = " (the model's limit)" if longest == prediction.model_max_seq else " in this set-up"
        facts["Room for"] = f"a context of {longest:,}{slots}{why}"
    return ServerWords(
        verdict=_verdict(prediction),
        task=f"{setup.quantize.upper()}, {size}, a context of {setup.max_model_len:,}{slots}",
        facts=facts,
        fixes_heading="What would fit"
        if not prediction.fits
        else "To be safe"
        if prediction.tight
        else "To stay on the GPU",
        memory=[
            ["Memory", "layers", "weights", "cache", "compute", "usable", ""],
            *(_memory_row(device, width - _BESIDE_BAR) for device in prediction.devices),
        ],
        choices=_ladder(prediction),
    )


def place_words(*, fits: bool, offloads: bool, has_gpu: bool) -> str:
    return "no" if not fits else "GPU + RAM" if offloads else "GPU" if has_gpu else "CPU"


def rate_words(rate: float | None) -> str:
    return format_figure(rate) if rate else "-"


def _deciding(prediction: LlamaCppPrediction) -> DeviceMemory:
    devices = prediction.computing if prediction.devices[-1].fits else prediction.devices
    return min(devices, key=lambda device: (device.fits, not device.peak_bytes, device.safe_spare_bytes))


def _verdict(prediction: LlamaCppPrediction) -> str:
    device = _deciding(prediction)
    answer = "Does not fit" if not prediction.fits else "Fits with RAM" if prediction.offloads else "Fits"
    needed, usable = size_pair(device.peak_bytes, device.usable_bytes)
    where = "in RAM" if device.place == "host" else f"on {device.name}"
    return f"{answer}{', but tight' if prediction.tight else ''}: {needed} needed, {usable} usable {where}"


def _setup_words(prediction: LlamaCppPrediction) -> str:
    setup, layers, gpus = prediction.setup, prediction.model.blocks, prediction.cluster.count("gpu")
    place = "the GPUs" if gpus > 1 else "the GPU"
    placed = (
        f"all layers on {place}"
        if setup.gpu_layers > layers
        else f"the head and {setup.gpu_layers - 1} of {layers} layers on {place}"
    )
    parts = (
        placed if setup.gpu_layers else "all layers on the CPU",
        f"the experts of {setup.cpu_moe} in RAM" if setup.cpu_moe else "",
        f"micro-batch {setup.prefill_chunk:,}",
        f"{setup.cache_dtype} cache",
        "no flash attention" if setup.attention == "eager" else "",
    )
    return ", ".join(filter(None, parts))


def _speed_words(speed: Speed, more: str) -> str:
    low, value, high = map(format_figure, (speed.low, speed.value, speed.high))
    return f"{value} tokens/s ({low} to {high}){more}\n{cause_words(speed)}"


def _memory_row(device: DeviceMemory, cells: int) -> list[Cell]:
    sizes = [
        format_bytes(device.parts[part]) if device.parts[part] else "-" for part in ("weights", "cache", "activations")
    ]
    limit, name = device.usable_bytes, device.name.partition(" (")[0]
    if device.capacity_bytes == UNLISTED_RAM.capacity_bytes:
        return [name, str(device.blocks), *sizes, "", ""]
    fill = bar(0, device.peak_bytes, limit, max(device.peak_bytes, limit, 1), max(cells - 2, 4), "green")
    return [name, str(device.blocks), *sizes, format_bytes(limit), fill]


def _ladder(prediction: LlamaCppPrediction) -> list[list[Cell]]:
    has_gpu = prediction.cluster.compute_kind == "gpu"
    resident = next((rung for rung in prediction.ladder if rung.fits and not (rung.offloads or rung.tight)), None)

    def row(rung: Rung) -> list[Cell]:
        place = place_words(fits=rung.fits, offloads=rung.offloads, has_gpu=has_gpu) + ", tight" * rung.tight
        figures = [
            f"{rung.max_context:,}",
            rate_words(rung.prefill_tokens_per_second),
            rate_words(rung.decode_tokens_per_second),
        ]
        cells = [rung.quantize.upper(), format_bytes(rung.weight_bytes), place, *(figures if rung.fits else [""] * 3)]
        mark = "" if not (rung.chosen and rung.fits) else "<- shown" if rung.offloads else "<- largest"
        if prediction.offloads and rung is resident:
            mark = "<- largest"
        elif rung.fits and rung.cache_dtype != prediction.setup.cache_dtype:
            mark = f"{rung.cache_dtype} cache"
        return [Text(cell, "bold" if rung.chosen else "" if rung.fits else "dim") for cell in (*cells, mark)]

    heading: list[Cell] = ["Quant", "size", "fits", "context", "prompt/s", "decode/s", ""]
    return [heading, *map(row, prediction.ladder)] if len(prediction.ladder) > 1 else []
