"""Unpacks a base that bitsandbytes stored in 4 bits, to the very values that its adapter was trained on."""

import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.expected_model import own_model
from shardwise.checkpoint.tensors import Computed, StoredTensor, raw_bytes
from shardwise.models.config import with_values
from shardwise.spec.errors import InputError

_STATE = ".quant_state.bitsandbytes__"  # follows a weight's name, and holds its shape and dtype as JSON


def is_bnb_4bit(weights: Weights) -> bool:
    return any(_STATE in key for key in weights.tensors)


def unpacked(weights: Weights) -> Weights:
    """Return the weights as plain floats, which are computed as they are read."""
    if find_spec("bitsandbytes") is None:
        raise InputError(f"{weights.path} is stored in 4 bits, which takes bitsandbytes", "pip install bitsandbytes")
    changes = {"quantization_config": None}
    plain = replace(weights, config=with_values(weights.config or {}, changes), config_changes=changes)
    model = own_model(plain)
    modules = model.named_modules() if model else ()
    transposed = {f"{name}.weight" for name, module in modules if isinstance(module, Conv1D)}
    tensors = dict(weights.tensors)
    for key in [key for key in tensors if _STATE in key]:
        name, facts = key.partition(_STATE)[0], json.loads(bytes(raw_bytes(tensors[key].read())))
        state = {other: tensors.pop(other) for other in list(tensors) if other.startswith(f"{name}.")}
        shape, flipped = tuple(facts["shape"]), name in transposed
        tensors[name] = Computed(
            shape=shape[::-1] if flipped else shape,
            dtype=getattr(torch, facts["dtype"]),
            file=tensors[name].file,
            compute=partial(_dequantized, tensors[name], state, flipped),
        )
    warning = f"{weights.path} is stored in 4 bits. It is unpacked for the merge; --quantize nf4 runs it in 4 again."
    return replace(plain, tensors=tensors, warnings=(*weights.warnings, warning))


def _dequantized(packed: StoredTensor, stored_state: dict[str, StoredTensor], flipped: bool) -> torch.Tensor:
    from bitsandbytes import functional

    values = {name: tensor.read() for name, tensor in stored_state.items()}
    state = functional.QuantState.from_dict(values, torch.device("cpu"))
    matrix: torch.Tensor = functional.dequantize_4bit(packed.read(), state)
    return matrix.T if flipped else matrix
