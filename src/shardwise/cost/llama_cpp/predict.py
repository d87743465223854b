"""Puts the prediction of one llama.cpp set-up together."""

from collections.abc import Iterator

from shardwise.cost.llama_cpp.memory import Footprint, Held, memory_record, unit_counts
from shardwise.cost.llama_cpp.time import FILE, LlamaCppTimer, knows_speed, request_seconds, token_flops
from shardwise.cost.timing.constants import fitted
from shardwise.models.gguf.source import GgufSource
from shardwise.spec.gguf import GgufModel
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.llama_cpp import ContextPoint, LlamaCppPrediction, LlamaCppSetup
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.prediction import DeviceMemory
from shardwise.spec.stack import LLAMA_CPP
from shardwise.spec.units import TiB, format_bytes

UNLISTED_RAM = Device(id="cpu", name="RAM", kind="cpu", capacity_bytes=16 * TiB, reserve_bytes=0)
CURVE_POINTS = 9
CURVE_PROMPT = 512
_BACK_END_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "metal": "Metal"}


def host_of(cluster: Cluster) -> Device:
    """Return all the listed RAM as one device, or else RAM of unchecked size."""
    if not (listed := list(cluster.devices("cpu"))):
        return UNLISTED_RAM
    return listed[0].replace(capacity_bytes=sum(device.capacity_bytes for device in listed))


def predict(source: GgufSource, setup: LlamaCppSetup, cluster: Cluster) -> LlamaCppPrediction:
    model, gpus = source.at(setup.quantize), list(cluster.devices("gpu"))
    footprint = Footprint(model, setup, len(gpus))
    held = [*footprint.on_gpus(unit_counts(setup, gpus)), footprint.on_host()]
    devices = _records(cluster, held)
    computing = devices[: max(len(gpus), 1)]
    fits = all(device.fits for device in devices)
    prediction = LlamaCppPrediction(
        fits=fits,
        tight=fits and any(device.safe_spare_bytes < 0 for device in devices),
        peak_bytes=max(device.peak_bytes for device in computing),
        stack=LLAMA_CPP.name,
        parameters=model.parameters,
        active_parameters=model.active_parameters,
        flops_per_token=token_flops((*model.layers, model.head), model.active_share, setup.seq + setup.new_tokens // 2),
        weight_bytes=model.weight_bytes,
        device_weight_bytes=max(device.parts["weights"] for device in computing),
        kv_cache_bytes=sum(each.cache_bytes for each in held),
        compute_bytes=sum(each.compute_bytes for each in held),
        devices=devices,
        model=source.id,
        cluster=cluster,
        route=source.route(setup.quantize),
        setup=setup,
        source=source.words(setup.quantize),
        offloads=footprint.offloads,
        model_max_seq=model.architecture.max_seq,
    )
    if knows_speed(cluster):
        prediction = _timed(prediction, model)
    return prediction.noted(source.route_note(setup.quantize), *source.notes, *_notes(prediction, model))


def by_context(model: GgufModel, setup: LlamaCppSetup, cluster: Cluster, most: int) -> tuple[ContextPoint, ...]:
    """Return the speeds from an empty context to one of `most` tokens."""
    timer = LlamaCppTimer(model, setup, cluster)
    tokens = max(CURVE_PROMPT, setup.prefill_chunk)
    return tuple(
        ContextPoint(
            depth=depth,
            prefill_tokens_per_second=timer.speed(timer.prompt(tokens, depth), tokens, "prefill").value,
            decode_tokens_per_second=timer.speed(timer.decoding(depth), 1, "decode").value,
        )
        for depth in (most * step // (CURVE_POINTS - 1) for step in range(CURVE_POINTS))
    )


def _records(cluster: Cluster, held: list[Held]) -> tuple[DeviceMemory, ...]:
    gpus = list(cluster.devices("gpu"))
    names = [f"GPU {index} ({gpu.name})" if len(gpus) > 1 else gpu.name for index, gpu in enumerate(gpus)]
    host = memory_record(host_of(cluster), held[-1], *(("RAM", "host") if gpus else ("CPU", "device")))
    return *(memory_record(*each, "device") for each in zip(gpus, held, names, strict=False)), host


def _timed(prediction: LlamaCppPrediction, model: GgufModel) -> LlamaCppPrediction:
    setup, cluster = prediction.setup, prediction.cluster
    timer, total = LlamaCppTimer(model, setup, cluster), request_seconds(model, setup, cluster)
    prefill = timer.speed(timer.prompt(setup.seq), setup.seq, "prefill")
    decode = timer.speed(timer.decoding(setup.seq + setup.new_tokens / 2), 1, "decode")
    longer = prefill if setup.seq / prefill.value > setup.new_tokens / decode.value else decode
    return prediction.replace(
        prefill=prefill,
        decode=decode,
        prefill_tokens_per_second=prefill.value,
        decode_tokens_per_second=decode.value,
        step_seconds=total,
        tokens_per_second=setup.batch * setup.new_tokens / total,
        bottleneck=next(iter(longer.causes)),
    )


def _notes(prediction: LlamaCppPrediction, model: GgufModel) -> Iterator[Note]:
    setup, cluster, limit = prediction.setup, prediction.cluster, prediction.model_max_seq
    if limit and setup.max_model_len > limit:
        text = f"a context of {setup.max_model_len:,} is past the model's limit of {limit:,}, and will be cut to it"
        yield warning("past-length-limit", text)
    if prediction.offloads and not cluster.count("cpu"):
        size = format_bytes(prediction.devices[-1].peak_bytes)
        yield assumption("unlisted-ram", f"This takes {size} of RAM: add cpu:SIZE to --on to have that checked")
    if not prediction.devices[-1].fits:
        yield assumption("paging", "With too little RAM, llama.cpp reads weights from disk for each token, very slowly")
    if not prediction.decode:
        return
    timer = LlamaCppTimer(model, setup, cluster)
    if timer.kind in ("cpu", "offload") and not cluster.ram_bytes_per_s:
        rate = f"{timer.host.bytes_per_s / 1e9:.0f} GB/s"
        yield assumption(
            "ram-bandwidth", f"RAM delivers {rate} at its peak, which sets the speed: give --ram-bandwidth"
        )
    if timer.kind == "cpu":
        cores = timer.host.shader_flops / fitted(FILE)["core_flops"]
        yield assumption("cpu-speeds", f"Prompts run on {cores:g} cores with AVX2. Speeds on a CPU alone are rough")
    else:
        back_ends = " and ".join(dict.fromkeys(_BACK_END_NAMES[gpu.back_end] for gpu in timer.gpus))
        yield assumption("datasheet", f"Speeds are for {back_ends}, from datasheets and published runs")
