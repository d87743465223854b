"""Holds predicted and traced peaks to CUDA's allocator, in set-ups where each of CUDA's rules decides a good part."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version

import shardwise
from gpu_checks import card
from gpu_checks.findings import Figures, finding, record
from shardwise import Settings

TOLERANCE = 0.03
# The cost model describes the operations of these versions. On older ones it need only stay on the safe side.
IS_PINNED = Version(version("torch")) >= Version("2.13") and Version(version("transformers")) >= Version("5.27")

_SHRUNK = 8 if card.REHEARSING else 1
_SEQ = 64 if card.REHEARSING else 1024
_SIZES = {
    "hidden_size": 1024 // _SHRUNK,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "vocab_size": 8192 // _SHRUNK,
}
LLAMA = {**_SIZES, "model_type": "llama", "intermediate_size": 2816 // _SHRUNK, "num_key_value_heads": 4}
GPT2 = {**_SIZES, "model_type": "gpt2", "bos_token_id": 1, "eos_token_id": 2}
MISTRAL = {**LLAMA, "model_type": "mistral", "sliding_window": _SEQ // 4}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
BERT = {**_SIZES, "model_type": "bert", "intermediate_size": 4096 // _SHRUNK}

_TRAIN = {"task": "train", "batch": 8, "seq": _SEQ, "recompute": "none", "loss": "plain", "precision": "bf16-mixed"}
_TILED = {**_TRAIN, "precision": "bf16-true", "lora": 16, "recompute": "full", "loss": "chunked"}
_GENERATE = {"task": "generate", "batch": 32, "seq": _SEQ, "new_tokens": 8, "prefill_chunk": 0}
CASES = {
    "flash attention under autocast": (LLAMA, _TRAIN),
    "generation": (LLAMA, _GENERATE),
    "recomputation and chunked loss": (LLAMA, {**_TRAIN, "recompute": "full", "loss": "chunked"}),
    "adapters": (LLAMA, {**_TRAIN, "precision": "bf16-true", "lora": 16}),
    "adapters in tiles": (LLAMA, _TILED),
    "adapters under stock code": (LLAMA, {**_TILED, "stack": "transformers"}),
    "adapters on 4-bit weights": (LLAMA, {**_TILED, "quantize": "nf4"}),
    "offloaded activations": (LLAMA, {**_TILED, "offload": "activations"}),
    "the optimizer in RAM": (LLAMA, {**_TRAIN, "offload": "optimizer", "grad_accum": 2}),
    "weights in RAM": (LLAMA, {**_TRAIN, "offload": "weights", "recompute": "full"}),
    "experts": (MIXTRAL, {**_TRAIN, "precision": "bf16-true"}),
    "experts in decoding": (MIXTRAL, {**_GENERATE, "seq": 16}),
    "padded prompts": (LLAMA, {**_GENERATE, "padded": True}),
    "masked attention": (MISTRAL, {**_TRAIN, "precision": "bf16-true"}),
    "eager attention": (LLAMA, {**_TRAIN, "attention": "eager", "batch": 4}),
    "attention in fp32": (LLAMA, {**_TRAIN, "precision": "fp32", "batch": 4}),
    "dropout and layer norm": (GPT2, _TRAIN),
    "foreach optimizer": (LLAMA, {**_TRAIN, "seq": 16, "optimizer_impl": "foreach"}),
    "encoder": (BERT, {**_TRAIN, "seq": _SEQ // 2}),
    "forward": (LLAMA, {"task": "forward", "batch": 32, "seq": _SEQ}),
}
WITH_CUDNN = ("flash attention under autocast", "masked attention")


def compare(config: dict[str, Any], values: dict[str, Any]) -> Figures:
    """Return the measured peak, less the workspaces that belong to the allowance, and the errors of both methods."""
    folder, settings = card.config_folder(config), Settings(**{"stack": "shardwise"} | values)
    card.start_afresh()
    measurement = shardwise.measure(folder, settings, card.KIND, steps=1)
    assert measurement.prediction
    measured = measurement.runs[0].peak_bytes[0] - card.workspace_bytes()
    traced = shardwise.estimate(folder, settings, card.KIND, trace=True).peak_bytes
    return {
        "peak_bytes": measured,
        "predicted_error": measurement.prediction.peak_bytes / measured - 1,
        "traced_error": traced / measured - 1,
    }


def main() -> None:
    # Both methods size flash attention, where from Hopper on torch prefers cuDNN's. That is measured apart.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for name, case in CASES.items():
        if "quantize" in case[1] and (card.REHEARSING or not find_spec("bitsandbytes")):
            record(name, "skipped", reason="it needs bitsandbytes' CUDA kernels")
            continue
        with finding(name) as figures:
            figures |= compare(*case)
            assert abs(figures["traced_error"]) <= TOLERANCE, "the trace is off"
            assert figures["predicted_error"] >= -TOLERANCE, "the prediction is too low"
            assert figures["predicted_error"] <= TOLERANCE or not IS_PINNED, "the prediction is too high"
    torch.backends.cuda.enable_cudnn_sdp(True)
    for name in WITH_CUDNN:
        with finding(f"{name}, with cuDNN allowed", "measured") as figures:
            figures |= compare(*CASES[name])


if __name__ == "__main__":
    main()
