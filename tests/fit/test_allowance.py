"""The allowance by cause, the three verdicts, and the side that limits and plans stay on."""

import random

import pytest

import shardwise
from shardwise import Hardware, Settings

LORA = Settings(task="train", lora=16, seq=4096, recompute="full")


def causes(on, model="llama-3.2-1b", **values):
    answer = shardwise.estimate(model, Settings(task="train", **values), on)
    assert all(sum(device.allowance.values()) == device.reserve_bytes for device in answer.devices)
    return [device.allowance for device in answer.devices]


def test_communicators_grow_with_the_layout():
    def groups(on, **values):
        one = causes("2xh100")[0]["communicators"]
        return [each["communicators"] / one for each in causes(on, "llama-3.1-8b", stack="shardwise", **values)]

    assert groups("h100") == [0]
    assert groups("4xh100", tp=2) == [2]
    assert groups("4xh100", pp=4) == [0.5, 1, 1, 0.5]
    assert groups("8xh100", tp=2, pp=2) == [2.5, 2.5]


def test_ddp_under_the_trainer_counts_its_buckets():
    gradients = shardwise.estimate("llama-3.2-1b", Settings(task="train"), "h100").devices[0].state["gradients"]
    theirs, ours = (causes("2xh100", shard="none", stack=name)[0] for name in ("transformers", "shardwise"))

    assert theirs["communicators"] - ours["communicators"] == gradients


def test_expandable_segments_leave_fewer_holes(monkeypatch):
    ours, theirs = (causes("h100", batch=4, stack=name)[0]["fragmentation"] for name in ("shardwise", "transformers"))
    assert causes(Hardware(on="h100", allocator="expandable"), batch=4)[0]["fragmentation"] == ours < theirs / 4

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512")
    default = causes(Hardware(on="h100", allocator="default"), batch=4, stack="shardwise")[0]["fragmentation"]
    assert causes("h100", batch=4, stack="shardwise")[0]["fragmentation"] == default > 4 * ours


def test_a_given_reserve_replaces_every_cause_and_the_margin():
    answer = shardwise.estimate("llama-3.1-8b", LORA, Hardware(on="4090", reserve="1GiB"))
    device = answer.devices[0]

    assert (device.reserve_bytes, device.allowance, device.margin_bytes) == (2**30, {}, 0)
    assert (answer.fits, answer.tight) == (True, False)


def test_a_tight_fit_says_so_and_what_makes_it_safe(cli):
    command = ["estimate", "llama-3.1-8b", "--task", "train", "--on", "4090", "--lora", "16", "--recompute", "full"]
    safe = cli(*command, "--json").json["max_seq"]
    tight = cli(*command, "--seq", safe + 100)
    fix = cli(*command, "--seq", safe + 100, "--json").json["fixes"][0]

    assert cli(*command, "--seq", safe).out.startswith("Fits:")
    assert (tight.status, tight.out.split(":")[0]) == (0, "Fits, but tight")
    assert fix["flags"] in tight.out
    assert cli(*command, "--seq", safe + 100, *fix["flags"].split()).out.startswith("Fits:")


@pytest.mark.parametrize("seed", range(12))
def test_limits_are_the_last_that_fit_safely(seed):
    rng = random.Random(seed)
    on, stack = rng.choice(("t4", "4090", "2xa100", "h100")), rng.choice(("transformers", "shardwise"))
    values = rng.choice(({"task": "train", "lora": 8}, {"task": "generate"}))
    settings = Settings(**values, stack=stack, seq=rng.choice((256, 1024)))
    answer = shardwise.estimate("llama-3.2-1b", settings, on)

    def is_safe(**changes):
        changed = shardwise.estimate("llama-3.2-1b", settings.replace(**changes), on)
        assert changed.fits == all(d.peak_bytes + d.reserve_bytes <= d.capacity_bytes for d in changed.devices)
        return changed.fits and not changed.tight

    assert is_safe(batch=answer.max_batch)
    assert not is_safe(batch=answer.max_batch + 1)
    assert is_safe(seq=answer.max_seq)
