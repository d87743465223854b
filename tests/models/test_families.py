"""Each family's description against the model that transformers builds."""

import random

import pytest
import torch
import transformers

from shardwise.models.read import model_from_config
from shardwise.models.registry import families
from tests.cost.cases import FAMILIES, draw_config

OWN_CODE = {"chatglm", "qwen"}
NATIVE = sorted(set(families()) - OWN_CODE)


def on_meta(config):
    auto = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.for_model(**config))


def shallow(model_type):
    """Only the depth is given, so that every other size is the family's default."""
    if model_type == "gemma3":
        depth = {"num_hidden_layers": 2}
        return {"model_type": model_type, "text_config": depth, "vision_config": depth}
    needed = {"num_experts_per_tok": 2} if model_type == "deepseek_v2" else {}
    return {"model_type": model_type, "num_hidden_layers": 4, **needed}


def test_every_native_family_is_drawn_in_the_memory_tests():
    assert set(NATIVE) - set(FAMILIES) == {"gemma3"}  # whose language model is gemma3_text


@pytest.mark.parametrize("model_type", NATIVE)
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    config = shallow(model_type)
    shape, real = model_from_config(config).shape, on_meta(config)
    assert shape.parameters == real.num_parameters()
    assert shape.tied == (real.get_input_embeddings().weight is real.get_output_embeddings().weight)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_drawn_shapes_have_the_real_parameters_and_names(model_type):
    for seed in range(3):
        config = draw_config(model_type, random.Random(seed))
        shape, real = model_from_config(config).shape, on_meta(config)
        assert shape.parameters == real.num_parameters(), config
        names = shape.modules
        assert len(real.get_submodule(names.blocks)) == len(shape.blocks)
        assert real.get_submodule(names.before[0]) is real.get_input_embeddings()
        assert real.get_submodule(names.after[-1]) is real.get_output_embeddings()
        covered = (*names.before, names.blocks, *names.after)
        tensors = [name for name, _ in (*real.named_parameters(), *real.named_buffers())]
        assert [name for name in tensors if not any(f"{name}.".startswith(f"{part}.") for part in covered)] == []
        for block, module in zip(shape.blocks, real.get_submodule(names.blocks), strict=True):
            leaves = {name.rpartition(".")[2] for name, _ in module.named_modules()}
            assert {linear.name for linear in block.linears() if linear.module} <= leaves
