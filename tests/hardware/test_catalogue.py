import csv
import json

import pytest

from shardwise import InputError, Settings, estimate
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


def test_local_and_training_cards_equal_the_reference(reference_data):
    for row in (*rows(reference_data / "hardware-local.csv"), *rows(reference_data / "hardware-training.csv")):
        device = resolve_cluster(row["id"], "train").main
        assert device.id == row["id"]
        assert device.memory_bytes_per_s == pytest.approx(float(row["memory_gbps"]) * 1e9)
        if row["fp16_tflops"]:
            assert device.fp16_flops == pytest.approx(float(row["fp16_tflops"]) * 1e12)
            assert device.fp32_flops == pytest.approx(float(row["fp32_tflops"]) * 1e12)
        sold = int(row["memory_gb"]) * GiB
        assert device.unified_bytes == (sold if row.get("unified") == "yes" else None)
        assert (0.66 if device.unified_bytes else 0.92) * sold < device.capacity_bytes < sold


@pytest.mark.parametrize(
    ("name", "architecture", "fp8", "fp4"),
    [
        ("a100", "ampere", None, None),
        ("4080", "ada", 194.9, None),  # this and the next two as in NVIDIA's whitepapers
        ("5080", "blackwell-rtx", 225.1, 900.4),
        ("rtx-pro-6000", "blackwell-rtx", 1007.6, 2015.2),
        ("b300", "blackwell", 4500, 12600),
        ("mi355x", "cdna", 5000, 10100),
        ("m4-max", "apple", None, None),
    ],
)
def test_architectures_and_narrow_peaks(name, architecture, fp8, fp4):
    device = resolve_cluster(name, "train").main
    assert device.architecture == architecture
    for flops, tflops in ((device.fp8_flops, fp8), (device.fp4_flops, fp4)):
        assert flops == (tflops and pytest.approx(tflops * 1e12, rel=0.002))


def test_every_card_gets_times_below_its_peak():
    for card in catalogue():
        answer = estimate("gpt2", Settings(task="train", batch=4), on=card.id)
        assert 0 < answer.mfu < 0.8, card.id


def test_driver_names_map_as_in_the_reference(reference_data):
    later = {"NVIDIA A40": "a40", "NVIDIA A800-SXM4-80GB": "a800-sxm-80gb", "NVIDIA B300 SXM6 AC": "b300"}
    for row in rows(reference_data / "device_names.csv"):
        for match in (match_driver_name, match_typed_name):
            card = match(row["device_name"])
            assert (card.id if card else "") == (row["hardware_id"] or later.get(row["device_name"], "")), row


@pytest.mark.parametrize(
    "name", ["NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA H100", "NVIDIA GeForce RTX 4090 Laptop GPU"]
)
def test_look_alikes_match_nothing(name):
    assert match_driver_name(name) is None


def test_every_name_means_one_card_and_every_figure_has_a_source():
    assert len(catalogue()) >= 79
    for card in catalogue():
        assert all(match_typed_name(name) is card for name in (card.id, card.name, *card.aliases, *card.driver_names))
        assert {"memory", "bandwidth", "peaks", *(() if card.unified else ("links",))} <= card.sources.keys()
        assert card.vendor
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
        (OWN | {"gpu_share": 0.5}, "unified"),
        (OWN | {"unified": True, "gpu_share": 75}, "gpu_share"),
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


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        (["M4"], {"m4", "m4-pro", "m4-max", "m4-max-32core"}),
        (["5060 Ti", "7900"], {"rtx-5060-ti", "rx-7900-xt", "rx-7900-xtx"}),
        (["rdna4"], {"rx-9060-xt", "rx-9070-xt", "r9700"}),
        (["--vendor", "AMD", "--min-memory", "256GiB"], {"mi325x", "mi355x"}),
        (["--architecture", "turing", "--min-memory", "16GiB"], {"t4", "quadro-rtx-5000"}),
        (["apple", "--min-memory", "128GiB"], {"m2-ultra", "m3-ultra"}),
        (["m4", "max"], {"m4-max", "m4-max-32core"}),
        (["RTX", "4090"], {"rtx-4090"}),
        (["abacus"], set()),
    ],
)
def test_list_is_filtered(cli, flags, ids):
    assert {device["id"] for device in cli("hardware", "list", *flags, "--json").json["devices"]} == ids
    assert ids <= set(cli("hardware", "list", *flags).out.split())


@pytest.mark.parametrize("flags", [("--vendor", "amdd"), ("--architecture", "hoper"), ("--min-memory", "24")])
def test_a_bad_filter_is_named(cli, flags):
    result = cli("hardware", "list", *flags)
    assert result.status == 2
    assert flags[0] in result.err


@pytest.mark.parametrize("flags", ["--task train", "--stack llama.cpp", "--task serve"])
def test_an_answer_says_which_of_two_cards_with_one_name_it_is_for(cli, flags):
    def notes(on):
        answer = cli("estimate", "llama-3.2-1b", *flags.split(), "--on", on, "--json").json
        return [note["text"] for note in answer["notes"] if note["code"] == "larger-card"]

    (text,) = notes("4060ti")
    assert notes(text.split()[-1]) == notes("4090") == []
