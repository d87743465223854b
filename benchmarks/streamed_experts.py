"""Generation from a mixture of experts that is four times its budget, beside `device_map="auto"` (accelerate).

    python benchmarks/streamed_experts.py [memory] [cold] [warm] [gpu] [--quick] [--folder DIR]

The model is a Qwen3-MoE of 1.7 GiB with random weights and 4 of 64 experts active, made in DIR, which should lie on the
disk to be measured. All engines live in one process and take turns token by token; a speed is the median of the paired
ratios. They are fed random tokens, since a random model's own choices soon repeat, and would always hit the cache.
"Cold" drops all files from the page cache before each token, and its bytes are those that came from the disk.
"""

import json
import os
import statistics
import time
from pathlib import Path

import accelerate
import psutil
import torch
import transformers
from offload import CACHE_NAME, MiB, budget_of, load, of_each_engine, prompt, raw_rate, run, status_bytes, weight_files
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import shardwise

CONFIG = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 32000}
CONFIG |= {"num_hidden_layers": 8, "moe_intermediate_size": 512, "num_experts": 64, "num_experts_per_tok": 4}
STORED_BYTES = 2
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

    def __init__(self, model, device="cpu"):
        self.model, self.device, self.cache = model, device, transformers.DynamicCache(config=model.config)
        self.seconds, self.cpu_seconds, self.read, self.logits = [], [], [], None

    @torch.no_grad()
    def step(self, ids):
        before, start, cpu_start = disk_bytes(), time.perf_counter(), time.process_time()
        out = self.model(ids.to(self.device), **{CACHE_NAME: self.cache}, use_cache=True, logits_to_keep=1)
        self.logits = out.logits.cpu()
        self.seconds.append(time.perf_counter() - start)
        self.cpu_seconds.append(time.process_time() - cpu_start)
        self.read.append(disk_bytes() - before)


def race(title, models, tokens, device="cpu", before=lambda: None):
    """Print each model's speed, the speed of the first over it, and the bytes that it read."""
    engines = {name: Engine(model, device) for name, model in models.items()}
    ours = next(iter(engines.values()))
    config = ours.model.config
    ids = prompt(PROMPT_TOKENS + WARM_UP + tokens) % config.vocab_size
    for turn, step in enumerate((ids[:, :PROMPT_TOKENS], *ids[:, PROMPT_TOKENS:].split(1, dim=1))):
        for engine in list(engines.values())[:: 1 if turn % 2 else -1]:
            before()
            engine.step(step)
        if device == "cpu":  # on a GPU, transformers may choose another kernel for the experts than shardwise does
            assert all(torch.equal(ours.logits, each.logits) for each in engines.values()), "the engines disagree"
    expert_bytes = config.num_hidden_layers * 3 * config.hidden_size * config.moe_intermediate_size * STORED_BYTES
    needed = expert_bytes * config.num_experts_per_tok
    print(f"{title}; a token's experts are {needed / MiB:.0f} MiB, and the load average is {os.getloadavg()[0]:.1f}")
    print(f"{'':34}tokens/s  ours over it (quartiles)  by CPU time  read: mean, most  prompt, of all experts")
    for name, engine in engines.items():
        wall, cpu = (
            [b / a for a, b in zip(getattr(ours, kind)[-tokens:], getattr(engine, kind)[-tokens:], strict=True)]
            for kind in ("seconds", "cpu_seconds")
        )
        (low, middle, high), read = statistics.quantiles(wall, n=4), engine.read[-tokens:]
        print(
            f"  {name:32}{1 / statistics.median(engine.seconds[-tokens:]):8.2f}"
            f"{middle:9.2f}× ({low:5.2f} to {high:5.2f})"
            f"{statistics.median(cpu):12.2f}×{statistics.mean(read) / needed:11.2f}×{max(read) / needed:6.2f}×"
            f"{engine.read[0] / (expert_bytes * config.num_experts):10.2f}×"
        )


def evict(root):
    for file in filter(Path.is_file, root.rglob("*")):  # accelerate's copies too
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def room(dtype):
    precision = "fp32" if dtype == "float32" else "bf16-true"
    return shardwise.Settings(seq=PROMPT_TOKENS, new_tokens=64, precision=precision)


def with_smallest_cache(folder, dtype):
    """Return our model under a budget that holds the dense weights, and hardly an expert."""
    ram = shardwise.plan(folder, room(dtype), f"cpu:{budget_of(folder, dtype)},disk").prediction.devices[0]
    spared = 1 - 3 * CONFIG["num_experts_per_tok"] / ram.cached_experts
    budget = ram.capacity_bytes - int(spared * ram.expert_cache_bytes)
    return shardwise.load(folder, room(dtype), f"cpu:{budget},disk")[0]


