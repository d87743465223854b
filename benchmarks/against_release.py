"""The answers of `estimate` and `plan` beside those of an earlier commit: which differ, and how long they take.

python benchmarks/against_release.py [COMMIT] [--questions N] [--runs N]

Needs the repository's history. Each preset gets N drawn questions, and every figure of the two answers is compared.
"""

import argparse
import contextlib
import io
import json
import math
import os
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
TIMED = (
    "estimate llama-3.1-8b --on rtx-4090",
    "estimate deepseek-v3 --task train --on 256xh100 --pp 8",
    "plan llama-3.1-8b --task train --on 8xh100",
    "plan llama-3.1-70b --task train --on 64xh100 --global-batch 512",
    "plan llama-3.1-405b --task train --on 1024xh100",
    "plan llama-3.3-70b --task generate --on rtx-4090,cpu:64GiB,disk",
)
PROSE = ("assumptions", "warnings")
FREE_RAM_BYTES = 16 * 2**30  # fixes that offload take the free RAM, which must not move between the two answers


def draw_questions(presets, count, seed=0):
    """`count` lines of `estimate` and `plan` for each preset, over a spread of tasks and layouts."""
    rng, lines = random.Random(seed), []

    def some(*choices):
        return rng.choice(choices)

    for preset in presets:
        for _ in range(count):
            command, task = some("estimate", "estimate", "plan"), some("train", "train", "train", "generate", "forward")
            words = [command, preset, "--task", task, some("--seq 512", "--seq 1k", "")]
            words += [some("", "", "", "--kernels fused"), some("", "", "--attention eager", "--attention flash")]
            words += [some("", "", "--precision bf16-master", "--precision fp16", "--precision bf16-true")]
            if task != "train":
                words += ["--on", some("h100", "2x4090,cpu:64GiB,disk", "8xa100", "rtx-3060,cpu:32GiB", "t4")]
                words += [some("", "--batch 8"), some("", "", "--quantize nf4"), some("", "", "", "--tp 2")]
            else:
                words += ["--on", some("4090", "4xa6000", "8xh100", "16xa100", "64xh100", "8xgpu:40GiB")]
                words += [some("", "", "--lora 16", "--lora 8 --quantize nf4 --shard none")]
                words += [some("", "", "", "--optimizer adafactor --shard none", "--optimizer-impl loop")]
            if task == "train" and command == "estimate":
                words += [some("", "--tp 2", "--pp 2", "--tp 2 --sequence-parallel", "--pp 2 --virtual-stages 2")]
                words += [some("", "--shard optimizer", "--shard gradients"), some("", "--grad-accum 4 --batch 2")]
                words += [some("", "--recompute full", "--recompute attention"), some("", "--loss chunked")]
            lines.append(" ".join(filter(None, words)))
    return lines


def answer(line):
    """The exit status and the JSON of one command, from whichever shardwise this process imports."""
    from shardwise.cli.main import main

    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        status = main([*line.split(), "--json"])
    return {"status": status, "answer": json.loads(out.getvalue().replace(" --dp-replicate 1 ", " ") or "null")}


def differing(old, new, path=""):
    """The paths at which `new` lacks a figure of `old`, or has another."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [p for key in old if key not in PROSE for p in differing(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [p for pair in zip(old, new, strict=True) for p in differing(*pair, path)]
    if isinstance(old, float) and isinstance(new, float):
        return [] if math.isclose(old, new, rel_tol=1e-9) else [path]
    return [] if old == new else [path]


def cause(line, old, new):
    """Why two answers differ, where that is a change that was meant."""
    before, now = old["answer"] or {}, new["answer"] or {}
    if line.startswith("plan") and re.search(r'--dp-replicate|"dp_replicate": (?!1,)', json.dumps(now)):
        if now["plan"]["dp_replicate"] == 1 and not differing(before["prediction"], now["prediction"]):
            return "the same plan, with HSDP among its alternatives"
        rates = [answer["prediction"]["tokens_per_second"] or 0 for answer in (before, now)]
        if "--kernels fused" not in line:
            return "HSDP wins" if rates[1] >= rates[0] else "unexplained"
    if "--kernels fused" in line and (line.startswith("plan") or "--shard gradients" in line) and "train" in line:
        return "Megatron's ZeRO-2 no longer gathers weights in each micro-batch"
    return "unexplained"


def compare_answers(trees, questions):
    presets = [row["name"] for row in answer("models")["answer"]["models"]]
    lines = draw_questions(presets, questions)
    command = [sys.executable, __file__, "--answer"]
    old, new = (
        json.loads(subprocess.check_output(command, input=json.dumps(lines), env=env, text=True)) for env in trees
    )
    causes = Counter()
    for line, before, now in zip(lines, old, new, strict=True):
        paths = differing(before, now)
        causes[why := cause(line, before, now) if paths else "equal"] += 1
        if why == "unexplained":
            print(f"{line}: {', '.join(dict.fromkeys(paths))}")
    print(f"{len(lines):,} questions on {len(presets)} presets:", dict(causes))


def cpu_seconds(line, env):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "shardwise", *line.split()], env=env, capture_output=True, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare_times(trees, runs):
    for line in TIMED:
        turns = [[cpu_seconds(line, env) for env in trees] for _ in range(runs)]
        old, new = map(statistics.median, zip(*turns, strict=True))
        print(f"{old:6.3f} s then, {new:6.3f} s now, {new / old:.2f} times as long: {line}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="d2253c4")
    parser.add_argument("--questions", type=int, default=16, help="for each preset")
    parser.add_argument("--runs", type=int, default=9, help="of each timed command, by turns")
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.answer:
        memory = psutil.virtual_memory()._replace(available=FREE_RAM_BYTES)
        psutil.virtual_memory = lambda: memory
        disk = shutil.disk_usage(ROOT)._replace(free=10 * FREE_RAM_BYTES)
        shutil.disk_usage = lambda _: disk
        print(json.dumps([answer(line) for line in json.load(sys.stdin)]))
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = [Path(folder, "src"), ROOT / "src"]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *sources], check=True)
        trees = [os.environ | {"PYTHONPATH": str(source), "SHARDWISE_HOME": folder} for source in sources]
        if options.runs:
            compare_times(trees, options.runs)
        if options.questions:
            compare_answers(trees, options.questions)


if __name__ == "__main__":
    main()
