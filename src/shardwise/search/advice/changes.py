"""Lists the changes to a request that can save memory."""

from collections.abc import Iterator
from math import gcd
from typing import Any, NamedTuple

from shardwise.hardware.cluster import describe
from shardwise.hardware.reserve import has_expandable_segments
from shardwise.search.layouts.candidates import LEAST_CONTEXT_TOKENS
from shardwise.search.request import Request
from shardwise.search.validity.axes import expert_count
from shardwise.search.validity.problem import divisors
from shardwise.spec.allowance import EXPANDABLE_SETTING
from shardwise.spec.architecture import CAPABILITY
from shardwise.spec.hardware import GPUS_PER_NODE
from shardwise.spec.lora_targets import narrowed
from shardwise.spec.plan_options import OPTIONS
from shardwise.spec.prediction import Part, Prediction
from shardwise.spec.shape import Shape
from shardwise.spec.sharding import sharding_of
from shardwise.spec.stack import DEEPSPEED_LIGER, SHARDWISE
from shardwise.spec.workload import Lora
from shardwise.spec.zero import AUTO

LORA_RANK = 16  # a common choice; the rank hardly moves the peak
PREFILL_CHUNK = 512
SHORTEST_SEQ = 16
SMALL_ZERO_SIZE = 100_000_000  # elements: a tenth of DeepSpeed's defaults, and still a large message
MOST_HALVINGS = 6  # a context that is shorter still is another job
_LEAST_OFFLOADED = 0.05  # of the device, for one sequence in 16 bits
_TRANSFORMERS_TRAPS = {"math-attention", "expert-copies"}  # the codes of their notes


class Change(NamedTuple):
    summary: str
    values: dict[str, Any]  # settings, and `on`
    changes_result: bool = False
    part: Part | None = None  # the part of the peak that it acts on
    shrinks_weights: bool = False  # so it is worth trying on more devices too
    changes_method: bool = False
    adds_cards: bool = False
    speeds_up: bool = False  # so it is worth adding to any fix

    @property
    def is_searched(self) -> bool:
        """Say whether `plan` chooses this setting for itself, where it is not given."""
        return any(name in OPTIONS and OPTIONS[name].searched for name in self.values)


def free_changes(request: Request, current: Prediction) -> Iterator[Change]:
    """Yield the changes that leave what is learnt or generated alone, from the least costly in speed to the most."""
    workload, layout, placement = current.workload, current.layout, current.placement
    codes = {note.code for note in current.notes}
    if _could_expand(request):
        yield Change(f"set {EXPANDABLE_SETTING}", {"allocator": "expandable"})
    if "torch-recurrence" in codes and current.cluster.target in CAPABILITY:
        yield Change(
            "run recurrent layers in fused kernels", {"recurrence": "fused"}, part="activations", speeds_up=True
        )
    if codes & _TRANSFORMERS_TRAPS and not (workload.facts.engine_limits or workload.zero):
        yield Change("run it with shardwise, which picks leaner kernels", {"stack": SHARDWISE.name})
    if workload.attention == "eager" and request.shape.quirks.has_sdpa:
        yield Change("use SDPA attention", {"attention": "sdpa"}, part="activations")
    if placement and workload.task == "generate" and (placement.prefill_chunk or workload.seq) > PREFILL_CHUNK:
        yield Change("read the prompt in chunks", {"prefill_chunk": PREFILL_CHUNK}, part="activations")
    if layout is None:
        return
    if "loading" in current.tightest.phases:
        yield Change("load the embedding in 16 bits", {"upcast": "never"})
    if workload.optimizer_impl == "foreach":
        yield Change("fuse the optimizer", {"optimizer_impl": "fused"}, part="temporaries")
    if layout.defer_reduce:
        yield Change("reduce gradients in every micro-batch", {"defer_reduce": False}, part="gradients")
    if layout.pp > 1 and layout.schedule == "gpipe":
        yield Change("use the 1F1B schedule", {"schedule": "1f1b"}, part="activations")
    if layout.tp > 1 and not layout.sequence_parallel:
        yield Change("divide the sequence too", {"sequence_parallel": True}, part="activations")
    if layout.loss == "plain" and workload.facts.has_chunked_loss:
        yield Change("use the chunked loss", {"loss": "chunked"}, part="logits")
    elif layout.loss == "plain" and workload.zero:
        yield Change("use Liger's kernels", {"stack": DEEPSPEED_LIGER.name, "loss": "chunked"}, part="logits")
    yield from smaller_batches(request, current)[-1:]
    yield from _smaller_zero_buffers(request, current)
    if layout.dp_replicate > 1:
        yield Change("shard over all replicas", {"dp_replicate": 1}, part="optimizer")
    if layout.shard_ranks > 1 and layout.shard != "full" and (layout.pp == 1 or workload.facts.shards_in_pipelines):
        yield Change("shard weights, gradients and optimizer", {"shard": "full"}, part="optimizer")
    if layout.recompute != "full":
        yield Change("recompute every block", {"recompute": "full"}, part="activations")


