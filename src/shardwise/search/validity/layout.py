"""These rules say what can be described. The search, `estimate` and the runs all check them."""

from collections.abc import Iterator
from math import gcd

from shardwise.search.validity.adapters import target_problems
from shardwise.search.validity.axes import context_problems, expert_problems
from shardwise.search.validity.problem import Problem, divisors, either, one_of, raise_first, uneven
from shardwise.search.validity.runnable import unsupported_layout, unsupported_workload
from shardwise.search.validity.stacks import stack_problems
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.workload import Workload


def layout_problems(
    model: Model, workload: Workload, layout: Layout, cluster: Cluster, *, to_run: bool
) -> list[Problem]:
    """List the reasons why this training layout cannot be described or, with `to_run`, run by shardwise."""
    problems = [
        *workload_problems(workload),
        *target_problems(model, workload),
        *tensor_problems(model, layout.tp),
        *_stage_problems(model, layout),
        *_device_problems(model, layout, cluster),
        *context_problems(model, workload, layout),
        *expert_problems(model, layout),
        *stack_problems(workload, layout, cluster),
    ]
    if to_run:
        problems += [*unsupported_workload(model, workload, cluster), *unsupported_layout(model, workload, layout)]
    if to_run and layout.loss == "tiled":
        problems.append(Problem(message="--loss tiled describes TRL's head, and is not run", hint="use --loss chunked"))
    return problems


def require_valid(model: Model, workload: Workload, layout: Layout, cluster: Cluster, *, to_run: bool) -> None:
    raise_first(layout_problems(model, workload, layout, cluster, to_run=to_run))


def placement_problems(model: Model, workload: Workload, tp: int, cluster: Cluster) -> Iterator[Problem]:
    """Yield the reasons why a generation or a forward pass cannot be described."""
    yield from (*workload_problems(workload), *target_problems(model, workload), *tensor_problems(model, tp))
    if tp > (devices := cluster.count(cluster.compute_kind)):
        message = f"--tp {tp} takes {tp} devices, and the list has {devices}"
        yield Problem(message=message, hint=f"use --on {tp}x{cluster.main.id}")


def workload_problems(workload: Workload) -> Iterator[Problem]:
    if workload.quantize and workload.task == "train" and not workload.lora:
        yield Problem(
            message=f"weights that are quantized to {workload.quantize} cannot be trained themselves",
            hint="train adapters on them with --lora 16, or leave out --quantize",
        )


def tensor_problems(model: Model, tp: int) -> Iterator[Problem]:
    """Refuse a tp degree that does not divide the heads. With more ranks than KV heads, those are replicated."""
    if tp == 1:
        return
    if model.shape is None:
        yield Problem(
            message=f"--tp {tp} needs the layers of {model.id.model_type} models, which shardwise has to trace",
            hint="use --tp 1",
        )
        return
    mixers = [block.mixer for block in dict.fromkeys(model.shape.blocks)]
    if conflict := next(filter(None, (mixer.tp_conflict(tp) for mixer in mixers)), None):
        what, size = conflict
        degrees = divisors(gcd(*(size for mixer in mixers for _, size in mixer.tp_sizes())))
        yield Problem(
            message=uneven(what, size, tp),
            hint=f"use {either('--tp', degrees, tp)}",
        )


def _stage_problems(model: Model, layout: Layout) -> Iterator[Problem]:
    blocks, stages = model.id.blocks, layout.stage_count
    if layout.pp > 1 and model.shape is None:
        yield Problem(
            message=f"--pp {layout.pp} needs the layers of {model.id.model_type} models, which shardwise has to trace",
            hint="use --pp 1, with --shard full to divide the model",
        )
    elif layout.pp > 1 and model.shape and not model.shape.blocks_are_chained:
        yield Problem(
            message=f"--pp {layout.pp} needs blocks that read nothing but the block before them, "
            f"and those of this {model.id.model_type} model share inputs or are skipped",
            hint="use --pp 1, with --shard full to divide the model",
        )
    elif stages > max(blocks, 1) and not layout.stages:
        virtual = f" × {layout.virtual_stages} virtual stages" if layout.virtual_stages > 1 else ""
        most = f"--virtual-stages {blocks // layout.pp}" if layout.pp <= blocks else f"--pp {blocks}"
        yield Problem(message=f"{blocks} blocks cannot fill --pp {layout.pp}{virtual}", hint=f"use at most {most}")
    if (layout.virtual_stages > 1) != (layout.schedule == "interleaved" and layout.pp > 1):
        yield Problem(
            message=f"--virtual-stages {layout.virtual_stages} does not go with --schedule {layout.schedule} "
            f"and --pp {layout.pp}",
            hint="interleaving takes --schedule interleaved, with --pp and --virtual-stages of 2 or more",
        )
    sizes = layout.stages
    if sizes and (len(sizes) != stages or sum(sizes) != blocks or min(sizes) < 0 or 0 in sizes[1:-1]):
        yield Problem(
            message=f"stages of {list(sizes)} blocks are not a cut of {blocks} blocks into {stages} stages",
            hint="make the plan again, or remove its `stages` for an even cut",
        )
    if layout.sequence_parallel and layout.tp == 1:
        yield Problem(message="--sequence-parallel needs tensor parallelism", hint="add --tp 2, or leave it out")
    if "activations" in layout.offload and layout.recompute in ("none", "attention", "selective"):
        yield Problem(
            message=f"--offload activations moves the inputs of checkpointed blocks, "
            f"and --recompute {layout.recompute} has none",
            hint="use --recompute full, or a number of blocks",
        )
    if isinstance(layout.recompute, int) and layout.recompute > blocks > 0:
        yield Problem(
            message=f"--recompute {layout.recompute} is more than the model's {blocks} blocks",
            hint="use --recompute full",
        )


def _device_problems(model: Model, layout: Layout, cluster: Cluster) -> Iterator[Problem]:
    count = cluster.count(cluster.compute_kind)
    if layout.ranks == count:
        if layout.dp % layout.dp_replicate:
            yield Problem(
                message=f"{layout.dp:,} data-parallel rank{'s' if layout.dp > 1 else ''} cannot form "
                f"{layout.dp_replicate:,} equal groups",
                hint=f"use {either('--dp-replicate', divisors(layout.dp), layout.dp_replicate)}",
            )
        return
    split = layout.ranks_per_replica
    listed = f"{count:,} device{'s are' if count > 1 else ' is'} listed"
    ways = [f"--on {layout.ranks}x{cluster.main.id}"]
    if count % split == 0:
        ways.append(f"--dp {count // split}")
    elif count > 1:
        tp = max(n for n in divisors(count) if n <= layout.tp and not any(tensor_problems(model, n)))
        pp = max(n for n in divisors(count // tp) if n <= layout.pp)
        ways.append(f"--dp {count // (tp * pp)} --tp {tp} --pp {pp}{' --cp 1' * (layout.cp > 1)}")
    cp = f" × cp {layout.cp}" if layout.cp > 1 else ""
    yield Problem(
        message=f"dp {layout.dp}{cp} × tp {layout.tp} × pp {layout.pp} takes {layout.ranks:,} "
        f"device{'s' if layout.ranks > 1 else ''}, and {listed}",
        hint=f"use {one_of(ways)}",
    )
