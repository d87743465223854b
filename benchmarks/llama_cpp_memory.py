"""Weights, cache and compute buffer beside the real llama.cpp's, for drawn presets and flags, by both routes.

python benchmarks/llama_cpp_memory.py [--seed N] [--count N]

It needs llama.cpp on PATH, and no weights. It also times an answer from a large header beside `gguf.GGUFReader`.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import shardwise
from shardwise.models.presets import presets
from shardwise.spec.gguf import QUANTS
from tests.llama_cpp import real, weightless

PRESETS = [
    "smollm2-135m",
    "llama-2-13b",
    "llama-3.2-3b",
    "llama-3.1-8b",
    "llama-3.3-70b",
    "mistral-nemo-12b",
    "mixtral-8x22b",
    "qwen2.5-0.5b",
    "qwen2.5-14b",
    "qwen3-32b",
    "qwen3-30b-a3b",
    "gemma-2-9b",
    "gemma-3-1b",
    "gemma-3-27b",
    "phi-4",
    "olmo-3.1-32b",
    "granite-3.3-8b",
    "gpt-oss-120b",
    "glm-4.5",
    "deepseek-v2-lite",
    "deepseek-v3",
    "qwen3.5-27b",
    "qwen3.5-122b-a10b",
    "llama-4-scout",
    "gemma-4-e4b",
    "gemma-4-31b",
    "granite-4.0-h-small",
]
HOST = "cpu:4TiB"


def draw(rng: random.Random) -> shardwise.Settings:
    cache = rng.choice(("f16", "f16", "q8_0", "q4_0"))
    return shardwise.Settings(
        quantize=rng.choice([quant for quant in QUANTS if quant not in ("f32", "bf16")]),
        seq=1,
        max_model_len=rng.choice((2048, 4096, 8192, 20000, 32768, 131072)),
        batch=rng.choice((1, 1, 1, 2, 4)),
        prefill_chunk=rng.choice((256, 512, 512, 2048)),
        cache_dtype=cache,
        attention="eager" if cache == "f16" and rng.random() < 0.3 else "flash",
    )


def accuracy(seed: int, count: int, file: Path) -> None:
    rng, errors = random.Random(seed), defaultdict(list)
    for index in range(count):
        name, settings = PRESETS[index % len(PRESETS)], draw(rng)
        stored = weightless.write(file, presets()[name].config, settings.quantize)
        from_header = shardwise.plan(file, settings.replace(quantize=None), HOST)
        if (found := real.planned(from_header.command)) is None:
            print(f"{name:22}llama.cpp itself crashed under", *from_header.command[3:])
            continue
        truth = sum(size for _, size in stored.values()), found["all"]["cache"], found["host"]["compute"]
        line = f"{name:22}{settings.quantize:10}"
        for route, answer in (("header", from_header.prediction), ("config", shardwise.estimate(name, settings, HOST))):
            predicted = answer.weight_bytes, answer.kv_cache_bytes, answer.compute_bytes
            for figure, ours, theirs in zip(("weights", "cache", "compute buffer"), predicted, truth, strict=True):
                errors[route, figure].append(ours / theirs - 1)
                line += f"{ours / theirs - 1:+8.2%}"
        print(line, " ".join(from_header.command[3:-6]), flush=True)
    print(f"\n{'':24}{'median':>8}{'p90':>8}{'lowest':>9}{'highest':>9}")
    for (route, figure), found in errors.items():
        sizes = sorted(map(abs, found))
        spread = (
            f"{statistics.median(sizes):8.2%}{sizes[len(sizes) * 9 // 10]:8.2%}{min(found):+9.2%}{max(found):+9.2%}"
        )
        print(f"{route:8}{figure:16}{spread}")


def cpu_seconds(command: list, environment: dict[str, str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def timings(file: Path) -> None:
    weightless.write(file, presets()["qwen3-8b"].config, "q4_k_m", tokens=151_936)
    estimate = [sys.executable, "-m", "shardwise", "estimate", "--on", "3060,cpu:32GiB", "--stack", "llama.cpp"]
    commands = {
        "gguf.GGUFReader opens the file": [
            sys.executable,
            "-c",
            "import gguf, sys; gguf.GGUFReader(sys.argv[1])",
            file,
        ],
        "a whole answer from the file": [*estimate, file],
        "one quant from a config": [*estimate, "qwen3-30b-a3b", "--quantize", "q4_k_m"],
        "the ladder from a config": [*estimate, "qwen3-30b-a3b"],
    }
    # An install has its bytecode, and a checkout may not. The first round writes it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(file.with_name("bytecode"))}
    rounds = [{name: cpu_seconds(command, environment) for name, command in commands.items()} for _ in range(4)]
    seconds = {name: [each[name] for each in rounds[1:]] for name in commands}
    peer, answer, one, ladder = map(statistics.median, seconds.values())
    print(*(f"{name:34}{statistics.median(times):7.2f} s of CPU" for name, times in seconds.items()), sep="\n")
    print(f"The answer takes 1/{peer / answer:.0f} of the reader's time, and the ladder {ladder / one:.2f} estimates.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=3 * len(PRESETS))
    parser.add_argument("--only", choices=("accuracy", "timings"))
    args = parser.parse_args()
    if not real.SERVER:
        sys.exit("llama.cpp is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDWISE_HOME"] = folder
        if args.only != "timings":
            accuracy(args.seed, args.count, Path(folder, "model.gguf"))
        if args.only != "accuracy":
            timings(Path(folder, "model.gguf"))


if __name__ == "__main__":
    main()
