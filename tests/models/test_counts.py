"""Parameter counts against published figures, and presets against the configs that they come from."""

import csv
import json

import pytest

from shardwise.models.presets import presets
from shardwise.models.read import model_from_config, read_model


@pytest.fixture(scope="module")
def described(reference_data):
    with (reference_data / "configs.csv").open() as file:
        rows = list(csv.DictReader(file))
    models = [(row, read_model(reference_data / "configs" / row["directory"])) for row in rows]
    return [(row, model) for row, model in models if model.shape]


def test_only_encoders_and_foreign_code_are_left_to_the_trace(reference_data):
    models = map(read_model, (reference_data / "configs").iterdir())
    left = {model.id.model_type for model in models if not model.shape}
    assert left == {"bert", "t5", "baichuan", "mixformer-sequential", "nemotron-nas", "RefinedWeb"}


def test_the_models_of_the_published_runs_are_described(reference_data):
    lines = (line for path in (reference_data / "gpu-runs").glob("*.jsonl") for line in path.read_text().splitlines())
    configs = {json.dumps(json.loads(line)["config"]) for line in lines}
    assert {config["model_type"] for config in map(json.loads, configs) if not model_from_config(config).shape} == set()


def test_counts_are_exact(described):
    expected = {row["name"]: int(row["published_parameters"] or row["parameters"]) for row, _ in described}
    assert len(expected) >= 79
    assert {row["name"]: model.shape.parameters for row, model in described} == expected


def test_presets_have_the_shapes_of_their_published_configs(described):
    hub_ids = {hub_id for preset in presets().values() for hub_id in preset.hub}
    pairs = [(row["name"], model) for row, model in described if row["name"] in hub_ids]
    assert len(pairs) >= 50
    assert [name for name, model in pairs if read_model(name).shape != model.shape] == []
    # A plan made from the preset must accept the weights' own config.
    assert [name for name, model in pairs if read_model(name).id.fingerprint != model.id.fingerprint] == []


def test_presets_have_the_shapes_of_the_models_in_published_runs(reference_data):
    runs = map(json.loads, (reference_data / "gpu-runs/trainers.jsonl").read_text().splitlines())
    configs = {run["model"].lower(): run["config"] for run in runs}
    for name in ("qwen3-14b", "qwen2.5-32b"):
        assert read_model(name).shape.blocks == model_from_config(configs[name]).shape.blocks


def test_presets_leave_nothing_to_defaults():
    """LLaVA's own config leaves its sizes out, and its fingerprint depends on which keys are there."""
    assuming = [name for name in presets() if any("defaults" in note.text for note in read_model(name).notes)]
    assert assuming == ["llava-1.5-7b"]


def test_a_lone_mamba_group_is_copied_by_vllm_and_refused_in_training(cli):
    flags = ("estimate", "granite-4.0-h-small", "--on", "2xh100", "--tp", "2")
    assert "1 Mamba group cannot be shared evenly by 2" in cli(*flags, "--task", "train").err
    served = cli(*flags, "--task", "serve", "--json").json
    assert served["device_weight_bytes"] == pytest.approx(served["weight_bytes"] / 2, rel=0.02)
