"""Exports a training plan as a script that launches Megatron-LM's `pretrain_gpt.py`."""

from collections.abc import Callable, Iterator
from pathlib import Path

from shardwise.console import warn
from shardwise.export.launch import LAUNCH_SCRIPT, Arguments, launch_script, quoted
from shardwise.export.megatron_model import FAMILIES, mlps_of, model_arguments, model_differences, obstacle
from shardwise.export.pretraining import checked_model, lacks, shared_problems, uneven_seq_problems
from shardwise.search.validity.problem import Problem, raise_first, uneven
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.plan import TrainingPlan
from shardwise.spec.settings import Settings
from shardwise.spec.shape import Shape
from shardwise.spec.stack import MEGATRON
from shardwise.spec.workload import Workload

TOOL = f"Megatron-LM {MEGATRON.version}"
TRIAL_STEPS = 20

_FSDP_STRATEGIES = {"gradients": "optim_grads", "full": "optim_grads_params"}
_ATTENTION = {"sdpa": "auto", "flash": "flash", "eager": "unfused"}
_FP8: Arguments = {"--fp8-format": "hybrid", "--fp8-amax-history-len": 1024, "--fp8-amax-compute-algo": "max"}
# A plan holds no data, learning rate or length of run. Without them, the script tries the plan out.
_TRIAL = [
    'if [ "$#" -eq 0 ]; then',
    f'  echo "No arguments, so this is a trial: {TRIAL_STEPS} steps on mock data." >&2',
    f"  set -- --mock-data --tokenizer-type NullTokenizer --train-iters {TRIAL_STEPS} --lr 1e-4 --log-interval 1 \\",
    f"    --eval-iters 0 --eval-interval {TRIAL_STEPS}",
    "fi",
]


def held(settings: Settings) -> Settings:
    """Read a bare `--precision bf16` as Megatron-LM's own `--bf16`."""
    is_bare = settings.precision in ("bf16", "fp16")
    return settings.replace(precision=f"{settings.precision}-master") if is_bare else settings


def problems(model: Model, workload: Workload, layout: Layout) -> Iterator[Problem]:
    if what := obstacle(model.shape):
        hint = f"use --stack transformers; this export knows the usual forms of {', '.join(FAMILIES)}"
        yield lacks(TOOL, f"arguments for this {model.id.model_type} model's {what}", hint)
        return
    assert model.shape
    yield from shared_problems(TOOL, workload, layout)
    yield from _workload_problems(workload)
    yield from _shape_problems(model.shape, workload, layout)
    yield from _sharding_problems(layout)
    yield from _pipeline_problems(layout)
    slices = layout.cp * (layout.tp if layout.sequence_parallel else 1)
    yield from uneven_seq_problems(TOOL, workload.seq, slices * (2 if layout.cp > 1 else 1), layout)


def _workload_problems(workload: Workload) -> Iterator[Problem]:
    if not workload.master_weights:
        yield lacks(TOOL, f"--precision {workload.precision}", "use --precision bf16-master, which is its --bf16")
    if workload.optimizer != "adamw":
        yield lacks(TOOL, f"--optimizer {workload.optimizer}", "use --optimizer adamw")
    if workload.optimizer_impl != "fused":
        yield lacks(TOOL, f"--optimizer-impl {workload.optimizer_impl}", "leave it out")


def _shape_problems(shape: Shape, workload: Workload, layout: Layout) -> Iterator[Problem]:
    dense, experts = mlps_of(shape)
    if shape.position_rows and workload.seq > shape.position_rows:
        yield lacks(TOOL, f"--seq beyond a table of {shape.position_rows:,} positions", "use a shorter --seq")
    if layout.cp > 1 and any(attention.window or attention.sinks for attention in shape.attentions):
        yield lacks(TOOL, "--cp for sliding windows or attention sinks", "use --cp 1")
    if layout.tp == 1:
        return
    if experts and not layout.sequence_parallel:
        yield lacks(TOOL, "--tp without sequence parallelism for experts", "add --sequence-parallel")
    if experts and experts.mlp.output.bias and layout.ep == 1:
        yield lacks(TOOL, "--tp without --ep for experts that have biases", f"add --ep {layout.tp}, or use --tp 1")
    divided = [dense, *((experts.shared, experts.mlp if layout.ep == 1 else None) if experts else ())]
    for width in (mlp.output.inputs for mlp in divided if mlp):
        if width % layout.tp:
            yield Problem(message=uneven("MLP units", width, layout.tp), hint="use a smaller --tp")


def _sharding_problems(layout: Layout) -> Iterator[Problem]:
    if _uses_fsdp(layout) and layout.pp > 1:
        yield lacks(TOOL, f"--shard {layout.shard} in a pipeline", "use --shard optimizer")
    if _uses_fsdp(layout) and layout.defer_reduce:
        yield lacks(TOOL, "--defer-reduce", "leave it out, or use --shard optimizer")
    if layout.offloads_state and layout.shard != "optimizer" and _sharing_ranks(layout) > 1:
        yield lacks(TOOL, f"--offload optimizer with --shard {layout.shard}", "use --shard optimizer")


def _pipeline_problems(layout: Layout) -> Iterator[Problem]:
    if layout.pp == 1:
        return
    if layout.schedule == "gpipe":
        yield lacks(TOOL, "--schedule gpipe", "use --schedule 1f1b")
    if layout.schedule == "interleaved" and layout.grad_accum % layout.pp:
        what = f"--schedule interleaved for {layout.grad_accum} micro-batches on --pp {layout.pp}"
        yield lacks(TOOL, what, f"make --grad-accum a multiple of {layout.pp}, or use --schedule 1f1b")
    if isinstance(layout.recompute, int):  # it counts them in each stage, and a plan from the model's first block
        yield lacks(TOOL, f"--recompute {layout.recompute} in a pipeline", "use --recompute full")


