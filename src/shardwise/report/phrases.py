"""Words the sentences of an answer."""

from collections.abc import Sequence

from shardwise.search.advice.changes import PREFILL_CHUNK
from shardwise.search.wording import layout_words
from shardwise.spec.allowance import EXPANDABLE_SETTING
from shardwise.spec.prediction import BasePrediction, Bill, DeviceMemory, Fix, Prediction
from shardwise.spec.stack import STACKS
from shardwise.spec.units import byte_unit, format_bytes, format_count, format_figure, format_seconds

LEAST_SHARE = 0.02  # of the time, for a part to be named
_LONGEST_NAME = 48


def deciding_device(prediction: Prediction) -> DeviceMemory:
    """Return the device with the least spare memory. While all fit, offload RAM and disk do not count."""
    stores = offloaded(prediction).values() if prediction.fits else ()
    devices = [device for device in prediction.devices if not any(device is store for store in stores)]
    return min(devices or prediction.devices, key=lambda device: (device.fits, device.safe_spare_bytes))


def offloaded(prediction: Prediction) -> dict[str, DeviceMemory]:
    """Return the memory that holds what runs elsewhere, under `RAM` and `disk`."""
    names = {"host": "RAM", "disk": "disk"}
    return {names[device.place]: device for device in prediction.devices if device.place in names}


def verdict(prediction: Prediction, subject: str = "") -> str:
    """Word the verdict, as in `Does not fit: 40.1 GiB needed, 23.0 usable on RTX 4090`."""
    if prediction.cannot_load:
        stored = format_bytes(prediction.weight_bytes)
        return f"Cannot run{f' {subject}' if subject else ''}: this stack cannot load these weights, {stored} as stored"
    device = deciding_device(prediction)
    stores = [name for name, store in offloaded(prediction).items() if prediction.layout or store.parts["weights"]]
    answer = "does not fit" if not prediction.fits else f"fits with {' and '.join(stores)}" if stores else "fits"
    answer = f"{subject} {answer}{', but tight' if prediction.tight else ''}".strip()
    needed, usable = size_pair(device.peak_bytes, device.usable_bytes)
    return f"{answer[0].upper()}{answer[1:]}: {needed} needed, {usable} usable on {_where(prediction, device)}"


def fixes_heading(prediction: Prediction) -> str:
    if not prediction.fits:
        return "What would fit"
    streams = prediction.placement and offloaded(prediction)
    return "To avoid offloading" if streams else "To be safe" if prediction.tight else "To need less"


def fix_caveats(fix: Fix) -> str:
    cost = "alters method" if fix.changes_method else "alters result" if fix.changes_result else ""
    return ", ".join(filter(None, (cost, "tight" if fix.tight else "")))


def allocator_words(fixes: Sequence[Fix]) -> str:
    """Say how to switch on what `--allocator expandable` describes, if a fix has it."""
    is_offered = any("--allocator" in fix.flags.split() for fix in fixes)
    return f"--allocator expandable: run with {EXPANDABLE_SETTING}" if is_offered else ""


def part_name(part: str) -> str:
    return "KV cache" if part == "cache" else part


def allowance_words(device: DeviceMemory) -> str:
    return ", ".join(f"{cause} {format_bytes(size)}" for cause, size in device.allowance.items() if size)


def tight_words(prediction: Prediction) -> str:
    if not prediction.tight:
        return ""
    device = deciding_device(prediction)
    spare, margin = format_bytes(device.spare_bytes), format_bytes(device.margin_bytes)
    return f"{spare} is spare, and fragmentation can take {margin} more than it is allowed"


def size_pair(needed: int, usable: int) -> tuple[str, str]:
    """Format the needed and usable sizes, with as many digits as it takes to show that the first is over."""
    (unit, size), (other, _) = byte_unit(needed), byte_unit(usable)
    if unit != other:
        return format_bytes(needed), format_bytes(usable)
    if size > 1:
        for digits in (1, 2, 3):
            first, second = (f"{count / size:,.{digits}f}" for count in (needed, usable))
            if first != second or needed <= usable:
                return f"{first} {unit}", second
    return f"{needed:,} B", f"{usable:,}"


def _where(prediction: Prediction, device: DeviceMemory) -> str:
    cluster, split = prediction.cluster, prediction.layout or prediction.placement
    count = prediction.layout.ranks if prediction.layout else split.tp if split else 1
    kinds = cluster.computing
    if count == 1 or device.place != "device":
        return device.name
    if len({(kind.name, kind.capacity_bytes) for kind in kinds}) > 1:
        return f"the smallest of {count:,} devices"
    name = "CPU processes" if cluster.compute_kind == "cpu" else f"× {cluster.main.name}"
    return f"{'each' if len(prediction.computing) == 1 else 'the fullest'} of {count:,} {name}"


