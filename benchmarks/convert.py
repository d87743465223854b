"""Memory and time of `checkpoint convert`, beside `from_pretrained` + `save_pretrained`.

    python benchmarks/convert.py [--gigabytes 4] [--repeats 3] [--cases reshard cast bin] [--quick]

A random Llama is written once. Each contender then converts it in a fresh process, and they take turns. Memory is the
peak resident size above the process after its imports (Linux only). The peer does not wait for the disk and we do by
default, so both are timed both ways.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from transformers import LlamaConfig, LlamaForCausalLM

from shardwise.checkpoint import ConvertOptions, convert

SHARD_BYTES = 2 * 10**9
WIDTH, INNER, VOCABULARY = 2048, 5632, 32000
CASES = {"reshard": ("safetensors", None), "cast": ("safetensors", "float16"), "bin": ("bin", None)}


def write_sources(folder, gigabytes, kinds):
    """Returns the bytes of the model and of its largest tensor."""
    block_bytes, ends_bytes = 2 * (4 * WIDTH**2 + 3 * WIDTH * INNER), 4 * WIDTH * VOCABULARY
    layers = max(1, round((gigabytes * 1e9 - ends_bytes) / block_bytes))
    config = LlamaConfig(
        hidden_size=WIDTH, intermediate_size=INNER, vocab_size=VOCABULARY, num_hidden_layers=layers, dtype="bfloat16"
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    noise = torch.randn(WIDTH * VOCABULARY + 1000, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    for number, parameter in enumerate(model.to_empty(device="cpu").parameters()):
        parameter.data.view(-1).copy_(noise[number : number + parameter.numel()])
    if "safetensors" in kinds:
        model.save_pretrained(folder / "safetensors", max_shard_size="1GB")
    if "bin" in kinds:
        config.save_pretrained(folder / "bin")
        torch.save(model.state_dict(), folder / "bin" / "pytorch_model.bin")
    os.sync()
    sizes = [parameter.nbytes for parameter in model.parameters()]
    return sum(sizes), max(sizes)


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def contend(who, source, destination, dtype):
    """Runs in a process of its own."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status_bytes("VmRSS"), time.perf_counter()
    if who != "peer":
        options = ConvertOptions(flush=who == "shardwise")
        convert(source, destination, max_shard_size=SHARD_BYTES, dtype=dtype or None, options=options)
    else:
        model = LlamaForCausalLM.from_pretrained(source, dtype=dtype or "auto")
        model.save_pretrained(destination, max_shard_size=SHARD_BYTES)
    seconds = time.perf_counter() - start
    for path in Path(destination).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    flushed = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "flushed": flushed, "bytes": status_bytes("VmHWM") - before}))


def run(who, source, destination, dtype):
    shutil.rmtree(destination, ignore_errors=True)
    for path in source.iterdir():  # into the page cache, or whoever goes first pays for the others
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    command = [sys.executable, __file__, "--contend", who, source, destination, dtype or ""]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def same_tensors(one, other):
    def files(folder):
        opened = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
        return {name: file for file in opened for name in file.keys()}  # noqa: SIM118

    ours, theirs = files(one), files(other)
    return ours.keys() == theirs.keys() and all(
        torch.equal(ours[name].get_tensor(name), theirs[name].get_tensor(name)) for name in ours
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", help="where to write; default: the system's temporary folder")
    parser.add_argument("--quick", action="store_true", help="a small model, once")
    parser.add_argument("--contend", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.contend:
        return contend(*args.contend)
    if args.quick:
        args.gigabytes, args.repeats, args.cases = 0.5, 1, ["reshard"]
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        folder = Path(scratch)
        total, largest = write_sources(folder, args.gigabytes, {CASES[case][0] for case in args.cases})
        bound = (SHARD_BYTES + largest) / 2**20
        print(f"{total / 1e9:.2f} GB in bf16; one shard plus the largest tensor is {bound:,.0f} MiB")
        print(
            "case     flushed: ours s  peer s  ratio   not flushed: ours s  peer s  ratio   ours MiB  peer MiB  equal"
        )
        for case in args.cases:
            kind, dtype = CASES[case]
            pairs = [
                [run(who, folder / kind, folder / who, dtype) for who in ("shardwise", "unflushed", "peer")]
                for _ in range(args.repeats)
            ]
            ours, unflushed, peer = (
                {key: statistics.median(one[key] for one in runs) for key in runs[0]}
                for runs in zip(*pairs, strict=True)
            )
            equal = same_tensors(folder / "shardwise", folder / "peer")
            print(
                f"{case:<9}{ours['seconds']:15.2f}{peer['flushed']:8.2f}{ours['seconds'] / peer['flushed']:7.2f}"
                f"{unflushed['seconds']:22.2f}{peer['seconds']:8.2f}{unflushed['seconds'] / peer['seconds']:7.2f}"
                f"{ours['bytes'] / 2**20:11,.0f}{peer['bytes'] / 2**20:10,.0f}  {equal}",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
