import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.cost.memory import offload
from shardwise.cost.segments import Piece
from shardwise.search.placement.device_map import ORDER_ROOM, choose_placement, fits, place, smallest_budget
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster, DeviceGroup
from shardwise.spec.units import MiB
from shardwise.spec.workload import Workload
from tests.inference.tables import AMPLE, cluster, table

TINY = table(65_536, [147_968] * 4, 65_792)
TINY_TIED = table(65_536, [147_968] * 4, 65_792, tied=True)


def peaks(pieces, device_map, devices):
    return [memory.peak_bytes for memory in offload.device_memories(pieces, device_map, devices)]


def all_fit(pieces, device_map, devices):
    return all(memory.fits for memory in offload.device_memories(pieces, device_map, devices))


def test_unequal_cards_are_filled_by_size_not_by_halves():
    devices = cluster(600_000, 300_000, cpu=AMPLE, disk=AMPLE)
    device_map = place(TINY, devices)
    assert offload.places_of(TINY, device_map) == [0, 0, 0, 0, 1, 1]
    assert peaks(TINY, device_map, devices) == [509_440, 213_760]


def test_a_tied_matrix_stays_on_one_device_and_counts_once():
    devices = cluster(500_000, 500_000)
    device_map = place(TINY_TIED, devices)
    assert device_map["model.embed_tokens"] == device_map["lm_head"]
    assert sum(peaks(TINY_TIED, device_map, devices)) == 164_416 * 4


def test_a_map_that_parts_a_tie_is_charged_the_copy():
    parted = {"": 0, "model.norm": 1, "lm_head": 1}
    assert sum(peaks(TINY_TIED, parted, cluster(AMPLE, AMPLE))) == 164_416 * 4 + 65_536


def test_streamed_blocks_are_charged_staging_and_cache_on_the_gpu():
    pieces = table(100, [1000] * 6, 200, cache=10, working=50)
    devices = cluster(4500, cpu=1100, disk=AMPLE)
    device_map = place(pieces, cluster(4500, cpu=AMPLE))
    gpu, cpu = offload.device_memories(pieces, device_map, cluster(4500, cpu=AMPLE))
    assert (gpu.blocks, cpu.blocks) == (2, 4)
    assert {part: size for part, size in gpu.parts.items() if size} == {
        "weights": 2300,
        "cache": 60,
        "activations": 50,
        "temporaries": 2000,
    }
    assert offload.streamed_bytes(pieces, device_map, devices) == (0, 4000)


def test_nothing_is_set_aside_for_staging_when_nothing_is_streamed():
    whole = sum(piece.weight_bytes for piece in TINY)
    assert place(TINY, cluster(whole, cpu=AMPLE)) == {"": 0}
    assert offload.offloads(place(TINY, cluster(whole - 1, cpu=AMPLE)), cluster(1))


def test_a_small_model_takes_one_card_and_the_fastest():
    assert place(TINY, cluster(*[AMPLE] * 8)) == {"": 0}
    assert place(TINY, cluster(800_000, 800_000, speeds=(1e9, 2e9))) == {"": 1}


def test_a_million_cards_are_planned_like_a_few():
    card = cluster(200_000).main
    assert set(place(TINY, Cluster(groups=(DeviceGroup(device=card, count=10**6),))).values()) <= set(range(6))


def test_without_offload_the_closest_map_is_given_and_does_not_fit():
    devices = cluster(300_000, 300_000, cpu=AMPLE)
    device_map = place(TINY, devices, offload=False)
    assert not fits(TINY, devices, offload=False)
    assert sorted(peaks(TINY, device_map, devices)) == [361_472, 361_728]


def test_a_map_for_other_hardware_or_another_model_is_refused():
    with pytest.raises(InputError, match="GPU 1"):
        offload.device_memories(TINY, {"": 1}, cluster(AMPLE))
    with pytest.raises(InputError, match=r"model\.embed_tokens"):
        offload.device_memories(TINY, {"transformer": 0}, cluster(AMPLE))


def chunked(chunk):
    return table(MiB, [10 * MiB] * 8, MiB, working=(chunk or 4096) * 10_000)


@pytest.mark.parametrize(
    ("budget", "new_tokens", "chunk", "offloads"),
    [(130, 100, 0, False), (110, 100, 2048, False), (83, 100, 64, False), (70, 100, 1024, True), (70, 1, 0, True)],
)
def test_the_prompt_is_chunked_only_where_that_helps(budget, new_tokens, chunk, offloads):
    workload = Workload(task="generate", seq=4096, new_tokens=new_tokens, precision="fp32")
    devices = cluster(budget * MiB, cpu=AMPLE)
    placement = choose_placement(chunked, workload, devices)
    assert (placement.prefill_chunk, offload.offloads(placement.device_map, devices)) == (chunk, offloads)
    assert choose_placement(chunked, workload, devices, prefill_chunk=0).prefill_chunk == 0


