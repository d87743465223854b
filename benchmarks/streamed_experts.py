"""Generation from a mixture of experts that is four times its budget, beside `device_map="auto"` (accelerate).

    python benchmarks/streamed_experts.py [memory] [cold] [warm] [gpu] [--quick] [--folder DIR]

The model is a Qwen3-MoE of 1.6 GB with random weights and 4 of 64 experts active, made in DIR, which should lie on the
disk to be measured. Both engines live in one process and take turns token by token; a speed is the median of the paired
ratios. They are fed random tokens, since a random model's own choices soon repeat, and would always hit the cache.
"Cold" drops all files from the page cache before each token, and its bytes are those that came from the disk.
"""

import argparse
import contextlib
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers
from offload import CACHE_NAME, MiB, budget_of, load, prompt, raw_rate, status_bytes, weight_files
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import shardwise

CONFIG = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 32000}
CONFIG |= {"num_hidden_layers": 8, "moe_intermediate_size": 512, "num_experts": 64, "num_experts_per_tok": 4}
DTYPE = "bfloat16"
PROMPT_TOKENS, LONG_PROMPT_TOKENS, WARM_UP = 32, 1024, 2
MOST_READ, LEAST_SPEEDUP = 1.2, 8  # the targets


def checkpoint(root):
    folder = root / "mixture"
    if not (folder / "config.json").exists():
        with torch.device("meta"):
            model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**CONFIG, eos_token_id=None))
        model = model.to(torch.bfloat16).to_empty(device="cpu").requires_grad_(False)
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            # An embedding that outweighs the blocks' outputs makes the routing follow the token, and so be even.
            weight.normal_(float(weight.ndim == 1), 1.0 if "embed" in name else 0.02)
        model.save_pretrained(folder, max_shard_size="500MB")
        os.sync()
    return folder


def disk_bytes():
    return psutil.Process().io_counters().read_bytes


class Engine:
    """One model, fed a pass at a time."""

    def __init__(self, model, device):
        self.model, self.device, self.cache = model, device, transformers.DynamicCache(config=model.config)
        self.seconds, self.read, self.logits = [], [], None

    @torch.no_grad()
    def step(self, ids):
        before, start = disk_bytes(), time.perf_counter()
        out = self.model(ids.to(self.device), **{CACHE_NAME: self.cache}, use_cache=True, logits_to_keep=1)
        self.logits = out.logits.cpu()
        self.seconds.append(time.perf_counter() - start)
        self.read.append(disk_bytes() - before)


def race(ours, theirs, tokens, before=lambda: None):
    ids = prompt(PROMPT_TOKENS + WARM_UP + tokens) % ours.model.config.vocab_size
    for turn, step in enumerate((ids[:, :PROMPT_TOKENS], *ids[:, PROMPT_TOKENS:].split(1, dim=1))):
        for engine in (ours, theirs)[:: 1 if turn % 2 else -1]:
            before()
            engine.step(step)
        # On a GPU, transformers may run a token's experts by another kernel than shardwise does.
        exact = {"rtol": 0, "atol": 0 if ours.device == "cpu" else 0.1}
        torch.testing.assert_close(ours.logits, theirs.logits, **exact)
    mine, peers = (engine.seconds[-tokens:] for engine in (ours, theirs))
    low, middle, high = statistics.quantiles([b / a for a, b in zip(mine, peers, strict=True)], n=4)
    rate, peer = 1 / statistics.median(mine), 1 / statistics.median(peers)
    return f"{rate:.2f} tokens/s, accelerate {peer:.2f}: {middle:.1f}× (quartiles {low:.1f} to {high:.1f})"


def engines(folder, *, gpu=False):
    names = ("shardwise", "accelerate")
    return [Engine(load(name, folder, DTYPE, PROMPT_TOKENS, gpu=gpu), "cuda" if gpu else "cpu") for name in names]


def expert_bytes(config):
    """Of one expert in every block."""
    return config.num_hidden_layers * 3 * config.hidden_size * config.moe_intermediate_size * 2


def evict(root):
    for file in filter(Path.is_file, root.rglob("*")):  # accelerate's copy too
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def smallest_cache(folder):
    """Return our model with the budget that holds the dense weights, and hardly an expert."""
    settings = shardwise.Settings(seq=PROMPT_TOKENS, new_tokens=64, precision="bf16-true")
    ram = shardwise.plan(folder, settings, f"cpu:{budget_of(folder, DTYPE)},disk").prediction.devices[0]
    kept = 2 * CONFIG["num_experts_per_tok"] / ram.cached_experts
    return shardwise.load(
        folder, settings, f"cpu:{ram.capacity_bytes - int(ram.expert_cache_bytes * (1 - kept)) + 4 * MiB},disk"
    )[0]


