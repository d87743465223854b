"""Defines the records of what a user asks for. Fields mirror the command's flags, and None leaves a choice to us."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, get_args

from shardwise.spec import gguf, layout, parsers, workload
from shardwise.spec.allowance import Allocator
from shardwise.spec.limits import MAX_DEVICES, MAX_LAYERS
from shardwise.spec.options import Option, Parser, parse_options
from shardwise.spec.record import Record
from shardwise.spec.stack import STACKS, Kernels, Task, check_kernels, parse_stack
from shardwise.spec.units import parse_tokens
from shardwise.spec.zero import ZeroConfig

# A bare `bf16` or `fp16` stays as it is: its meaning depends on the task.
_PRECISION_ALIASES = {"float32": "fp32", "32": "fp32", "float": "fp32", "fp32-true": "fp32", "32-true": "fp32"} | {
    long + mode: short + mode
    for long, short in (("bfloat16", "bf16"), ("float16", "fp16"), ("half", "fp16"), ("16", "fp16"))
    for mode in ("", "-mixed", "-true", "-master")
}
_SHARDS = get_args(layout.Shard)
_SHARD_ALIASES = {"ddp": "none", "fsdp": "full"} | {
    f"{prefix}{stage}": name for stage, name in enumerate(_SHARDS) for prefix in ("", "zero", "zero-")
}
_QUANTIZE_ALIASES = {"4bit": "nf4", "4_bit": "nf4", "8bit": "int8", "8_bit": "int8", **gguf.QUANT_ALIASES}
_CACHE_ALIASES = {"fp16": "f16", "float16": "f16", "bfloat16": "bf16", "fp8_e4m3": "fp8"}

_STACK_NAMES = [name for name in STACKS if "@" not in name]

_COUNT, _DEGREE = parsers.count(), parsers.count(most=MAX_DEVICES)

_hardware = partial(Option, "Hardware")
_tuning = partial(Option, "Hardware in detail")
_workload = partial(Option, "Workload")
_generation = partial(Option, "Generation", tasks=("generate",), on_resume="free")
_training = partial(Option, "Training", tasks=("train",))
_adapters = partial(Option, "LoRA")
_split = partial(Option, "Parallelism", tasks=("train",), searched=True, on_resume="free")
_server = partial(Option, "llama.cpp and vLLM", servers=("llama.cpp", "vllm"), on_resume="free")
_llama_cpp = partial(Option, "llama.cpp", servers=("llama.cpp",), on_resume="free")
_vllm = partial(Option, "vLLM", servers=("vllm",), on_resume="free")
_cost = partial(Option, "Cost", on_resume="free")


def _one_of(literal: Any, aliases: dict[str, str] | None = None) -> Parser:
    return parsers.choice(get_args(literal), aliases)


def _zero(key: str, default: str, parse: Parser, metavar: str = "N") -> Option:
    unsaid = getattr(ZeroConfig(), key)
    text = f"DeepSpeed's {key}. Default: {default}."
    return Option("DeepSpeed", metavar, text, parse, tasks=("train",), field=f"workload.zero.{key}", unsaid=unsaid)


class ModelRef(Record, frozen=True):
    """This record names a model with its options. Wherever one is taken, a plain name or path will do."""

    name: str | os.PathLike[str]  # a preset, a Hub id, a folder or a config file
    revision: str | None = None
    overrides: dict[str, Any] = {}  # config values to change, as `--set` does
    trust_remote_code: bool = False


class Hardware(Record, frozen=True, kw_only=True):
    """This record lists devices with their options. Wherever it is taken, the plain text of `on` will do."""

    on: Annotated[
        str | None,
        _hardware(
            "DEVICES",
            "[COUNTx]NAME[:SIZE], with commas. `8xh100` is eight cards, `rtx-4090,cpu:64GiB` a card and RAM, "
            "`m4:32GiB` a Mac, and `4xcpu` four processes. `hardware list` has the names. Default: this machine.",
        ),
    ] = None
    num_gpus: Annotated[int | None, _hardware("N", "Use this machine's first N GPUs.", aliases=("--num_gpus",))] = None
    reserve: Annotated[
        int | str | None,
        _tuning(
            "SIZE", "Replaces the whole allowance of each device: context, workspaces, communicators, fragmentation."
        ),
    ] = None
    allocator: Annotated[
        str | None,
        _tuning(
            "default|expandable",
            "PyTorch's CUDA allocator, without or with expandable segments. Default: the stack's.",
            _one_of(Allocator),
        ),
    ] = None
    gpus_per_node: Annotated[
        int | None, _tuning("N", "GPUs that share a fast link. Default: 8; 72 in a GB200 rack.")
    ] = None
    network: Annotated[str | None, _tuning("RATE", "Between nodes, for each node, such as 3200Gbit/s.")] = None
    peak_tflops: Annotated[float | None, _tuning("X", "The peak behind MFU, per device.")] = None
    ram_bandwidth: Annotated[str | None, _tuning("RATE", "The peak of the host's RAM, such as 80GB/s.")] = None
    pcie: Annotated[str | None, _tuning("RATE", "The peak of each GPU's slot, one way, such as 16GB/s.")] = None

    def __post_init__(self) -> None:
        parse_options(self)


class Settings(Record, frozen=True, kw_only=True):
    """Settings hold the workload and the split. Values are checked at once, and may be spelt as flags are (`"8k"`).

    The fields are the table of options, in the order in which answers list them.
    """

    task: Annotated[
        str | None,
        _workload(
            "|".join(get_args(Task)),
            "train (also fine-tuning), generate, forward (one pass), or serve (many users, with vLLM).",
            _one_of(Task),
            field="workload.task",
            on_resume="free",
        ),
    ] = None
    stack: Annotated[
        str | None,
        _workload(
            "|".join(_STACK_NAMES),
            f"Whose code runs, perhaps with @VERSION: {', '.join(_STACK_NAMES)}. "
            "Default: transformers for estimate and --export, else shardwise.",
            parse_stack,
            field="workload.stack",
            on_resume="keep",
        ),
    ] = None
    kernels: Annotated[
        str | None,
        _workload(
            "stock|fused",
            "The same as --stack transformers or megatron.",
            _one_of(Kernels),
            field="workload.kernels",
            on_resume="free",
        ),
    ] = None
    seq: Annotated[
        int | None,
        _workload("N", "Tokens in a sequence or prompt; 8k is 8,192. Default: 2k.", _COUNT, field="workload.seq"),
    ] = None
    precision: Annotated[
        str | None,
        _workload(
            "NAME",
            "fp32, or bf16 or fp16 with -mixed (fp32 weights, autocast), -true (all 16-bit) or -master (16-bit "
            "weights and an fp32 copy). Default: bf16-mixed in full training, else bf16-true; fp32 on CPUs.",
            parsers.choice((*get_args(workload.Precision), "bf16", "fp16"), _PRECISION_ALIASES),
            field="workload.precision",
            on_resume="warn",
        ),
    ] = None
    attention: Annotated[
        str | None,
        _workload(
            "sdpa|flash|eager",
            "The attention kernel. Default: sdpa.",
            _one_of(workload.AttentionImpl, {"flash-attention-2": "flash"}),
            field="workload.attention",
            on_resume="keep",
        ),
    ] = None
    recurrence: Annotated[
        str | None,
        _workload(
            "torch|fused",
            "The kernels of linear attention and Mamba layers: fused where flash-linear-attention, mamba-ssm and "
            "causal-conv1d are installed. Default: torch.",
            _one_of(workload.Recurrence),
            field="workload.recurrence",
            unsaid="torch",
            on_resume="keep",
        ),
    ] = None
    optimizer: Annotated[
        str | None,
        _training(
            "NAME",
            f"One of {', '.join(get_args(workload.Optimizer))}.",
            _one_of(workload.Optimizer, {"adamw8bit": "adamw-8bit"}),
            field="workload.optimizer",
        ),
    ] = None
    optimizer_impl: Annotated[
        str | None,
        _training(
            "fused|foreach|loop",
            "Which of torch's implementations. Default: fused.",
            _one_of(workload.OptimizerImpl),
            field="workload.optimizer_impl",
            on_resume="keep",
        ),
    ] = None
    fp8: Annotated[
        bool | None,
        _training(
            "",
            "The blocks' matrix products in FP8, under torchtitan or megatron.",
            parsers.switch,
            field="workload.fp8",
            unsaid=False,
        ),
    ] = None
    compile: Annotated[
        bool | None,
        _training(
            "",
            "torch.compile for each block.",
            parsers.switch,
            field="workload.compile",
            unsaid=False,
            on_resume="free",
        ),
    ] = None
    dp: Annotated[int | None, _split("N", "Data-parallel ranks.", _DEGREE, field="split.dp")] = None
    dp_replicate: Annotated[
        int | None,
        _split(
            "N",
            "HSDP: the --dp ranks form N groups that each shard the model.",
            _DEGREE,
            field="split.dp_replicate",
            unsaid=1,
        ),
    ] = None
    tp: Annotated[
        int | None, _split("N", "Tensor-parallel ranks.", _DEGREE, field="split.tp", tasks=get_args(Task))
    ] = None
    pp: Annotated[
        int | None, _split("N", "Pipeline-parallel ranks.", parsers.count(most=MAX_LAYERS), field="split.pp")
    ] = None
    cp: Annotated[
        int | None,
        _split("N", "Context-parallel ranks, which divide each sequence.", _DEGREE, field="split.cp", unsaid=1),
    ] = None
    ep: Annotated[
        int | None,
        _split(
            "N",
            "Expert-parallel ranks. They divide dp × cp × tp, and add no devices. Under vLLM, the --tp ranks.",
            _DEGREE,
            field="split.ep",
            unsaid=1,
        ),
    ] = None
    batch: Annotated[
        int | None,
        _workload(
            "N",
            "The micro-batch: sequences in one pass of one replica.",
            _COUNT,
            field="split.batch",
            searched=True,
            on_resume="free",
        ),
    ] = None
    grad_accum: Annotated[
        int | None,
        _training(
            "N",
            "Gradient accumulation: micro-batches per replica and step.",
            _COUNT,
            field="split.grad_accum",
            searched=True,
            on_resume="free",
        ),
    ] = None
    global_batch: Annotated[
        int | None, _training("N", "Sequences in a step: batch × grad-accum × dp.", _COUNT, field="split.global_batch")
    ] = None
    shard: Annotated[
        str | None,
        _split(
            "none|optimizer|gradients|full",
            "What data-parallel ranks divide: none (DDP), optimizer (ZeRO-1), gradients (ZeRO-2), full (ZeRO-3, FSDP).",
            parsers.choice(_SHARDS, _SHARD_ALIASES),
            field="split.shard",
            needs="shard_ranks",
        ),
    ] = None
    defer_reduce: Annotated[
        bool | None,
        _split(
            "",
            "Under ZeRO-2 or 3 with --grad-accum, reduce gradients once a step: less traffic, more memory.",
            parsers.switch,
            field="split.defer_reduce",
            needs="shard_ranks",
            unsaid=False,
        ),
    ] = None
    sequence_parallel: Annotated[
        bool | None,
        _split(
            "",
            "Also divide norms and residuals under --tp.",
            parsers.switch,
            field="split.sequence_parallel",
            needs="tp",
        ),
    ] = None
    schedule: Annotated[
        str | None,
        _split(
            "gpipe|1f1b|interleaved",
            "The pipeline's schedule. Default: 1f1b.",
            _one_of(layout.Schedule),
            field="split.schedule",
            needs="pp",
        ),
    ] = None
    virtual_stages: Annotated[
        int | None,
        _split(
            "N",
            "Stages per rank, when interleaved.",
            parsers.count(most=MAX_LAYERS),
            field="split.virtual_stages",
            unsaid=1,
        ),
    ] = None
    recompute: Annotated[
        str | int | None,
        _training(
            "WHAT",
            "Activation checkpointing: none, attention, selective, full, or a number of blocks.",
            parsers.recompute,
            field="split.recompute",
            searched=True,
            on_resume="free",
        ),
    ] = None
    loss: Annotated[
        str | None,
        _training(
            "plain|chunked|tiled",
            "chunked computes the cross-entropy without holding all logits. tiled describes TRL's.",
            _one_of(layout.Loss),
            field="split.loss",
            searched=True,
            on_resume="free",
        ),
    ] = None
    offload: Annotated[
        Sequence[str] | None,
        _training(
            "LIST",
            "Keep any of optimizer, activations and weights in RAM. `plan` tries it where --on lists cpu:SIZE.",
            parsers.some_of(get_args(layout.Offloaded)),
            field="split.offload",
            unsaid=(),
            searched=True,
            on_resume="free",
        ),
    ] = None
    zero_bucket: Annotated[
        int | str | None, _zero("reduce_bucket_size", "5e8", parsers.elements(1, auto=True), "N|auto")
    ] = None
    zero_overlap: Annotated[bool | None, _zero("overlap_comm", "off", parsers.switch, "")] = None
    zero_sub_group: Annotated[int | None, _zero("sub_group_size", "1e9", parsers.elements())] = None
    zero_prefetch: Annotated[
        int | str | None, _zero("stage3_prefetch_bucket_size", "5e7", parsers.elements(auto=True), "N|auto")
    ] = None
    zero_persistence: Annotated[
        int | str | None, _zero("stage3_param_persistence_threshold", "1e5", parsers.elements(auto=True), "N|auto")
    ] = None
    zero_max_live: Annotated[int | None, _zero("stage3_max_live_parameters", "1e9", parsers.elements())] = None
    zero_reuse_distance: Annotated[int | None, _zero("stage3_max_reuse_distance", "1e9", parsers.elements())] = None
    new_tokens: Annotated[
        int | None, _generation("N", "Tokens to generate. Default: 256.", _COUNT, field="workload.new_tokens")
    ] = None
    padded: Annotated[
        bool | None,
        _generation("", "A batch's prompts differ in length.", parsers.switch, field="workload.padded", unsaid=False),
    ] = None
    prefill_chunk: Annotated[
        int | None,
        _generation(
            "N",
            "Read the prompt in chunks; 0 takes it whole.",
            parsers.count(0),
            field="split.prefill_chunk",
            searched=True,
        ),
    ] = None
    lora: Annotated[int | None, _adapters("RANK", "Train LoRA adapters only.", _COUNT, field="workload.lora.rank")] = (
        None
    )
    lora_targets: Annotated[
        Sequence[str] | None,
        _adapters(
            "NAMES",
            "The layers to adapt, with commas. Default: every linear layer but the head.",
            parsers.lora_targets,
            field="workload.lora.targets",
        ),
    ] = None
    lora_alpha: Annotated[
        float | None,
        _adapters(
            "X", "Adapters are scaled by X / RANK. Default: peft's 8.", parsers.lora_alpha, field="workload.lora.alpha"
        ),
    ] = None
    lora_dropout: Annotated[
        float | None,
        _adapters(
            "P", "On the adapters' input. Default: 0.", parsers.dropout, field="workload.lora.dropout", on_resume="warn"
        ),
    ] = None
    upcast: Annotated[
        str | None,
        _adapters(
            "always|loading|never",
            "When stock QLoRA has its embedding, head and norms in fp32. Default: always, as peft prepares them.",
            _one_of(workload.Upcast),
            tasks=("train",),
            field="workload.upcast",
            unsaid="always",
        ),
    ] = None
    quantize: Annotated[
        str | None,
        _workload(
            "nf4|int8|q4_k_m|q8_0|fp8|awq",
            "nf4 (with --lora, QLoRA) or int8, through bitsandbytes; a GGUF type such as q4_k_m for llama.cpp; "
            "fp8, awq, gptq or nvfp4 for vLLM.",
            parsers.spelt((*get_args(workload.Quantize), *gguf.QUANTS, *workload.SERVED_FORMATS), _QUANTIZE_ALIASES),
            field="workload.quantize",
        ),
    ] = None
    max_model_len: Annotated[
        int | None,
        _server(
            "N",
            "The context of each slot or request. Default: --seq + --new-tokens.",
            _COUNT,
        ),
    ] = None
    cache_dtype: Annotated[
        str | None,
        _server(
            "f16|q8_0|q4_0|auto|fp8",
            "The type of the KV cache: f16, q8_0 or q4_0 for llama.cpp, and auto or fp8 for vLLM.",
            parsers.spelt((*gguf.CACHE_TYPES, "auto", "fp8"), _CACHE_ALIASES),
        ),
    ] = None
    gpu_layers: Annotated[
        int | None, _llama_cpp("N", "llama.cpp's -ngl: the last N layers, the head among them.", parsers.gpu_layers)
    ] = None
    cpu_moe: Annotated[
        int | None,
        _llama_cpp("N", "llama.cpp's --n-cpu-moe: the first N layers' experts stay in RAM.", parsers.count(0)),
    ] = None
    tensor_split: Annotated[
        Sequence[float] | None, _llama_cpp("SHARES", "llama.cpp's -ts: each GPU's share of the layers.", parsers.shares)
    ] = None
    concurrency: Annotated[int | None, _vllm("N", "Users at once, over all replicas. Default: 1.", _COUNT)] = None
    max_seqs: Annotated[int | None, _vllm("N", "vLLM's --max-num-seqs.", _COUNT)] = None
    memory_utilization: Annotated[
        float | None, _vllm("X", "vLLM's --gpu-memory-utilization.", parsers.number("0.9", positive=True, most=1))
    ] = None
    ttft: Annotated[
        float | None,
        _vllm(
            "TIME",
            "A limit on the time to the first token, as 2s. The whole predicted range must meet it.",
            parsers.seconds,
        ),
    ] = None
    tpot: Annotated[
        float | None, _vllm("TIME", "Such a limit on the time per output token, as 50ms.", parsers.seconds)
    ] = None
    tokens: Annotated[
        int | None, _cost("N", "Tokens to train on, such as 1T: gives days and GPU-hours.", parse_tokens)
    ] = None
    price: Annotated[
        float | parsers.CardPrices | None,
        _cost(
            "X",
            "Of a GPU for an hour. In serving, h100=2.5,b200=5.5 prices each card, and --on any finds the cheapest.",
            parsers.price,
        ),
    ] = None

    def __post_init__(self) -> None:
        parse_options(self)
        if self.stack and self.kernels:
            check_kernels(self.stack, self.kernels)

    @property
    def one_price(self) -> float | None:
        """Return the price of a GPU-hour, unless each card has its own."""
        return None if isinstance(self.price, tuple) else self.price

    def given(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {name: value for name in self.__struct_fields__ if (value := getattr(self, name)) is not None}
