"""Sizes a checkpoint as it is stored, which need not be what a stack holds in memory."""

from collections.abc import Mapping
from typing import Any

from shardwise.spec.model import Model

# Published before configs named a dtype, and in fp32. Any other config that names none is taken to be in 16 bits.
_FP32_UNLESS_NAMED = ("gpt2", "bert", "distilbert", "roberta", "xlm-roberta", "bart", "t5")


def stored_weight_bytes(model: Model, parameters: int) -> int:
    """Return the bytes of all weights in the model's checkpoint. `--precision` and `--quantize` do not change them."""
    return model.stored_bytes or parameters * float_bytes(model.config)


def float_bytes(config: Mapping[str, Any]) -> int:
    """Return the size of one stored weight that is not quantized."""
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, Mapping)]
    named = next((holder[key] for holder in holders for key in ("dtype", "torch_dtype") if holder.get(key)), None)
    if named is None:
        return 4 if config.get("model_type") in _FP32_UNLESS_NAMED else 2
    return 4 if named in ("float32", "torch.float32") else 2
