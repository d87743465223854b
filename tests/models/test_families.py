"""Each family's description against the model that transformers builds."""

import copy
import json
import random

import pytest
import torch
import transformers

from shardwise.models.read import model_from_config
from shardwise.models.registry import families
from shardwise.spec.lora_targets import matches, visited
from tests.cost.cases import ALL_FAMILIES, draw_config
from tests.cost.options import MULTIMODAL, TEXT_OPTIONS
from tests.tiny import model_class

OWN_CODE = {"chatglm", "qwen"}
NATIVE = sorted(set(families()) - OWN_CODE)


def on_meta(config):
    with torch.device("meta"):
        return model_class(config).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))


def shallow(model_type):
    """Only the depth is given, so that every other size is the family's default."""
    depth = {"num_hidden_layers": 4}
    if model_type in MULTIMODAL:
        towers = ("vision_config", "audio_config") if model_type == "gemma4" else ("vision_config",)
        return {"model_type": model_type, "text_config": depth, **dict.fromkeys(towers, depth)}
    needed = {"num_experts_per_tok": 2} if model_type == "deepseek_v2" else {}
    return {"model_type": model_type, **depth, **needed}


def test_every_native_family_is_drawn_in_the_memory_tests():
    assert set(NATIVE) == set(ALL_FAMILIES)


@pytest.mark.parametrize(
    "config", [*map(shallow, NATIVE), {"model_type": "llava"}, {"model_type": "mistral3"}], ids=str
)
def test_absent_keys_take_the_defaults_of_transformers(config):
    shape, real = model_from_config(config).shape, on_meta(config)
    assert shape.parameters == real.num_parameters()
    assert shape.tied == (real.get_input_embeddings().weight is real.get_output_embeddings().weight)


@pytest.mark.parametrize("model_type", ALL_FAMILIES)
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
            inner = [name for name, _ in module.named_modules()]
            assert all(any(matches(name, [m.name]) for name in inner) for m in block.linears() if m.module)
        # transformers spells some keys otherwise when it saves a config.
        assert model_from_config(json.loads(real.config.to_json_string())).shape == shape


@pytest.mark.parametrize("model_type", [*TEXT_OPTIONS, *MULTIMODAL, "llama", "gpt_neox", "falcon", "deepseek_v3"])
def test_linear_layers_have_their_real_names_and_sizes(model_type):
    config = draw_config(model_type, random.Random(model_type))
    shape, real, ours = model_from_config(config).shape, on_meta(config), {}

    def visit(linear, names):
        if linear.module or linear.name == "dt_proj":
            ours[names[0]] = linear.inputs, linear.outputs, linear.bias
        return linear

    visited(shape, visit)
    layers = {name: module for name, module in real.named_modules() if isinstance(module, torch.nn.Linear)}
    del layers[shape.modules.after[-1]]
    assert ours == {name: (m.in_features, m.out_features, m.bias is not None) for name, m in layers.items()}
