"""Time and memory of reading chats, as their number grows, beside `datasets` and `apply_chat_template`.

python benchmarks/reading_data.py [--model NAME] [--counts 100000 1000000] [--turns 1 1 2]

Each reading runs in a fresh process. Memory is its peak resident size above that after imports. The peer tokenizes the
smallest count only, and finds no labels.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

WORDS = ["the", "of", "model", "token", "memory", "walks", "quickly", "because", "seven", "cards", "fit", "never"]


def write_chats(path, count, turns=(1, 1, 2)):
    rng = random.Random(0)

    def chat():
        roles = ("user", "assistant") * rng.choice(turns)
        return {"messages": [{"role": r, "content": " ".join(rng.choices(WORDS, k=rng.randint(5, 40)))} for r in roles]}

    with path.open("w") as file:
        file.writelines(json.dumps(chat()) + "\n" for _ in range(count))


def read(tool, model, path):
    import datasets
    import transformers

    import shardwise

    if tool == "shardwise":
        return shardwise.preview_data(model, path).tokens
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=os.environ["SHARDWISE_HOME"])
    rows = rows.map(lambda batch: {"ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]}, batched=True)
    return int(rows.data["ids"].combine_chunks().offsets[-1].as_py())


def measure(tool, model, path, warm_up):
    read(tool, model, warm_up)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    start = time.process_time()
    tokens = read(tool, model, path)
    done.set()
    sizes.append(process.memory_info().rss)
    print(json.dumps([tokens, time.process_time() - start, max(sizes) - sizes[0]]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--turns", type=int, nargs="+", default=[1, 1, 2], help="each chat has one of these numbers")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure[0], options.model, *options.measure[1:])
        return
    for tool, count in [("datasets", min(options.counts)), *(("shardwise", count) for count in options.counts)]:
        with tempfile.TemporaryDirectory() as folder:
            path, warm_up = Path(folder, "chats.jsonl"), Path(folder, "few.jsonl")
            write_chats(path, count, options.turns)
            write_chats(warm_up, 10)
            command = [sys.executable, __file__, "--model", options.model, "--measure", tool, path, warm_up]
            output = subprocess.check_output(
                command, env=os.environ | {"SHARDWISE_HOME": folder}, stderr=subprocess.DEVNULL
            )
            tokens, seconds, size = json.loads(output)
            print(
                f"{tool:9} {count:9,} chats, {path.stat().st_size / 2**20:4.0f} MiB, {tokens:11,} tokens: "
                f"{seconds:6.1f} CPU s ({1e6 * seconds / count:.0f} µs a chat), {size / 2**20:4.0f} MiB of memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