def model_words(prediction: BasePrediction) -> str:
    name, total, active = prediction.model.name, prediction.parameters, prediction.active_parameters
    name = name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]
    return f"{name} ({format_count(total)} parameters{f', {format_count(active)} active' if active < total else ''})"


def stack_words(prediction: BasePrediction) -> str:
    """Name the stack, and say whose code that is."""
    return f"{STACKS[prediction.stack].release} ({STACKS[prediction.stack].summary})"


def task_words(prediction: Prediction) -> str:
    """Describe the workload, as in `full training at 4,096 tokens, bf16-true`."""
    workload = prediction.workload
    weights = f"{workload.precision}{f', {workload.quantize}' if workload.quantize else ''}"
    if workload.task == "train":
        kind = f"LoRA (rank {workload.lora.rank})" if workload.lora else "full training"
        return f"{kind} at {workload.seq:,} tokens, {weights}"
    if workload.task == "forward":
        return f"a forward pass over {workload.seq:,} tokens, {weights}"
    return f"{workload.seq:,} tokens in, {workload.new_tokens:,} out, {weights}"


def describe_setup(prediction: Prediction) -> str:
    """Describe the layout or placement, as in `dp 2, ZeRO-3, batch 2, grad-accum 4, global batch 16`."""
    if layout := prediction.layout:
        return layout_words(layout, with_accumulation=True)
    placement = prediction.placement
    assert placement
    words = (
        f"tp {placement.tp}" if placement.tp > 1 else "",
        f"spread over {len(prediction.devices)} devices" if len(prediction.devices) > 1 else "",
        f"batch {placement.batch:,}",
        f"prompt read in chunks of {placement.prefill_chunk:,}" if placement.prefill_chunk else "",
    )
    return ", ".join(filter(None, words))


def speed_words(prediction: Prediction) -> str:
    timing, rate = prediction.timing, prediction.tokens_per_second
    if timing is None or rate is None:
        known = "a traced model" if prediction.method == "trace" else "a card of unknown speed"
        return f"unknown for {known}"
    if timing.first_token_seconds is not None and prediction.workload.task == "generate":
        decode = timing.decode_tokens_per_second
        words = f"first token in {format_seconds(timing.first_token_seconds)}"
        words += f", then {format_figure(decode)} tokens/s" if decode else ""
        return f"{words}; {format_seconds(timing.total_seconds)} in all"
    mfu = f", {prediction.mfu:.0%} MFU" if prediction.mfu else ""
    unit = "step" if prediction.workload.task == "train" else "pass"
    return f"{format_seconds(timing.total_seconds)} a {unit}, {format_figure(rate)} tokens/s{mfu}"


def bottleneck_words(prediction: Prediction) -> str:
    if (timing := prediction.timing) is None or not timing.total_seconds:
        return ""
    shares = sorted(((seconds / timing.total_seconds, part) for part, seconds in timing.parts.items()), reverse=True)
    first, *rest = (f"{part} {share:.0%}" for share, part in shares if share >= LEAST_SHARE)
    return f"bottleneck: {first}{', then ' if rest else ''}{', '.join(rest)}"


def flops_words(prediction: Prediction) -> str:
    flops = prediction.flops_per_token
    unit, size = next((pair for pair in (("T", 1e12), ("G", 1e9)) if flops >= pair[1]), ("M", 1e6))
    return f"{format_figure(flops / size)} {unit}FLOP a token"


def bill_words(bill: Bill, prediction: Prediction) -> str:
    hours = f"{format_figure(bill.gpu_hours)} {prediction.cluster.compute_kind.upper()}-hours"
    cost = "" if bill.cost is None else f", costing {bill.cost:,.{2 if bill.cost < 1000 else 0}f}"
    return f"{format_count(bill.tokens)} tokens take {format_seconds(bill.days * 86400)} and {hours}{cost}"


def limit_words(prediction: Prediction) -> str:
    """Name the largest batch and the longest sequence that fit."""
    batch, seq = prediction.max_batch, prediction.max_seq
    if not (batch or seq):
        return ""
    noun = "a prompt" if prediction.workload.task == "generate" else "seq"
    whole = " (the model's limit)" if seq == prediction.model_max_seq else ""
    limits = (f"batch up to {batch:,}" if batch else "", f"{noun} up to {seq:,}{whole}" if seq else "")
    chunked = prediction.max_seq_chunked
    return ", or ".join(filter(None, limits)) + (
        f" ({chunked:,} with --prefill-chunk {PREFILL_CHUNK})" if chunked else ""
    )
