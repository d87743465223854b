"""Whole-command time of `estimate` and `plan`, beside `accelerate estimate-memory` on GPT-2.

    python benchmarks/command_time.py [--rounds N]

Each command is a fresh process, and they take turns. Neither tool waits for the network: shardwise has GPT-2 as a
preset, and accelerate's two Hub requests are answered from a local config, which only flatters it. The package is
byte-compiled first, as pip does on install.
"""

import argparse
import compileall
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import shardwise

PEER = """
from types import SimpleNamespace
from accelerate.commands import accelerate_cli, estimate
info = SimpleNamespace(library_name="transformers", tags=["transformers"], config={})
estimate.verify_on_hub = lambda *args: info
accelerate_cli.main()
"""
OURS = "import sys; from shardwise.cli.main import main; sys.exit(main())"
COMMANDS = {
    "accelerate estimate-memory gpt2": (PEER, None),
    "shardwise estimate gpt2": (OURS, 20),
    "shardwise estimate gpt2 --task train --on a100": (OURS, 20),
    "shardwise plan llama-3.1-405b --task train --on 1024xh100": (OURS, 2),
    "shardwise plan llama-3.1-70b --task train --on 64xh100": (OURS, None),
    "shardwise plan llama-3.1-70b --task serve --on 64xh100": (OURS, None),
}


def run(command: str, program: str, folder: Path) -> tuple[float, float]:
    """Seconds on the clock, and of the processor."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, before = time.perf_counter(), used()
    subprocess.run(
        [sys.executable, "-c", program, *command.split()[1:]],
        cwd=folder / ("peer" if program == PEER else ""),
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start, used() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(Path(shardwise.__file__).parent, quiet=1)
    samples: dict[str, list[tuple[float, float]]] = {command: [] for command in COMMANDS}
    with tempfile.TemporaryDirectory() as name:
        local = Path(name, "peer", "gpt2")
        local.mkdir(parents=True)
        (local / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
        for _ in range(rounds):
            for command, (program, _) in COMMANDS.items():
                samples[command].append(run(command, program, Path(name)))

    medians = {
        command: [statistics.median(each) for each in zip(*runs, strict=True)] for command, runs in samples.items()
    }
    peer_wall, peer_cpu = next(iter(medians.values()))
    print(f"{f'median of {rounds}':58} {'wall':>7} {'ratio':>6} {'CPU':>7} {'ratio':>6}  target")
    for command, (wall, cpu) in medians.items():
        target = f"{least}×" if (least := COMMANDS[command][1]) else ""
        print(f"{command:58} {wall:6.2f}s {peer_wall / wall:5.1f}× {cpu:6.2f}s {peer_cpu / cpu:5.1f}×  {target}")


if __name__ == "__main__":
    main()
