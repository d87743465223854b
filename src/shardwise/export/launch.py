"""Writes the script that starts a plan's ranks with torchrun, on one host or on many."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from shardwise.spec.allowance import EXPANDABLE_SETTING
from shardwise.spec.plan import TrainingPlan

LAUNCH_SCRIPT = "launch.sh"
DEFAULT_PORT = 29500  # torchrun's

# A flag's value: True stands for a switch, and None or False leaves the flag out.
Arguments = Mapping[str, str | int | float | bool | None]


def launch_script(plan: TrainingPlan, title: str, preamble: Sequence[str], command: Sequence[str]) -> str:
    """Return a POSIX script that passes its own arguments on. `preamble` and `command` are lines of shell code."""
    allowance = plan.cluster.main.allowance
    expands = allowance.allocator == "expandable" if allowance else plan.workload.facts.expandable_segments
    per_host = min(plan.cluster.gpus_per_host, plan.ranks)
    hosts = -(-plan.ranks // per_host)
    lines = ["#!/bin/sh", f"# {title}", "set -eu", *[f"export {EXPANDABLE_SETTING}"] * expands, *preamble]
    if hosts == 1:
        options = [f"--standalone --nproc-per-node {per_host}"]
    else:
        on_last = plan.ranks - (hosts - 1) * per_host
        processes = per_host if on_last == per_host else f"$((NODE_RANK < {hosts - 1} ? {per_host} : {on_last}))"
        lines += [
            f"# Run this on each of {hosts} hosts. Hosts of one rack need consecutive ranks.",
            f'NODE_RANK="${{NODE_RANK:-${{SLURM_NODEID:?set NODE_RANK to a number from 0 to {hosts - 1}}}}}"',
            ': "${MASTER_ADDR:?set it to the address of host 0}"',
        ]
        options = [
            f'--nnodes {hosts} --nproc-per-node {processes} --node-rank "$NODE_RANK"',
            f'--master-addr "$MASTER_ADDR" --master-port "${{MASTER_PORT:-{DEFAULT_PORT}}}"',
        ]
    return "\n".join([*lines, " \\\n  ".join(["exec torchrun", *options, *command, '"$@"'])]) + "\n"


def quoted(arguments: Arguments) -> Iterator[str]:
    """Yield each flag with its value, quoted for the shell."""
    for flag, value in arguments.items():
        if value is True:
            yield flag
        elif value is not None and value is not False:
            yield shlex.join((flag, str(value)))
