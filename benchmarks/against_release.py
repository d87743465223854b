"""The answers of `estimate` and `plan` beside those of an earlier commit, and how long they take.

python benchmarks/against_release.py [COMMIT] [--questions N] [--runs N]

Needs the repository's history. Each of that commit's presets gets N drawn questions. It lists those that are now
refused, the JSON keys that are lost, and the figures that moved most.
"""

import argparse
import contextlib
import io
import json
import os
import random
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
    "estimate llama-3.1-8b --task generate --on rtx-4090",
    "estimate llama-3.1-8b --on rtx-4090",
    "estimate deepseek-v3 --task train --on 256xh100 --pp 8",
    "plan llama-3.1-8b --task train --on 8xh100",
    "plan llama-3.1-70b --task train --on 64xh100 --global-batch 512",
    "plan llama-3.1-405b --task train --on 1024xh100",
    "plan llama-3.3-70b --task generate --on rtx-4090,cpu:64GiB,disk",
)
KEYED_BY_DATA = (".device_map", ".parts")  # their keys are modules, and what happens to be alive or to take time
MOST_LISTED = 5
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
    return {"status": status, "answer": json.loads(out.getvalue() or "null")}


def lost_keys(old, new, path=""):
    """The paths at which `old` has a key and `new` has not. Lists are compared by their first entries."""
    if isinstance(old, list) and isinstance(new, list):
        return lost_keys(old[0], new[0], path) if old and new else []
    if not (isinstance(old, dict) and isinstance(new, dict)) or path.endswith(KEYED_BY_DATA):
        return []
    gone = [f"{path}.{key}" for key in old if key not in new]
    return gone + [each for key in old if key in new for each in lost_keys(old[key], new[key], f"{path}.{key}")]


def answers(lines, env):
    command = [sys.executable, __file__, "--answer"]
    return json.loads(subprocess.check_output(command, input=json.dumps(lines), env=env, text=True))


def compare_answers(trees, questions):
    presets = [row["name"] for row in answers(["models"], trees[0])[0]["answer"]["models"]]
    lines = draw_questions(presets, questions)
    statuses, lost, changes = Counter(), Counter(), {"peak_bytes": [], "tokens_per_second": []}
    for line, before, now in zip(lines, *(answers(lines, env) for env in trees), strict=True):
        statuses[f"{before['status']} to {now['status']}"] += 1
        old, new = before["answer"], now["answer"]
        if old and not new:
            print(f"now refused: {line}")
        lost.update(lost_keys(old, new))
        if old and new and line.startswith("estimate"):
            for key, found in changes.items():
                found += [(new[key] / old[key] - 1, line)] if old[key] and new[key] else []
    print(f"{len(lines):,} questions on {len(presets)} presets. Exit statuses:", dict(statuses))
    print("Keys that are lost:", dict(lost) or "none")
    for key, found in changes.items():
        print(f"{key} of estimates moves by {statistics.median(abs(change) for change, _ in found):.1%} (median)")
        for change, line in sorted(found, key=lambda pair: -abs(pair[0]))[:MOST_LISTED]:
            print(f"  {change:+.0%} {line}")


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
