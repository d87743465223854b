"""Generation from a model that is four times its budget, beside transformers' `device_map="auto"` (accelerate).

    python benchmarks/offload.py [memory] [warm] [cold] [gpu] [--quick] [--folder DIR]

The model is a Llama of about 1 GB with random weights, made in DIR, which should lie on the disk to be measured.
Memory is measured in a fresh process for each case. For speed, both engines live in one process and take turns token
by token; the figure is the median of the paired ratios. "Cold" drops the files from the page cache before each token.
"""

import argparse
import contextlib
import hashlib
import inspect
import json
import logging
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import shardwise
import shardwise.inference.loading  # so that it counts among the imports

MiB = 2**20
SIZES = {"hidden_size": 1280, "num_attention_heads": 20, "num_key_value_heads": 4, "vocab_size": 32000}
DENSE = {"intermediate_size": 4096, "num_hidden_layers": 22}
# case: (checkpoint, dtype, prompt tokens)
CASES = {
    "as stored": ("dense", "bfloat16", 4),
    "cast to fp32": ("dense", "float32", 4),
    ".bin": ("bin", "bfloat16", 4),
    "2,048-token prompt": ("dense", "bfloat16", 2048),
}
ENGINES = ("shardwise", "accelerate", "resident")
NEW_TOKENS = 4
SHARE = 4  # the model is this many times its budget


def checkpoint(root, kind):
    folder = root / kind
    if (folder / "config.json").exists():
        return folder
    with torch.device("meta"):
        model = LlamaForCausalLM(
            transformers.LlamaConfig(**SIZES, **DENSE, max_position_embeddings=4096, eos_token_id=None)
        )
    model = model.to(torch.bfloat16).to_empty(device="cpu").requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(64 * MiB, generator=generator) * 0.02).bfloat16()
    for weight in model.parameters():
        start = int(torch.randint(len(noise) - weight.numel(), (), generator=generator))
        weight.copy_(noise[start : start + weight.numel()].view_as(weight) + (weight.ndim == 1))
    if kind == "bin":
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        model.config.save_pretrained(folder)
    else:
        model.save_pretrained(folder, max_shard_size="400MB")
    os.sync()
    return folder


def weight_files(folder):
    return [*folder.glob("*.safetensors"), *folder.glob("*.bin")]


def budget_of(folder, dtype):
    return sum(file.stat().st_size for file in weight_files(folder)) * getattr(torch, dtype).itemsize // 2 // SHARE


def load(engine, folder, dtype, prompt_tokens, *, gpu=False):
    budget = budget_of(folder, dtype)
    if engine == "shardwise":
        # The CUDA context is outside accelerate's figure, so it is left out of ours.
        on = shardwise.Hardware(on=f"gpu:{budget},cpu", reserve=0) if gpu else f"cpu:{budget},disk"
        return shardwise.load(folder, shardwise.Settings(seq=prompt_tokens, new_tokens=64), on, dtype=dtype)[0]
    if engine == "resident":
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=0 if gpu else "cpu")
    memory = {0: budget, "cpu": 2**40} if gpu else {"cpu": budget}
    spill = folder.parent / "offloaded"
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="auto", max_memory=memory, offload_folder=spill
    )


def prompt(tokens):
    return torch.randint(SIZES["vocab_size"], (1, tokens), generator=torch.Generator().manual_seed(1))


def status_bytes(key):
    return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(key)) * 1024


def one_case(root, args):
    """Runs in a process of its own."""
    kind, dtype, tokens = CASES[args.case[0]]
    imports = status_bytes("VmRSS")
    model = load(args.engine, root / kind, dtype, tokens)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(prompt(tokens), max_new_tokens=NEW_TOKENS, **options)
    result = {
        "peak": status_bytes("VmHWM") - imports,
        "tokens": out.sequences[0, tokens:].tolist(),
        "logits": hashlib.sha256(torch.stack(out.logits).numpy().tobytes()).hexdigest(),
        "chunk": model.generation_config.prefill_chunk_size,
    }
    print(json.dumps(result))


def of_each_engine(script, *flags):
    """Run a script for each engine, in a fresh process that sees no GPU, and yield the JSON that it prints."""
    for engine in ENGINES:
        command = [sys.executable, script, "--engine", engine, *flags]
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        yield json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=no_gpu).stdout)


def memory(root, args):
    print(f"{'Peak above imports':22}{'budget':>10}{'shardwise':>11}{'accelerate':>12}  against the resident model")
    for case in args.case or CASES:
        kind, dtype, _ = CASES[case]
        budget = budget_of(checkpoint(root, kind), dtype)
        ours, theirs, resident = of_each_engine(__file__, "--folder", root, "--case", case)
        same = [f"{'same' if ours[key] == resident[key] else 'other'} {key}" for key in ("tokens", "logits")]
        print(
            f"{case:22}{budget / MiB:6.0f} MiB{ours['peak'] / budget:10.2f}×{theirs['peak'] / budget:11.2f}×  "
            + ", ".join(same + [f"chunks of {ours['chunk']}"] * bool(ours["chunk"]))
        )


class Stepper:
    """Greedy decoding, a token at a time, as `generate` does it."""

    def __init__(self, model, device):
        self.model, self.device, self.seconds, self.logits = model, device, [], None
        self.ids, self.cache = prompt(4).to(device), transformers.DynamicCache(config=model.config)

    @torch.no_grad()
    def step(self):
        start = time.perf_counter()
        self.logits = self.model(self.ids, **{CACHE_NAME: self.cache}, use_cache=True).logits[:, -1].cpu()
        self.ids = self.logits.argmax(-1, keepdim=True).to(self.device)
        self.seconds.append(time.perf_counter() - start)


