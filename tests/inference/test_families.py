"""Hybrids and multimodal models generate what transformers does, with half of their blocks streamed from disk."""

import pytest
import torch

import shardwise
from shardwise.models.read import read_model
from tests.cost.cases import UNUSUAL_FAMILIES
from tests.inference.folders import PROMPT, SHORT, logits_of, save, streams
from tests.parallel.reference import VOCAB
from tests.parallel.test_families import CONFIGS
from tests.tiny import model_class

IDS = PROMPT % VOCAB


@pytest.mark.parametrize("name", [name for name in CONFIGS if CONFIGS[name]["model_type"] in UNUSUAL_FAMILIES])
def test_logits_are_transformers_own(name, tmp_path):
    folder = save(tmp_path, CONFIGS[name])
    shape = read_model(folder).shape
    device_map = {"": "cpu"} | {f"{shape.modules.blocks}.{i}": "disk" for i in range(1, len(shape.blocks), 2)}
    plan = shardwise.plan(folder, SHORT, "cpu,disk").plan
    model, _ = shardwise.load(folder, plan=plan.replace(device_map=device_map))
    assert streams(model)
    plain = model_class(CONFIGS[name]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation=model.config._attn_implementation
    )
    assert torch.equal(logits_of(model, IDS), logits_of(plain, IDS))
