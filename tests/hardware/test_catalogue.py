import csv
import json

import pytest

from shardwise import InputError
from shardwise.hardware.catalogue import card_by_id, catalogue, match_driver_name, match_typed_name, source_credits
from shardwise.hardware.cluster import resolve_cluster
from shardwise.spec.units import GiB, MiB
from tests.tiny import write_config

OWN = {
    "id": "My-Card",
    "memory": "48 GiB",
    "memory_gb_per_s": 700,
    "tflops": {"bf16": 150},
    "driver_names": ["NVIDIA A40"],
}


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def write_devices(home, *devices, encoding="utf-8"):
    (home / "devices.json").write_text(json.dumps({"devices": devices}, indent=2), encoding=encoding, newline="\r\n")


def test_figures_equal_the_reference(reference_data):
    for row in rows(reference_data / "hardware.csv"):
        device = resolve_cluster(row["id"].upper(), "train").main
        assert device.id == row["id"]
        if row["torch_mib"]:
            assert device.capacity_bytes == int(row["torch_mib"]) * MiB
        assert device.has_bf16 == bool(row["bf16_tflops"])
        assert device.fp16_flops == pytest.approx(float(row["fp16_tflops"]) * 1e12)
        assert device.fp32_flops == pytest.approx(float(row["fp32_tflops"]) * 1e12)
        assert device.memory_bytes_per_s == pytest.approx(float(row["memory_gbps"]) * 1e9)
        assert device.link_bytes_per_s == pytest.approx(float(row["link_gbps_uni"]) * 1e9)


def test_driver_names_map_as_in_the_reference(reference_data):
    for row in rows(reference_data / "device_names.csv"):
        for match in (match_driver_name, match_typed_name):
            card = match(row["device_name"])
            assert (card.id if card else "") == row["hardware_id"], row


@pytest.mark.parametrize(
    "name", ["NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA H100", "NVIDIA GeForce RTX 4090 Laptop GPU"]
)
def test_look_alikes_match_nothing(name):
    assert match_driver_name(name) is None


def test_every_name_means_one_card_and_every_figure_has_a_source():
    assert len(catalogue()) >= 27
    for card in catalogue():
        assert all(match_typed_name(name) is card for name in (card.id, card.name, *card.aliases, *card.driver_names))
        assert {"memory", "bandwidth", "peaks", "links"} <= card.sources.keys()
        assert {key for keys in card.sources.values() for key in keys.split(", ")} <= source_credits().keys()


def test_the_allowance_leaves_room_for_runs_that_fitted(reference_data):
    for line in (reference_data / "gpu-runs/memory.jsonl").read_text().splitlines():
        run = json.loads(line)
        flags = run["flags"].split()
        device = resolve_cluster(flags[flags.index("--on") + 1], flags[flags.index("--task") + 1]).main
        assert run["peak_bytes"] + device.reserve_bytes < device.capacity_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_users_add_and_change_cards(home, cli, encoding):
    write_devices(home, OWN, {"id": "rtx-4090", "memory": "48GiB", "tflops": {"bf16": 200}}, encoding=encoding)
    assert match_driver_name("NVIDIA A40").id == "my-card"
    changed = card_by_id("rtx-4090")
    assert (changed.memory_bytes, changed.tflops["bf16"], changed.tflops["fp32"]) == (48 * GiB, 200, 82.6)
    answer = cli("estimate", write_config(home / "model"), "--task", "train", "--on", "2xmy-card", "--json").json
    assert answer["devices"][0]["capacity_bytes"] == 48 * GiB
    assert answer["peak_flops"] == 150e12
    assert answer["step_seconds"] > 0


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"memory": "1GiB"}, "no `id`"),
        ({"id": "a"}, "memory"),
        (OWN | {"id": "2xa"}, "2xa"),
        (OWN | {"id": "CPU"}, "CPU"),
        (OWN | {"memory": "lots"}, "lots"),
        (OWN | {"memory": 48}, "memory"),
        (OWN | {"memory_gb_per_s": "nan"}, "memory_gb_per_s"),
        (OWN | {"memory": "48"}, "48GiB"),
        (OWN | {"tflops": {"bf16": 0}}, "tflops"),
        (OWN | {"tflops": {"int3": 5}}, "int3"),
        (OWN | {"bandwith": 5}, "bandwith"),
    ],
)
def test_a_bad_entry_is_named(home, entry, named):
    write_devices(home, entry)
    with pytest.raises(InputError, match=named) as caught:
        catalogue()
    assert "devices.json" in caught.value.message


def test_list(cli):
    text = cli("hardware", "list").out
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    assert "23.0 GiB" in next(line for line in text.splitlines() if line.startswith("rtx-4090"))
    listed = {device["id"]: device for device in cli("hardware", "list", "--json").json["devices"]}
    assert listed["h100-sxm"]["peak_flops"]["bf16"] == 989e12