CACHE_NAME = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"
WARM_UP = 3  # the prompt, and the passes in which shardwise notices a cold cache


def race(folder, tokens, *, dtype="bfloat16", before=lambda: None, gpu=False):
    """Our tokens a second, and the figures as a line."""
    device = "cuda" if gpu else "cpu"
    ours, theirs = (Stepper(load(engine, folder, dtype, 4, gpu=gpu), device) for engine in ("shardwise", "accelerate"))
    for turn in range(WARM_UP + tokens):
        for stepper in (ours, theirs)[:: 1 if turn % 2 else -1]:
            before()
            stepper.step()
        assert torch.equal(ours.logits, theirs.logits), "the engines disagree"
    ratios = [b / a for a, b in zip(ours.seconds[WARM_UP:], theirs.seconds[WARM_UP:], strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    rate, peer = (1 / statistics.median(each.seconds[WARM_UP:]) for each in (ours, theirs))
    line = f"{rate:.2f} tokens/s, accelerate {peer:.2f}: {middle:.2f}× (quartiles {low:.2f} to {high:.2f})"
    return ours.model, rate, line


def streamed_bytes(model):
    away = [
        name
        for name, place in model.hf_device_map.items()
        if place == "disk" or (model.device.type, place) == ("cuda", "cpu")
    ]
    tensors = (tensor for name in away if "embed" not in name for tensor in model.get_submodule(name).parameters())
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def warm(root, args):
    for dtype in ("bfloat16", "float32"):
        print(f"Warm, in {dtype}:", race(checkpoint(root, "dense"), args.tokens, dtype=dtype)[2])


def raw_rate(files):
    """The disk's own rate: direct reads of 4 MiB, four in flight, with nothing else to do."""

    def read(share):
        buffer, done = mmap.mmap(-1, 4 * MiB, flags=mmap.MAP_PRIVATE), 0
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for file in files:
            descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
            offsets = range(share * len(buffer), file.stat().st_size, 4 * len(buffer))
            done += sum(os.preadv(descriptor, [buffer], offset) for offset in offsets)
            os.close(descriptor)
        return done

    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(read, range(4))) / (time.perf_counter() - start)


def cold(root, args):
    files = weight_files(checkpoint(root, "dense"))

    def evict():
        time.sleep(0.05)  # what was fetched ahead lands first, so that it does not slow the other engine
        for file in files:
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    model, rate, line = race(root / "dense", args.tokens, before=evict)
    print("Cold:", line)
    # Back to back, since a turn's pause would let the ring read its next two blocks for free.
    stepper, rates, shares = Stepper(model, "cpu"), [], []
    for _ in range(max(args.tokens // 4, 2)):
        rates.append(raw_rate(files))
        for _ in range(5):
            stepper.step()
        rate = 4 / sum(stepper.seconds[-4:])
        shares.append(rate * streamed_bytes(model) / rates[-1])
        evict()
    print(f"      {statistics.median(shares):.0%} of the disk's raw {statistics.median(rates) / MiB:,.0f} MiB/s")


def gpu(root, args):
    if not torch.cuda.is_available():
        print("From RAM to a GPU: not run, as there is no GPU")
        return
    torch.backends.cuda.enable_cudnn_sdp(False)  # as shardwise does for itself, so that only the offloading differs
    model, rate, line = race(checkpoint(root, "dense"), args.tokens, gpu=True)
    print(f"From RAM to {torch.cuda.get_device_name()}:", line)
    source = torch.empty(256 * MiB, dtype=torch.uint8, pin_memory=True)
    target, seconds = source.cuda(), []
    for _ in range(8):
        start = time.perf_counter()
        target.copy_(source)
        seconds.append(time.perf_counter() - start)
    link, stepper = source.nbytes / statistics.median(seconds), Stepper(model, "cuda")
    for _ in range(WARM_UP + args.tokens):
        stepper.step()
    rate = args.tokens / sum(stepper.seconds[WARM_UP:])
    print(f"      {rate * streamed_bytes(model) / link:.0%} of the link's measured {link / 1e9:.1f} GB/s")


def run(doc, parts, one_engine, own_flags):
    """Run the parts that the command line names, or `one_engine` in a process that `of_each_engine` started."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--quick", action="store_true", help="the GPU part if there is a GPU, else the warm one")
    parser.add_argument("--folder", type=Path, help="keeps the models between runs")
    parser.add_argument("--tokens", type=int, default=20, help="timed for each engine")
    parser.add_argument("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    for flag, options in own_flags.items():
        parser.add_argument(flag, **options)
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(parts)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    names = args.parts or (["gpu" if torch.cuda.is_available() else "warm"] if args.quick else parts)
    with contextlib.nullcontext(args.folder) if args.folder else tempfile.TemporaryDirectory() as root:
        os.environ["SHARDWISE_HOME"] = str(Path(root) / "home")
        for part in [one_engine] if args.engine else map(parts.get, names):
            part(Path(root), args)


def main():
    case = {"action": "append", "choices": CASES, "help": "of the memory part; default: all"}
    run(__doc__, {"memory": memory, "warm": warm, "cold": cold, "gpu": gpu}, one_case, {"--case": case})


if __name__ == "__main__":
    main()
