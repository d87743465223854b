"""Writes a plan as llama.cpp's command lines, and as a Modelfile for Ollama."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath

from shardwise.console import warn
from shardwise.cost.llama_cpp.memory import slot_cells
from shardwise.models.gguf.files import quant_in
from shardwise.spec.errors import InputError
from shardwise.spec.llama_cpp import MICRO_BATCH, LlamaCppPlan

LOGICAL_BATCH = 2048  # llama.cpp's `-b`, which caps the micro-batch


def server_command(plan: LlamaCppPlan) -> tuple[str, ...]:
    """Return the words that start `llama-server`. They state all that its own `--fit` would otherwise choose."""
    context = plan.max_model_len if plan.batch == 1 else plan.batch * slot_cells(plan)
    no_tower = ("--no-mmproj",) if plan.source[0] == "-hf" else ()  # which `-hf` would load unasked
    words = ("-c", context, "-np", plan.batch, "-fa", "off" if plan.attention == "eager" else "on")
    return "llama-server", *plan.source, *no_tower, *map(str, words), *_placement(plan, ","), "--fit", "off"


def bench_command(plan: LlamaCppPlan) -> tuple[str, ...]:
    words = ("-p", plan.seq, "-n", plan.new_tokens, "-fa", int(plan.attention != "eager"))
    return "llama-bench", *plan.source, *map(str, words), *_placement(plan, "/"), "-o", "json"


def files(plan: LlamaCppPlan) -> dict[str, str]:
    """Return the text of each file by its name, and warn of what Ollama cannot be told."""
    for text in ollama_gaps(plan):
        warn(text)
    return {
        "llama-server.sh": f'#!/bin/sh\nexec {shlex.join(server_command(plan))} "$@"\n',
        "Modelfile": modelfile(plan),
    }


def modelfile(plan: LlamaCppPlan) -> str:
    parameters = {"num_ctx": plan.max_model_len, "num_batch": plan.prefill_chunk}
    if not plan.cpu_moe:  # with their experts, as many layers would not fit
        parameters["num_gpu"] = plan.gpu_layers
    variables = {
        "OLLAMA_FLASH_ATTENTION": int(plan.attention != "eager"),
        "OLLAMA_KV_CACHE_TYPE": plan.cache_dtype,
        "OLLAMA_NUM_PARALLEL": plan.batch,
    }
    lines = [
        f"# Start `ollama serve` with {' '.join(f'{name}={value}' for name, value in variables.items())}",
        *(f"# {text}" for text in ollama_gaps(plan) if "ollama serve" not in text),
        f"FROM {_ollama_source(plan)}",
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
    ]
    return "\n".join(lines) + "\n"


def ollama_gaps(plan: LlamaCppPlan) -> Iterator[str]:
    if plan.cpu_moe:
        yield "Ollama cannot be told to keep experts in RAM, so it places the layers itself"
    if plan.tensor_split:
        yield "Ollama cannot be told the split over the GPUs, so it makes its own"
    if plan.cache_dtype not in ("f16", "q8_0", "q4_0"):
        yield f"Ollama has no {plan.cache_dtype} cache, only f16, q8_0 and q4_0"
    if "-of-" in PurePath(plan.source[-1]).name:
        yield "Ollama may need a split model in one file: `llama-gguf-split --merge` makes it"
    yield "a Modelfile cannot set flash attention, the cache type or the slots: start `ollama serve` as it says"


def _placement(plan: LlamaCppPlan, separator: str) -> Iterator[str]:
    yield from ("-ngl", str(plan.gpu_layers))
    if plan.cluster.compute_kind == "cpu":  # even with no layers, a GPU would take the prompts
        yield from ("--device", "none")
    if plan.cpu_moe:
        yield from ("--n-cpu-moe", str(plan.cpu_moe))
    if plan.tensor_split:
        yield from ("-ts", separator.join(map(str, plan.tensor_split)))
    if plan.prefill_chunk != MICRO_BATCH:
        yield from ("-ub", str(plan.prefill_chunk), "-b", str(max(plan.prefill_chunk, LOGICAL_BATCH)))
    if plan.cache_dtype != "f16":
        yield from ("-ctk", plan.cache_dtype, "-ctv", plan.cache_dtype)


def _ollama_source(plan: LlamaCppPlan) -> str:
    flag, place, *rest = plan.source
    if flag == "-hf":
        place = f"hf.co/{place}:{(quant_in(rest[-1]) or '').upper() or PurePath(rest[-1]).name}"
    if not place.isprintable() or '"' in place:
        raise InputError(f"a Modelfile cannot name {place!r}", "rename the file, without quotes or line breaks")
    return f'"{place}"' if " " in place else place
