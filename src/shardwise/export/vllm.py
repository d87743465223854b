"""Writes a plan as vLLM's command lines."""

import shlex
from collections.abc import Mapping

from shardwise.spec.vllm import VllmPlan

PROMPTS_A_USER = 10  # as in the published runs, on which the predicted time to the first token rests


def is_one_server(plan: VllmPlan) -> bool:
    """Say whether one line starts all replicas. With experts, vLLM's own data parallelism would divide those."""
    return plan.dp == 1 or (not plan.has_experts and plan.gpus <= plan.cluster.gpus_per_host)


def server_command(plan: VllmPlan) -> tuple[str, ...]:
    values = {
        "--tensor-parallel-size": plan.tp,
        "--pipeline-parallel-size": plan.pp if plan.pp > 1 else None,
        "--data-parallel-size": plan.dp if plan.dp > 1 and is_one_server(plan) else None,
        "--max-model-len": plan.max_model_len,
        "--max-num-seqs": plan.max_seqs,
        "--max-num-batched-tokens": plan.prefill_chunk,
        "--gpu-memory-utilization": plan.memory_utilization,
        "--kv-cache-dtype": "fp8" if plan.cache_dtype == "fp8" else None,
        "--quantization": "fp8" if plan.quantize == "fp8" else None,  # the others are read from the checkpoint
    }
    return "vllm", "serve", *plan.source, *_words(values), *["--enable-expert-parallel"] * (plan.ep > 1)


def bench_command(plan: VllmPlan) -> tuple[str, ...]:
    users = plan.concurrency if is_one_server(plan) else -(-plan.concurrency // plan.dp)
    values = {
        "--model": plan.source[0],
        "--dataset-name": "random",
        "--random-input-len": plan.seq,
        "--random-output-len": plan.new_tokens,
        "--max-concurrency": users,
        "--num-prompts": PROMPTS_A_USER * users,
    }
    trust = ["--trust-remote-code"] * ("--trust-remote-code" in plan.source)
    return "vllm", "bench", "serve", *_words(values), *trust, "--ignore-eos", "--save-result"


def files(plan: VllmPlan) -> dict[str, str]:
    commands = {"vllm-serve.sh": server_command(plan), "vllm-bench.sh": bench_command(plan)}
    return {name: f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n' for name, words in commands.items()}


def _words(values: Mapping[str, object]) -> list[str]:
    return [word for flag, value in values.items() if value is not None for word in (flag, str(value))]
