"""How close the trace is to a real run on the CPU, and how long it takes.

    python benchmarks/trace_accuracy.py [--cases 100] [--seed 0] [--quick]

Cases are drawn afresh: architecture, sizes, task, precision, attention, optimizer, recomputation and LoRA. The truth
is a plain transformers loop under the CPU allocator's events. The peer is torch's own way to trace: the same loop on
FakeTensors under its MemTracker.
"""

import argparse
import contextlib
import io
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import shardwise
from tests.cost.cases import FAMILIES, draw_config
from tests.tracing import reference
from tests.tracing.zoo import ZOO

TARGET_ERROR = 0.005
TARGET_SECONDS = 10
SIZES = {"vocab_size": (256, 256, 1000, 4096), "intermediate_size": (96, 160, 384), "hidden_size": (64, 128, 192)}
WITHOUT_LORA = ("mamba", "nemotron_h")  # peft refuses their output projections


def draw(rng):
    name = rng.choice(sorted({*ZOO, *FAMILIES}))
    if name in FAMILIES:
        config = draw_config(name, rng)
    else:
        config = {key: rng.choice(SIZES[key]) if key in SIZES else value for key, value in ZOO[name].items()}
    task = rng.choice(["train", "train", "train", "forward", "forward" if name == "bert" else "generate"])
    chosen = {
        "task": task,
        "batch": rng.choice([1, 2, 3]),
        "seq": rng.choice([16, 24, 40] if name == "mamba" else [16, 40, 100, 200]),
        "precision": rng.choice(["fp32", "bf16-mixed", "bf16-true"]),
        "attention": rng.choice(["sdpa", "eager"]),
    }
    if task == "generate":
        chosen["new_tokens"] = rng.choice([2, 8, 24])
    if task == "train":
        chosen["optimizer"] = rng.choice(sorted(reference.OPTIMIZERS))
        chosen["optimizer_impl"] = rng.choice(["loop", "foreach", *["fused"] * (chosen["optimizer"] != "rmsprop")])
        chosen["recompute"] = rng.choice(["none", "none", "full"])
        chosen["lora"] = None if name in WITHOUT_LORA else rng.choice([None, None, 8])
    return config, shardwise.Settings(**chosen)


def accuracy(cases, seed):
    rng, errors = random.Random(seed), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(cases):
            config, settings = draw(rng)
            (Path(folder) / "config.json").write_text(json.dumps(config))
            with contextlib.redirect_stderr(io.StringIO()):
                traced = shardwise.estimate(folder, settings, "cpu", trace=True).peak_bytes
            error = traced / reference.true_peak(config, settings) - 1
            errors.append(abs(error))
            if abs(error) > TARGET_ERROR:
                print(f"  {error:+.2%} {config} {settings.given()}", flush=True)
    print(
        f"{cases} cases: median error {statistics.median(errors):.3%}, worst {max(errors):.3%}; "
        f"{sum(error <= TARGET_ERROR for error in errors)} within {TARGET_ERROR:.1%}"
    )
    return max(errors) <= TARGET_ERROR


def peer_peak(config, settings):
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from torch.nn.modules.module import register_module_forward_pre_hook

    with FakeTensorMode(allow_non_fake_inputs=True):
        model, tracker = reference.build(config, settings), MemTracker()
        tracker.track_external(model)
        # The tracker refuses a second step unless it is reset, before its own hooks run.
        reset = register_module_forward_pre_hook(
            lambda module, _: tracker.reset_mod_stats() if module is model else None
        )
        with reset, tracker:
            reference.work(model, settings)
    return next(iter(tracker.get_tracker_snapshot("peak").values()))["Total"]


def speed(with_peer):
    from shardwise.models.read import read_model
    from shardwise.tracing import predict  # noqa: F401  (imports are not timed)

    settings = shardwise.Settings(task="train", batch=1, seq=4096, precision="bf16-true")

    def timed(label, work):
        start = time.process_time()
        peak = work()
        seconds = time.process_time() - start
        print(f"{label}: {peak / 2**30:.2f} GiB in {seconds:.1f} CPU s", flush=True)
        return seconds

    def ours(name):
        return timed(name, lambda: shardwise.estimate(name, settings, "cpu:1TiB", trace=True).peak_bytes)

    print("Training at 4,096 tokens")
    seconds = ours("llama-3.1-70b")
    if with_peer:  # which takes many minutes on the 70B
        ours("llama-3.2-1b")
        timed("  under FakeTensor and MemTracker", lambda: peer_peak(read_model("llama-3.2-1b").config, settings))
    return seconds < TARGET_SECONDS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="10 cases, and no peer")
    parser.add_argument("--only", choices=["speed", "accuracy"])
    args = parser.parse_args()
    fast = args.only == "accuracy" or speed(with_peer=not args.quick)
    close = args.only == "speed" or accuracy(10 if args.quick else args.cases, args.seed)
    sys.exit(not (fast and close))
