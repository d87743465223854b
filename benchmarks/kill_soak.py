"""Kills two-rank runs with SIGKILL at random moments, resumes them, and compares their weights with an unharmed run's.

    python benchmarks/kill_soak.py [--kills 100] [--seed 0]

Each kill hits the launcher, one rank or all of them. Half of the kills wait for a save to be under way. The model has
dropout and the data wraps round, so a wrong random state or position shows in the weights. Exits with 1 on any fault.
"""

import argparse
import json
import multiprocessing
import multiprocessing.forkserver
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import transformers.models.llama.modeling_llama  # noqa: F401 (imported once, so that each forked launcher starts at once)

import shardwise.api.training
import shardwise.training.run  # noqa: F401
from shardwise.cli.main import main as shardwise_main

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "attention_dropout": 0.1,
    "tie_word_embeddings": True,
}
LAYOUTS = ("--dp 2 --shard full", "--pp 2", "--dp 2 --shard none", "--tp 2", "--dp 2 --shard optimizer")
FLAGS = "--from-scratch --on 2xcpu --seq 16 --global-batch 4 --batch 1 --steps 16 --lr 1e-3 --decay cosine"
SAVING = "--save-every 1 --keep 2"
KILLS_A_RUN = 5
PATIENCE_SECONDS = 10  # for ranks to follow a dead launcher or peer


class Fault(Exception):
    pass


def start_rank_server() -> psutil.Process:
    """One fork server for the ranks of every launcher, in place of one each."""
    multiprocessing.set_forkserver_preload(["shardwise.launcher.preload", "shardwise.training.loop"])
    multiprocessing.forkserver.ensure_running()
    server = multiprocessing.forkserver._forkserver
    server.ensure_running = lambda: None  # it would ask after a child, and the server is not the launchers'
    return psutil.Process(server._forkserver_pid)


class Attempt:
    """One `shardwise train`, in a process of its own."""

    def __init__(self, work: Path, out: Path, layout: str, server: psutil.Process) -> None:
        self.out, self.server, self.log = out, server, work / "stderr.txt"
        resume = ["--resume"] if any(out.glob("step-*")) else []
        paths = [str(work / "model"), "--data", str(work / "ids.npy"), "--out", str(out)]
        args = ["train", *paths, *f"{FLAGS} {SAVING} {layout}".split(), *resume]
        sys.stdout.flush()
        self.started = time.monotonic()
        if (pid := os.fork()) == 0:
            with self.log.open("w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            os._exit(shardwise_main(args))
        self.launcher = psutil.Process(pid)

    def alive(self) -> bool:
        return self.launcher.status() != psutil.STATUS_ZOMBIE

    def saving(self) -> bool:
        return any(self.out.glob(".step-*"))

    def kill(self, victim: str, rng: random.Random) -> bool:
        """Whether there was still someone to kill."""
        ranks = self.server.children()
        chosen = {"launcher": [self.launcher], "rank": rng.sample(ranks, min(1, len(ranks)))}
        victims = chosen.get(victim, [self.launcher, *ranks]) if self.alive() else []
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(victims)

    def finish(self, timeout: float) -> int:
        status = self.launcher.wait(timeout)
        if psutil.wait_procs(self.server.children(), PATIENCE_SECONDS)[1]:
            raise Fault("a rank outlived its launcher")
        text = self.log.read_text()
        if "warning:" in text or (status > 0 and "was killed by SIGKILL" not in text):
            raise Fault(f"exit status {status}:\n{text}")
        return status


def soak(work: Path, kills: int, rng: random.Random) -> Counter[str]:
    (work / "model").mkdir()
    (work / "model" / "config.json").write_text(json.dumps(CONFIG))
    np.save(work / "ids.npy", np.random.default_rng(0).integers(0, 256, 25 * 16))
    server, tally, references = start_rank_server(), Counter[str](), {}

    def complete(out: Path, layout: str) -> tuple[bytes, float]:
        attempt = Attempt(work, out, layout, server)
        if attempt.finish(timeout=300) != 0:
            raise Fault(f"the run in {out} did not finish")
        return (out / "model.safetensors").read_bytes(), time.monotonic() - attempt.started

    while tally["kills"] < kills:
        layout, out = LAYOUTS[tally["runs"] % len(LAYOUTS)], work / f"run-{tally['runs']}"
        if layout not in references:
            references[layout] = complete(work / f"unharmed-{len(references)}", layout)
        expected, seconds = references[layout]
        for _ in range(min(KILLS_A_RUN, kills - tally["kills"])):
            attempt = Attempt(work, out, layout, server)
            time.sleep(rng.uniform(0, seconds / 2))
            if rng.random() < 0.5:
                while attempt.alive() and not attempt.saving():
                    time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.02))
            victim = rng.choice(["launcher", "rank", "all"])
            hit = attempt.kill(victim, rng)
            status = attempt.finish(timeout=PATIENCE_SECONDS if hit else 300)
            if status == 0:
                break
            tally.update(["kills", victim, *["inside a save"] * attempt.saving()])
        if complete(out, layout)[0] != expected:
            raise Fault(f"the weights in {out} ({layout}) differ from the unharmed run's")
        if leftovers := [*out.glob(".step-*"), *sorted(out.glob("step-*"))[2:]]:
            raise Fault(f"left behind: {leftovers}")
        tally["runs"] += 1
        print(f"{tally['kills']:3} kills: {layout} ends on the same weights", flush=True)
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shardwise-soak-") as work:
        os.environ["SHARDWISE_HOME"] = work
        try:
            tally = soak(Path(work), args.kills, random.Random(args.seed))
        except Fault as fault:
            print(f"FAILED: {fault}")
            return 1
    print(
        f"{tally['kills']} kills over {tally['runs']} runs ({tally['launcher']} of the launcher, {tally['rank']} of "
        f"one rank, {tally['all']} of all); {tally['inside a save']} left a save unfinished. "
        "Every run ended on the unharmed run's weights, bit for bit."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
