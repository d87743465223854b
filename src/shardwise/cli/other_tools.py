"""Names our flag for one that a user knows from the Trainer, DeepSpeed, Megatron-LM, vLLM or llama.cpp."""

from collections.abc import Sequence
from typing import NamedTuple

import click

# Our flag with its value, and their names. A test holds the manual's table to this one.
THEIR_NAMES = {
    "--seq N": "max_length seq-length sequence_len",
    "--batch N": "per_device_train_batch_size train_micro_batch_size_per_gpu micro-batch-size batch-size np parallel",
    "--grad-accum N": "gradient_accumulation_steps",
    "--global-batch N": "train_batch_size global-batch-size",
    "--precision NAME": "bf16 fp16 dtype",
    "--recompute full": "gradient_checkpointing activation_checkpointing recompute-granularity",
    "--attention NAME": "attn_implementation attention-backend fa flash-attn",
    "--optimizer NAME": "optim",
    "--lora RANK": "lora_r lora_rank",
    "--quantize NAME": "load_in_4bit load_in_8bit quantization",
    "--shard NAME": "fsdp zero_optimization.stage zero-stage use-distributed-optimizer",
    "--offload LIST": "offload_optimizer offload_param optimizer-cpu-offload",
    "--dp N": "data-parallel-size",
    "--dp-replicate N": "dp_replicate_size num-distributed-optimizer-instances",
    "--tp N": "tp_size tensor-model-parallel-size tensor-parallel-size",
    "--pp N": "pipeline-model-parallel-size pipeline-parallel-size",
    "--cp N": "cp_size context-parallel-size",
    "--ep N": "expert-model-parallel-size enable-expert-parallel",
    "--max-model-len N": "c ctx-size",
    "--cache-dtype NAME": "kv-cache-dtype ctk ctv cache-type-k cache-type-v",
    "--prefill-chunk N": "max-num-batched-tokens ub ubatch-size",
    "--max-seqs N": "max-num-seqs",
    "--concurrency N": "max-concurrency users",
    "--memory-utilization X": "gpu-memory-utilization",
    "--gpu-layers N": "ngl n-gpu-layers",
    "--cpu-moe N": "n-cpu-moe",
    "--tensor-split SHARES": "ts",
    "--lr X": "learning_rate",
    "--epochs X": "num_train_epochs",
    "--steps N": "max_steps train-iters",
    "--out DIR": "output_dir",
}


class Translation(NamedTuple):
    theirs: str
    ours: str


def translation(args: Sequence[str], command: click.Command) -> Translation | None:
    """Find the first of the arguments that is another tool's name for a flag of this command."""
    known = {name for param in command.params for name in param.opts}
    usable = {ours: names for ours, names in THEIR_NAMES.items() if ours.split()[0] in known}
    ours_by_name = {_plain(name): ours for ours, names in usable.items() for name in names.split()}
    for typed in (arg.partition("=")[0] for arg in args):
        if typed.startswith("-") and typed not in known and _plain(typed) in ours_by_name:
            return Translation(typed, ours_by_name[_plain(typed)])
    return None


def _plain(name: str) -> str:
    return name.lstrip("-").replace("_", "-")
