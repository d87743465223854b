"""Step time predicted after `hardware calibrate` against `measure`, with generic rates beside it.

python benchmarks/calibrated_speed.py [--quick]

Runs on the first GPU if there is one, and otherwise on the CPU. Weights are random, and nothing is downloaded.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import shardwise
from shardwise import Settings


def llama(hidden, ffn, layers, heads, kv_heads, vocab):
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": True,
    }


MODELS = {
    "llama-11m": llama(320, 864, 8, 5, 5, 4096),
    "llama-42m": llama(512, 1376, 8, 8, 8, 32000),
    "pythia-70m": {
        "model_type": "gpt_neox",
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "vocab_size": 50304,
    },
    "gpt2-124m": {"model_type": "gpt2"},
    "smollm2-135m": llama(576, 1536, 30, 9, 3, 49152),
    "llama-1b": llama(2048, 8192, 16, 32, 8, 128256),
}
# model, devices, settings. The first four of each list are those of --quick.
CPU_CASES = [
    ("llama-11m", 1, {"batch": 4, "seq": 256}),
    ("llama-11m", 2, {"batch": 2, "seq": 128, "shard": "none"}),
    ("llama-42m", 1, {"batch": 2, "seq": 128}),
    ("smollm2-135m", 1, {"batch": 1, "seq": 128}),
    ("llama-11m", 1, {"batch": 1, "seq": 32}),
    ("llama-11m", 1, {"batch": 1, "seq": 1024, "attention": "eager"}),
    ("llama-42m", 1, {"batch": 1, "seq": 512, "recompute": "full"}),
    ("llama-42m", 1, {"batch": 2, "seq": 256, "precision": "bf16-mixed"}),
    ("llama-42m", 2, {"batch": 1, "seq": 256, "shard": "full"}),
    ("llama-42m", 2, {"batch": 1, "seq": 256, "tp": 2}),
    ("llama-42m", 2, {"batch": 1, "seq": 128, "pp": 2, "grad_accum": 4}),
    ("pythia-70m", 1, {"batch": 2, "seq": 128}),
    ("gpt2-124m", 1, {"batch": 1, "seq": 256}),
    ("smollm2-135m", 1, {"batch": 1, "seq": 256, "lora": 8}),
    ("smollm2-135m", 1, {"task": "generate", "seq": 64, "new_tokens": 16}),
]
GPU_CASES = [
    ("smollm2-135m", 1, {"batch": 1, "seq": 128}),
    ("smollm2-135m", 1, {"batch": 4, "seq": 1024}),
    ("llama-1b", 1, {"batch": 1, "seq": 2048, "lora": 16, "recompute": "full"}),
    ("llama-1b", 1, {"task": "generate", "seq": 512, "new_tokens": 32}),
    ("gpt2-124m", 1, {"batch": 4, "seq": 1024}),
    ("llama-1b", 1, {"task": "generate", "seq": 8192, "new_tokens": 32}),
]
FIXED = {"task": "train", "grad_accum": 1, "recompute": "none", "loss": "plain"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a short calibration and four cases")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["SHARDWISE_HOME"] = home  # the user's own calibration stays as it is
        kind = "gpu" if shardwise.detect_hardware().gpus else "cpu"
        jobs = []
        for name, devices, flags in (GPU_CASES if kind == "gpu" else CPU_CASES)[: 4 if args.quick else None]:
            config = Path(home, f"{name}.json")
            config.write_text(json.dumps(MODELS[name]))
            job = (config, Settings(**(flags if "task" in flags else FIXED | flags)), f"{devices}x{kind}")
            label = f"{name} {job[2]} " + " ".join(f"{key}={value}" for key, value in flags.items())
            jobs.append((label, job, shardwise.estimate(*job).step_seconds))
        print(f"Calibration took {shardwise.calibrate_hardware(seconds=5 if args.quick else 20).seconds:.0f} s")

        print(f"{'':64}{'measured':>9}{'calibrated':>12}{'uncalibrated':>14}")
        errors = []
        for label, job, generic in jobs:
            result = shardwise.measure(*job)
            measured = result.runs[0].step_seconds
            errors.append(
                [(seconds or float("nan")) / measured - 1 for seconds in (result.prediction.step_seconds, generic)]
            )
            print(f"{label:64}{measured:8.3f}s{errors[-1][0]:+12.0%}{errors[-1][1]:+14.0%}", flush=True)
        calibrated, uncalibrated = (statistics.median(map(abs, column)) for column in zip(*errors, strict=True))
        print(f"{'median error':73}{calibrated:12.1%}{uncalibrated:14.1%}")


if __name__ == "__main__":
    main()