def _sharing_ranks(layout: Layout) -> int:
    return max(layout.shard_ranks, layout.expert_shard_ranks)


def _uses_fsdp(layout: Layout) -> bool:
    return layout.shard in _FSDP_STRATEGIES and _sharing_ranks(layout) > 1


def differences(workload: Workload, layout: Layout) -> dict[str, str]:
    if not _uses_fsdp(layout):
        return {}
    return {"shard": f"--shard {layout.shard} runs on Megatron-FSDP, whose own buffers this plan does not count"}


def files(plan: TrainingPlan, read_model: Callable[[], Model]) -> dict[str, str]:
    model = checked_model(TOOL, plan, read_model)
    raise_first(problems(model, plan.workload, plan))
    arguments = {
        **model_arguments(model, plan.workload.seq, plan.tp),
        **_tokenizer(model),
        **_step(plan),
        **_parallelism(plan, has_experts=bool(model.shape and model.shape.has_experts)),
        **_sharding(plan),
    }
    for difference in differences(plan.workload, plan).values():
        warn(difference)
    if other := list(model_differences(model)):
        warn(f"the model that {TOOL} builds has {'; '.join(other)}, which matters if you load weights")
    # One queue starts each collective before the product that hides it. FSDP needs several.
    queues = "unset CUDA_DEVICE_MAX_CONNECTIONS" if _uses_fsdp(plan) else "export CUDA_DEVICE_MAX_CONNECTIONS=1"
    title = f"For {TOOL}, checked out in $MEGATRON_DIR. Arguments are passed on: --data-path, --train-iters, --lr, ..."
    command = ['"${MEGATRON_DIR:-.}/pretrain_gpt.py"', *quoted(arguments)]
    return {LAUNCH_SCRIPT: launch_script(plan, title, [queues, *_TRIAL], command)}


def _tokenizer(model: Model) -> Arguments:
    if not model.location or not model.location.isprintable():
        return {}
    source = str(Path(model.location).absolute()) if Path(model.location).is_dir() else model.location
    return {"--tokenizer-type": "HuggingFaceTokenizer", "--tokenizer-model": source}


def _step(plan: TrainingPlan) -> Arguments:
    workload, recompute = plan.workload, plan.recompute
    blocks = recompute if isinstance(recompute, int) else 1 if recompute == "full" else None
    return {
        "--seq-length": workload.seq,
        "--micro-batch-size": plan.batch,
        "--global-batch-size": plan.global_batch,
        "--bf16" if workload.compute_dtype == "bfloat16" else "--fp16": True,
        **(_FP8 if workload.fp8 else {}),
        "--attention-backend": _ATTENTION[workload.attention],
        "--no-create-attention-mask-in-dataloader": True,  # the kernels are causal, and a mask has seq² entries
        "--cross-entropy-loss-fusion": True,
        "--recompute-granularity": "full" if blocks else "selective" if recompute == "attention" else None,
        "--recompute-method": ("uniform" if recompute == "full" else "block") if blocks else None,
        "--recompute-num-layers": blocks or None,
    }


def _parallelism(plan: TrainingPlan, *, has_experts: bool) -> Arguments:
    sizes = [len(blocks) for blocks in plan.stage_blocks(plan.model.blocks)]
    cut = "|".join(f"t*{size}" if size > 1 else "t" * size for size in sizes)
    arguments: Arguments = {
        "--tensor-model-parallel-size": plan.tp,
        "--sequence-parallel": plan.sequence_parallel,
        "--context-parallel-size": plan.cp,
        "--pipeline-model-parallel-size": plan.pp,
        "--pipeline-model-parallel-layout": f"E{cut}L" if plan.virtual_stages > 1 or len(set(sizes)) > 1 else None,
    }
    if not has_experts:
        return arguments
    return {
        **arguments,
        "--expert-model-parallel-size": plan.ep,
        "--expert-tensor-parallel-size": 1 if plan.ep > 1 else plan.tp,
        "--moe-token-dispatcher-type": "alltoall",
        "--moe-grouped-gemm": True,
        "--moe-permute-fusion": True,
    }


def _sharding(plan: TrainingPlan) -> Arguments:
    is_sharded = plan.shard != "none" and _sharing_ranks(plan) > 1
    overlaps = plan.gradient_ranks > 1
    arguments: Arguments = {
        "--use-distributed-optimizer": is_sharded or plan.offloads_state,
        "--fp8-param-gather": plan.workload.fp8 and is_sharded,  # or Transformer Engine caches copies beside them
        "--num-distributed-optimizer-instances": plan.dp_replicate
        if plan.dp_replicate > 1 and (is_sharded or plan.offloads_state)
        else None,
        "--overlap-grad-reduce": overlaps,
        "--overlap-param-gather": overlaps and is_sharded,
        "--optimizer-cpu-offload": plan.offloads_state,
        "--use-precision-aware-optimizer": plan.offloads_state,
    }
    if not _uses_fsdp(plan):
        return arguments
    return {
        **arguments,
        "--use-megatron-fsdp": True,
        "--data-parallel-sharding-strategy": _FSDP_STRATEGIES[plan.shard],
        "--init-model-with-meta-device": True,
        "--no-gradient-accumulation-fusion": True,
        "--ckpt-format": "fsdp_dtensor",
    }