def cold(root, args):
    folder = checkpoint(root)
    ours, theirs = engines(folder)
    config = ours.model.config
    needed = expert_bytes(config) * config.num_experts_per_tok
    for name, engine in (
        ("a quarter of the model", ours),
        ("dense weights only", Engine(smallest_cache(folder), "cpu")),
    ):
        theirs = Engine(theirs.model, "cpu")
        print(f"Cold, room for {name}:", race(engine, theirs, args.tokens, lambda: evict(root)))
        read, peer = engine.read[-args.tokens :], statistics.mean(theirs.read[-args.tokens :])
        print(
            f"      a token reads {statistics.mean(read) / needed:.2f}× the {needed / MiB:.0f} MiB of its experts"
            f" (at most {max(read) / needed:.2f}×), accelerate {peer / needed:.1f}×;"
            f" the prompt {engine.read[0] / (expert_bytes(config) * config.num_experts):.2f}× all experts"
        )
    print(f"      The targets are {LEAST_SPEEDUP}× the speed, and {MOST_READ}× the bytes.")
    rate = raw_rate(weight_files(folder))
    settings = shardwise.Settings(seq=PROMPT_TOKENS, new_tokens=64, precision="bf16-true")
    timing = shardwise.plan(folder, settings, f"cpu:{budget_of(folder, DTYPE)},disk").prediction.timing
    print(f"      Predicted for the first: {timing.decode_tokens_per_second:.2f} tokens/s, by {timing.basis}.", end=" ")
    print(f"The disk's raw rate is {rate / MiB:,.0f} MiB/s.")


def warm(root, args):
    folder = checkpoint(root)
    for file in weight_files(folder):
        file.read_bytes()
    print("Warm:", race(*engines(folder), args.tokens))


def gpu(root, args):
    if not torch.cuda.is_available():
        print("From RAM to a GPU: not run, as there is no GPU")
        return
    torch.backends.cuda.enable_cudnn_sdp(False)  # as shardwise does for itself, so that only the offloading differs
    folder = checkpoint(root)
    print(f"From RAM to {torch.cuda.get_device_name()}:", race(*engines(folder, gpu=True), args.tokens))


def one_peak(engine, folder, tokens):
    """Runs in a process of its own."""
    imports = status_bytes("VmRSS")
    model = load(engine, folder, DTYPE, tokens)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(prompt(tokens), max_new_tokens=4, **options)
    peak = status_bytes("VmHWM") - imports
    print(json.dumps({"peak": peak, "logits": torch.stack(out.logits)[..., :4096].tolist()}))


def memory(root, args):
    budget = budget_of(checkpoint(root), DTYPE)
    for tokens in (PROMPT_TOKENS, LONG_PROMPT_TOKENS):
        found = []
        for engine in ("shardwise", "accelerate", "resident"):
            command = [sys.executable, __file__, "--folder", root, "--engine", engine, "--tokens", str(tokens)]
            no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            found.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=no_gpu).stdout))
        ours, theirs, resident = found
        print(
            f"Peak above imports with a prompt of {tokens:,}: {ours['peak'] / budget:.2f}× the budget of"
            f" {budget / MiB:.0f} MiB, accelerate {theirs['peak'] / budget:.2f}×;"
            f" {'the same' if ours['logits'] == resident['logits'] else 'other'} logits as the resident model"
        )


def main():
    parts = {"memory": memory, "cold": cold, "warm": warm, "gpu": gpu}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--quick", action="store_true", help="the GPU part if there is a GPU, else the warm one")
    parser.add_argument("--folder", type=Path, help="keeps the model between runs")
    parser.add_argument("--tokens", type=int, default=20, help="timed for each engine")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    with contextlib.nullcontext(args.folder) if args.folder else tempfile.TemporaryDirectory() as root:
        os.environ["SHARDWISE_HOME"] = str(Path(root) / "home")
        if args.engine:
            return one_peak(args.engine, Path(root) / "mixture", args.tokens)
        for name in args.parts or (["gpu" if torch.cuda.is_available() else "warm"] if args.quick else parts):
            parts[name](Path(root), args)
    return None


if __name__ == "__main__":
    main()
