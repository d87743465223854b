"""The tiny Llama that most tests use."""

import copy
import json

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "tie_word_embeddings": False,
}


def write_config(folder, config=TINY_LLAMA, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder


def model_class(config):
    """The Auto class that builds the whole model. The test is skipped where transformers is too old to have it."""
    import pytest
    import transformers

    types = [config["model_type"], *filter(None, [config.get("text_config", {}).get("model_type")])]
    if any(name not in transformers.CONFIG_MAPPING for name in types if not name.endswith(("_text", "_text_model"))):
        pytest.skip(f"transformers {transformers.__version__} lacks {types[-1]}")
    has_tower = transformers.CONFIG_MAPPING[types[0]] in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def build(config=TINY_LLAMA, *, seed=0, **changes):
    """A real transformers model, perturbed so that no bias is zero and no norm is the identity."""
    import torch
    import transformers

    torch.manual_seed(seed)
    config = copy.deepcopy({**config, **changes})
    model = model_class(config).from_config(transformers.AutoConfig.for_model(**config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model