@st.composite
def problems(draw):
    sizes = st.integers(1, 30)
    extras = {"cache_bytes": st.integers(0, 6), "working_bytes": st.integers(0, 10)}
    blocks = [
        Piece(role="block", modules=(f"b.{i}",), weight_bytes=draw(sizes), **draw(st.fixed_dictionaries(extras)))
        for i in range(draw(st.integers(1, 4)))
    ]
    embedding, tied = draw(sizes), draw(st.booleans())
    pieces = (
        Piece(role="embedding", modules=("e",), weight_bytes=embedding, working_bytes=draw(st.integers(0, 5))),
        *blocks,
        Piece(
            role="head",
            modules=("h",),
            weight_bytes=draw(sizes) + embedding * tied,
            tied_bytes=embedding * tied,
            working_bytes=draw(st.integers(0, 15)),
        ),
    )
    gpus = draw(st.lists(st.integers(10, 100), max_size=3))
    cpu = draw(st.integers(10, 150) | st.none()) if gpus else draw(st.integers(20, 200))
    return pieces, cluster(*gpus, cpu=cpu, disk=draw(st.sampled_from([None, 40, AMPLE, AMPLE])))


def every_map(pieces, devices):
    """Blocks in order, the ends anywhere, and a tie together."""
    places = [*range(devices.count("gpu")), *(kind for kind in ("cpu", "disk") if devices.count(kind))]
    for first, last in itertools.product(places, repeat=2):
        if first == last or not pieces[-1].tied_bytes:
            for middle in itertools.combinations_with_replacement(places, len(pieces) - 2):
                yield {piece.modules[0]: at for piece, at in zip(pieces, (first, *middle, last), strict=True)}


def overlapped(pieces, device_map, devices):
    """Whether every device has the staging that it would have with no limit."""
    roomy = devices.replace(
        groups=tuple(g.replace(device=g.device.replace(reserve_bytes=-AMPLE)) for g in devices.groups)
    )
    return peaks(pieces, device_map, devices) == peaks(pieces, device_map, roomy)


@settings(max_examples=250)
@given(problems())
def test_the_map_is_the_best_that_brute_force_finds(problem):
    pieces, devices = problem
    fitting = [each for each in every_map(pieces, devices) if all_fit(pieces, each, devices)]
    chosen = place(pieces, devices)
    assert fits(pieces, devices) == all_fit(pieces, chosen, devices) == bool(fitting)

    def spare(device_map):
        return min(memory.spare_bytes for memory in offload.device_memories(pieces, device_map, devices))

    def traffic(device_map):
        return offload.streamed_bytes(pieces, device_map, devices)

    if resident := [each for each in fitting if not offload.offloads(each, devices)]:
        ample = max(device.capacity_bytes for device in devices.devices(devices.compute_kind)) // 2
        assert not offload.offloads(chosen, devices)
        assert spare(chosen) >= min(ample, max(map(spare, resident)))
    elif prefetching := [each for each in fitting if overlapped(pieces, each, devices)]:
        assert traffic(chosen) == min(map(traffic, prefetching))


@given(problems(), st.booleans())
def test_the_smallest_budget_works_and_one_byte_less_does_not(problem, may_offload):
    pieces, _ = problem
    least = smallest_budget(pieces, cluster(cpu=1, disk=AMPLE), offload=may_offload)
    for budget in (least, least - 1):
        devices = cluster(cpu=budget, disk=AMPLE)
        assert all_fit(pieces, place(pieces, devices, offload=may_offload), devices) == (budget == least)


def test_the_reference_budgets_reach_their_optimum(reference_data):
    for case in json.loads((reference_data / "device_maps.json").read_text())["cases"]:
        count, tied = case["config"]["num_hidden_layers"], case["config"]["tie_word_embeddings"]
        head = case["model_bytes"] - count * case["block_bytes"] - case["embedding_bytes"] * (not tied)
        blocks = [case["block_bytes"]] * count
        pieces = table(case["embedding_bytes"], blocks, head, tied=tied, cache=case["kv_bytes_total"] // count)
        devices = cluster(*case["gpu_budget_bytes"], cpu=case["cpu_budget_bytes"])
        device_map = place(pieces, devices)
        assert not offload.offloads(device_map, devices), case["id"]
        spare = min(memory.spare_bytes for memory in offload.device_memories(pieces, device_map, devices))
        given_up = case["optimum"]["min_free_bytes"] - spare  # a little may be, to keep the ends in order
        assert -MiB <= given_up <= ORDER_ROOM * max(case["gpu_budget_bytes"]) + MiB, case["id"]
