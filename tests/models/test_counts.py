"""Parameter counts against published figures, and presets against the configs that they come from."""

import csv

import pytest

from shardwise.models.presets import presets
from shardwise.models.read import read_model


@pytest.fixture(scope="module")
def described(reference_data):
    with (reference_data / "configs.csv").open() as file:
        rows = list(csv.DictReader(file))
    models = [(row, read_model(reference_data / "configs" / row["directory"])) for row in rows]
    return [(row, model) for row, model in models if model.shape]


def test_counts_are_exact(described):
    expected = {row["name"]: int(row["published_parameters"] or row["parameters"]) for row, _ in described}
    assert len(expected) >= 60
    assert {row["name"]: model.shape.parameters for row, model in described} == expected


def test_presets_have_the_shapes_of_their_published_configs(described):
    hub_ids = {hub_id for preset in presets().values() for hub_id in preset.hub}
    pairs = [(row["name"], model) for row, model in described if row["name"] in hub_ids]
    assert len(pairs) >= 40
    assert [name for name, model in pairs if read_model(name).shape != model.shape] == []


def test_presets_leave_nothing_to_defaults():
    assert [name for name in presets() if any("defaults" in note.text for note in read_model(name).notes)] == []