def resident(folder, dtype):
    model = load("resident", folder, dtype, PROMPT_TOKENS)
    for weight in model.parameters():
        weight.data = weight.data.clone()  # some are mapped files, which would be dropped with the page cache
    return model


def cold(root, args):
    folder, dtype = checkpoint(root), args.dtype
    ours, auto = (load(name, folder, dtype, PROMPT_TOKENS) for name in ("shardwise", "accelerate"))
    dispatched = accelerate.dispatch_model(resident(folder, dtype), auto.hf_device_map, offload_dir=root / "dispatched")
    models = {
        "shardwise": ours,
        "shardwise, with hardly a cache": with_smallest_cache(folder, dtype),
        'device_map="auto"': auto,
        "accelerate's dispatch_model": dispatched,
        "resident, which reads nothing": resident(folder, dtype),
    }
    race("Cold", models, args.tokens, before=lambda: evict(root))
    timing = shardwise.plan(folder, room(dtype), f"cpu:{budget_of(folder, dtype)},disk").prediction.timing
    print(f"The targets are {LEAST_SPEEDUP}× accelerate's speed, and at most {MOST_READ}× read.")
    print(f"Predicted: {timing.decode_tokens_per_second:.2f} tokens/s, by {timing.basis}.", end=" ")
    print(f"The disk's raw rate is {raw_rate(weight_files(folder)) / MiB:,.0f} MiB/s.")


def warm(root, args):
    folder, dtype = checkpoint(root), args.dtype
    for file in weight_files(folder):
        file.read_bytes()
    blocks = room(dtype).replace(stack="transformers")
    models = {
        "shardwise": load("shardwise", folder, dtype, PROMPT_TOKENS),
        "shardwise, by whole blocks": shardwise.load(folder, blocks, f"cpu:{budget_of(folder, dtype)},disk")[0],
        'device_map="auto"': load("accelerate", folder, dtype, PROMPT_TOKENS),
    }
    race("Warm", models, args.tokens)


def gpu(root, args):
    if not torch.cuda.is_available():
        print("To a GPU: not run, as there is no GPU")
        return
    torch.backends.cuda.enable_cudnn_sdp(False)  # as shardwise does for itself, so that only the offloading differs
    folder, dtype, card = checkpoint(root), args.dtype, torch.cuda.get_device_name()
    models = {name: load(name, folder, dtype, PROMPT_TOKENS, gpu=True) for name in ("shardwise", "accelerate")}
    race(f"From RAM to {card}", models, args.tokens, "cuda")
    budget = budget_of(folder, dtype)
    placed = {"device_map": "auto", "max_memory": {0: budget, "cpu": 0}, "offload_folder": root / "offloaded"}
    models = {
        "shardwise": shardwise.load(folder, room(dtype), shardwise.Hardware(on=f"gpu:{budget},disk", reserve=0))[0],
        "accelerate": Qwen3MoeForCausalLM.from_pretrained(folder, dtype=dtype, **placed),
    }
    race(f"From a cold disk to {card}", models, args.tokens, "cuda", lambda: evict(root))


def one_peak(root, args):
    """Runs in a process of its own."""
    imports = status_bytes("VmRSS")
    model = load(args.engine, checkpoint(root), args.dtype, args.tokens)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(prompt(args.tokens), max_new_tokens=4, **options)
    peak = status_bytes("VmHWM") - imports
    print(json.dumps({"peak": peak, "logits": torch.stack(out.logits).tolist()}))


def memory(root, args):
    budget = budget_of(checkpoint(root), args.dtype)
    for tokens in (PROMPT_TOKENS, LONG_PROMPT_TOKENS):
        flags = "--folder", root, "--tokens", str(tokens), "--dtype", args.dtype
        ours, theirs, whole = of_each_engine(__file__, *flags)
        print(
            f"Peak above imports with a prompt of {tokens:,}: {ours['peak'] / budget:.2f}× the budget of"
            f" {budget / MiB:.0f} MiB, accelerate {theirs['peak'] / budget:.2f}×;"
            f" {'the same' if ours['logits'] == whole['logits'] else 'other'} logits as the resident model"
        )


def main():
    dtype = {"default": "bfloat16", "choices": ("bfloat16", "float32"), "help": "to compute in"}
    run(__doc__, {"memory": memory, "cold": cold, "warm": warm, "gpu": gpu}, one_peak, {"--dtype": dtype})


if __name__ == "__main__":
    main()
