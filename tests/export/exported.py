"""Draws plans, and reads back what their scripts would start."""

import json
import os
import random
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from shardwise import Settings, estimate
from shardwise.export.registry import exporter_of
from shardwise.hardware.cluster import resolve_cluster
from shardwise.models.read import read_model
from shardwise.search.validity.layout import layout_problems
from shardwise.spec.plan import TrainingPlan, plan_of
from shardwise.spec.settings import Hardware
from shardwise.spec.workload import Workload

HOST_ZERO = {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}


def described(model, on, **settings):
    """The plan that holds just these settings."""
    return plan_of(estimate(model, Settings(**{"task": "train", "seq": 4096} | settings), on))


def drawn_plans(stack, names, count, *, precisions, recomputes):
    """Yield seeded plans over every axis, of those that the stack's exporter takes."""
    rng, exporter, models = random.Random(0), exporter_of(stack, "train"), [read_model(name) for name in names]
    for index in range(count):
        model = models[index % len(models)]
        while True:
            plan = _draw(rng, model, stack, precisions, recomputes)
            invalid = layout_problems(model, plan.workload, plan.layout, plan.cluster, to_run=False)
            if not invalid and not any(exporter.problems(model, plan.workload, plan.layout)):
                break
        yield model, plan


def _draw(rng, model, stack, precisions, recomputes):
    pick = rng.choice
    dp, cp, tp, pp = pick([1, 2, 4, 6]), pick([1, 1, 2]), pick([1, 2, 4]), pick([1, 2, 3])
    virtual = pick([1, 2]) if pp > 1 else 1
    cuts = sorted(rng.sample(range(model.id.blocks + 1), pp * virtual - 1))
    uneven = tuple(stop - start for start, stop in zip([0, *cuts], [*cuts, model.id.blocks], strict=True))
    return TrainingPlan(
        model=model.id,
        workload=Workload(
            task="train",
            seq=pick([1024, 1000, 1020]),
            stack=stack,
            precision=pick(precisions),
            fp8=rng.random() < 0.3,
            compile=rng.random() < 0.3,
        ),
        cluster=resolve_cluster(Hardware(on=f"{dp * cp * tp * pp}xh100"), "train"),
        dp=dp,
        dp_replicate=pick([1, 1, 2]),
        cp=cp,
        tp=tp,
        pp=pp,
        ep=pick([1, 2, 4, 8]),
        batch=pick([1, 2]),
        grad_accum=pick([1, 2, 5, 6]),
        shard=pick(["none", "optimizer", "gradients", "full"]) if dp * cp > 1 else "none",
        sequence_parallel=pick([False, True]),
        schedule="interleaved" if virtual > 1 else pick(["1f1b", "gpipe"]),
        virtual_stages=virtual,
        stages=pick([(), uneven]) if pp > 1 else (),
        recompute=pick(recomputes),
        offload=pick([(), (), ("optimizer",), ("weights",)]),
    )


def launched(folder, *arguments, env=HOST_ZERO):
    """Run the script with a `torchrun` that only reports, and return its words and its environment."""
    shim = Path(folder).parent / "bin" / "torchrun"
    shim.parent.mkdir(exist_ok=True)
    shim.write_text('#!/bin/sh\nprintf "%s\\0" "$(env)" "$@"\n')
    shim.chmod(0o755)
    done = subprocess.run(
        ["sh", str(Path(folder, "launch.sh")), *arguments],
        env={"PATH": f"{shim.parent}:{os.defpath}", **env},
        cwd=shim.parent,
        capture_output=True,
        check=True,
    )
    variables, *words = done.stdout.decode().split("\0")[:-1]
    return words, dict(line.split("=", 1) for line in variables.splitlines())


def job(folder, plan):
    """What a reader needs to stand in for the first rank."""
    words, env = launched(folder)
    start = next(index for index, word in enumerate(words) if word.endswith(("pretrain_gpt.py", "torchtitan.train")))
    return {"arguments": words[start + 1 :], "env": env | {"WORLD_SIZE": str(plan.ranks), "RANK": "0"}}


def require(package):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not on the path: see docs/export.md")


def read_by(reader, jobs):
    """Hand the jobs to the tool's own code, in a process of its own, since both tools patch torch."""
    script = Path(__file__).with_name(f"{reader}.py")
    done = subprocess.run(
        [sys.executable, "-P", script], input=json.dumps(jobs), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-1800:]
    return json.loads(done.stdout.splitlines()[-1])
