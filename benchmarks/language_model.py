"""`bench lm` beside fairscale's Pipe: the same model, words, stages and cores.

python benchmarks/language_model.py --data DIR [--stages N] [--batch N] [--steps N]

Each side runs in a fresh process, with glibc's allocator as it comes and then tuned to keep freed memory. Without
--data the words are random, with as many kinds as WikiText-2. On GPUs both sides run in fp32, so that the losses can be
compared, and ours once more in fp16.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import median

import torch

from shardwise.bench.lm.corpus import load_corpus
from shardwise.bench.lm.model import build_model, windows
from shardwise.meter.clock import now
from shardwise.spec.commands.bench import LmBenchmark

ALLOCATORS = {"default": {}, "tuned": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}}
WIKITEXT_WORDS = 28_781  # without the reserved entries
GPUS = torch.cuda.device_count()


def fairscale_side(args):
    """A plain training loop around Pipe. Recomputation is off, which is its fastest setting."""
    from fairscale.nn import Pipe

    benchmark, corpus = LmBenchmark(batch=args.batch), load_corpus(args.data)
    balance = [int(size) for size in args.peer.split(",")]
    devices = [torch.device("cuda", index) if GPUS else torch.device("cpu") for index in range(len(balance))]

    def train(steps):
        model = Pipe(
            build_model(benchmark, corpus.vocabulary), balance, devices=devices, chunks=len(balance), checkpoint="never"
        )
        optimizer = torch.optim.Adam(model.parameters(), lr=benchmark.lr, fused=True)
        for inputs, targets in islice(windows(corpus.train, benchmark.batch, benchmark.seq), steps):
            start = now(*devices)
            logits = model(inputs.to(devices[0])).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, targets.to(devices[-1]).flatten())
            del logits
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield now(*devices) - start, loss.item()

    list(train(1))  # warms up the kernels and the allocator
    seconds, losses = zip(*train(args.steps), strict=True)
    if GPUS:
        peak = max(map(torch.cuda.max_memory_allocated, devices))
    else:  # its stages run in threads of one process, so this is the resident size of all
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"losses": losses, "runs": [{"samples_seconds": seconds, "peak_bytes": [peak]}]}), flush=True)
    os._exit(0)  # Pipe's worker threads can abort an ordinary exit


def child(command, allocator):
    done = subprocess.run([sys.executable, *map(str, command)], env=os.environ | allocator, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout)


def describe(name, results, args):
    runs = [result["runs"][0] for result in results]
    rate = args.batch * LmBenchmark().seq / median(seconds for run in runs for seconds in run["samples_seconds"])
    peaks = ", ".join(f"{peak / 2**20:,.0f}" for peak in runs[0]["peak_bytes"])
    print(f"  {name:16}{rate:12,.0f} words/s   last loss {results[0]['losses'][-1]:.5f}   peak {peaks} MiB", flush=True)
    return rate


def compare(args):
    sizes = ["--data", args.data, "--batch", args.batch, "--steps", args.steps]
    devices = ["--num-gpus", min(GPUS, args.stages)] if GPUS else ["--on", f"{args.stages}xcpu"]
    ours_command = ["-m", "shardwise", "bench", "lm", *sizes, *devices, "--eval-steps", 1, "--json"]
    for name in args.allocator or (["default"] if GPUS else ALLOCATORS):
        ours, peer = [], []
        for _ in range(args.rounds):
            ours.append(child([*ours_command, "--precision", "fp32"], ALLOCATORS[name]))
            if importlib.util.find_spec("fairscale"):
                balance = ",".join(map(str, ours[0]["balance"]))
                peer.append(child([__file__, *sizes, "--peer", balance], ALLOCATORS[name]))
        print(f"{name} allocator, stages of {ours[0]['balance']}, on {ours[0]['machine']['devices'][0]}")
        rate = describe("shardwise", ours, args)
        if GPUS:
            describe("shardwise, fp16", [child(ours_command, ALLOCATORS[name])], args)
        if not peer:
            print("  fairscale is not installed, so there is nothing to compare with")
            continue
        ratio = rate / describe("fairscale", peer, args)
        gap = max(abs(a - b) for a, b in zip(ours[0]["losses"], peer[0]["losses"], strict=True))
        print(f"  {ratio:.2f} times fairscale's words/s; the loss curves differ by at most {gap:.1e}", flush=True)


def write_random_words(folder, count):
    draw = random.Random(0)
    words = [f"w{number}" for number in range(WIKITEXT_WORDS)]
    text = words + draw.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=count)
    draw.shuffle(text)
    for split, size in (("train", len(text)), ("valid", 10_000), ("test", 10_000)):
        (folder / f"{split}.txt").write_text(" ".join(text[:size]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    reference = os.environ.get("SHARDWISE_REFERENCE_DATA")
    parser.add_argument("--data", default=reference and Path(reference) / "wikitext-2")
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--batch", type=int, default=500, help="fairscale takes about 9 GB at 500")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3, help="take turns this many times")
    parser.add_argument("--allocator", choices=ALLOCATORS, action="append")
    parser.add_argument("--quick", action="store_true", help="random words, and on CPUs a batch of 48")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        fairscale_side(args)
        return
    if args.quick:
        args.data, args.batch, args.rounds = None, args.batch if GPUS else 48, 1
    with tempfile.TemporaryDirectory() as folder:
        if args.data is None:
            args.data = Path(folder)
            write_random_words(args.data, args.batch * LmBenchmark().seq * args.steps)
        compare(args)


if __name__ == "__main__":
    main()