def _smaller_zero_buffers(request: Request, current: Prediction) -> Iterator[Change]:
    zero, layout = current.workload.zero, current.layout
    if not (zero and layout) or (stage := sharding_of(current.workload, layout).stage) == "none":
        return
    if zero.reduce_bucket_size > max(SMALL_ZERO_SIZE, request.shape.hidden**2):
        yield Change("shrink DeepSpeed's reduce bucket", {"zero_bucket": AUTO}, part="temporaries")
    if stage == "full" and max(zero.stage3_max_live_parameters, zero.stage3_max_reuse_distance) > SMALL_ZERO_SIZE:
        values = dict.fromkeys(("zero_max_live", "zero_reuse_distance"), SMALL_ZERO_SIZE)
        yield Change("gather fewer weights ahead", values, part="temporaries")
    if stage == "full" and current.tightest.peak_phase == "optimizer" and zero.sub_group_size > SMALL_ZERO_SIZE:
        yield Change("update in smaller groups", {"zero_sub_group": SMALL_ZERO_SIZE}, part="temporaries")


def _state_offloads(current: Prediction) -> list[Change]:
    """List DeepSpeed's offloads that are not on yet, mildest first."""
    layout = current.layout
    if not (layout and current.workload.zero) or current.cluster.compute_kind != "gpu":
        return []
    steps = (
        ("offload the optimizer to RAM", ("optimizer",), "full" if layout.shard == "full" else "gradients"),
        ("offload optimizer and weights to RAM", ("optimizer", "weights"), "full"),
    )
    changes = []
    for summary, parts, shard in steps:
        if parts[-1] not in layout.offload:
            values: dict[str, Any] = {"offload": tuple(dict.fromkeys((*layout.offload, *parts)))}
            changes.append(Change(summary, values if shard == layout.shard else values | {"shard": shard}))
    return changes


def activation_offload(request: Request, current: Prediction) -> Change | None:
    """Return the change that moves checkpointed inputs to RAM, if they are enough to matter."""
    workload, layout, device, shape = current.workload, current.layout, current.cluster.main, request.shape
    if layout is None or layout.offload or device.kind != "gpu" or device.unified_bytes or not workload.facts.runs_here:
        return None
    if 2 * workload.seq * shape.hidden * len(shape.blocks) < _LEAST_OFFLOADED * device.capacity_bytes:
        return None
    return Change("keep checkpointed inputs in RAM", {"recompute": "full", "offload": ("activations",)})


def _could_expand(request: Request) -> bool:
    """Say whether expandable segments are off only for want of asking. A stack that asks for them has its reasons."""
    device = request.cluster.main
    is_off = device.allowance is not None and device.allowance.allocator == "default"
    is_left_off = request.hardware.allocator is not None or not request.workload.facts.expandable_segments
    return is_off and is_left_off and has_expandable_segments(device)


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


