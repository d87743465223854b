"""Where the experts and the dense weights of a mixture go, and what that is predicted to cost."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise
from shardwise.cost.memory import offload
from shardwise.cost.memory.expert_cache import SLOT_PADDING_BYTES, picked
from shardwise.cost.segments import ExpertSizes
from shardwise.search.placement.device_map import choose_placement, fits, place, smallest_budget
from shardwise.spec.layout import Placement, experts_key
from shardwise.spec.units import MiB
from shardwise.spec.workload import Workload
from tests.inference.tables import AMPLE, cluster, table

SLOT = MiB + SLOT_PADDING_BYTES
SIZES = ExpertSizes(count=16, active=2, expert_bytes=MiB)


def mixture(dense, sizes=SIZES, *, plain=0, **options):
    """The first `plain` blocks have no experts."""
    first, *blocks, last = table(MiB, dense, 2 * MiB, **options)
    routed = [each.replace(weight_bytes=each.weight_bytes + sizes.size_bytes, experts=sizes) for each in blocks[plain:]]
    return (first, *blocks[:plain], *routed, last)


PIECES = mixture([2 * MiB] * 4)  # 11 MiB of dense weights, and 64 of experts


def placed(pieces, devices):
    places = place(pieces, devices)
    experts = [places.get(experts_key(piece.modules[0])) for piece in pieces if piece.experts]
    return places, experts, offload.device_memories(pieces, places, devices)


def test_dense_weights_are_held_and_the_rest_of_the_card_keeps_experts():
    devices = cluster(11 * MiB + 18 * SLOT, cpu=AMPLE)
    places, experts, (gpu, ram) = placed(PIECES, devices)
    assert (set(offload.places_of(PIECES, places)), experts) == ({0}, ["cpu"] * 4)
    assert (gpu.cached_experts, gpu.spare_bytes, ram.peak_bytes) == (18, 0, 64 * MiB)
    assert offload.streamed_bytes(PIECES, places, devices) == (0, 0)
    assert offload.streamed_expert_bytes(PIECES, places, devices, 1) == (0, pytest.approx(6 * MiB, rel=0.02))


def test_blocks_stay_whole_on_the_card_if_that_spares_the_disk():
    assert placed(PIECES, cluster(40 * MiB, cpu=50 * MiB, disk=AMPLE))[1] == [None, "cpu", "cpu", "cpu"]


def test_ram_that_cannot_hold_all_experts_keeps_the_most_used():
    _, experts, (_, ram, _) = placed(PIECES, cluster(20 * MiB, cpu=30 * MiB, disk=AMPLE))
    assert experts == ["disk"] * 4 and ram.cached_experts > 25


def test_cards_get_blocks_by_the_room_that_they_have_for_experts():
    _, _, (large, small, _) = placed(mixture([MiB] * 8), cluster(60 * MiB, 20 * MiB, cpu=AMPLE))
    assert (large.blocks, small.blocks) == (6, 2)


def test_a_prompt_is_chunked_to_hold_dense_weights_but_not_to_keep_more_experts():
    def pieces_for(chunk):
        return mixture([8 * MiB] * 4, working=(chunk or 4096) * 5_000)

    workload = Workload(task="generate", seq=4096, new_tokens=1000, precision="fp32")
    roomy, tight = (choose_placement(pieces_for, workload, cluster(size * MiB, cpu=AMPLE)) for size in (60, 50))
    assert roomy.prefill_chunk == 0 < tight.prefill_chunk
    assert set(roomy.dense_map.values()) == set(tight.dense_map.values()) == {0}


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_distinct_picks_match_a_simulation(tokens):
    draw = random.Random(0)
    found = [len({each for _ in range(tokens) for each in draw.sample(range(16), 2)}) for _ in range(500)]
    assert picked(SIZES, tokens) == pytest.approx(sum(found) / len(found), rel=0.02)


@st.composite
def problems(draw):
    def sizes(least, most):
        return st.integers(least, most).map(lambda size: size * MiB)

    count = draw(st.integers(2, 8))
    experts = ExpertSizes(count=count, active=draw(st.integers(1, count - 1)), expert_bytes=draw(sizes(1, 3)))
    dense = draw(st.lists(sizes(1, 8), min_size=2, max_size=4))
    options = {"tied": draw(st.booleans()), "cache": draw(sizes(0, 2)), "working": draw(sizes(0, 4))}
    gpus = draw(st.lists(sizes(4, 50), max_size=3))
    cpu = draw(sizes(4, 80) | st.none()) if gpus else draw(sizes(8, 80))
    disk = draw(st.sampled_from([None, 30 * MiB, AMPLE, AMPLE]))
    return mixture(dense, experts, plain=draw(st.integers(0, 1)), **options), cluster(*gpus, cpu=cpu, disk=disk)


@settings(max_examples=150)
@given(problems())
def test_what_is_said_to_fit_does_and_parting_loses_no_fit(problem):
    pieces, devices = problem
    places, experts, memories = placed(pieces, devices)
    assert fits(pieces, devices) == all(memory.fits for memory in memories)
    assert Placement(device_map={}).with_weight_map(places).weight_map == places
    whole = [piece.replace(experts=None) for piece in pieces]
    if fits(whole, devices):
        assert fits(pieces, devices)
        assert offload.offloads(places, devices) == offload.offloads(place(whole, devices), devices)
    if any(experts) and any(offload.streamed_bytes(pieces, places, devices)):
        assert all(experts), "no block keeps its experts while dense weights stream"


@given(problems())
def test_the_smallest_budget_works_and_one_byte_less_does_not(problem):
    pieces, _ = problem
    least = smallest_budget(pieces, cluster(cpu=1, disk=AMPLE))
    for budget in (least, least - 1):
        assert all(each.fits for each in placed(pieces, cluster(cpu=budget, disk=AMPLE))[2]) == (budget == least)


def test_time_follows_the_experts_that_a_token_picks():
    """Mixtral has 32 blocks, and a token takes 2 of each one's 8 experts of 336 MiB."""

    def seconds(on, stack="shardwise"):
        found = shardwise.estimate(
            "mixtral-8x7b", shardwise.Settings(task="generate", seq=16, stack=stack, precision="bf16-true"), on
        )
        return 1 / found.timing.decode_tokens_per_second

    disk_bytes_per_s, on = 2e9, "cpu:5GiB,disk"
    assert seconds(on) == pytest.approx(32 * 2 * 336 * MiB / disk_bytes_per_s, rel=0.05)
    assert seconds(on, stack="transformers") > 4 * seconds(on)
    assert seconds("cpu:46GiB,disk") < 0.6 * seconds(on)
