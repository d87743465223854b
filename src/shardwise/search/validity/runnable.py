"""Says which of the set-ups that can be described shardwise's own trainer runs."""

from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from math import gcd

from shardwise.cost.profile import flash_obstacle
from shardwise.search.validity.problem import Problem, divisors, either, uneven
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.lora_targets import matches, tables
from shardwise.spec.model import Model
from shardwise.spec.optimizers import OPTIMIZERS
from shardwise.spec.recurrent import GatedDeltaNet, Recurrent
from shardwise.spec.shape import Experts, Shape
from shardwise.spec.sharding import sharding_of
from shardwise.spec.workload import Workload

_MODULES = {"flash-linear-attention": "fla"}
_GROUPED_ROW_BYTES = 16  # `torch.nn.functional.grouped_mm` takes only rows of a multiple of this


def unsupported_workload(model: Model, workload: Workload, cluster: Cluster, *, tp: int = 1) -> Iterator[Problem]:
    """Yield what no search can mend. A plan for such a workload is for another trainer or engine."""
    if not workload.facts.runs_here:
        yield Problem(
            message=f"the {workload.stack} stack describes another trainer: {workload.facts.summary}",
            hint="leave out --stack and --kernels to run with shardwise",
        )
    if workload.task != "train" and tp > 1:
        yield Problem(
            message=f"--task {workload.task} does not run under --tp; `estimate` only describes it",
            hint="leave out --tp, and the blocks are spread over the devices",
        )
    if workload.attention == "flash" and cluster.compute_kind != "gpu":
        yield Problem(message="--attention flash runs only on GPUs", hint="use --attention sdpa")
    if workload.attention == "flash" and (obstacle := flash_obstacle(model.shape, workload, cluster.target)):
        yield Problem(message=f"--attention flash cannot run, as {obstacle}", hint="use --attention sdpa")
    if workload.recurrence == "fused" and cluster.compute_kind != "gpu":
        yield Problem(message="--recurrence fused runs only on GPUs", hint="use --recurrence torch")
    if workload.task == "train" and model.shape and model.shape.quantization:
        yield Problem(
            message=f"shardwise does not train weights that are stored as {model.shape.quantization.method}",
            hint="use the model's 16-bit weights, with --lora 16 --quantize nf4 if memory is short",
        )


def length_problems(model: Model, workload: Workload, *, exact: bool = False) -> Iterator[Problem]:
    """Refuse a length past a table of positions. A generation may end early, unless its length is `exact`."""
    if not (model.shape and model.shape.hard_limit and (limit := model.shape.max_seq)):
        return
    fed_back = max(workload.new_tokens - 1, 0) if exact else 0
    if workload.seq + fed_back > limit:
        fewer = f"--seq {limit - fed_back}" if fed_back < limit else f"--seq 1 --new-tokens {limit}"
        yield Problem(
            message=f"{workload.seq + fed_back:,} tokens are past the position table, which has {limit:,} rows",
            hint=f"use at most {fewer}",
        )


def missing_packages(workload: Workload, shape: Shape | None = None) -> Iterator[Problem]:
    """Yield a problem for each package that the workload needs and lacks here. Plans for other machines skip this."""
    optimizer_package = OPTIMIZERS[workload.optimizer].package
    fused = {type(block.mixer) for block in shape.blocks} if shape and workload.recurrence == "fused" else ()
    recurrent = {kind for kind in fused if issubclass(kind, Recurrent)}
    needs = (
        (workload.quantize, f"--quantize {workload.quantize}", "bitsandbytes"),
        (optimizer_package, f"--optimizer {workload.optimizer}", optimizer_package or ""),
        (workload.attention == "flash", "--attention flash", "flash-attn"),
        (GatedDeltaNet in recurrent, "--recurrence fused", "flash-linear-attention"),
        (recurrent - {GatedDeltaNet}, "--recurrence fused", "mamba-ssm"),
        (recurrent, "--recurrence fused", "causal-conv1d"),
    )
    for needed, flag, package in needs:
        if needed and find_spec(_MODULES.get(package, package.replace("-", "_"))) is None:
            yield Problem(message=f"{flag} needs {package}, which is not installed", hint=f"pip install {package}")