def other_splits(request: Request, current: Prediction) -> Iterator[Change]:
    """Yield the splits of the same cards that give each replica more of them, and keep the global batch."""
    layout, settings, cluster = current.layout, request.settings, request.cluster
    if layout is None:
        return
    degrees = divisors(gcd(expert_count(request.shape), layout.shard_ranks * layout.tp))
    for ep in degrees:
        if ep > layout.ep and ep >= min(degrees[-1], GPUS_PER_NODE):
            yield Change(f"split the experts over {ep} devices", {"ep": ep})
    if layout.dp == 1:
        return

    def change(summary: str, factor: int, **values: Any) -> Change:
        dp = layout.dp // factor
        values |= {"dp": dp} if settings.dp else {}
        values |= {"dp_replicate": 1} if layout.dp_replicate > 1 else {}
        values |= {"batch": 1} if layout.batch > 1 else {}
        if settings.grad_accum or not settings.global_batch:
            values["grad_accum"] = layout.global_batch // dp
        return Change(summary, values)

    for factor in divisors(layout.dp)[1:]:
        if (tp := layout.tp * factor) <= cluster.gpus_per_node:
            yield change(f"split each layer over {tp} devices", factor, tp=tp, sequence_parallel=True)
    for factor in divisors(layout.dp)[1:]:
        if (cp := layout.cp * factor) * LEAST_CONTEXT_TOKENS[-1] <= current.workload.seq:
            yield change(f"split each sequence over {cp} devices", factor, cp=cp)
    if (pp := layout.micro_batches_at_once) <= request.model.id.blocks:
        yield change(f"use a pipeline of {pp} stages", layout.dp, pp=pp)


def other_offloads(request: Request, current: Prediction) -> Iterator[Change]:
    """Yield the ways to use the listed RAM: for the state, or, where RAM is what runs out, not at all."""
    layout, cluster = current.layout, request.cluster
    if layout is None or not (request.offload and cluster.compute_kind == "gpu" and cluster.count("cpu")):
        return
    if any(device.place == "host" and not device.fits for device in current.devices):
        kept = {"recompute": layout.recompute} if "activations" in layout.offload else {}
        yield Change("offload nothing", {"offload": (), **kept})
        return
    for name, words in (("optimizer", "the optimizer's state"), ("weights", "the weights and the optimizer's state")):
        if name not in layout.offload:
            yield Change(f"keep {words} in RAM", {"offload": (*layout.offload, name)})


def major_changes(request: Request, current: Prediction) -> Iterator[list[Change]]:
    """Yield the changes that are not in `free_changes`, but for more GPUs. Each is a ladder, mildest step first."""
    workload, cluster = current.workload, current.cluster
    plain_weights = not (workload.quantize or request.shape.quantization)
    if workload.compute_dtype == "bfloat16" and not cluster.main.has_bf16:
        yield [Change("work in fp16, which this GPU has", {"precision": workload.precision.replace("bf", "fp")}, True)]
    if workload.precision == "fp32" and cluster.main.has_bf16:
        yield [Change("work in 16 bits", {"precision": "bf16-master" if workload.zero else "bf16-true"}, True)]
    if current.layout is None:
        if plain_weights:
            yield [Change("quantize to 8 bits", {"quantize": "int8"}, True)]
        if plain_weights or workload.quantize == "int8":
            yield [Change("quantize to 4 bits", {"quantize": "nf4"}, True, shrinks_weights=True)]
        yield from _generation_ladders(request, current)
    else:
        yield from _training_ladders(request, current, plain_weights)
    lengths = [1 << (workload.seq - 1).bit_length() - halving for halving in range(1, _halvings(workload.seq) + 1)]
    yield [Change(f"shorten the context to {seq:,}", {"seq": seq}, True, changes_method=True) for seq in lengths]


