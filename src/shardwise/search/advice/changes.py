"""Lists the changes to a request that can save memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwise.hardware.cluster import describe
from shardwise.search.request import Request
from shardwise.search.validity.problem import divisors
from shardwise.spec.layout import Layout
from shardwise.spec.prediction import Part, Prediction
from shardwise.spec.units import GiB, KiB, MiB, format_bytes

LORA_RANK = 16  # a common choice; the rank hardly moves the peak
PREFILL_CHUNK = 512
SHORTEST_SEQ = 16
MOST_HALVINGS = 6  # a context that is shorter still is another job
MOST_DOUBLINGS = 10
MOST_CARDS = 16_384  # the cluster that trained Llama 3.1 405B
ROUNDED_UNITS = 20  # a size is rounded up to a unit that it holds this many times


class Change(NamedTuple):
    summary: str
    values: dict[str, Any]  # settings, and `on`
    changes_result: bool = False
    part: Part | None = None  # the part of the peak that it acts on
    shrinks_weights: bool = False  # so it is worth trying on more devices too


def free_changes(request: Request, current: Prediction) -> Iterator[Change]:
    """Yield the changes that leave what is learnt or generated alone, from the least costly in speed to the most."""
    workload, layout, placement = current.workload, current.layout, current.placement
    if workload.attention == "eager" and request.shape.quirks.has_sdpa:
        yield Change("use SDPA attention", {"attention": "sdpa"}, part="activations")
    if placement and workload.task == "generate" and (placement.prefill_chunk or workload.seq) > PREFILL_CHUNK:
        yield Change("read the prompt in chunks", {"prefill_chunk": PREFILL_CHUNK}, part="activations")
    if layout is None:
        return
    if workload.optimizer_impl == "foreach":
        yield Change("fuse the optimizer", {"optimizer_impl": "fused"}, part="temporaries")
    if layout.pp > 1 and layout.schedule == "gpipe":
        yield Change("use the 1F1B schedule", {"schedule": "1f1b"}, part="activations")
    if layout.tp > 1 and not layout.sequence_parallel:
        yield Change("divide the sequence too", {"sequence_parallel": True}, part="activations")
    if layout.loss == "plain":
        yield Change("use the chunked loss", {"loss": "chunked"}, part="logits")
    yield from smaller_batches(request, current)[-1:]
    if layout.dp_replicate > 1:
        yield Change("shard over all replicas", {"dp_replicate": 1}, part="optimizer")
    if layout.dp_shard > 1 and layout.shard != "full":
        yield Change("shard weights, gradients and optimizer", {"shard": "full"}, part="optimizer")
    if layout.recompute != "full":
        yield Change("recompute every block", {"recompute": "full"}, part="activations")


def smaller_batches(request: Request, current: Prediction) -> list[Change]:
    """List the smaller micro-batches, largest first, with the gradient accumulation that keeps the global batch."""
    layout, settings = current.layout, request.settings
    if layout is None:
        return []

    def change(batch: int) -> Change:
        values = {"batch": batch}
        if settings.grad_accum or not settings.global_batch:
            values["grad_accum"] = layout.batch * layout.grad_accum // batch
        return Change(f"accumulate micro-batches of {batch}", values)

    return [change(batch) for batch in reversed(divisors(layout.batch)[:-1])]


def major_changes(request: Request, current: Prediction) -> Iterator[list[Change]]:
    """Yield the changes that are not in `free_changes`, but for more GPUs. Each is a ladder, mildest step first."""
    workload, cluster = current.workload, current.cluster
    plain_weights = not (workload.quantize or request.shape.quantization)
    if workload.precision == "fp32" and cluster.main.has_bf16:
        yield [Change("work in 16 bits", {"precision": "bf16-true"}, True)]
    if current.layout is None:
        if plain_weights:
            yield [Change("quantize to 8 bits", {"quantize": "int8"}, True)]
        if plain_weights or workload.quantize == "int8":
            yield [Change("quantize to 4 bits", {"quantize": "nf4"}, True, shrinks_weights=True)]
        yield from _generation_ladders(request, current)
    else:
        yield from _training_ladders(request, current, plain_weights)
    lengths = [1 << (workload.seq - 1).bit_length() - halving for halving in range(1, _halvings(workload.seq) + 1)]
    yield [Change(f"shorten the context to {seq:,}", {"seq": seq}, True) for seq in lengths]


def _halvings(seq: int) -> int:
    return min(MOST_HALVINGS, (seq - 1).bit_length() - (SHORTEST_SEQ - 1).bit_length())


def _training_ladders(request: Request, current: Prediction, plain_weights: bool) -> Iterator[list[Change]]:
    workload = current.workload
    adapters: dict[str, Any] = {} if workload.lora else {"lora": LORA_RANK}
    if workload.precision != "fp32" and workload.weight_dtype == "float32":  # frozen weights need no fp32 copy
        short = {"precision": workload.precision.replace("mixed", "true")}
        if workload.lora:
            yield [Change("keep the frozen weights in 16 bits", short, True)]
        elif request.settings.precision:
            adapters |= short
    if not workload.lora:
        if workload.optimizer in ("adamw", "adam") and current.cluster.compute_kind == "gpu":
            yield [Change("keep the optimizer's state in 8 bits", {"optimizer": "adamw-8bit"}, True)]
        yield [Change("train LoRA adapters", adapters, True, shrinks_weights=True)]
    if plain_weights or workload.quantize == "int8":
        summary = "quantize to 4 bits" if workload.lora else "train LoRA adapters on 4-bit weights"
        yield [Change(summary, adapters | {"quantize": "nf4"}, True, shrinks_weights=True)]


def _generation_ladders(request: Request, current: Prediction) -> Iterator[list[Change]]:
    cluster = current.cluster
    batch = current.placement.batch if current.placement else 1
    sizes = [batch >> halving for halving in range(1, batch.bit_length())]
    yield [Change(f"take {size} at a time", {"batch": size}) for size in sizes]
    if request.offload and (request.settings.tp or 1) == 1:
        absent = [kind for kind in ("cpu", "disk") if not cluster.count(kind)]
        tiers = [absent[: count + 1] for count in range(len(absent))]
        listed = request.hardware.on or describe(cluster)
        yield [
            Change(f"offload to {'RAM' if more[-1] == 'cpu' else 'disk'}", {"on": ",".join([listed, *more])})
            for more in tiers
        ]


def larger_cap(request: Request, capacity_bytes: int) -> Change | None:
    """Return the change to a larger SIZE in `--on`, where the user chose one for a CPU or a nameless GPU."""
    first, *rest = request.cluster.groups
    capped = ":" in (request.hardware.on or "").partition(",")[0]
    if not (capped and first.device.id in ("cpu", "gpu") and first.count == request.devices):
        return None
    unit = next((unit for unit in (GiB, MiB, KiB) if capacity_bytes >= ROUNDED_UNITS * unit), 1)
    device = first.device.replace(capacity_bytes=-(-capacity_bytes // unit) * unit)
    on = describe(request.cluster.replace(groups=(first.replace(device=device), *rest)))
    return Change(f"allow {format_bytes(device.capacity_bytes)}", {"on": on})


def larger_clusters(request: Request, current: Prediction, *, searches: bool) -> list[Change]:
    """List the changes to more of the same GPUs, the fewest first."""
    cluster = current.cluster
    gpus = [index for index, group in enumerate(cluster.groups) if group.device.kind == "gpu"]
    if not gpus:
        return []
    count = request.devices
    counts = [count << doubling for doubling in range(1, MOST_DOUBLINGS + 1) if count << doubling <= MOST_CARDS]
    if current.layout is None and (request.settings.tp or 1) == 1:
        counts = sorted({*range(count + 1, cluster.gpus_per_node + 1), *counts})
    changes = []
    for total in counts:
        groups = list(cluster.groups)
        groups[gpus[0]] = groups[gpus[0]].replace(count=groups[gpus[0]].count + total - count)
        on = describe(cluster.replace(groups=tuple(groups)))
        splits = _wider_splits(request, current.layout, total // count, searches=searches)
        changes += [Change(f"use {total:,} GPUs", {"on": on, **split}) for split in splits]
    return changes


def _wider_splits(request: Request, layout: Layout | None, factor: int, *, searches: bool) -> list[dict[str, Any]]:
    """List the sets of flags that put `factor` times as many devices to use."""
    settings = request.settings
    if layout is None:
        return [{"tp": settings.tp * factor} if (settings.tp or 1) > 1 and settings.tp else {}]
    replicas: dict[str, Any] = {"dp": layout.dp * factor} if settings.dp else {}
    if searches:
        return [replicas if settings.tp and settings.pp else {}]
    if settings.shard not in (None, "full"):
        replicas["shard"] = "full"
    stages: dict[str, Any] = {"pp": layout.pp * factor}
    if layout.dp > 1 and request.workload.quantize:
        stages["shard"] = "none"
    return [replicas, stages] if stages["pp"] <= request.model.id.blocks else [replicas]