def unsupported_layout(model: Model, workload: Workload, layout: Layout) -> Iterator[Problem]:
    """Yield the reasons why the trainer would refuse this layout."""
    shape = model.shape
    if layout.cp > 1 and shape and (obstacle := _attention_obstacle(model, shape)):
        yield Problem(
            message=f"--cp {layout.cp} does not run on this {model.id.model_type} model: {obstacle}",
            hint="use --cp 1, with --recompute full and --loss chunked for long sequences",
        )
    if shape and layout.tp > 1:
        yield from _tensor_problems(shape, workload, layout)
    for flag, plain in _needs_structure(layout):
        if not (shape and shape.native):
            yield Problem(message=f"{flag} is not tested on {model.id.model_type} models", hint=f"use {plain}")
    if layout.recompute == "attention" and shape and not (shape.quirks.attention_interface and shape.attentions):
        yield Problem(
            message=f"--recompute attention is not available for {model.id.model_type} models",
            hint="use --recompute full, or a number of blocks",
        )
    if layout.ep > 1 and shape and shape.quirks.dense_experts:
        yield Problem(
            message=f"--ep {layout.ep} sends each token to its own experts, and transformers runs every expert of a "
            f"{model.id.model_type} model on every token",
            hint="use --ep 1, with --shard full or --pp to divide the experts",
        )
    sharding = sharding_of(workload, layout)
    # Offloaded state is FSDP2's, whatever --shard says.
    sharded = f"--offload {','.join(layout.offload)}" if layout.offloads_state else f"--shard {layout.shard}"
    if workload.quantize and (layout.tp > 1 or (sharding.shards_weights and workload.quantize == "int8")):
        flag = f"--tp {layout.tp}" if layout.tp > 1 else sharded
        yield Problem(
            message=f"{flag} cannot divide weights that are quantized to {workload.quantize}",
            hint="use --quantize nf4 with --tp 1 and --shard full, or divide the model with --pp",
        )
    if not OPTIMIZERS[workload.optimizer].elementwise and max(layout.tp, layout.ep, sharding.optimizer) > 1:
        flag = f"--tp {layout.tp}" if layout.tp > 1 else f"--ep {layout.ep}" if layout.ep > 1 else sharded
        others = " --ep 1" * (layout.ep > 1) + " --offload none" * layout.offloads_state
        yield Problem(
            message=f"--optimizer {workload.optimizer} needs whole matrices, and {flag} divides them",
            hint=f"use --tp 1 --shard none{others}, or --optimizer adamw",
        )
    if (end := _adapted_end(shape, workload)) and (layout.tp > 1 or layout.pp > 1 or layout.loss == "chunked"):
        yield Problem(
            message=f"an adapter on {end} needs --tp 1, --pp 1 and --loss plain",
            hint=f"leave {end} out of --lora-targets",
        )


def _attention_obstacle(model: Model, shape: Shape) -> str | None:
    """Return why positions cannot be swapped for heads around a model's attention, if they cannot."""
    config = model.config.get("text_config") or model.config
    if not shape.quirks.attention_interface or config.get("reorder_and_upcast_attn"):
        return "its layers do not call transformers' attention function"
    if shape.model_type.startswith("llama4"):
        return "its layers count positions themselves, for their chunks and temperature"
    if config.get("use_bidirectional_attention") in (True, "all") or not config.get("is_causal", True):
        return "its attention is not causal"
    return None


def _needs_structure(layout: Layout) -> Iterator[tuple[str, str]]:
    """Yield the layout's flags that reach inside the model, each with the value that does not."""
    if layout.pp > 1:
        yield f"--pp {layout.pp}", "--pp 1, with --shard full to divide the model"
    if layout.cp > 1:
        yield f"--cp {layout.cp}", "--cp 1"
    if layout.ep > 1:
        yield f"--ep {layout.ep}", "--ep 1, with --shard full to divide the model"
    if "activations" in layout.offload:
        yield "--offload activations", "--offload none"
    if layout.loss == "chunked":
        yield "--loss chunked", "--loss plain"
    if layout.recompute == "attention":
        yield "--recompute attention", "--recompute full"


def _tensor_problems(shape: Shape, workload: Workload, layout: Layout) -> Iterator[Problem]:
    tp = layout.tp
    if not shape.tensor_parallel:
        yield Problem(
            message=f"--tp {tp} is not tested on {shape.model_type} models, so shardwise will not run it",
            hint="use --pp or --shard full; `estimate` describes it, and `plan --stack megatron` plans another trainer",
        )
    for what, size in divided_sizes(shape):
        if size % tp:
            yield Problem(
                message=uneven(what, size, tp),
                hint=f"use {either('--tp', even_degrees(shape), tp)}",
            )
    step = _GROUPED_ROW_BYTES // (4 if workload.precision == "fp32" else 2)
    for width in {
        block.mlp.mlp.output.inputs for block in dict.fromkeys(shape.blocks) if isinstance(block.mlp, Experts)
    }:
        if width % tp == 0 and width % step == 0 and width // tp % step and layout.ep == 1:
            yield Problem(
                message=f"--tp {tp} leaves each rank {width // tp} of an expert's {width:,} units, and torch's grouped "
                f"matmul needs a multiple of {step}",
                hint=f"use {either('--tp', [n for n in even_degrees(shape) if width // n % step == 0], tp)}",
            )
    if layout.sequence_parallel and workload.seq % tp:
        yield Problem(
            message=f"--sequence-parallel cannot divide --seq {workload.seq} evenly among {tp} ranks",
            hint=f"use --seq {-(-workload.seq // tp) * tp}, or --no-sequence-parallel",
        )


@lru_cache(maxsize=16)
def divided_sizes(shape: Shape) -> tuple[tuple[str, int], ...]:
    """Return the sizes that tensor parallelism divides, each with its name."""
    sizes: dict[tuple[str, int], None] = {}
    for block in dict.fromkeys(shape.blocks):
        mlps = (block.mlp.mlp, block.mlp.shared) if isinstance(block.mlp, Experts) else (block.mlp,)
        sizes |= dict.fromkeys(block.mixer.tp_sizes())
        sizes |= {("feed-forward units", mlp.output.inputs): None for mlp in mlps if mlp}
    return tuple(sizes)


def even_degrees(shape: Shape) -> list[int]:
    """Return the tensor-parallel degrees that shard the model with no head replicated."""
    return divisors(gcd(*(size for _, size in divided_sizes(shape))))


def _adapted_end(shape: Shape | None, workload: Workload) -> str | None:
    """Return the LoRA target that names an embedding or the head, if one does."""
    if not (shape and workload.lora):
        return None
    return next((name for name in workload.lora.targets for end in tables(shape) if matches(end, [name])), None)