def _halvings(seq: int) -> int:
    return min(MOST_HALVINGS, (seq - 1).bit_length() - (SHORTEST_SEQ - 1).bit_length())


def _training_ladders(request: Request, current: Prediction, plain_weights: bool) -> Iterator[list[Change]]:
    workload = current.workload
    adapters: dict[str, Any] = {} if workload.lora else {"lora": LORA_RANK}
    if request.offload and (offloads := _state_offloads(current)):
        yield offloads
    if workload.precision != "fp32" and workload.weight_dtype == "float32":  # frozen weights need no fp32 copy
        short = {"precision": workload.precision.replace("mixed", "true")}
        if workload.lora:
            yield [Change("keep the frozen weights in 16 bits", short, True)]
        elif request.settings.precision:
            adapters |= short
    if workload.lora and (targets := _targets_but_experts(request.shape, workload.lora)):
        yield [Change("put no adapters on the routed experts", {"lora_targets": targets}, True, shrinks_weights=True)]
    if not workload.lora:
        if targets := _targets_but_experts(request.shape, Lora(rank=LORA_RANK)):
            adapters["lora_targets"] = targets
        yield from ([change] for change in _leaner_full_training(current))
        yield [Change("train LoRA adapters", adapters, True, shrinks_weights=True, changes_method=True)]
    if plain_weights or workload.quantize == "int8":
        summary = "quantize to 4 bits" if workload.lora else "train LoRA adapters on 4-bit weights"
        values = adapters | {"quantize": "nf4"}
        yield [Change(summary, values, True, shrinks_weights=True, changes_method=not workload.lora)]


def _targets_but_experts(shape: Shape, lora: Lora) -> tuple[str, ...]:
    """Return the mixers' layers, if adapters are on routed experts: peft copies all of those in every pass."""
    blocks = dict.fromkeys(narrowed(shape, lora.targets).blocks)
    if not any(layer.adaptable and layer.copies > 1 for block in blocks for layer in block.linears()):
        return ()
    mixers = (block.mixer for block in blocks if block.mixer)
    return tuple(dict.fromkeys(layer.name for mixer in mixers for layer in mixer.linears() if layer.adaptable))


def _leaner_full_training(current: Prediction) -> Iterator[Change]:
    """Yield the ways to hold less state while every weight is still trained: each alone, and then both."""
    workload, changes = current.workload, []
    if workload.optimizer in ("adamw", "adam") and current.cluster.compute_kind == "gpu":
        changes.append(Change("keep the optimizer's state in 8 bits", {"optimizer": "adamw-8bit"}, True))
    # fp16 has too little range to hold Adam's state.
    if workload.precision in ("bf16-mixed", "bf16-master") and not workload.zero:
        changes.append(Change("keep weights, gradients and state in 16 bits", {"precision": "bf16-true"}, True))
    yield from changes
    if len(changes) == 2:
        yield Change("train in 16 bits, with an 8-bit optimizer", changes[1].values | changes[0].values, True)


def _generation_ladders(request: Request, current: Prediction) -> Iterator[list[Change]]:
    cluster = current.cluster
    batch = current.placement.batch if current.placement else 1
    sizes = [batch >> halving for halving in range(1, batch.bit_length())]
    yield [Change(f"take {size} at a time", {"batch": size}) for size in sizes]
    if request.offload and (request.settings.tp or 1) == 1:
        absent = [kind for kind in ("cpu", "disk") if not cluster.count(kind)]
        if cluster.main.unified_bytes:  # its RAM is the GPU's already
            absent = [kind for kind in absent if kind != "cpu"]
        tiers = [absent[: count + 1] for count in range(len(absent))]
        listed = request.hardware.on or describe(cluster)
        yield [
            Change(f"offload to {'RAM' if more[-1] == 'cpu' else 'disk'}", {"on": ",".join([listed, *more])})
            for more in tiers
        ]
