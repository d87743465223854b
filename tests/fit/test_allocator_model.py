"""What is said to fit runs in a model of CUDA's caching allocator, which is fed by the trace of the real step."""

import random

import pytest

import shardwise
from tests.fit.caching_allocator import MiB, peak_live, peak_reserved
from tests.fit.setups import outcome, record


@pytest.mark.parametrize(
    ("size", "segment"), [(1, 2 * MiB), (MiB, 2 * MiB), (MiB + 1, 20 * MiB), (10 * MiB, 10 * MiB), (21 * MiB, 22 * MiB)]
)
def test_segments_have_pytorchs_sizes(size, segment):
    assert peak_reserved([(size, 1)], 100 * MiB, expandable=False) == segment


def test_only_expandable_segments_give_back_the_hole_beside_a_live_block():
    lifetimes = [(100 * MiB, 1), (20 * MiB, 3), (120 * MiB, 3)]  # the second is cut from the first one's segment

    assert peak_reserved(lifetimes, 200 * MiB, expandable=False) is None
    assert peak_reserved(lifetimes, 220 * MiB, expandable=False) == 220 * MiB
    assert peak_reserved(lifetimes, 200 * MiB, expandable=True) == 140 * MiB


@pytest.mark.parametrize("expandable", [False, True])
def test_the_model_never_holds_less_than_is_alive_or_more_than_its_limit(expandable):
    for seed in range(30):
        rng = random.Random(seed)
        lifetimes = [(int(2 ** rng.uniform(5, 28)), time + rng.randint(1, 30)) for time in range(200)]
        live = peak_live(lifetimes)
        assert peak_reserved(lifetimes, live - 1, expandable=expandable) is None
        assert live <= peak_reserved(lifetimes, 4 * live, expandable=expandable) <= 4 * live


@pytest.mark.pinned
@pytest.mark.parametrize(
    ("on", "values"),
    [
        ("h100", {"task": "train", "stack": "transformers"}),
        ("h100", {"task": "train", "stack": "transformers", "recompute": "full", "loss": "chunked"}),
        ("4090", {"task": "train", "stack": "shardwise", "lora": 16, "seq": 512}),
        ("t4", {"task": "generate", "stack": "transformers", "new_tokens": 8}),
    ],
)
def test_the_largest_batch_runs(on, values):
    settings = shardwise.Settings(**values)
    largest = shardwise.estimate("llama-3.2-1b", settings, on).max_batch
    prediction = shardwise.estimate("llama-3.2-1b", settings.replace(batch=largest), on)

    assert outcome(prediction, record("llama-3.2-1b", prediction)) is not None


@pytest.mark.pinned
def test_a_cache_that_fills_the_card_leaves_room_for_the_segments_that_it_pins():
    settings = shardwise.Settings(task="generate", seq=256, new_tokens=2)
    largest = shardwise.estimate("llama-2-7b", settings, "4090").max_batch
    prediction = shardwise.estimate("llama-2-7b", settings.replace(batch=largest), "4090")

    assert outcome(prediction, record("llama-2-7b", prediction)) is not None


@pytest.mark.pinned
def test_the_planners_choice_runs():
    settings = shardwise.Settings(task="train", seq=2048, global_batch=16)
    prediction = shardwise.plan("llama-3.2-1b", settings, "4090").prediction

    assert outcome(prediction, record("llama-3.2-1b", prediction)) is not None


@pytest.mark.pinned
def test_a_batch_whose_tensors_alone_would_fit_runs_out_and_is_not_called_safe():
    settings, bare = shardwise.Settings(task="train"), shardwise.Hardware(on="h100", reserve="512MiB")
    largest = shardwise.estimate("llama-3.2-1b", settings, bare).max_batch
    prediction = shardwise.estimate("llama-3.2-1b", settings.replace(batch=largest), "h100")

    assert outcome(prediction, record("llama-3.2-1b", prediction)) is None
    assert prediction.tight or not prediction.fits
