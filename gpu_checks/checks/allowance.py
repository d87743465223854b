"""Measures the context, the workspaces and one NCCL communicator, beside what the allowance assumes of them.

A figure above the assumed one is marked, and fails nothing: whether the sum of them holds is for `fits` to say.
"""

import torch
import torch.distributed as dist

import shardwise
from gpu_checks import card
from gpu_checks.checks.peaks import LLAMA
from gpu_checks.findings import Figures, finding
from shardwise import Settings
from shardwise.hardware.cluster import resolve_cluster
from shardwise.launcher.launch import LaunchConfig, Rank, launch
from shardwise.spec.gradients import BUCKET_BYTES


def beside(measured: int, assumed: int) -> Figures:
    return {"measured_bytes": measured, "assumed_bytes": assumed, "exceeds": measured > assumed}


def communicator_bytes(rank: Rank) -> int:
    """Run each collective that the engine uses on a whole bucket, and return the memory that this took."""
    part = torch.full((BUCKET_BYTES // 4 // rank.count,), rank.index + 1.0, device=rank.device)
    whole = part.repeat(rank.count)
    before = card.free_bytes(rank.device)
    dist.all_gather_into_tensor(whole, part)
    dist.all_reduce(whole)
    dist.reduce_scatter_tensor(part, whole)
    taken = before - card.free_bytes(rank.device)
    assert part.unique().tolist() == [(rank.index + 1) * rank.count**2], "the collectives gave wrong sums"
    return taken


def main() -> None:
    device = resolve_cluster("h100" if card.REHEARSING else "gpu", "train").main
    assumed = device.allowance
    # A detected card's capacity is what was free on it, and this process has not started CUDA yet.
    capacity = card.free_bytes() if card.REHEARSING else device.capacity_bytes
    with finding("context, at first", "measured") as figures:
        figures["measured_bytes"] = capacity - card.free_bytes()
    with finding("context, after training and generating", "measured") as figures:
        folder = card.config_folder(LLAMA)
        for settings in (Settings(task="train"), Settings(task="generate", new_tokens=4)):
            shardwise.measure(
                folder, settings.replace(batch=2, seq=16 if card.REHEARSING else 1024), card.KIND, steps=1
            )
        figures |= beside(capacity - card.free_bytes(), assumed.context_bytes)
    with finding("workspaces", "measured") as figures:
        figures |= beside(card.workspace_bytes(), assumed.workspace_bytes)
    # One rank connects to no peer, so its communicator is the least that one can take.
    for ranks in sorted({1, card.count()}):
        with finding(f"communicator of {ranks} rank{'s' * (ranks > 1)}", "measured") as figures:
            taken = launch(communicator_bytes, ranks=LaunchConfig(count=ranks, kind=card.KIND, isolate=True))
            figures |= beside(max(taken), assumed.group_bytes)


if __name__ == "__main__":
    main()
