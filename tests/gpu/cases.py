"""Set-ups of a few GiB each, in which each of CUDA's rules decides a good part of the peak."""

import gc

import shardwise
from shardwise import Settings
from tests.tiny import write_config

TOLERANCE = 0.03

_SIZES = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16, "vocab_size": 8192}
LLAMA = {**_SIZES, "model_type": "llama", "intermediate_size": 2816, "num_key_value_heads": 4}
GPT2 = {**_SIZES, "model_type": "gpt2", "bos_token_id": 1, "eos_token_id": 2}
MISTRAL = {**LLAMA, "model_type": "mistral", "sliding_window": 256}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
BERT = {**_SIZES, "model_type": "bert", "intermediate_size": 4096}

_TRAIN = {"task": "train", "batch": 8, "seq": 1024, "recompute": "none", "loss": "plain", "precision": "bf16-mixed"}
CASES = {
    "flash attention under autocast": (LLAMA, _TRAIN),
    "eager attention": (LLAMA, {**_TRAIN, "attention": "eager", "batch": 4}),
    "math attention in fp32": (LLAMA, {**_TRAIN, "precision": "fp32", "batch": 4}),
    "masked attention": (MISTRAL, {**_TRAIN, "precision": "bf16-true"}),
    "dropout and layer norm": (GPT2, _TRAIN),
    "foreach optimizer": (LLAMA, {**_TRAIN, "seq": 16, "optimizer_impl": "foreach"}),
    "recomputation and chunked loss": (LLAMA, {**_TRAIN, "recompute": "full", "loss": "chunked"}),
    "adapters": (LLAMA, {**_TRAIN, "precision": "bf16-true", "lora": 16}),
    "experts": (MIXTRAL, {**_TRAIN, "precision": "bf16-true"}),
    "encoder": (BERT, {**_TRAIN, "seq": 512}),
    "forward": (LLAMA, {"task": "forward", "batch": 32, "seq": 1024}),
    "generation": (LLAMA, {"task": "generate", "batch": 32, "seq": 1024, "new_tokens": 8, "prefill_chunk": 0}),
}


def compare(name, folder, on="gpu"):
    """Peaks by the cost model, by the trace and by the allocator.

    What stays allocated once the model is gone (cuBLAS's workspaces) belongs to the allowance, so it is given apart.
    """
    import torch

    config, values = CASES[name]
    folder, settings = write_config(folder, config), Settings(**values)
    gc.collect()
    measurement = shardwise.measure(folder, settings, on, steps=1)
    gc.collect()
    workspaces = torch.cuda.memory_allocated(0)
    return {
        "predicted": measurement.prediction.peak_bytes,
        "traced": shardwise.estimate(folder, settings, on, trace=True).peak_bytes,
        "measured": measurement.runs[0].peak_bytes[0] - workspaces,
        "workspaces": workspaces,
    }
